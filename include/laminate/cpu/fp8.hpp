#pragma once
/// The CPU casts to FP8 as a GPU does. It multiplies in bf16, which holds a code times its scale exactly.

#include <algorithm>
#include <laminate/cpu/threads.hpp>
#include <laminate/ops/fp8.hpp>
#include <vector>

namespace laminate::detail::cpu {

/// `values` has the block whose corner is (top, left), row by row.
inline void store_fp8_block(const std::vector<float>& values, Index top, Index left, Fp8View plain,
                            Fp8View transposed) {
  std::uint32_t peak = 0;
  for (const float value : values) peak = std::max(peak, bits_of(value) & 0x7fffffffU);
  const float scale = fp8_scale(peak);
  if (plain) plain.scale(top, left) = scale;
  if (transposed) transposed.scale(left, top) = scale;
  for (Index i = 0; i < fp8_block * fp8_block; ++i) {
    const std::uint8_t code = to_e4m3(values[static_cast<std::size_t>(i)] / scale);
    if (plain) plain.code(top + i / fp8_block, left + i % fp8_block) = code;
    if (transposed) transposed.code(left + i % fp8_block, top + i / fp8_block) = code;
  }
}

template <Source S>
void cast_to_fp8(Index rows, const Fp8Cast<S>& cast) {
  const Index across = ceil_div(cast.cols, fp8_block);
  for_each_row(ceil_div(rows, fp8_block) * across, fp8_block * fp8_block, [&](Index block) {
    const Index top = block / across * fp8_block;
    const Index left = block % across * fp8_block;
    std::vector<float> values(fp8_block * fp8_block);
    for (Index row = top; row < std::min(rows, top + fp8_block); ++row) {
      for (Index col = left; col < std::min(cast.cols, left + fp8_block); col += row_padding) {
        const auto cell = widen(narrow<bf16>(cast.source(Cell<row_padding>{row, col})));
        std::ranges::copy(cell.values, values.begin() + (row - top) * fp8_block + col - left);
      }
    }
    store_fp8_block(values, top, left, cast.plain, cast.transposed);
  });
}

inline void decode_fp8(Fp8View in, View<bf16> out) {
  for_each_row(in.rows, in.k, [&](Index row) {
    for (Index col = 0; col < in.k; ++col) out(row, col) = bf16(from_e4m3(in.code(row, col)) * in.scale(row, col));
  });
}

}  // namespace laminate::detail::cpu
