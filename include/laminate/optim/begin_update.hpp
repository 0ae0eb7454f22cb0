#pragma once
/// The small kernels around a step's updates.

#include <laminate/optim/rule_set.hpp>
#include <laminate/optim/update.hpp>

namespace laminate::detail {

/// Whether a step is taken, and what follows from that. Every thread finds the same from the totals, so none reads what
/// another writes.
class Verdict {
public:
  LAMINATE_HD Verdict(const UpdateStart& start, const Totals& totals)
      : start_(start),
        totals_(totals),
        // A sum of Gram terms that should be zero may round to just below it.
        norm_(std::sqrt(totals.squared_norm < 0 && math::is_finite(totals.squared_norm) ? 0 : totals.squared_norm)),
        step_(totals.step + 1),
        factor_(start.schedule.factor(step_)) {}

  LAMINATE_HD int made() const { return outcome() == Outcome::updated ? 1 : 0; }

  /// From the default group's learning rate, and the updates before this step.
  LAMINATE_HD StepReport report(double lr, std::int64_t updates) const {
    return {static_cast<float>(totals_.loss),
            static_cast<float>(norm_),
            lr * factor_,
            static_cast<std::int64_t>(totals_.targets[0].rows),
            step_,
            updates + made(),
            outcome()};
  }

  /// For a weight whose `count` of updates includes this one.
  template <UpdateRule Rule>
  LAMINATE_HD WeightStep<Rule> constants(const Rule& rule, std::int64_t count) const {
    return {rule.at({math::max<std::int64_t>(count, 1), rule.lr * factor_}),
            static_cast<float>(start_.clip > 0 ? math::min(1.0, start_.clip / (norm_ + 1e-6)) : 1),
            static_cast<std::uint32_t>(start_.key.fork(step_).bits()), made() == 0};
  }

private:
  LAMINATE_HD Outcome outcome() const {
    if (totals_.faulted != 0) return Outcome::bad_input;
    if (!math::is_finite(static_cast<float>(totals_.loss)) || !math::is_finite(static_cast<float>(norm_)))
      return Outcome::non_finite;
    return totals_.targets[0].rows < 1 ? Outcome::no_targets : Outcome::updated;
  }

  const UpdateStart& start_;
  const Totals& totals_;
  double norm_;
  std::int64_t step_;
  double factor_;
};

/// For `each` over some slots: prepares each weight's constants. The first thread also writes the report.
template <UpdateRule Rule>
struct BeginUpdate {
  static constexpr int most_slots = 512;

  UpdateStart start;
  const Rule* rules;  ///< by group
  WeightStep<Rule>* steps;
  int first_slot;
  std::uint8_t groups[most_slots];

  LAMINATE_HD void operator()(Index /*row*/, Index index) const {
    const Verdict verdict(start, *start.totals);
    if (index == 0 && start.progress != nullptr)
      *start.progress = {verdict.report(rules[0].lr, start.progress->report.updates), *start.totals};
    if (groups[index] == no_group) return;
    steps[first_slot + index] =
        verdict.constants(rules[groups[index]], start.counts[first_slot + index] += verdict.made());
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
