#pragma once
/// NF4, the 4-bit format of QLoRA (arXiv 2305.14314), as bitsandbytes lays it out. A matrix is flattened by rows and
/// cut into blocks of 64. Each block has its largest magnitude as a scale, and each element the code of the nearest of
/// 16 levels. The even element of a pair is its byte's high nibble.

#include <laminate/core/element.hpp>
#include <laminate/core/extent.hpp>
#include <laminate/core/pack.hpp>
#include <vector>

namespace laminate::detail {

inline constexpr Index nf4_block = 64;

LAMINATE_HD constexpr Pack<float, 16> nf4_levels() {
  return {{-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F, -0.28444138169288635F,
           -0.18477343022823334F, -0.09105003625154495F, 0.0F, 0.07958029955625534F, 0.16093020141124725F,
           0.24611230194568634F, 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F,
           1.0F}};
}

/// The code of a value from −1 to 1. A tie takes the lower level.
LAMINATE_HD inline unsigned nf4_code(float value) {
  constexpr Pack<float, 16> levels = nf4_levels();
  unsigned code = 0;
  LAMINATE_UNROLL
  for (int i = 0; i < 15; ++i) code += value > (levels[i] + levels[i + 1]) / 2 ? 1 : 0;
  return code;
}

/// The code of an element, from the byte that holds it.
LAMINATE_HD inline unsigned nf4_nibble(unsigned byte, Index element) {
  return element % 2 == 0 ? byte >> 4U : byte & 15U;
}

/// A quantised matrix on the host.
struct Nf4Matrix {
  Index size;  ///< in elements
  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(static_cast<std::size_t>(ceil_div<Index>(size, 2)));
  std::vector<float> scales = std::vector<float>(static_cast<std::size_t>(ceil_div(size, nf4_block)));

  /// Each is formed in fp32, and rounded once.
  template <Floating T>
  std::vector<T> values() const {
    constexpr Pack<float, 16> levels = nf4_levels();
    std::vector<T> all(static_cast<std::size_t>(size));
    for (std::size_t i = 0; i < all.size(); ++i)
      all[i] = convert<T>(levels.values[nf4_nibble(codes[i / 2], static_cast<Index>(i))] * scales[i / nf4_block]);
    return all;
  }
};

}  // namespace laminate::detail
