#pragma once
/// Runs a GroupEpilogue in kernels whose neighbouring lanes hold neighbouring cells.

#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/ops/grouping.hpp>

namespace laminate::detail::gpu {

/// How many threads a row of `cols` needs, with one cell each. A group has all its lanes even at the row's end.
template <Epilogue E>
Index cells_across(Index cols) {
  return ceil_div<Index>(GroupEpilogue<E> ? round_up<Index>(cols, group_size) : cols, pack_width<typename E::Element>);
}

/// Gives each of `Lanes` neighbouring lanes the peaks of them all. All of the warp's threads that are left must call
/// it.
template <int Lanes, int Count>
__device__ void share(Peaks<Count>& peaks) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
#pragma unroll
    for (std::uint32_t& bits : peaks.bits) bits = max(bits, __shfl_xor_sync(whole_warp, bits, distance));
  }
}

/// Finishes and commits a lane's cell, of which `inside` elements lie in the matrix; that is 0 or less past its edge.
/// `finish()` calls the epilogue's. As for `share`, lanes beyond the edge must call this too.
template <GroupEpilogue E, int W, Callable Finish>
__device__ void finish_in_group(const E& epilogue, Cell<W> at, int inside, const Finish& finish) {
  decltype(finish()) levels{};
  if (inside > 0) levels = finish();
  auto peaks = inside >= W ? levels.peaks() : levels.peaks(inside);
  share<group_size / W>(peaks);
  if (inside > 0) epilogue.commit(at, levels, peaks);
}

}  // namespace laminate::detail::gpu
