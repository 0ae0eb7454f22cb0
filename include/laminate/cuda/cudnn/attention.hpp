#pragma once
/// Describes causal attention to cuDNN.

#include <array>
#include <laminate/cuda/cudnn/graphs.hpp>

namespace laminate::detail::gpu {

class CudnnAttention {
public:
  CudnnAttention(CudnnGraphs& graphs, const Vendor::Call& call) : graphs_(graphs), call_(call) {}

  void forward(const AttentionShape& shape, View<const bf16> qkv, View<bf16> out, View<float> log_sums) const {
    const auto describe = [&](Graph& graph) {
      const auto [q, k, v] = inputs(graph, shape, qkv.stride);
      auto settings = masked<cudnn_frontend::graph::SDPA_attributes>(shape).set_generate_stats(true);
      const auto [o, statistics] = graph.sdpa(q, k, v, settings);
      describe_heads(o->set_output(true), Id::out, shape, shape.heads, out.stride);
      describe_statistics(statistics->set_output(true), shape);
    };
    Pointers pointers{{Id::out, out.data}, {Id::statistics, log_sums.data}};
    add_parts(pointers, Id::qkv, shape, qkv.data);
    execute(shape, {"attention", {qkv.stride, out.stride}}, describe, pointers);
  }

  void backward(const AttentionShape& shape, const AttentionGradient<bf16>& io, bool deterministic) const {
    const auto describe = [&](Graph& graph) {
      const auto [q, k, v] = inputs(graph, shape, io.qkv.stride);
      const auto o = graph.tensor(describe_heads(Tensor(), Id::out, shape, shape.heads, io.out.stride));
      const auto d_o = graph.tensor(describe_heads(Tensor(), Id::d_out, shape, shape.heads, io.d_out.stride));
      const auto statistics = graph.tensor(describe_statistics(Tensor(), shape));
      auto settings =
          masked<cudnn_frontend::graph::SDPA_backward_attributes>(shape).set_deterministic_algorithm(deterministic);
      const auto gradients = graph.sdpa_backward(q, k, v, o, d_o, statistics, settings);
      for (int part = 0; part < 3; ++part) {
        describe_heads(gradients.at(part)->set_output(true), Id::d_qkv + part, shape, heads_of(shape, part),
                       io.d_qkv.stride);
      }
    };
    Pointers pointers{{Id::out, const_cast<bf16*>(io.out.data)},
                      {Id::d_out, const_cast<bf16*>(io.d_out.data)},
                      {Id::statistics, const_cast<float*>(io.log_sums.data)}};
    add_parts(pointers, Id::qkv, shape, io.qkv.data);
    add_parts(pointers, Id::d_qkv, shape, io.d_qkv.data);
    execute(shape, {"attention backward", {io.qkv.stride, io.out.stride, io.d_out.stride, io.d_qkv.stride}}, describe,
            pointers);
  }

private:
  using Graph = CudnnGraphs::Graph;
  using Tensor = cudnn_frontend::graph::Tensor_attributes;
  using Pointers = CudnnGraphs::Pointers;

  /// Queries, keys and values take three numbers in a row.
  struct Id {
    static constexpr int qkv = 1, d_qkv = 4, out = 7, d_out = 8, statistics = 9;
  };

  static int heads_of(const AttentionShape& shape, int part) { return part == 0 ? shape.heads : shape.kv_heads; }

  template <std::convertible_to<Tensor> T>
  static T&& describe_heads(T&& tensor, int id, const AttentionShape& shape, int heads, Index stride) {
    tensor.set_uid(id)
        .set_dim({shape.rows / shape.length, heads, shape.length, shape.head_dim})
        .set_stride({shape.length * stride, shape.head_dim, stride, 1});
    return std::forward<T>(tensor);
  }

  template <std::convertible_to<Tensor> T>
  static T&& describe_statistics(T&& tensor, const AttentionShape& shape) {
    tensor.set_uid(Id::statistics)
        .set_data_type(cudnn_frontend::DataType_t::FLOAT)
        .set_dim({shape.rows / shape.length, shape.heads, shape.length, 1})
        .set_stride({shape.heads * shape.length, shape.length, 1, 1});
    return std::forward<T>(tensor);
  }

  static std::array<std::shared_ptr<Tensor>, 3> inputs(Graph& graph, const AttentionShape& shape, Index stride) {
    const auto input = [&](int part) {
      return graph.tensor(describe_heads(Tensor(), Id::qkv + part, shape, heads_of(shape, part), stride));
    };
    return {input(0), input(1), input(2)};
  }

  static void add_parts(Pointers& pointers, int id, const AttentionShape& shape, const bf16* data) {
    for (const int col : {0, shape.key_col(0), shape.value_col(0)}) pointers[id++] = const_cast<bf16*>(data) + col;
  }

  template <std::default_initializable Settings>
  static Settings masked(const AttentionShape& shape) {
    Settings settings;
    settings.set_attn_scale(shape.scale<float>()).set_causal_mask(true);
    if (shape.window > 0 && shape.window < shape.length)
      settings.set_diagonal_band_left_bound(static_cast<int>(shape.window));
    return settings;
  }

  /// `key` tells apart the graphs of one shape.
  template <Callable<Graph&> Describe>
  void execute(const AttentionShape& shape, CudnnGraphs::Key key, const Describe& describe, Pointers& pointers) const {
    key.second.insert(key.second.end(),
                      {shape.rows, shape.length, shape.heads, shape.kv_heads, shape.head_dim, shape.window});
    graphs_.execute<bf16>(call_, key, describe, pointers, {{CudnnGraphs::Heuristic::A}});
  }

  CudnnGraphs& graphs_;
  Vendor::Call call_;
};

}  // namespace laminate::detail::gpu
