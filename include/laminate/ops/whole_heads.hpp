#pragma once
/// Epilogues whose cells depend on sums over their head, such as a norm of each head. They run only on a GPU and in
/// bf16, in kernels that give a head's cells to neighbouring lanes of one warp. Ask `shares_heads` first.

#include <laminate/core/functor.hpp>

namespace laminate::detail {

/// Whether an epilogue calls head_sum. Its result's rows must be whole heads.
template <class>
inline constexpr bool sums_heads = false;
template <Epilogue Next>
inline constexpr bool sums_heads<AddBias<Next>> = sums_heads<Next>;

/// Such an epilogue for attention_backward, whose `finish` also returns a pack to be summed over rows.
///   rows_in_strip               how many rows each sum has
///   keep(strip, col, sums)      takes the sums of one cell's columns
template <class E>
concept TallyingEpilogue = sums_heads<E> && (E::rows_in_strip > 0);

/// The sum of `value` over a head's cells, whose number is a power of two up to 32.
LAMINATE_HD inline float head_sum(float value, [[maybe_unused]] int cells) {
#ifdef __CUDA_ARCH__
  if (__activemask() == 0xffffffffU) {  // a shuffle among only some lanes is several times as slow
#pragma unroll
    for (int apart = 16; apart > 0; apart /= 2) {
      const float other = __shfl_xor_sync(0xffffffffU, value, apart);
      if (apart < cells) value += other;
    }
    return value;
  }
  unsigned lane = 0;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  const unsigned members = 0xffffffffU >> (32 - cells) << (lane & -cells);
  for (int apart = cells / 2; apart > 0; apart /= 2) value += __shfl_xor_sync(members, value, apart);
#endif
  return value;
}

}  // namespace laminate::detail
