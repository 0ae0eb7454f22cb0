#pragma once
/// The small kernels around a step's updates.

#include <laminate/optim/rule_set.hpp>
#include <laminate/optim/update.hpp>

namespace laminate::detail {

/// For `each` over some slots: decides whether the step is taken, and prepares each weight's constants. The threads
/// decide alike from the totals, so none reads what another writes. The first also writes the report.
template <UpdateRule Rule>
struct BeginUpdate {
  static constexpr int most_slots = 512;

  UpdateStart start;
  const Rule* rules;  ///< by group
  WeightStep<Rule>* steps;
  int first_slot;
  std::uint8_t groups[most_slots];

  LAMINATE_HD void operator()(Index /*row*/, Index index) const {
    const Totals& totals = *start.totals;
    // A sum of Gram terms that should be zero may round to just below it.
    const double norm =
        std::sqrt(totals.squared_norm < 0 && math::is_finite(totals.squared_norm) ? 0 : totals.squared_norm);
    const std::int64_t step = totals.step + 1;
    const double factor = start.schedule.factor(step);
    const Outcome result = outcome(totals, norm);
    const int made = result == Outcome::updated ? 1 : 0;
    if (index == 0 && start.progress != nullptr) {
      StepReport& report = start.progress->report;
      report = {static_cast<float>(totals.loss),
                static_cast<float>(norm),
                rules[0].lr * factor,
                static_cast<std::int64_t>(totals.targets[0].rows),
                step,
                report.updates + made,
                result};
      start.progress->totals = totals;
    }
    if (groups[index] == no_group) return;
    const Rule& rule = rules[groups[index]];
    const std::int64_t count = start.counts[first_slot + index] += made;
    steps[first_slot + index] = {rule.at({math::max<std::int64_t>(count, 1), rule.lr * factor}),
                                 static_cast<float>(start.clip > 0 ? math::min(1.0, start.clip / (norm + 1e-6)) : 1),
                                 static_cast<std::uint32_t>(start.key.fork(step).bits()), made == 0};
  }

  LAMINATE_HD static Outcome outcome(const Totals& totals, double norm) {
    if (totals.faulted != 0) return Outcome::bad_input;
    if (!math::is_finite(static_cast<float>(totals.loss)) || !math::is_finite(static_cast<float>(norm)))
      return Outcome::non_finite;
    return totals.targets[0].rows < 1 ? Outcome::no_targets : Outcome::updated;
  }
};

/// For `each` over the slots: has their updates cancel themselves.
template <UpdateRule Rule>
struct EndUpdate {
  WeightStep<Rule>* steps;

  LAMINATE_HD void operator()(Index /*row*/, Index slot) const { steps[slot].skip = true; }
};

/// For `each` over the slots.
struct ClearCounts {
  std::int64_t* counts;

  LAMINATE_HD void operator()(Index /*row*/, Index slot) const { counts[slot] = 0; }
};

}  // namespace laminate::detail
