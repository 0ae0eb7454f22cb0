#pragma once

#include <iterator>
#include <laminate/optim/rule.hpp>

namespace laminate {

/// A rule whose moments are stored in 8 bits, with a scale for every 32, for all matrices: `EightBit(AdamW{.lr =
/// 1e-4})`. The update still computes in float. Vectors are small, and keep their moments as the model's Precision
/// says.
template <UpdateRule Rule>
struct EightBit : Rule {
  static_assert(
      requires { requires std::size(Rule::moment_kinds) == Rule::moments; },
      "EightBit needs the rule to have `static constexpr MomentKind moment_kinds[]`, with one for each moment");

  EightBit() = default;
  EightBit(const Rule& rule) : Rule(rule) {}  // NOLINT(google-explicit-constructor): so that add_group takes the rule
};

template <UpdateRule Rule>
struct RuleTraits<EightBit<Rule>> : RuleTraits<Rule> {};

namespace detail {

template <class>
inline constexpr bool is_eight_bit = false;
template <UpdateRule Rule>
inline constexpr bool is_eight_bit<EightBit<Rule>> = true;

}  // namespace detail
}  // namespace laminate
