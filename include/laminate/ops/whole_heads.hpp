#pragma once
/// Epilogues whose cells depend on sums over their head, such as a norm of each head. They run only on a GPU and in
/// bf16, in kernels that give a head's cells to neighbouring lanes of one warp. Ask `shares_heads` first.

#include <laminate/core/functor.hpp>

namespace laminate::detail {

/// Whether an epilogue calls head_sum. Its result's rows must be whole heads. One that follows x Wᵀ has `cells()` in
/// a head, and also takes the head's sum of squares as a last argument of `finish`, for a kernel that finds it sooner.
template <class>
inline constexpr bool sums_heads = false;
template <Epilogue Next>
inline constexpr bool sums_heads<AddBias<Next>> = sums_heads<Next>;

/// Such an epilogue whose `finish` also returns a pack to be summed over rows. It is for attention_backward, or with
/// strips of 16 for a dy W where `input_gradient_tallies`.
///   rows_in_strip               how many rows each sum has
///   keep(strip, col, sums)      takes the sums of one cell's columns
///   reads                       after a GEMM, the views that `fetch` reads, which are shaped like the result
template <class E>
concept TallyingEpilogue = sums_heads<E> && (E::rows_in_strip > 0);

/// The sums of each of `values` over a head's cells, whose number is a power of two up to 32. For a whole warp.
template <int Count>
LAMINATE_HD Pack<float, Count> head_sums(Pack<float, Count> values, [[maybe_unused]] int cells) {
#ifdef __CUDA_ARCH__
#pragma unroll
  for (int i = 0; i < 5 * Count; ++i) {
    const float other = __shfl_xor_sync(0xffffffffU, values[i % Count], 1 << i / Count);
    if (1 << i / Count < cells) values[i % Count] += other;
  }
#endif
  return values;
}

/// The same in any heads of a warp.
template <int Count>
LAMINATE_HD Pack<float, Count> head_sum(Pack<float, Count> values, [[maybe_unused]] int cells) {
#ifdef __CUDA_ARCH__
  // A shuffle among only some lanes is several times as slow.
  if (__activemask() == 0xffffffffU) return head_sums(values, cells);
  unsigned lane = 0;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  const unsigned members = 0xffffffffU >> (32 - cells) << (lane & -cells);
  for (int apart = cells / 2; apart > 0; apart /= 2)
    values = plus(values, lanes<Count>([&](int i) { return __shfl_xor_sync(members, values[i], apart); }));
#endif
  return values;
}

}  // namespace laminate::detail
