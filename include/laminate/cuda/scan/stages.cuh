#pragma once
/// The cp.async pipeline of the scan kernels: a ring of shared-memory stages, through which a block's tiles pass.

#include <cstddef>
#include <laminate/core/concepts.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/scan/layout.cuh>

namespace laminate::detail::gpu {

/// One of a block's tiles, and the stage that holds it. It converts to false while the pipeline fills or empties, where
/// there is no such tile.
struct StagedTile {
  int index;
  std::byte* stage;
  bool exists;

  __device__ explicit operator bool() const { return exists; }
};

/// Passes each of the block's tiles through the pipeline. In each iteration, every thread calls
///
///   fence()              once its copies of the current tile have arrived, before the block's barrier
///   store(tile)          to write out the results of the tile from 1 + L::lag iterations ago
///   fetch(tile)          to start loading a later tile, into the stage that `store` has just read
///   use(tile, previous)  to compute on the current tile
///
/// One __syncthreads in each iteration is enough, since a thread overwrites only the bytes that it has itself stored.
template <AnyScanLayout L, Callable<StagedTile> Fetch, Callable Fence, Callable<StagedTile, StagedTile> Use,
          Callable<StagedTile> StoreResults>
__device__ void for_each_tile(const ScanBlock<L>& block, const Fetch& fetch, const Fence& fence, const Use& use,
                              const StoreResults& store) {
  constexpr int ahead = L::stages - 1 - L::lag;
  const ScanGrid& grid = block.grid;
  int tile = block.split;
  int stage = 0;
  const auto at = [&](int distance) {
    const int index = tile + distance * grid.splits;
    const int own = stage + (distance + L::stages) % L::stages;
    return StagedTile{index, block_memory() + (own < L::stages ? own : own - L::stages) * L::stage_bytes,
                      static_cast<unsigned>(index) < static_cast<unsigned>(grid.tiles)};
  };
  const auto start = [&](int distance) {
    if (const StagedTile next = at(distance)) fetch(next);
    commit_copies();
  };
#pragma unroll
  for (int distance = 0; distance < ahead; ++distance) start(distance);
#pragma unroll 1
  for (; tile < grid.tiles + (1 + L::lag) * grid.splits;
       tile += grid.splits, stage = stage + 1 == L::stages ? 0 : stage + 1) {
    wait_for_copies<ahead - 1>();
    fence();
    __syncthreads();
    if (const StagedTile done = at(-1 - L::lag)) store(done);
    start(ahead);
    use(at(0), at(-1));
  }
}

}  // namespace laminate::detail::gpu
