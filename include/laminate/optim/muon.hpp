#pragma once
/// Muon's direction for one parameter. The momentum is the epilogue of the gradient's GEMM, and then each named weight
/// in the result is orthogonalised.

#include <algorithm>
#include <laminate/core/math.hpp>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/muon_rule.hpp>
#include <laminate/optim/newton_schulz.hpp>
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

/// The factor on an orthogonalised matrix of [rows, cols]. The update will apply the clip's scale, which the momentum
/// already has, so this divides by that.
struct MuonScale {
  Index rows, cols;
  const WeightStep<Muon>* step;

  template <std::floating_point R>
  LAMINATE_HD R value() const {
    const auto longer = static_cast<R>(math::max(rows, cols));
    return std::sqrt(longer / (step->update.match_rms_adamw ? 25 : static_cast<R>(cols))) / step->gradient_scale;
  }
};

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
    require(!weight.parameter.is_vector() && weight.parameter.fold() == 1,
            "Muon takes only matrices, and no narrow tables, so give ", weight.name, " to another rule");
    const auto update = ops.template allocate<T>(gradient.rows, gradient.cols);
    const auto key = static_cast<std::uint32_t>(RandomKey(slot).fork(0).bits());
    gradient.template into<Fp8Policy<P>>(ops, gradient.pairs.empty() ? "momentum" : "weight gradient + momentum",
                                         MuonMomentum<T, typename P::Moment>{momentum, update.view(), step, key});
    auto result = ops.template allocate<T>(gradient.rows, gradient.cols);
    const auto orthogonalise = [&](View<T> from, View<T> to) {
      NewtonSchulz<Ops, T>(ops, from, to).run(MuonScale{from.rows, from.cols, step});
    };
    if (weight.parameter.parts().empty()) orthogonalise(update.view(), result.view());
    for (const Part& part : weight.parameter.parts())
      orthogonalise(rows_of_part(update.view(), part), rows_of_part(result.view(), part));
    return result;
  }
};

}  // namespace laminate::detail
