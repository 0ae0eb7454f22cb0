#pragma once
/// A training step's report and running totals, which live in device memory.

#include <cstdint>

namespace laminate {

enum class Outcome : std::uint8_t {
  updated,
  no_targets,  ///< skipped: every label was ignored
  non_finite,  ///< skipped: the loss, or when clipping the gradient's norm, was infinite or NaN
  bad_input,   ///< skipped: a token, label, position, length or sample weight was out of range
};

struct StepReport {
  float loss = 0;            ///< before the update
  float grad_norm = 0;       ///< before the clip; 0 without clipping
  double lr = 0;             ///< of the default group
  std::int64_t targets = 0;  ///< how many rows the loss averaged over
  std::int64_t steps = 0;    ///< taken so far, skipped ones included; the schedule follows these
  std::int64_t updates = 0;  ///< made so far
  Outcome outcome = Outcome::updated;
};

namespace detail {

inline constexpr int most_terms = 8;  ///< of a LossSum

/// What a loss is a mean over.
struct TargetCount {
  double rows;
  double weight;  ///< of those rows, if the loss gives them weights
};

/// The sums of one run over a batch, all its micro-batches included. Ranks add up `targets` in one collective, and
/// everything from `loss` to `term_losses` in another.
struct Totals {
  TargetCount targets[1 + most_terms];  ///< of the whole loss, and then of each term of a LossSum
  double loss;
  double squared_norm;
  double faulted;  ///< nonzero after a bad token
  double term_losses[most_terms];
  double open_term;   ///< what the term that is being scored has added so far
  std::int64_t step;  ///< how many steps the trainer had taken when this run began; 0 without one
};

}  // namespace detail
}  // namespace laminate
