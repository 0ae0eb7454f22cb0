#pragma once
/// FP8 operands of GEMMs. A matrix is cut into blocks of 128 × 128, and each is divided by its own scale and rounded to
/// e4m3: a sign, 4 bits of exponent with a bias of 7, 3 of mantissa, no infinity, and 448 at most.
///
/// A block's scale depends on that block alone, so one pass finds it and casts, and the transpose has the same codes.

#include <cmath>
#include <cstdint>
#include <laminate/core/element.hpp>
#include <laminate/core/extent.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

inline constexpr Index fp8_block = 128;

/// A weight's sizes must be multiples of this, for cuBLASLt.
inline constexpr Index fp8_alignment = 16;

/// The least power of two that brings a magnitude, given as a float's bits, within 448. It is at least 2⁻⁶⁰, so that
/// the product of two is a normal number. For an infinity or NaN it is NaN, which saturation then cannot hide.
LAMINATE_HD inline float fp8_scale(std::uint32_t peak) {
  if (peak >= 0x7f800000U) return float_of(0x7fc00000U);
  const std::uint32_t exponent = (peak + 0x1fffffU) >> 23U;  // one more above a mantissa of 1.75
  return float_of((math::max(exponent, 75U) - 8) << 23U);
}

/// Rounds to the nearest, ties to even, and saturates.
LAMINATE_HD inline std::uint8_t to_e4m3(float value) {
  const std::uint32_t magnitude = bits_of(value) & 0x7fffffffU;
  std::uint32_t code = 0x7f;
  if (magnitude < 121U << 23U) {  // a subnormal counts units of 2⁻⁹
    code = static_cast<std::uint32_t>(std::rint(float_of(magnitude) * 512));
  } else if (magnitude <= 0x7f800000U) {
    code = math::min(((magnitude + 0x7ffffU + (magnitude >> 20U & 1U)) >> 20U) - (120U << 3U), 0x7eU);
  }
  return static_cast<std::uint8_t>((bits_of(value) >> 24U & 0x80U) | code);
}

LAMINATE_HD inline float from_e4m3(std::uint8_t code) {
  const std::uint32_t low = code & 0x7fU;
  const float magnitude =
      low < 8 ? static_cast<float>(low) / 512 : float_of(low == 0x7f ? 0x7fc00000U : (low + (120U << 3U)) << 20U);
  return code == low ? magnitude : -magnitude;
}

}  // namespace laminate::detail
