#pragma once
/// Describes a convolution, or one of its gradients, to cuDNN.

#include <laminate/cuda/cudnn/graphs.hpp>

namespace laminate::detail::gpu {

template <Floating T>
class CudnnConvolution {
public:
  explicit CudnnConvolution(const Convolution<T>& problem)
      : problem_(problem),
        x_(problem.form == Form::abt  ? problem.operands.a
           : problem.form == Form::ab ? View<const T>(problem.out)
                                      : problem.operands.b),
        y_(problem.form == Form::abt ? View<const T>(problem.out) : problem.operands.a),
        filter_(problem.form == Form::atb ? View<const T>(problem.out) : problem.operands.b) {}

  void run(CudnnGraphs& graphs, const Vendor::Call& call, Vendor::Options options) const {
    using Note = CudnnGraphs::Note;
    using Heuristic = CudnnGraphs::Heuristic;
    // B takes longer to choose than A does, and chooses a little better.
    CudnnGraphs::Choice choice{{Heuristic::B, Heuristic::FALLBACK}, {Note::DOWN_CONVERT_INPUTS}};
    if (options.deterministic) choice.unwanted.push_back(Note::NONDETERMINISTIC);
    if (std::same_as<T, float> && !options.tf32) choice.unwanted.push_back(Note::TENSOR_CORE);
    CudnnGraphs::Key key{"convolution",
                         {static_cast<Index>(problem_.form), sizeof(T), x_.rows, x_.cols, y_.cols, problem_.groups}};
    for (const WindowAxis& axis : {problem_.down, problem_.across})
      key.second.insert(key.second.end(), {axis.kernel, axis.stride, axis.padding, axis.in});
    CudnnGraphs::Pointers pointers{
        {Id::x, const_cast<T*>(x_.data)}, {Id::y, const_cast<T*>(y_.data)}, {Id::filter, const_cast<T*>(filter_.data)}};
    try {
      graphs.execute<T>(call, key, [&](CudnnGraphs::Graph& graph) { describe(graph); }, pointers, choice);
    } catch (const Error& error) {
      throw Error(message(error.what(), "; with CudaOptions::cudnn_convolutions = false, it runs as a GEMM"));
    }
  }

private:
  using Tensor = cudnn_frontend::graph::Tensor_attributes;

  struct Id {
    static constexpr int x = 1, y = 2, filter = 3;
  };

  void describe(CudnnGraphs::Graph& graph) const {
    namespace nodes = cudnn_frontend::graph;
    const auto input = [&](int id) {
      Tensor tensor;
      lay_out(tensor, id);
      return graph.tensor(tensor);
    };
    if (problem_.form == Form::abt) {
      const auto y = graph.conv_fprop(input(Id::x), input(Id::filter), window<nodes::Conv_fprop_attributes>());
      lay_out(y->set_output(true), Id::y);
    } else if (problem_.form == Form::ab) {
      const auto dx = graph.conv_dgrad(input(Id::y), input(Id::filter), window<nodes::Conv_dgrad_attributes>());
      lay_out(dx->set_output(true), Id::x);
    } else {
      const auto dw = graph.conv_wgrad(input(Id::y), input(Id::x), window<nodes::Conv_wgrad_attributes>());
      lay_out(dw->set_output(true), Id::filter);
    }
  }

  /// cuDNN names the dimensions in the order NCHW, and finds the groups from the filter's channels.
  void lay_out(Tensor& tensor, int id) const {
    const auto channels_last = [&](Index count, Index channels, Index height, Index width) {
      tensor.set_uid(id)
          .set_dim({count, channels, height, width})
          .set_stride({height * width * channels, 1, width * channels, channels});
    };
    const WindowAxis& down = problem_.down;
    const WindowAxis& across = problem_.across;
    const Index images = x_.rows / down.in / across.in;
    if (id == Id::x) channels_last(images, x_.cols, down.in, across.in);
    if (id == Id::y) channels_last(images, y_.cols, down.out(), across.out());
    if (id == Id::filter) channels_last(y_.cols, x_.cols / problem_.groups, down.kernel, across.kernel);
  }

  template <std::default_initializable Settings>
  Settings window() const {
    Settings settings;
    settings.set_padding({problem_.down.padding, problem_.across.padding})
        .set_stride({problem_.down.stride, problem_.across.stride})
        .set_dilation({1, 1});
    return settings;
  }

  const Convolution<T>& problem_;
  View<const T> x_;
  View<const T> y_;
  View<const T> filter_;
};

}  // namespace laminate::detail::gpu
