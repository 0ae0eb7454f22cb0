#pragma once
/// How a moment is kept in 8 bits. The companding is that of FlashOptim. With c the scale of a group:
///
///   kind    level  code k              value
///   mean    m      254 m / (c + |m|)   c k / (254 − |k|)   k is a signed byte; small values get the finer steps
///   square  √v     255 √v / c, from 1  (c k / 255)²        a code of 0 would turn Adam's step into m / eps
///
/// Codes are rounded stochastically: a slow decay is far less than one code in a step, and would never move them.

#include <laminate/ops/grouping.hpp>
#include <laminate/optim/rule.hpp>

namespace laminate::detail {

/// The value that is quantised: m, or √v.
template <std::floating_point R>
LAMINATE_HD float level_of(MomentKind kind, R value) {
  return static_cast<float>(kind == MomentKind::square ? math::sqrt(value) : value);
}

/// A bf16 just above a group's peak, so that no code overflows. It is at least 2⁻¹⁰⁰, and NaN if the peak is not
/// finite.
LAMINATE_HD inline std::uint32_t scale_above(std::uint32_t peak) {
  return (math::min(math::max(peak, 0x0d800000U), 0x7f800000U) + 0x100ffU) >> 16U;
}

/// One byte of a word, as a number.
LAMINATE_HD inline float byte_as_float(std::uint32_t word, int byte, bool is_signed) {
#ifdef __CUDA_ARCH__
  // The GPU converts a whole word faster than a byte, which is what the compiler would make of a cast.
  int whole = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(whole) : "r"(word), "r"(is_signed ? 0x8880 + 0x1111 * byte : 0x4440 + byte));
  return static_cast<float>(whole);
#else
  const auto bits = static_cast<std::uint8_t>(word >> (8U * byte));
  return is_signed ? static_cast<float>(static_cast<std::int8_t>(bits)) : static_cast<float>(bits);
#endif
}

/// A scale of zero, as in fresh moments, gives zeros.
template <int W>
LAMINATE_HD Pack<float, W> decode(MomentKind kind, const CodedCell<W>& cell) {
  const float scale = float_of(cell.scale << 16U);
  return lanes<W>([&](int i) {
    if (kind == MomentKind::square) {
      const float root = byte_as_float(cell.codes[i / 4], i % 4, false) * (scale * (1.0F / 255));
      return root * root;
    }
    const float code = byte_as_float(cell.codes[i / 4], i % 4, true);
    return math::divide(scale * code, 254 - math::abs(code));
  });
}

/// `peak` is the group's, and `noise(lane)` gives 16 uniform bits.
template <int W, Callable<int> Noise>
LAMINATE_HD CodedCell<W> encode(MomentKind kind, const Pack<float, W>& levels, std::uint32_t peak, const Noise& noise) {
  CodedCell<W> cell{{}, scale_above(peak)};
  const float scale = float_of(cell.scale << 16U);
  // From 512 to 1024, a float's last 22 bits are a byte and 14 binary places. The rounded code ends up in byte 2.
  constexpr float bias = 768;
  const auto rounded = [&](int i) {
    const float biased = kind == MomentKind::square
                             ? std::fmax(math::multiply_add(levels[i], math::divide(255.0F, scale), bias), bias + 1)
                             : math::multiply_add(math::divide(levels[i], scale + math::abs(levels[i])), 254.0F, bias);
    return (bits_of(biased) << 2U) + noise(i);
  };
#ifdef __CUDA_ARCH__
  const auto pair = [&](int i) { return __byte_perm(rounded(i), rounded(i + 1), 0x62); };
  LAMINATE_UNROLL
  for (int i = 0; i < W; i += 4) cell.codes[i / 4] = W == 2 ? pair(i) : __byte_perm(pair(i), pair(i + 2), 0x5410);
#else
  for (int i = 0; i < W; ++i) cell.codes[i / 4] |= (rounded(i) >> 16U & 0xffU) << (8U * (i % 4));
#endif
  return cell;
}

}  // namespace laminate::detail
