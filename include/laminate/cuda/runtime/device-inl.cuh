#pragma once

#include <laminate/cuda/runtime/cublas.cuh>
#include <laminate/cuda/runtime/device.cuh>

namespace laminate {

LAMINATE_CUDA_INLINE Cuda::Cuda(const Options& options, void (*build_probe)(), detail::gpu::VendorFactory make_cudnn)
    : options_(options),
      card_(options.plan_only && !cuda_available() ? Card{} : detail::gpu::current_card(build_probe)),
      memory_(ledger_for(options)),
      make_cudnn_(make_cudnn) {
  require(options.kernels != Kernels::hopper || card_.runs_hopper_kernels, "the Hopper kernels cannot run: ",
          card_.capability == 90 ? "configure with -DCMAKE_CUDA_ARCHITECTURES=90a" : card_.name + " is no Hopper");
  require(options.attention != AttentionBackEnd::cudnn || make_cudnn != nullptr,
          "cuDNN attention was asked for, but this program was built without it: link laminate::cudnn");
  if (options.plan_only) return;
  if (!options.stream) own_stream_ = detail::gpu::make_stream(cudaStreamDefault);
  capture_stream_ = detail::gpu::make_stream(cudaStreamNonBlocking);
  for (auto& stream : other_streams_) stream = detail::gpu::make_stream(cudaStreamNonBlocking);
  cublasLtHandle_t blas = nullptr;
  detail::check(cublasLtCreate(&blas), "starting cuBLASLt");
  blas_.reset(blas, cublasLtDestroy);
}

LAMINATE_CUDA_INLINE Cuda::~Cuda() {
  for (const Upload& upload : uploads_) cudaEventSynchronize(upload.copied.get());
}

LAMINATE_CUDA_INLINE std::size_t Cuda::headroom() const {
  constexpr std::size_t gib = std::size_t{1} << 30U;
  if (memory_.capacity() < options_.memory_limit) return gib / 2;
  return options_.memory_limit >= 8 * gib ? gib : 0;
}

LAMINATE_CUDA_INLINE Allocation Cuda::host_visible(std::size_t bytes) const {
  if (plans_only()) return {new std::byte[bytes](), std::default_delete<std::byte[]>()};
  void* data = nullptr;
  detail::check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "allocating pinned memory");
  std::memset(data, 0, bytes);
  return {static_cast<std::byte*>(data), cudaFreeHost};
}

LAMINATE_CUDA_INLINE void Cuda::copy_bytes(void* to, const void* from, std::size_t bytes) const {
  require(!plans_only(), "this device only plans, so it holds no values");
  require(!capturing(), "values cannot pass between host and device while the stream is being captured");
  detail::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copying between host and device");
  synchronize();
}

LAMINATE_CUDA_INLINE Ledger Cuda::ledger_for(const Options& options) {
  const auto unknown = [] { return no_limit; };
  if (options.plan_only) return {detail::placeholder_allocator(), unknown, options.memory_limit};
  if (Allocator theirs = options.allocator; theirs.allocate || theirs.release) {
    if (theirs.release) {
      theirs.release = [release = theirs.release](void* data, std::size_t bytes) {
        cudaDeviceSynchronize();  // as cudaFree does: queued work may still use the block
        release(data, bytes);
      };
    }
    return {theirs, unknown, options.memory_limit};
  }
  const auto allocate = [](std::size_t bytes) {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) cudaGetLastError();
    return data;
  };
  const auto free_bytes = [] {
    std::size_t free = 0;
    std::size_t total = 0;
    detail::check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return free;
  };
  return {{allocate, [](void* data, std::size_t) { cudaFree(data); }}, free_bytes, options.memory_limit};
}

}  // namespace laminate
