#pragma once

#include <concepts>
#include <cstdint>
#include <laminate/core/error.hpp>
#include <laminate/core/portability.hpp>

namespace laminate {

/// Every size and offset.
using Index = std::int64_t;

/// In place of a template argument: the value is given at construction.
inline constexpr Index dynamic = -1;

template <std::integral I>
LAMINATE_HD constexpr I ceil_div(I value, I divisor) {
  return (value + divisor - 1) / divisor;
}

template <std::integral I>
LAMINATE_HD constexpr I round_up(I value, I multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Checks a size given at construction against the template argument that it stands for.
inline Index checked_extent(const char* name, Index declared, Index given) {
  require(given != dynamic, name, " is dynamic, so the constructor must be given it");
  require(given > 0, name, " must be positive, but is ", given);
  require(declared == dynamic || declared == given, name, " is ", declared,
          " in the type, but the constructor was given ", given);
  return given;
}

}  // namespace laminate
