#pragma once
/// Muon's direction for one parameter. The momentum is the epilogue of the gradient's GEMM. Each named weight X in the
/// result is scaled to a norm of 1, and then five times, in the model's compute type:
///
///   A = X Xᵀ     B = b A + c A A     X = a X + B X
///
/// A tall X takes A = Xᵀ X and X B instead, so that A is the smaller square and nothing is transposed.

#include <algorithm>
#include <laminate/core/math.hpp>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/muon_rule.hpp>
#include <laminate/optim/norm.hpp>
#include <laminate/optim/rule_set.hpp>
#include <laminate/optim/update.hpp>
#include <laminate/params/table.hpp>

namespace laminate::detail {

/// Epilogue: moves the momentum towards the gradient, and stores what is to be orthogonalised.
template <Floating T, Floating Moment>
struct MuonMomentum {
  using Element = T;
  using R = RealOf<T>;
  View<Moment> momentum;
  View<T> out;
  const WeightStep<Muon>* source;
  std::uint32_t key;
  WeightStep<Muon> step{};

  LAMINATE_HD bool begin() {
    step = *source;
    return !step.skip;
  }

  template <int W>
  LAMINATE_HD Stored<Moment, W> fetch(Cell<W> at) const {
    return load_stored(momentum, at);
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& gradient, const Stored<Moment, W>& fetched) const {
    const R rate = step.update.mean_rate;
    const auto towards_gradient = [&](const Pack<R, W>& from) {
      return lanes<W>([&](int i) { return from[i] + rate * (step.gradient_scale * gradient[i] - from[i]); });
    };
    const auto mean = towards_gradient(widen(fetched));
    const RoundingNoise noise(step.noise_key ^ key, at.row);
    store_stored(momentum, at, narrow_stochastically<Moment>(mean, [&](int lane) { return noise(at.col + lane); }));
    store(out, at, step.update.nesterov ? towards_gradient(mean) : mean);
  }
};

/// Source: a matrix over its Frobenius norm.
template <Floating T>
struct OverNorm {
  using Element = T;
  View<const T> in;
  const double* squared_norm;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    using R = RealOf<T>;
    const R scale = 1 / math::max(std::sqrt(static_cast<R>(*squared_norm)), static_cast<R>(1e-7));
    const auto values = load(in, at);
    return lanes<W>([&](int i) { return scale * values[i]; });
  }
};

/// Epilogue: out = of_product × values + of_addend × addend.
template <Floating T>
struct Blend : EpilogueBase<T> {
  using R = RealOf<T>;
  View<T> out;
  View<const T> addend;
  R of_product, of_addend;

  template <int W>
  LAMINATE_HD Stored<T, W> fetch(Cell<W> at) const {
    return load_stored(addend, at);
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& values, const Stored<T, W>& fetched) const {
    const auto other = widen(fetched);
    store(out, at, lanes<W>([&](int i) { return of_product * values[i] + of_addend * other[i]; }));
  }
};

/// Source: the orthogonal matrix, scaled for its shape. The update will apply the clip's scale, which the momentum
/// already has, so this divides by that.
template <Floating T>
struct ScaledForShape {
  using Element = T;
  View<const T> in;
  const WeightStep<Muon>* step;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    using R = RealOf<T>;
    const auto longer = static_cast<R>(math::max(in.rows, in.cols));
    const R squared = step->update.match_rms_adamw ? longer / 25 : longer / static_cast<R>(in.cols);
    const R scale = std::sqrt(squared) / step->gradient_scale;
    const auto values = load(in, at);
    return lanes<W>([&](int i) { return scale * values[i]; });
  }
};

template <Operations Ops, Floating T>
void orthogonalise(Ops& ops, View<T> matrix, const WeightStep<Muon>* step) {
  using R = RealOf<T>;
  constexpr auto a = static_cast<R>(3.4445);
  constexpr auto b = static_cast<R>(-4.7750);
  constexpr auto c = static_cast<R>(2.0315);
  const Index side = std::min(matrix.rows, matrix.cols);
  const auto squared_norm = ops.template allocate<double>(1, 1);
  const auto spare = ops.template allocate<T>(matrix.rows, matrix.cols);
  const auto gram = ops.template allocate<T>(side, side);
  const auto polynomial = ops.template allocate<T>(side, side);
  const auto multiply = [&]<Form F>(std::integral_constant<Form, F>, Factors<T> term, const auto& epilogue) {
    ops.template product<F, T>("newton-schulz", {&term, 1}, epilogue);
  };
  constexpr std::integral_constant<Form, Form::ab> ab;

  ops.each("clear norm", 1, 1, Assign<double>{squared_norm.view().data, 0});
  ops.sum("norm", matrix.rows, matrix.cols, Squares<Read<T>>{{matrix}}, squared_norm.view().data);
  View<T> x = spare.view();
  View<T> next = matrix;
  ops.map("normalise", x.rows, x.cols, OverNorm<T>{matrix, squared_norm.view().data}, Store(x));
  for (int iteration = 0; iteration < 5; ++iteration) {
    const bool tall = x.rows > x.cols;
    if (tall) {
      multiply(std::integral_constant<Form, Form::atb>{}, {x, x}, Store(gram.view()));
    } else {
      multiply(std::integral_constant<Form, Form::abt>{}, {x, x}, Store(gram.view()));
    }
    multiply(ab, {gram, gram}, Blend<T>{{}, polynomial.view(), gram, c, b});
    multiply(ab, tall ? Factors<T>{x, polynomial} : Factors<T>{polynomial, x}, Blend<T>{{}, next, x, 1, a});
    std::swap(x, next);
  }
  ops.map("scale", x.rows, x.cols, ScaledForShape<T>{x, step}, Store(matrix));
}

/// The rows of `whole` that hold a part, in any order, since orthogonalising treats all rows alike.
template <Floating T>
View<T> rows_of_part(View<T> whole, const Part& part) {
  std::vector<Index> rows(static_cast<std::size_t>(part.size));
  for (Index i = 0; Index& row : rows) row = part.place ? part.place(i++) : i++;
  std::ranges::sort(rows);
  const Index spacing = rows.size() > 1 ? rows[1] - rows[0] : 1;
  require(std::ranges::adjacent_find(rows, [&](Index a, Index b) { return b - a != spacing; }) == rows.end(),
          "Muon needs the rows of ", part.name, " to be evenly spaced in its parameter");
  return {&whole(rows.front(), 0), part.size, whole.cols, spacing * whole.stride};
}

template <>
struct MatrixStep<Muon> {
  static constexpr bool enabled = true;

  template <PrecisionPolicy P, Operations Ops>
  static Tensor<typename P::Compute> direction(Ops& ops, const ParameterTable::Entry& weight,
                                               const Gradient<typename P::Compute>& gradient,
                                               View<typename P::Moment> momentum, const WeightStep<Muon>* step,
                                               int slot) {
    using T = typename P::Compute;
    require(!weight.parameter.is_vector(), "Muon takes only matrices, so give ", weight.name, " to another rule");
    auto result = ops.template allocate<T>(gradient.rows, gradient.cols);
    const auto key = static_cast<std::uint32_t>(RandomKey(slot).fork(0).bits());
    gradient.template into<Fp8Policy<P>>(ops, gradient.pairs.empty() ? "momentum" : "weight gradient + momentum",
                                         MuonMomentum<T, typename P::Moment>{momentum, result.view(), step, key});
    if (weight.parameter.parts().empty()) orthogonalise(ops, result.view(), step);
    for (const Part& part : weight.parameter.parts()) orthogonalise(ops, rows_of_part(result.view(), part), step);
    return result;
  }
};

}  // namespace laminate::detail
