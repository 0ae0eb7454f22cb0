#pragma once
/// Builds cuDNN's graphs on first use, and runs them.

#include <cudnn_frontend.h>

#include <laminate/cuda/runtime/check.cuh>
#include <laminate/cuda/runtime/vendor.hpp>
#include <map>

namespace laminate::detail::gpu {

class CudnnGraphs {
public:
  using Graph = cudnn_frontend::graph::Graph;
  using Pointers = std::unordered_map<std::int64_t, void*>;
  using Heuristic = cudnn_frontend::HeurMode_t;
  using Note = cudnn_frontend::NumericalNote_t;

  /// What tells graphs apart: the operation's name, and its sizes.
  using Key = std::pair<std::string_view, std::vector<Index>>;

  /// A graph takes the first kernel, in the order of these heuristics, that fits the workspace and has no unwanted
  /// note.
  struct Choice {
    std::vector<Heuristic> heuristics;
    std::vector<Note> unwanted{};
  };

  CudnnGraphs() {
    cudnnHandle_t handle = nullptr;
    expect(cudnnCreate(&handle));
    handle_.reset(handle);
  }

  template <Floating T, Callable<Graph&> Describe>
  void execute(const Vendor::Call& call, const Key& key, const Describe& describe, Pointers& pointers,
               const Choice& choice) {
    using cudnn_frontend::DataType_t;
    const auto check = [&](cudnn_frontend::error_t status) {
      require(status.is_good(), "cuDNN's ", key.first, ": ", status.get_message());
    };
    expect(cudnnSetStream(handle_.get(), call.stream));
    if (!graphs_.contains(key)) {
      auto graph = std::make_unique<Graph>();
      graph->set_io_data_type(std::same_as<T, bf16> ? DataType_t::BFLOAT16 : DataType_t::FLOAT)
          .set_intermediate_data_type(DataType_t::FLOAT)
          .set_compute_data_type(DataType_t::FLOAT);
      describe(*graph);
      check(graph->validate());
      check(graph->build_operation_graph(handle_.get()));
      check(graph->create_execution_plans(choice.heuristics));
      graph->deselect_numeric_notes(choice.unwanted)
          .deselect_workspace_greater_than(static_cast<Index>(call.workspace_bytes));
      check(graph->check_support());
      check(graph->build_plans());
      graphs_.emplace(key, std::move(graph));
    }
    const Graph& graph = *graphs_.at(key);
    const auto wanted = static_cast<std::size_t>(graph.get_workspace_size());
    require(wanted <= call.workspace_bytes, "cuDNN's ", key.first, " wants a workspace of ", wanted,
            " bytes, but the plan allows ", call.workspace_bytes);
    check(graph.execute(handle_.get(), pointers, call.workspace));
  }

private:
  static void expect(cudnnStatus_t status) {
    require(status == CUDNN_STATUS_SUCCESS, "cuDNN: ", cudnnGetErrorString(status));
  }

  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<Key, std::unique_ptr<Graph>> graphs_;  // all are kept: a CUDA graph may hold their kernels
};

}  // namespace laminate::detail::gpu
