#pragma once
/// What BatchNorm and GroupNorm share. Both normalise over blocks of x that are a band of rows by a group of channels:
/// all rows by one channel, or one sample's rows by several. Statistics are kept for each band and channel.

#include <laminate/layers/basic/norm.hpp>
#include <laminate/optim/norm.hpp>

namespace laminate::detail {

struct NormBlocks {
  Index rows;      ///< in a band
  Index channels;  ///< in a group

  /// The mean over a block, from sums over the rows of each of its channels. Each is scaled by `weight`, if there is
  /// one.
  template <std::floating_point R, Floating T = R>
  LAMINATE_HD R mean(View<const R> sums, Index band, Index channel, View<const T> weight = {}) const {
    R total = 0;
    const Index first = channel / channels * channels;
    for (Index own = first; own < first + channels; ++own)
      total += sums(band, own) * (weight ? convert<R>(weight(0, own)) : 1);
    return total / static_cast<R>(rows * channels);
  }

  /// The values of a [bands, channels] tensor that belong to a cell of x.
  template <std::floating_point R, int W>
  LAMINATE_HD Pack<R, W> of_cell(View<const R> values, Cell<W> at) const {
    return load(values, Cell<W>{static_cast<int>(at.row) / static_cast<int>(rows), at.col});
  }
};

/// Source: the sum of another source over each band's rows.
template <Source S>
struct BandSums {
  using Element = typename S::Element;
  S source;
  Index rows;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    Pack<RealOf<Element>, W> sums{};
    for (Index row = at.row * rows; row < (at.row + 1) * rows; ++row) sums = plus(sums, source(Cell<W>{row, at.col}));
    return sums;
  }
};

/// Source: x̂ = (x − mean) × scale, or without a scale just the difference.
template <Floating T>
struct Standardised {
  using Element = T;
  using R = RealOf<T>;
  NormBlocks blocks;
  View<const T> x;
  View<const R> mean;
  View<const R> scale{};

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const auto values = load(x, at);
    const auto centre = blocks.of_cell(mean, at);
    const auto centred = lanes<W>([&](int i) { return values[i] - centre[i]; });
    return scale ? times(centred, blocks.of_cell(scale, at)) : centred;
  }
};

/// Source: x̂ times the norm's weight, if it has one.
template <Floating T>
struct StandardisedTimesWeight {
  using Element = T;
  Standardised<T> unit;
  View<const T> weight;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return scaled_by(weight, at, unit(at));
  }
};

/// Source: x̂ dy.
template <Floating T>
struct StandardisedTimesGradient {
  using Element = T;
  Standardised<T> unit;
  View<const T> dy;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return times(unit(at), load(dy, at));
  }
};

/// For `each` over the statistics: each block's mean of what was summed.
template <Floating T>
struct BlockMeans {
  using R = RealOf<T>;
  NormBlocks blocks;
  View<const R> sums;
  View<const T> weight;  ///< may be empty
  View<R> means;

  LAMINATE_HD void operator()(Index band, Index channel) const {
    means(band, channel) = blocks.mean(sums, band, channel, weight);
  }
};

/// For `each` over the statistics: replaces each variance by its scale.
template <std::floating_point R>
struct InvertDeviation {
  View<R> values;
  R eps;

  LAMINATE_HD void operator()(Index band, Index channel) const {
    values(band, channel) = 1 / std::sqrt(values(band, channel) + eps);
  }
};

/// Source: with g = dy × weight, dx = scale × (g − shift − x̂ slope). Those two are the block's means of g and of g x̂,
/// and empty if the statistics did not come from x.
template <Floating T>
struct StandardisedGradient {
  using Element = T;
  using R = RealOf<T>;
  Standardised<T> unit;
  View<const T> weight;
  View<const T> dy;
  View<const R> shift;
  View<const R> slope;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    auto g = scaled_by(weight, at, load(dy, at));
    if (shift) {
      const auto along = plus(unit.blocks.of_cell(shift, at), times(unit(at), unit.blocks.of_cell(slope, at)));
      g = lanes<W>([&](int i) { return g[i] - along[i]; });
    }
    return times(g, unit.blocks.of_cell(unit.scale, at));
  }
};

template <Index Width>
class ChannelNorm : public LayerBase<Width, Width> {
public:
  Parameter weight;
  Parameter bias;

  template <Floating T>
  struct Saved {
    NormBlocks blocks;
    Tensor<T> x;
    Tensor<RealOf<T>> mean;
    Tensor<RealOf<T>> scale;  ///< until `normalise`, the variance
    bool measured;            ///< those two come from x

    Standardised<T> unit() const { return {blocks, x, mean, scale}; }
  };

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", weight);
    visitor.add("bias", bias);
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const bool corrects = saved.measured && ctx.wants_input_gradient();
    Tensor<R> d_bias = corrects || ctx.learns(bias) ? band_sums(ctx, saved, Read<T>{dy}) : Tensor<R>{};
    Tensor<R> d_weight = corrects || ctx.learns(weight)
                             ? band_sums(ctx, saved, StandardisedTimesGradient<T>{saved.unit(), dy})
                             : Tensor<R>{};
    Tensor<T> dx;
    if (ctx.wants_input_gradient()) {
      const auto shift = corrects ? block_means(ctx, saved.blocks, d_bias, ctx.weight(weight)) : Tensor<R>{};
      const auto slope = corrects ? block_means(ctx, saved.blocks, d_weight, ctx.weight(weight)) : Tensor<R>{};
      dx = ctx.overwrite(dy);
      ctx.map("norm gradient", dx.rows(), dx.cols(),
              StandardisedGradient<T>{saved.unit(), ctx.weight(weight), dy, shift, slope}, Store(dx.view()));
    }
    if (ctx.learns(weight)) ctx.sink().add_column_sums(weight, d_weight);
    if (ctx.learns(bias)) ctx.sink().add_column_sums(bias, d_bias);
    return dx;
  }

protected:
  ChannelNorm(Index width, double eps, bool affine) : LayerBase<Width, Width>(width, width), eps_(eps) {
    require_non_negative("a norm's eps", eps);
    if (!affine) return;
    weight = Parameter::vector(width, Init::constant(1));
    bias = Parameter::vector(width, Init::constant(0));
  }

  /// Each block's mean, and in a second pass its variance, which is then free of cancellation.
  template <LayerContext C>
  static auto measure(C& ctx, NormBlocks blocks, TensorOf<C> x) {
    using T = typename C::Element;
    Saved<T> saved{blocks, std::move(x), {}, {}, true};
    saved.mean = block_means(ctx, blocks, band_sums(ctx, saved, Read<T>{saved.x}), {});
    saved.scale = block_means(ctx, blocks, band_sums(ctx, saved, Squares<Standardised<T>>{saved.unit()}), {});
    return saved;
  }

  template <LayerContext C>
  auto normalise(C& ctx, Saved<typename C::Element> saved) const {
    using T = typename C::Element;
    using R = typename C::Real;
    ctx.each("norm scales", saved.scale.rows(), saved.scale.cols(),
             InvertDeviation<R>{saved.scale.view(), static_cast<R>(eps_)});
    auto y = ctx.tensor(saved.x.rows(), saved.x.cols());
    ctx.map("norm", y.rows(), y.cols(), StandardisedTimesWeight<T>{saved.unit(), ctx.weight(weight)},
            AddBias<Store<T>>{ctx.weight(bias), Store(y.view())});
    return Forward{std::move(y), std::move(saved)};
  }

private:
  template <LayerContext C, Source S>
  static Tensor<typename C::Real> band_sums(C& ctx, const Saved<typename C::Element>& saved, const S& source) {
    const Index bands = saved.x.rows() / saved.blocks.rows;
    if (bands == 1) return ctx.column_sums("norm sums", saved.x.rows(), saved.x.cols(), source);
    auto sums = ctx.template allocate<typename C::Real>(bands, saved.x.cols());
    ctx.map("norm sums", bands, sums.cols(), BandSums<S>{source, saved.blocks.rows}, Store(sums.view()));
    return sums;
  }

  template <LayerContext C>
  static Tensor<typename C::Real> block_means(C& ctx, NormBlocks blocks, const Tensor<typename C::Real>& sums,
                                              View<const typename C::Element> factors) {
    auto means = ctx.template allocate<typename C::Real>(sums.rows(), sums.cols());
    ctx.each("norm means", sums.rows(), sums.cols(),
             BlockMeans<typename C::Element>{blocks, sums, factors, means.view()});
    return means;
  }

  double eps_;
};

}  // namespace laminate::detail
