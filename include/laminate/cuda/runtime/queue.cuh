#pragma once

#include <laminate/cuda/runtime/device.cuh>
#include <laminate/cuda/runtime/persistent.cuh>
#include <optional>

namespace laminate::detail::gpu {

/// A Queue whose launches go to CUDA streams.
class CudaQueue : public Queue {
public:
  /// Launches kernels on the stream that it is given.
  using Work = FunctionRef<void(cudaStream_t)>;

  LAMINATE_CUDA_INLINE CudaQueue(Cuda& device, std::shared_ptr<Arena> arena);
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;
  ~CudaQueue() = default;

  const Cuda& device() const { return device_; }

  /// How many a GEMM should fill.
  int multiprocessors() const { return device_.card().multiprocessors - aside(); }

  /// Runs `work`, or in a dry run logs it. `kernels` is how many it launches, or 0 if a vendor's library decides that.
  LAMINATE_CUDA_INLINE void run(std::string_view name, Path path, int kernels, Work work);

  /// The same for portable kernels, ours or the caller's.
  void launch(std::string_view name, Work work, int kernels = 1) { run(name, Path::portable, kernels, work); }

  /// The same for the persistent Hopper kernels, which share one task counter for each stream.
  LAMINATE_CUDA_INLINE void run_persistent(std::string_view name, FunctionRef<void(const PersistentLaunch&)> work,
                                           int kernels = 1);

  LAMINATE_CUDA_INLINE void transfer(std::string_view name, void* to, const void* from, std::size_t bytes);

  /// A cublasLtHandle_t.
  void* blas_handle() const { return device_.blas_.get(); }

  bool has_cudnn() const { return device_.make_cudnn_ != nullptr; }

  /// Starts cuDNN on first use.
  Vendor& cudnn() const {
    if (!device_.cudnn_)
      device_.cudnn_ = device_.make_cudnn_({device_.options().deterministic, device_.options().tf32});
    return *device_.cudnn_;
  }

  /// `run`, for a call of `cudnn()` with a workspace of `bytes`.
  LAMINATE_CUDA_INLINE void run_on_cudnn(std::string_view name, std::size_t bytes,
                                         FunctionRef<void(const Vendor::Call&)> work);

protected:
  /// Queues a copy to the GPU. CUDA does not promise to have read even pageable memory when that returns, so the device
  /// keeps `bytes` until the copy has run.
  LAMINATE_CUDA_INLINE void upload(cudaStream_t stream, void* to, std::vector<std::byte> bytes);

private:
  LAMINATE_CUDA_INLINE const CudaBackEnd& cuda() const;

  Cuda& device_;
  Tensor<unsigned> task_counters_;
  std::array<std::optional<int>, stream_count> cleared_in_capture_{};  // by stream: when its counter was zeroed
};

}  // namespace laminate::detail::gpu

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/runtime/queue-inl.cuh>
#endif
