#pragma once

#include <nvtx3/nvToolsExt.h>

#include <laminate/cuda/runtime/back_end.cuh>
#include <laminate/cuda/runtime/queue.cuh>

namespace laminate::detail::gpu {

/// Names work in a profiler, for as long as it lives.
struct ProfilerRange {
  explicit ProfilerRange(const std::string& label) { nvtxRangePushA(label.c_str()); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { nvtxRangePop(); }
};

LAMINATE_CUDA_INLINE CudaQueue::CudaQueue(Cuda& device, std::shared_ptr<Arena> arena)
    : Queue(std::move(arena), std::make_unique<CudaBackEnd>(device), device.options().poison), device_(device) {
  if (this->arena().capacity() > 0) task_counters_ = allocate<unsigned>(1, stream_count);
}

LAMINATE_CUDA_INLINE void CudaQueue::run(std::string_view name, Path path, int kernels, Work work) {
  submit(name, path, kernels, [&] {
    const ProfilerRange range(log().label(name));
    work(cuda().handle(streams().current()));
    check(cudaGetLastError(), name);
    ++device_.launched_[static_cast<std::size_t>(path)];
  });
}

LAMINATE_CUDA_INLINE void CudaQueue::run_persistent(std::string_view name,
                                                    FunctionRef<void(const PersistentLaunch&)> work, int kernels) {
  require(static_cast<bool>(task_counters_), name, " needs operations that have an arena");
  run(name, Path::hopper, kernels, [&](cudaStream_t stream) {
    const auto index = static_cast<std::size_t>(streams().current());
    unsigned* counter = task_counters_.view().data + index;
    // Each graph clears the counter for itself, since it may be replayed after other work has used that memory.
    if (std::exchange(cleared_in_capture_[index], cuda().captures()) != cuda().captures())
      check(cudaMemsetAsync(counter, 0, sizeof *counter, stream), name);
    work({stream, multiprocessors(), {counter}});
  });
}

LAMINATE_CUDA_INLINE void CudaQueue::run_on_cudnn(std::string_view name, std::size_t bytes,
                                                  FunctionRef<void(const Vendor::Call&)> work) {
  if (!device_.plans_only()) cudnn();  // a dry run starts it, ahead of any capture
  const Allocation workspace = allocate_bytes(bytes);
  run(name, Path::vendor, 0, [&](cudaStream_t stream) { work({stream, workspace.get(), bytes}); });
}

LAMINATE_CUDA_INLINE void CudaQueue::transfer(std::string_view name, void* to, const void* from, std::size_t bytes) {
  run(name, Path::vendor, 0,
      [&](cudaStream_t stream) { check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), name); });
}

LAMINATE_CUDA_INLINE void CudaQueue::upload(cudaStream_t stream, void* to, std::vector<std::byte> bytes) {
  auto& uploads = device_.uploads_;
  while (!uploads.empty() && cudaEventQuery(uploads.front().copied.get()) == cudaSuccess) uploads.pop_front();
  if (cudaPeekAtLastError() == cudaErrorNotReady) cudaGetLastError();
  uploads.push_back({std::move(bytes), make_event(cudaEventDisableTiming)});
  const Cuda::Upload& own = uploads.back();
  check(cudaMemcpyAsync(to, own.bytes.data(), own.bytes.size(), cudaMemcpyHostToDevice, stream), "copy in");
  check(cudaEventRecord(own.copied.get(), stream), "copy in");
}

LAMINATE_CUDA_INLINE const CudaBackEnd& CudaQueue::cuda() const { return static_cast<const CudaBackEnd&>(back_end()); }

}  // namespace laminate::detail::gpu
