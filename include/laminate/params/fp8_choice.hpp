#pragma once
/// Which weights' GEMMs run in FP8.

#include <laminate/core/error.hpp>
#include <laminate/core/fp8.hpp>
#include <string>

namespace laminate::detail {

enum class Fp8Choice : std::uint8_t { automatic, always, never };

/// Why the three GEMMs of a weight of [out, in] on so many rows stay in bf16; empty if they do not. `choice` is not
/// `never`.
///
/// Casting takes time for each element of the three matrices, most for the weight's, and FP8 saves time for each
/// multiplication. On an H100 they balance at about 850/rows + 450/out + 450/in = 1.
inline std::string why_not_fp8(Fp8Choice choice, Index rows, Index out, Index in) {
  if ((out | in) % fp8_alignment != 0) return message("its sizes are not multiples of ", fp8_alignment);
  const double narrowness = 450 / static_cast<double>(out) + 450 / static_cast<double>(in);
  if (choice == Fp8Choice::always || 850 / static_cast<double>(rows) + narrowness <= 1) return {};
  return narrowness >= 1 ? "it is too narrow to gain" : "the micro-batch has too few rows for it to gain";
}

}  // namespace laminate::detail
