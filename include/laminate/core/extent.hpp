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

namespace detail {

/// Takes remainders by a divisor that is known before a kernel starts, without dividing.
class Modulus {
public:
  explicit Modulus(Index divisor) : divisor_(static_cast<std::uint32_t>(divisor)), inverse_(UINT32_MAX / divisor_) {}

  /// `value` must be below 2³¹.
  LAMINATE_HD Index operator()(Index value) const {
    const auto low = static_cast<std::uint32_t>(value);
    const std::uint32_t rest = low - static_cast<std::uint32_t>((std::uint64_t{low} * inverse_) >> 32U) * divisor_;
    return rest < divisor_ ? rest : rest - divisor_;
  }

private:
  std::uint32_t divisor_;
  std::uint32_t inverse_;
};

}  // namespace detail

/// Checks a size given at construction against the template argument that it stands for.
inline Index checked_extent(const char* name, Index declared, Index given) {
  require(given != dynamic, name, " is dynamic, so the constructor must be given it");
  require(given > 0, name, " must be positive, but is ", given);
  require(declared == dynamic || declared == given, name, " is ", declared,
          " in the type, but the constructor was given ", given);
  return given;
}

}  // namespace laminate
