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

/// Evenly spaced rows of a parameter.
struct RowRun {
  Index first, count, spacing;

  template <Floating T>
  View<T> of(View<T> whole) const {
    return {&whole(first, 0), count, whole.cols, spacing * whole.stride};
  }
};

/// The rows that hold a part, in any order, since orthogonalising treats all rows alike.
inline std::vector<RowRun> runs_of(const Part& part) {
  std::vector<Index> rows(static_cast<std::size_t>(part.size));
  for (Index i = 0; Index& row : rows) row = part.place ? part.place(i++) : i++;
  std::ranges::sort(rows);
  const Index spacing = rows.size() > 1 ? rows[1] - rows[0] : 1;
  std::vector<RowRun> runs;
  for (const Index row : rows) {
    if (runs.empty() || row != runs.back().first + runs.back().count * spacing) runs.push_back({row, 0, spacing});
    ++runs.back().count;
  }
  return runs;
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
    if (weight.parameter.parts().empty()) orthogonalise(ops, update.view(), result.view(), step);
    for (const Part& part : weight.parameter.parts()) orthogonalise_part(ops, part, update.view(), result.view(), step);
    return result;
  }

private:
  template <Operations Ops, Floating T>
  static void orthogonalise(Ops& ops, View<T> from, View<T> to, const WeightStep<Muon>* step) {
    NewtonSchulz<Ops, T>(ops, from, to).run(MuonScale{from.rows, from.cols, step});
  }

  /// A part that lies in several runs, as a gated q_proj does, is gathered first.
  template <Operations Ops, Floating T>
  static void orthogonalise_part(Ops& ops, const Part& part, View<T> from, View<T> to, const WeightStep<Muon>* step) {
    const std::vector<RowRun> runs = runs_of(part);
    if (runs.size() == 1) return orthogonalise(ops, runs[0].of(from), runs[0].of(to), step);
    const auto copy = [&](View<T> source, View<T> target) {
      ops.map("copy rows", source.rows, source.cols, Read<T>{source}, Store<T>{target});
    };
    const auto gathered = ops.template allocate<T>(part.size, from.cols);
    const auto result = ops.template allocate<T>(part.size, from.cols);
    for (Index first = 0; const RowRun& run : runs)
      copy(run.of(from), gathered.view().slice_rows(std::exchange(first, first + run.count), run.count));
    orthogonalise(ops, gathered.view(), result.view(), step);
    for (Index first = 0; const RowRun& run : runs)
      copy(result.view().slice_rows(std::exchange(first, first + run.count), run.count), run.of(to));
  }
};

}  // namespace laminate::detail
