#pragma once

#include <laminate/layers/basic/projection.hpp>
#include <laminate/layers/image/convolver.hpp>

namespace laminate {

/// A convolution over images: by cuDNN where that is linked and suits it, or else as a GEMM over patches. Its weight is
/// PyTorch's [Out, In / groups, height, width], which `get` and `set` see as a matrix of Out rows. Saves x.
template <Index In = dynamic, Index Out = dynamic>
class Conv2d : public LayerBase<In, Out> {
public:
  struct Options {
    Index in = In;
    Index out = Out;
    Size2d kernel = 3;
    Size2d stride = 1;
    Size2d padding = 0;  ///< of zeros, on each side
    Index groups = 1;
    bool bias = true;
    std::optional<Init> init{};  ///< of the weight; by default, PyTorch's
  };

  Conv2d() : Conv2d(Options{}) {}

  explicit Conv2d(const Options& options)
      : LayerBase<In, Out>(options.in, options.out),
        window_(options.kernel, options.stride, options.padding),
        groups_(checked_groups(options)),
        projection_(options.in / groups_ * window_.taps(), options.out, options.bias, options.init) {
    const std::vector<Index> shape{options.out, options.in / groups_, options.kernel.height, options.kernel.width};
    projection_.weight = Parameter::tensor(shape, projection_.weight.init());
  }

  void parameters(ParameterVisitor& visitor) { projection_.parameters(visitor); }

  template <Floating T>
  struct Saved {
    Tensor<T> x;
    Index rows;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const Index rows = x.rows();
    const auto window = window_.over(ctx, rows, "Conv2d");
    if constexpr (C::has_fp8) ctx.refuse_fp8(projection_.weight, "convolutions have no FP8 kernel");
    auto y = convolver(ctx, window).forward(x, ctx.weight(projection_.weight), ctx.weight(projection_.bias));
    y.set_grid(window.output());
    return Forward{std::move(y), Saved<typename C::Element>{projection_.keep(ctx, std::move(x)), rows}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    const auto products = convolver(ctx, window_.over(ctx, saved.rows, "Conv2d"));
    dy = products.packed(std::move(dy));
    auto dx = ctx.wants_input_gradient() ? products.input_gradient(dy, ctx.weight(projection_.weight)) : TensorOf<C>{};
    if (projection_.bias) ctx.sink().add_column_sums(projection_.bias, dy);
    if (saved.x) ctx.sink().add_dense(projection_.weight, products.weight_gradient(dy, saved.x));
    return dx;
  }

private:
  static Index checked_groups(const Options& options) {
    require(options.groups > 0 && options.in % options.groups == 0 && options.out % options.groups == 0, options.groups,
            " groups do not divide both ", options.in, " and ", options.out, " channels");
    return options.groups;
  }

  template <LayerContext C>
  detail::Convolver<C> convolver(C& ctx, const detail::SlidingWindow& window) const {
    return {ctx, window, this->in(), this->out(), groups_};
  }

  detail::SlidingWindow window_;
  Index groups_;
  Projection projection_;
};

/// Cuts images into squares, and projects each to one token: a Conv2d whose stride is its kernel.
template <Index Channels = dynamic, Index Width = dynamic>
class Patches : public Conv2d<Channels, Width> {
public:
  struct Options {
    Index channels = Channels;
    Index width = Width;
    Size2d size = 16;
    bool bias = true;
    std::optional<Init> init{};
  };

  Patches() : Patches(Options{}) {}

  explicit Patches(const Options& options)
      : Conv2d<Channels, Width>(
            {options.channels, options.width, options.size, options.size, 0, 1, options.bias, options.init}),
        size_(options.size) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const SampleGrid grid = detail::image_grid(ctx, x.rows(), "Patches");
    require(grid.height % size_.height == 0 && grid.width % size_.width == 0, "patches of ", size_.height, " × ",
            size_.width, " do not divide images of ", grid.height, " × ", grid.width);
    return Conv2d<Channels, Width>::forward(ctx, std::move(x));
  }

private:
  Size2d size_;
};

}  // namespace laminate
