#pragma once
/// A step's updates as one functor, for the kernel that follows the megakernel.

#include <laminate/ops/megakernel.hpp>
#include <laminate/optim/begin_update.hpp>

namespace laminate::detail {

template <UpdateRule Rule, PrecisionPolicy P>
struct UpdateAll {
  using Update = UpdateEpilogue<Rule, P>;
  using Constants = WeightStep<Rule>;

  /// Far smaller than an Update, so that a launch has room for many.
  struct Weight {
    typename P::Master* values;
    typename P::Compute* copy;
    std::byte* moments[Update::slots];
    int rows, cols, stride;
    int slot, group;
  };

  UpdateStart start;       ///< without totals
  const Progress* before;  ///< a copy from before the step. Each weight's count of updates lies directly after it
  const Rule* rules;       ///< by group

  LAMINATE_HD void report(const BatchScore& score) const {
    const Totals totals = totals_of(score);
    *start.progress = {Verdict(start, totals).report(rules[0].lr, before->report.updates), totals};
  }

  LAMINATE_HD Constants begin(const Weight& weight, const BatchScore& score, bool counts) const {
    const Totals totals = totals_of(score);
    const Verdict verdict(start, totals);
    const std::int64_t count = reinterpret_cast<const std::int64_t*>(before + 1)[weight.slot] + verdict.made();
    if (counts) start.counts[weight.slot] = count;
    return verdict.constants(rules[weight.group], count);
  }

  LAMINATE_HD auto epilogue(const Weight& weight, const Constants* constants) const {
    const Update update(
        {{weight.values, weight.rows, weight.cols, weight.stride}, weight.copy, constants, weight.slot, 0},
        weight.moments);
    if constexpr (SparseRule<Rule>) {
      return WhereNonzero<Update>{{}, update};
    } else {
      return update;
    }
  }

private:
  LAMINATE_HD Totals totals_of(const BatchScore& score) const {
    Totals totals{};
    totals.targets[0].rows = score.targets;
    totals.loss = score.loss;
    totals.squared_norm = score.squared_norm;
    totals.faulted = score.faulted ? 1 : 0;
    totals.step = before->report.steps;
    return totals;
  }
};

}  // namespace laminate::detail
