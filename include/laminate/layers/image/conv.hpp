#pragma once

#include <laminate/layers/basic/projection.hpp>
#include <laminate/layers/image/window.hpp>

namespace laminate {

namespace detail {

/// For `each` over the output's pixels and the input's channels: im2col. A patch is laid out as a row of the weight is,
/// channel by channel.
template <Floating T>
struct GatherPatches {
  SlidingWindow window;
  View<const T> x;
  View<T> patches;

  LAMINATE_HD void operator()(Index row, Index channel) const {
    T* to = &patches(row, channel * window.taps());
    window.for_each_input(
        row, [&](int tap, Index from) { to[tap] = from < 0 ? convert<T>(RealOf<T>{0}) : x(from, channel); });
  }
};

/// For `each` over dx: col2im.
template <Floating T>
struct SumPatches {
  SlidingWindow window;
  View<const T> patches;
  View<T> dx;

  LAMINATE_HD void operator()(Index row, Index channel) const {
    RealOf<T> sum = 0;
    window.for_each_output(
        row, [&](int tap, Index from) { sum += convert<RealOf<T>>(patches(from, channel * window.taps() + tap)); });
    dx(row, channel) = convert<T>(sum);
  }
};

}  // namespace detail

/// A convolution over images, as a GEMM over their patches. Its weight is PyTorch's [Out, In / groups, height, width],
/// which `get` and `set` see as a matrix of Out rows. Saves x, and forms the patches again in backward.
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
    const auto patches = patches_of(ctx, window, x);
    auto y = groups_ == 1 ? projection_.project(ctx, patches) : project_groups(ctx, patches);
    y.set_grid(window.output());
    return Forward{std::move(y), Saved<typename C::Element>{projection_.keep(ctx, std::move(x)), rows}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    const auto window = window_.over(ctx, saved.rows, "Conv2d");
    auto dx = ctx.wants_input_gradient() ? input_gradient(ctx, window, dy) : TensorOf<C>{};
    auto patches = saved.x ? patches_of(ctx, window, saved.x) : TensorOf<C>{};
    saved.x = {};
    if (groups_ == 1) {
      projection_.learn(ctx, std::move(patches), std::move(dy));
    } else {
      learn_groups(ctx, patches, dy);
    }
    return dx;
  }

private:
  static Index checked_groups(const Options& options) {
    require(options.groups > 0 && options.in % options.groups == 0 && options.out % options.groups == 0, options.groups,
            " groups do not divide both ", options.in, " and ", options.out, " channels");
    return options.groups;
  }

  template <LayerContext C>
  TensorOf<C> patches_of(C& ctx, const detail::SlidingWindow& window, const TensorOf<C>& x) const {
    if (window.is_identity()) return x;
    auto patches = ctx.tensor(window.output_rows(), x.cols() * window.taps());
    ctx.each("patches", patches.rows(), x.cols(),
             detail::GatherPatches<typename C::Element>{window, x, patches.view()});
    return patches;
  }

  template <LayerContext C>
  TensorOf<C> input_gradient(C& ctx, const detail::SlidingWindow& window, const TensorOf<C>& dy) const {
    using T = typename C::Element;
    auto patches =
        groups_ == 1 ? projection_.input_gradient(ctx, dy) : ctx.tensor(dy.rows(), this->in() * window.taps());
    if (groups_ > 1) {
      ctx.block_product("input gradient",
                        detail::BlockGemm<Form::ab, T>{{dy, ctx.weight(projection_.weight)}, patches.view(), groups_});
    }
    if (window.is_identity()) return patches;
    auto dx = ctx.tensor(window.input_rows(), this->in());
    ctx.each("patches gradient", dx.rows(), dx.cols(), detail::SumPatches<T>{window, patches, dx.view()});
    return dx;
  }

  template <LayerContext C>
  TensorOf<C> project_groups(C& ctx, const TensorOf<C>& patches) const {
    using T = typename C::Element;
    auto y = ctx.tensor(patches.rows(), this->out());
    ctx.block_product("linear",
                      detail::BlockGemm<Form::abt, T>{{patches, ctx.weight(projection_.weight)}, y.view(), groups_});
    if (projection_.bias)
      ctx.map("bias", y.rows(), y.cols(), Read<T>{y}, AddBias<Store<T>>{ctx.weight(projection_.bias), Store(y.view())});
    return y;
  }

  template <LayerContext C>
  void learn_groups(C& ctx, const TensorOf<C>& patches, const TensorOf<C>& dy) const {
    if (projection_.bias) ctx.sink().add_column_sums(projection_.bias, dy);
    if (!patches) return;
    auto gradient = ctx.template allocate<typename C::Real>(this->out(), projection_.weight.cols());
    ctx.block_product("weight gradient",
                      detail::BlockGemm<Form::atb, typename C::Element>{{dy, patches}, gradient.view(), groups_});
    ctx.sink().add_dense(projection_.weight, std::move(gradient));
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
