#pragma once

#include <concepts>
#include <cstdint>
#include <laminate/core/functor.hpp>

namespace laminate {

/// What a rule is told about the update that is about to happen.
struct Step {
  /// Of this weight's updates, from 1. Steps that were skipped, or gave it no gradient, do not count.
  std::int64_t count;
  double lr;  ///< the rule's own learning rate, scaled by the schedule
};

/// What a moment holds, which decides how EightBit stores it.
enum class MomentKind : std::uint8_t {
  mean,    ///< of either sign, such as a momentum
  square,  ///< never negative, and the step is divided by its root, as by that of Adam's second moment
};

/// An optimizer rule, as a functor that kernels inline. It has:
///   moments    how many values it keeps for each weight; they start at zero
///   lr         its learning rate
///   at(step)   runs once a step for each tensor, on the device, and returns the functor that updates one weight:
///              `update(weight&, gradient, moments[])`, in float (double for a double model)
/// With `sparse = true`, it promises to change nothing where the gradient is 0, and such cells are then not even read.
/// For EightBit it also has `moment_kinds`, an array with the MomentKind of each moment.
template <class R>
concept UpdateRule =
    Functor<R> && (R::moments >= 0) && requires(const R rule, Step step, float weight, float* moments) {
      { rule.lr } -> std::convertible_to<double>;
      { rule.at(step) } -> Functor;
      rule.at(step)(weight, weight, moments);
    };

/// What the trainer knows about a rule beyond the concept. Specialise it to say more.
template <UpdateRule R>
struct RuleTraits {
  /// How many of its moments these settings need. The rest take no memory, and read as zero.
  static int moments_used(const R& /*rule*/) { return R::moments; }

  /// Throws an Error that names a setting that makes no sense.
  static void check(const R& /*rule*/) {}
};

}  // namespace laminate
