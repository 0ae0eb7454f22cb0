#pragma once

#include <nvtx3/nvToolsExt.h>

#include <laminate/cuda/device.cuh>
#include <laminate/cuda/graph.cuh>
#include <laminate/cuda/sm90/pipeline.cuh>
#include <laminate/memory/queue.hpp>
#include <string>

namespace laminate::detail::gpu {

/// A Queue whose work goes to a stream.
class CudaQueue : public Queue {
public:
  CudaQueue(Cuda& device, std::shared_ptr<Arena> arena)
      : Queue(std::move(arena)), device_(device), stream_(device.stream()) {
    if (this->arena().capacity() > 0) counter_ = allocate<unsigned>(1, 1);
    if (!device.options().poison) return;
    poison_with(
        [this](std::byte* data, std::size_t bytes) { check(cudaMemsetAsync(data, 0xff, bytes, stream_), "poison"); });
  }

  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;

  /// Runs the caller's own kernels, which `work` launches on the stream that it is given.
  template <std::invocable<cudaStream_t> Work>
  void launch(std::string_view name, const Work& work) {
    run(name, Path::portable, work);
  }

  /// The same on any path. For a profiler, the work lies in an NVTX range named "layer: operation".
  template <std::invocable<cudaStream_t> Work>
  void run(std::string_view name, Path path, const Work& work) {
    submit(name, path, [&] {
      const Range range(layer(), name);
      work(stream_);
      check(cudaGetLastError(), name);
    });
  }

  /// The same for a Hopper kernel, all of which share one counter of tasks.
  template <std::invocable<const sm90::Persistent&> Work>
  void run_persistent(std::string_view name, const Work& work) {
    run(name, Path::hopper, [&](cudaStream_t stream) {
      if (!counter_) counter_ = allocate<unsigned>(1, 1);
      if (!std::exchange(counter_cleared_, true))
        check(cudaMemsetAsync(counter_.view().data, 0, sizeof(unsigned), stream), name);
      work({stream, device_.card().multiprocessors, {counter_.view().data}});
    });
  }

  const Cuda& device() const { return device_; }
  cublasLtHandle_t blas() const { return device_.blas_.get(); }
  VendorAttention& cudnn() const { return *device_.cudnn_; }

protected:
  /// Captures the work that `body` gives this queue.
  template <std::invocable Body>
  void capture(Graph& graph, const Body& body) {
    stream_ = device_.capture_stream_.get();
    counter_cleared_ = false;  // a graph must clear it for itself
    graph.capture(stream_, body);
    stream_ = device_.stream();
  }

private:
  struct Range {
    Range(std::string_view layer, std::string_view name) {
      nvtxRangePushA(std::string(layer).append(layer.empty() ? "" : ": ").append(name).c_str());
    }
    Range(const Range&) = delete;
    Range& operator=(const Range&) = delete;
    ~Range() { nvtxRangePop(); }
  };

  Cuda& device_;
  cudaStream_t stream_;
  Tensor<unsigned> counter_;
  bool counter_cleared_ = false;
};

}  // namespace laminate::detail::gpu
