#pragma once
/// What the `gram` operation returns.

#include <laminate/ops/partial_sums.hpp>

namespace laminate::detail {

/// A Gram matrix is symmetric, so only its tiles of this size on and above the diagonal need be formed.
inline constexpr Index gram_tile = 128;

}  // namespace laminate::detail
