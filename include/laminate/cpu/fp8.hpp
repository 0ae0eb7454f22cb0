#pragma once
/// The CPU emulates FP8 operands in bf16, which holds a code times its scale exactly.

#include <algorithm>
#include <laminate/core/fp8.hpp>
#include <laminate/core/view.hpp>
#include <laminate/cpu/threads.hpp>

namespace laminate::detail::cpu {

inline void round_to_fp8(View<const bf16> in, View<bf16> out) {
  const Index across = ceil_div(in.cols, fp8_block);
  for_each_row(ceil_div(in.rows, fp8_block) * across, fp8_block * fp8_block, [&](Index block) {
    const auto for_each_element = [&](const auto& visit) {
      const Index top = block / across * fp8_block;
      const Index left = block % across * fp8_block;
      for (Index row = top; row < std::min(in.rows, top + fp8_block); ++row) {
        for (Index col = left; col < std::min(in.cols, left + fp8_block); ++col)
          visit(static_cast<float>(in(row, col)), out(row, col));
      }
    };
    std::uint32_t peak = 0;
    for_each_element([&](float value, bf16& /*to*/) { peak = std::max(peak, bits_of(value) & 0x7fffffffU); });
    const float scale = fp8_scale(peak);
    for_each_element([&](float value, bf16& to) { to = bf16(from_e4m3(to_e4m3(value / scale)) * scale); });
  });
}

}  // namespace laminate::detail::cpu
