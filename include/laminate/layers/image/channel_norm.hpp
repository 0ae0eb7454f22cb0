#pragma once
/// What BatchNorm and GroupNorm share. Both normalise over blocks of x that are a band of rows by a group of channels:
/// all rows by one channel, or one sample's rows by several. Statistics are kept for each band and channel.
///
/// Forward and backward each take a pair of sums over x, in one pass if there is one band, and then form the result. An
/// activation that follows runs in the same passes, and backward finds its argument again from x.

#include <laminate/layers/basic/norm.hpp>
#include <laminate/layers/basic/pointwise.hpp>

namespace laminate::detail {

/// Unless `Banded`, all rows are one band.
template <bool Banded>
struct NormBlocks {
  Index rows;      ///< in a band
  Index channels;  ///< in a group

  LAMINATE_HD Index band_of(Index row) const { return Banded ? static_cast<int>(row) / static_cast<int>(rows) : 0; }

  /// The mean of `value(channel)` over a channel's group.
  template <Callable<Index> OfChannel>
  LAMINATE_HD auto group_mean(Index channel, const OfChannel& value) const {
    decltype(value(0)) total = 0;
    const Index first = channel / channels * channels;
    for (Index own = first; own < first + channels; ++own) total += value(own);
    return total / static_cast<decltype(total)>(channels);
  }

  /// The values of a [bands, channels] tensor that belong to a cell of x.
  template <std::floating_point R, int W>
  LAMINATE_HD Pack<R, W> of_cell(View<const R> values, Cell<W> at) const {
    return load(values, Cell<W>{band_of(at.row), at.col});
  }
};

/// Source: the sum over each band's rows of one of a source's two matrices.
template <Source S>
struct BandSums {
  using Element = typename S::Element;
  S source;
  Index rows;
  bool second;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    Pack<RealOf<Element>, W> sums{};
    for (Index row = at.row * rows; row < (at.row + 1) * rows; ++row) {
      const auto pair = source(Cell<W>{row, at.col});
      sums = plus(sums, second ? pair[1] : pair[0]);
    }
    return sums;
  }
};

/// For `each` over the statistics: a value that is likely to be near the mean of a band's channel. It is the median of
/// three rows, at odd places, so that neither one outlier nor the edges of all samples can take it far away.
template <Floating T>
struct ChoosePivots {
  using R = RealOf<T>;
  Index rows;  ///< in a band
  View<const T> x;
  View<R> pivots;

  LAMINATE_HD void operator()(Index band, Index channel) const {
    const auto at = [&](Index part) { return convert<R>(x(band * rows + rows * part / 1009, channel)); };
    const R a = at(211);
    const R b = at(479);
    pivots(band, channel) = math::max(math::min(a, b), math::min(math::max(a, b), at(839)));
  }
};

/// Source of a pair: d = x − pivot, and d². The variance that follows from their sums is not lost in cancellation.
template <Floating T, bool Banded>
struct Deviations {
  using Element = T;
  NormBlocks<Banded> blocks;
  View<const T> x;
  View<const RealOf<T>> pivots;

  template <int W>
  LAMINATE_HD Few<Pack<RealOf<T>, W>, 2> operator()(Cell<W> at) const {
    const auto values = load(x, at);
    const auto pivot = blocks.of_cell(pivots, at);
    const auto deviations = lanes<W>([&](int i) { return values[i] - pivot[i]; });
    return {{deviations, times(deviations, deviations)}};
  }
};

/// For `each` over the statistics: each block's mean and variance, from the sums of Deviations.
template <std::floating_point R, bool Banded>
struct BlockMoments {
  NormBlocks<Banded> blocks;
  View<const R> pivots, sums, squares;
  View<R> mean, variance;

  LAMINATE_HD void operator()(Index band, Index channel) const {
    const auto rows = static_cast<R>(blocks.rows);
    const auto mean_of = [&](Index own) { return pivots(band, own) + sums(band, own) / rows; };
    const R centre = mean(band, channel) = blocks.group_mean(channel, mean_of);
    variance(band, channel) = blocks.group_mean(channel, [&](Index own) {
      const R shift = sums(band, own) / rows;
      const R offset = mean_of(own) - centre;
      return math::max(squares(band, own) / rows - shift * shift, R{0}) + offset * offset;
    });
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

/// Source: f(x̂ × weight + bias), with x̂ = (x − mean) × scale.
template <Floating T, bool Banded, PointwiseFunction F>
struct Standardised {
  using Element = T;
  using R = RealOf<T>;
  NormBlocks<Banded> blocks;
  View<const T> x;
  View<const R> mean, scale;
  View<const T> weight, bias;  ///< both or neither may be empty
  F function;

  template <int W>
  LAMINATE_HD Pack<R, W> unit(Cell<W> at) const {
    const auto values = load(x, at);
    const auto centre = blocks.of_cell(mean, at);
    return times(lanes<W>([&](int i) { return values[i] - centre[i]; }), blocks.of_cell(scale, at));
  }

  template <int W>
  LAMINATE_HD Pack<R, W> affine(Cell<W> at, const Pack<R, W>& units) const {
    return weight ? plus(times(units, load_vector(weight, at)), load_vector(bias, at)) : units;
  }

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const auto argument = affine(at, unit(at));
    return lanes<W>([&](int i) { return static_cast<R>(function(argument[i])); });
  }

  /// g = dy f′, and x̂.
  template <int W>
  LAMINATE_HD Few<Pack<R, W>, 2> gradient_and_unit(View<const T> dy, Cell<W> at) const {
    const auto gradient = load(dy, at);
    const auto units = unit(at);
    const auto argument = affine(at, units);
    return {{lanes<W>([&](int i) { return gradient[i] * static_cast<R>(function.derivative(argument[i])); }), units}};
  }
};

/// Source of a pair: g and g x̂, whose sums are the gradients of the bias and of the weight.
template <Floating T, bool Banded, PointwiseFunction F>
struct AffineGradients {
  using Element = T;
  Standardised<T, Banded, F> output;
  View<const T> dy;

  template <int W>
  LAMINATE_HD Few<Pack<RealOf<T>, W>, 2> operator()(Cell<W> at) const {
    const auto pair = output.gradient_and_unit(dy, at);
    return {{pair[0], times(pair[0], pair[1])}};
  }
};

/// For `each` over the statistics: each block's means of g × weight and of g x̂ × weight.
template <Floating T, bool Banded>
struct BlockCorrections {
  using R = RealOf<T>;
  NormBlocks<Banded> blocks;
  View<const T> weight;  ///< may be empty
  View<const R> d_bias, d_weight;
  View<R> shift, slope;

  LAMINATE_HD void operator()(Index band, Index channel) const {
    const auto mean = [&](View<const R> sums) {
      const auto weighted = [&](Index own) { return sums(band, own) * (weight ? convert<R>(weight(0, own)) : 1); };
      return blocks.group_mean(channel, weighted) / static_cast<R>(blocks.rows);
    };
    shift(band, channel) = mean(d_bias);
    slope(band, channel) = mean(d_weight);
  }
};

/// Source: dx = scale × (g × weight − shift − x̂ slope). Those two are empty if the statistics did not come from x.
template <Floating T, bool Banded, PointwiseFunction F>
struct StandardisedGradient {
  using Element = T;
  using R = RealOf<T>;
  Standardised<T, Banded, F> output;
  View<const T> dy;
  View<const R> shift, slope;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto pair = output.gradient_and_unit(dy, at);
    auto g = scaled_by(output.weight, at, pair[0]);
    if (shift) {
      const auto along = plus(output.blocks.of_cell(shift, at), times(pair[1], output.blocks.of_cell(slope, at)));
      g = lanes<W>([&](int i) { return g[i] - along[i]; });
    }
    return times(g, output.blocks.of_cell(output.scale, at));
  }
};

struct NoActivation {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x;
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R /*x*/) const {
    return 1;
  }
};

/// A norm that derives from this has `statistics(ctx, x)`, which returns a Saved.
template <Index Width, bool Banded>
class ChannelNorm : public LayerBase<Width, Width> {
public:
  Parameter weight;
  Parameter bias;

  template <Floating T>
  struct Saved {
    NormBlocks<Banded> blocks;
    Tensor<T> x;
    Tensor<RealOf<T>> mean;
    Tensor<RealOf<T>> scale;  ///< until `normalise`, the variance
    bool measured;            ///< those two come from x
  };

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", weight);
    visitor.add("bias", bias);
  }

  template <LayerContext C, PointwiseFunction F = NoActivation>
  auto normalise(C& ctx, Saved<typename C::Element> saved, const F& function = {}) const {
    using R = typename C::Real;
    ctx.each("norm scales", saved.scale.rows(), saved.scale.cols(),
             InvertDeviation<R>{saved.scale.view(), static_cast<R>(eps_)});
    auto y = ctx.tensor(saved.x.rows(), saved.x.cols());
    ctx.map(std::same_as<F, NoActivation> ? "norm" : "norm + activation", y.rows(), y.cols(),
            output(ctx, saved, function), Store(y.view()));
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    return backward_through(ctx, saved, dy, NoActivation{});
  }

  template <LayerContext C, PointwiseFunction F>
  TensorOf<C> backward_through(C& ctx, const Saved<typename C::Element>& saved, const TensorOf<C>& dy,
                               const F& function) const {
    using T = typename C::Element;
    using Sums = Tensor<typename C::Real>;
    const auto source = output(ctx, saved, function);
    const bool corrects = saved.measured && ctx.wants_input_gradient();
    Sums d_bias;
    Sums d_weight;
    if (corrects || ctx.learns(bias) || ctx.learns(weight))
      std::tie(d_bias, d_weight) = band_sums(ctx, saved, AffineGradients<T, Banded, F>{source, dy});
    Tensor<T> dx;
    if (ctx.wants_input_gradient()) {
      const auto shift = corrects ? block_tensor(ctx, saved) : Sums{};
      const auto slope = corrects ? block_tensor(ctx, saved) : Sums{};
      if (corrects) {
        ctx.each(
            "norm means", shift.rows(), shift.cols(),
            BlockCorrections<T, Banded>{saved.blocks, source.weight, d_bias, d_weight, shift.view(), slope.view()});
      }
      dx = ctx.overwrite(dy);
      ctx.map("norm gradient", dx.rows(), dx.cols(), StandardisedGradient<T, Banded, F>{source, dy, shift, slope},
              Store(dx.view()));
    }
    const auto learn = [&](const Parameter& parameter, const Sums& sums) {
      if (!ctx.learns(parameter)) return;
      Banded ? ctx.sink().add_column_sums(parameter, sums) : ctx.sink().add_dense(parameter, sums);
    };
    learn(weight, d_weight);
    learn(bias, d_bias);
    return dx;
  }

protected:
  ChannelNorm(Index width, double eps, bool affine) : LayerBase<Width, Width>(width, width), eps_(eps) {
    require_non_negative("a norm's eps", eps);
    if (!affine) return;
    weight = Parameter::vector(width, Init::constant(1));
    bias = Parameter::vector(width, Init::constant(0));
  }

  template <LayerContext C>
  static auto measure(C& ctx, NormBlocks<Banded> blocks, TensorOf<C> x) {
    using T = typename C::Element;
    Saved<T> saved{blocks, std::move(x), {}, {}, true};
    saved.mean = block_tensor(ctx, saved);
    saved.scale = block_tensor(ctx, saved);
    const auto pivots = block_tensor(ctx, saved);
    ctx.each("norm pivots", pivots.rows(), pivots.cols(), ChoosePivots<T>{blocks.rows, saved.x, pivots.view()});
    const auto [sums, squares] = band_sums(ctx, saved, Deviations<T, Banded>{blocks, saved.x, pivots});
    ctx.each("norm means", sums.rows(), sums.cols(),
             BlockMoments<RealOf<T>, Banded>{blocks, pivots, sums, squares, saved.mean.view(), saved.scale.view()});
    return saved;
  }

private:
  template <LayerContext C, PointwiseFunction F>
  Standardised<typename C::Element, Banded, F> output(C& ctx, const Saved<typename C::Element>& saved,
                                                      const F& function) const {
    return {saved.blocks, saved.x, saved.mean, saved.scale, ctx.weight(weight), ctx.weight(bias), function};
  }

  /// A fresh tensor of [bands, channels].
  template <LayerContext C>
  static Tensor<typename C::Real> block_tensor(C& ctx, const Saved<typename C::Element>& saved) {
    return ctx.template allocate<typename C::Real>(saved.x.rows() / saved.blocks.rows, saved.x.cols());
  }

  template <LayerContext C, Source S>
  static auto band_sums(C& ctx, const Saved<typename C::Element>& saved, const S& source) {
    if constexpr (Banded) {
      if (saved.blocks.rows < saved.x.rows()) {
        const auto of = [&](bool second) {
          auto sums = block_tensor(ctx, saved);
          ctx.map("norm sums", sums.rows(), sums.cols(), BandSums<S>{source, saved.blocks.rows, second},
                  Store(sums.view()));
          return sums;
        };
        return std::pair{of(false), of(true)};
      }
    }
    return ctx.paired_column_sums("norm sums", saved.x.rows(), saved.x.cols(), source);
  }

  double eps_;
};

/// The Fusion of a ChannelNorm and an activation.
template <Layer Norm, PointwiseFunction F>
struct ActivatedNorm : LayerBase<Norm::static_in, Norm::static_out> {
  static constexpr bool enabled = true;
  const Norm& norm;
  const Pointwise<F>& activation;

  ActivatedNorm(const Norm& first, const Pointwise<F>& second)
      : LayerBase<Norm::static_in, Norm::static_out>(first), norm(first), activation(second) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return norm.normalise(ctx, norm.statistics(ctx, std::move(x)), activation.function);
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, typename Norm::template Saved<typename C::Element> saved, TensorOf<C> dy) const {
    return norm.backward_through(ctx, saved, dy, activation.function);
  }
};

}  // namespace laminate::detail
