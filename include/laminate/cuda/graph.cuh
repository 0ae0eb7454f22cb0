#pragma once

#include <concepts>
#include <laminate/cuda/check.cuh>

namespace laminate::detail::gpu {

/// Work that was captured once and can be launched again and again.
class Graph {
public:
  explicit operator bool() const { return executable_ != nullptr; }

  /// Captures what `body` queues on `stream`, without running it.
  template <std::invocable Body>
  void capture(cudaStream_t stream, const Body& body) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a graph capture");
    cudaGraph_t graph = nullptr;
    try {
      body();
    } catch (...) {
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(stream, &graph), "ending a graph capture");
    const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    executable_.reset(executable);
  }

  void launch(cudaStream_t stream) const { check(cudaGraphLaunch(executable_.get(), stream), "launching a graph"); }

private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace laminate::detail::gpu
