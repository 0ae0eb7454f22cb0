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
/// Casting takes time for each element of the three matrices, and FP8 saves time for each multiplication. At an H100's
/// rates, they should balance where 1/rows + 1/out + 1/in is about 1/600.
inline std::string why_not_fp8(Fp8Choice choice, Index rows, Index out, Index in) {
  if ((out | in) % fp8_alignment != 0) return message("its sizes are not multiples of ", fp8_alignment);
  const auto inverse = [](Index size) { return 600 / static_cast<double>(size); };
  if (choice == Fp8Choice::always || inverse(rows) + inverse(out) + inverse(in) <= 1) return {};
  return inverse(out) + inverse(in) >= 1 ? "it is too narrow to gain"
                                         : "the micro-batch has too few rows for it to gain";
}

}  // namespace laminate::detail
