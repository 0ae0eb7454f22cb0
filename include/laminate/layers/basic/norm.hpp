#pragma once

#include <laminate/core/team.hpp>
#include <laminate/layers/context.hpp>

namespace laminate {

namespace detail {

/// x̂ = (x − mean) × scale, with each row's statistics. Unless Centred, the mean is 0.
template <Floating T, bool Centred>
struct Normalised {
  using R = RealOf<T>;
  View<const T> x;
  View<R> statistics;  ///< [2, rows]: the scales, then the means

  template <int W>
  LAMINATE_HD static Pack<R, W> of(const Pack<R, W>& values, R mean, R scale) {
    return lanes<W>([&](int i) { return (Centred ? values[i] - mean : values[i]) * scale; });
  }

  template <int W>
  LAMINATE_HD Pack<R, W> with(Cell<W> at, R mean, R scale) const {
    return of(load(x, at), mean, scale);
  }
};

/// `values` times a norm's weights, or if Offset times 1 + its weights.
template <bool Offset, std::floating_point R, int W>
LAMINATE_HD Pack<R, W> times_weights(const Pack<R, W>& values, const Pack<R, W>& weights) {
  if constexpr (Offset) return lanes<W>([&](int i) { return values[i] * (1 + weights[i]); });
  return times(values, weights);
}

/// The same, if the norm has a weight.
template <bool Offset = false, Floating T, int W>
LAMINATE_HD Pack<RealOf<T>, W> scaled_by(const View<const T>& weight, Cell<W> at, const Pack<RealOf<T>, W>& values) {
  if (!weight) return values;
  const auto factors = load_vector(weight, at);
  return times_weights<Offset>(values, factors);
}

/// Source: a norm's output, from the statistics that it has saved.
template <Floating T, bool Centred, bool Offset>
struct NormOutput {
  using Element = T;
  Normalised<T, Centred> input;
  View<const T> weight;
  View<const T> bias;

  template <int W>
  LAMINATE_HD Pack<RealOf<T>, W> operator()(Cell<W> at) const {
    const auto unit = input.with(at, Centred ? input.statistics(1, at.row) : 0, input.statistics(0, at.row));
    const auto scaled = scaled_by<Offset>(weight, at, unit);
    return bias ? plus(scaled, load_vector(bias, at)) : scaled;
  }
};

template <Floating T, bool Centred, bool Offset = false>
struct NormRows {
  using Element = T;
  using R = RealOf<T>;
  Normalised<T, Centred> input;
  View<const T> weight;
  AddBias<Store<T>> output;  ///< if its view is empty, only the statistics are written
  R eps;
  View<const T> addend;  ///< to the output, unless it is empty

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    using At = Cell<Group::width>;
    const R mean = Centred ? team.mean(Read<T>{input.x}) : 0;
    const R variance = team.mean([&](At at) {
      const auto centred = input.with(at, mean, 1);
      return times(centred, centred);
    });
    const R scale = 1 / std::sqrt(variance + eps);
    if (team.leads()) {
      input.statistics(0, team.row()) = scale;
      input.statistics(1, team.row()) = mean;
    }
    if (!output.next.out) return;
    team.each([&](At at) {
      const auto values = scaled_by<Offset>(weight, at, input.with(at, mean, scale));
      output.finish(at, addend ? plus(values, load(addend, at)) : values, Nothing{});
    });
  }
};

/// With g = dy × weight: dx = scale × (g − mean(g) − x̂ mean(g x̂)), without mean(g) unless Centred.
/// It tallies dy x̂.
template <Floating T, bool Centred, bool Offset = false>
struct NormGradientRows {
  using Element = T;
  using R = RealOf<T>;
  Normalised<T, Centred> input;
  View<const T> weight;
  View<const T> dy;
  View<T> dx;               ///< may be empty
  View<const T> addend;     ///< to dx, unless it is empty
  AddBias<Store<T>> again;  ///< receives the norm's output once more, unless its view is empty

  template <int W>
  struct Inputs {
    Stored<T, W> x, dy, weight, addend;
  };

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team, const Tally<R>& weight_gradient = {}) const {
    constexpr int width = Group::width;
    using At = Cell<width>;
    using Values = Pack<R, width>;
    const R scale = input.statistics(0, team.row());
    const R mean = Centred ? input.statistics(1, team.row()) : 0;
    const auto cells = team.hold([&](At at) {
      return Inputs<width>{load_stored(input.x, at), load_stored(dy, at),
                           weight ? load_stored(weight, At{0, at.col}) : Stored<T, width>{},
                           addend ? load_stored(addend, at) : Stored<T, width>{}};
    });
    const auto weighted = [&](const Values& values, const Inputs<width>& cell) {
      return weight ? times_weights<Offset>(values, widen(cell.weight)) : values;
    };
    const auto g_of = [&](const Inputs<width>& cell) { return weighted(widen(cell.dy), cell); };
    const auto unit_of = [&](const Inputs<width>& cell) { return input.of(widen(cell.x), mean, scale); };
    const R shift = Centred ? cells.mean(g_of) : 0;
    const R slope = cells.mean([&](const Inputs<width>& cell) { return times(g_of(cell), unit_of(cell)); });
    cells.each([&](At at, const Inputs<width>& cell) {
      const Values g = g_of(cell);
      const Values unit = unit_of(cell);
      const Values other = widen(cell.addend);
      if (dx) store(dx, at, lanes<width>([&](int i) { return other[i] + scale * (g[i] - shift - unit[i] * slope); }));
      if (again.next.out) again.finish(at, weighted(unit, cell), Nothing{});
      weight_gradient.add(at, times(widen(cell.dy), unit));
    });
  }
};

}  // namespace detail

/// LayerNorm, RmsNorm and OffsetRmsNorm. Saves x and two values a row.
template <Index Width, bool Centred, bool Offset = false>
struct Norm : LayerBase<Width, Width> {
  struct Options {
    Index width = Width;
    double eps = 1e-5;
    bool weight = true;
    bool bias = Centred;
  };

  template <Floating T>
  struct Saved {
    Tensor<T> x;
    Tensor<RealOf<T>> statistics;
  };

  Parameter weight;
  Parameter bias;
  double eps;

  Norm() : Norm(Options{}) {}

  explicit Norm(const Options& options) : LayerBase<Width, Width>(options.width, options.width), eps(options.eps) {
    require(eps >= 0 && eps < 1e30, "a norm's eps must be a finite number that is not negative, but is ", eps);
    if (options.weight) weight = Parameter::vector(options.width, Init::constant(Offset ? 0 : 1));
    if (options.bias) bias = Parameter::vector(options.width, Init::constant(0));
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", weight);
    visitor.add("bias", bias);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, const Ending<C>& ending = {}) const {
    if (ending.addend) detail::require_addable(x, ending.addend);
    return normalise(ctx, std::move(x), ending.wanted, ending.addend);
  }

  /// `forward`, which unless it `wants_output` only finds the statistics.
  template <LayerContext C>
  auto normalise(C& ctx, TensorOf<C> x, bool wants_output, const TensorOf<C>& addend = {}) const {
    using T = typename C::Element;
    auto statistics = ctx.template allocate<RealOf<T>>(2, x.rows());
    auto y = wants_output ? ctx.tensor(x.rows(), x.cols()) : Tensor<T>{};
    ctx.rows(wants_output ? "norm" : "norm statistics", x.rows(), x.cols(),
             detail::NormRows<T, Centred, Offset>{{x, statistics.view()},
                                                  ctx.weight(weight),
                                                  {ctx.weight(bias), Store(y.view())},
                                                  static_cast<RealOf<T>>(eps),
                                                  addend});
    return Forward{std::move(y), Saved<T>{std::move(x), std::move(statistics)}};
  }

  /// y, for a linear map that runs in FP8.
  template <LayerContext C>
  detail::Fp8Operand output_in_fp8(C& ctx, const Saved<bf16>& saved, detail::Fp8Layouts layouts) const {
    const detail::NormOutput<bf16, Centred, Offset> output{
        {saved.x, saved.statistics.view()}, ctx.weight(weight), ctx.weight(bias)};
    return ctx.cast("norm + cast to fp8", saved.x.rows(), saved.x.cols(), output, layouts);
  }

  /// The pass that forms dx also writes y to `again`, unless that is empty.
  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy, const TensorOf<C>& addend = {},
                       View<typename C::Element> again = {}) const {
    using T = typename C::Element;
    auto dx = ctx.wants_input_gradient() ? ctx.tensor(dy.rows(), dy.cols()) : Tensor<T>{};
    const detail::NormGradientRows<T, Centred, Offset> gradient{
        {saved.x, saved.statistics.view()}, ctx.weight(weight), dy, dx.view(), addend,
        {ctx.weight(bias), Store(again)}};
    if (ctx.learns(weight)) {
      ctx.sink().add_dense(weight, ctx.tallied_rows("norm gradient", dy.rows(), dy.cols(), gradient));
    } else if (dx || again) {
      ctx.rows("norm gradient", dy.rows(), dy.cols(), gradient);
    }
    if (bias) ctx.sink().add_column_sums(bias, dy);
    return dx;
  }
};

/// y = weight × (x − mean x) / √(var x + eps) + bias, over each row.
template <Index Width = dynamic>
using LayerNorm = Norm<Width, true>;

/// y = weight × x / √(mean x² + eps), over each row.
template <Index Width = dynamic>
using RmsNorm = Norm<Width, false>;

/// y = (1 + weight) × x / √(mean x² + eps), as in Gemma. The weight starts at 0, and decays towards that.
template <Index Width = dynamic>
using OffsetRmsNorm = Norm<Width, false, true>;

}  // namespace laminate
