#pragma once

#include <algorithm>
#include <laminate/core/concepts.hpp>
#include <laminate/cuda/runtime/check.cuh>
#include <list>

namespace laminate::detail::gpu {

/// Work that was captured once and can be launched again and again.
class Graph {
public:
  /// From here until `end` or `cancel`, work on `stream` is captured and does not run.
  static void begin(cudaStream_t stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a graph capture");
  }

  static void cancel(cudaStream_t stream) {
    cudaGraph_t graph = nullptr;
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
  }

  /// Ends the capture. Returns true if cudaGraphExecUpdate could reuse an executable, which is far cheaper than
  /// instantiating one. An update needs the same topology, and cuBLASLt's varies by shape, so a few executables are
  /// kept.
  bool end(cudaStream_t stream) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream, &graph), "ending a graph capture");
    nodes_.reset(graph);
    const auto updated = std::find_if(executables_.begin(), executables_.end(), [&](const Executable& executable) {
      cudaGraphExecUpdateResultInfo result{};
      if (cudaGraphExecUpdate(executable.get(), graph, &result) == cudaSuccess) return true;
      cudaGetLastError();
      return false;
    });
    if (updated != executables_.end()) {
      executables_.splice(executables_.begin(), executables_, updated);
      return true;
    }
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
    executables_.emplace_front(executable);
    if (executables_.size() > most_executables) executables_.pop_back();
    return false;
  }

  /// Captures what `body` queues on `stream`.
  template <Callable Body>
  void capture(cudaStream_t stream, const Body& body) {
    begin(stream);
    try {
      body();
    } catch (...) {
      cancel(stream);
      throw;
    }
    end(stream);
  }

  void launch(cudaStream_t stream) const {
    check(cudaGraphLaunch(executables_.front().get(), stream), "launching a graph");
  }

  cudaGraph_t nodes() const { return nodes_.get(); }

private:
  using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
  static constexpr std::size_t most_executables = 8;

  Owned<cudaGraph_t, cudaGraphDestroy> nodes_;
  std::list<Executable> executables_;  // the current one first
};

}  // namespace laminate::detail::gpu
