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
  void launch(std::string_view name, const Work& work, int kernels = 1) {
    run(name, Path::portable, kernels, work);
  }

  /// The same on any path.
  template <std::invocable<cudaStream_t> Work>
  void run(std::string_view name, Path path, int kernels, const Work& work) {
    before_launch();
    issue(name, path, kernels, work);
  }

  /// The same for Hopper kernels, all of which share one counter of tasks.
  template <std::invocable<const sm90::Persistent&> Work>
  void run_persistent(std::string_view name, const Work& work, int kernels = 1) {
    require(static_cast<bool>(counter_), name, " needs operations that have an arena");
    run(name, Path::hopper, kernels, [&](cudaStream_t stream) {
      if (!std::exchange(counter_cleared_, true)) {
        check(cudaMemsetAsync(counter_.view().data, 0, sizeof(unsigned), stream), name);
      }
      work({stream, device_.card().multiprocessors, {counter_.view().data}});
    });
  }

  /// The same for one kernel that does the work of several layers.
  template <std::invocable<cudaStream_t> Work>
  void run_fused(std::string_view name, std::vector<std::string> parts, const Work& work) {
    issue(name, Path::portable, 1, work);
    note_parts(std::move(parts));
  }

  /// "layer: operation".
  std::string label(std::string_view name) const {
    return std::string(layer()).append(layer().empty() ? "" : ": ").append(name);
  }

  const Cuda& device() const { return device_; }
  cublasLtHandle_t blas() const { return device_.blas_.get(); }

  VendorAttention& cudnn() const {
    if (!device_.cudnn_) device_.cudnn_ = make_cudnn_attention(device_.options().deterministic);
    return *device_.cudnn_;
  }

protected:
  virtual void before_launch() {}

  bool inside_foreign_graph() const override { return device_.capturing(); }

  void begin_capture() override {
    if (!device_.options().graphs) return;
    Graph::begin(device_.capture_stream_.get());
    stream_ = device_.capture_stream_.get();
    counter_cleared_ = false;  // a graph must clear it for itself
  }

  void cancel_capture() override {
    if (device_.options().graphs) Graph::cancel(std::exchange(stream_, device_.stream()));
  }

  bool end_capture(AnyGraph& graph) override {
    if (!device_.options().graphs) return true;
    if (!graph) graph = std::make_shared<Graph>();
    return static_cast<Graph*>(graph.get())->end(std::exchange(stream_, device_.stream()));
  }

  void replay(const AnyGraph& graph) override {
    if (graph) static_cast<const Graph*>(graph.get())->launch(stream_);
  }

private:
  /// Names work for a profiler.
  struct Range {
    explicit Range(const std::string& label) { nvtxRangePushA(label.c_str()); }
    Range(const Range&) = delete;
    Range& operator=(const Range&) = delete;
    ~Range() { nvtxRangePop(); }
  };

  template <std::invocable<cudaStream_t> Work>
  void issue(std::string_view name, Path path, int kernels, const Work& work) {
    submit(name, path, kernels, [&] {
      const Range range(label(name));
      work(stream_);
      check(cudaGetLastError(), name);
    });
  }

  Cuda& device_;
  cudaStream_t stream_;
  Tensor<unsigned> counter_;
  bool counter_cleared_ = false;
};

}  // namespace laminate::detail::gpu
