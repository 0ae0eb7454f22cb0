#pragma once

#include <bit>
#include <laminate/cuda/megakernel/layout.cuh>
#include <ranges>

namespace laminate::detail::gpu {

inline Index total_size(const std::vector<MegakernelNeeds::Need>& needs) {
  Index sum = 0;
  for (const auto& need : needs) sum += need.size;
  return sum;
}

/// Sums go to shared memory only if a block adds to them more than once. Those that do come first.
inline void place_sums(const MegakernelNeeds& needs, int room, MegakernelLayout& layout) {
  layout.shared_sums = layout.shared_bytes;
  for (const bool shared : {true, false}) {
    for (const auto& [size, place] : needs.sums) {
      if (*place != nowhere || (shared && 4 * (layout.sums_count + size) > room)) continue;
      *place = std::exchange(layout.sums_count, layout.sums_count + size);
    }
    if (shared) layout.shared_sums_count = layout.sums_count;
  }
  layout.shared_bytes += 4 * layout.shared_sums_count;
}

/// Sums that all blocks add to again and again must stay in L2, beside the spills and the batch.
inline void pool_sums(MegakernelLayout& layout) {
  const Index bytes = Index{4} * (layout.sums_count - layout.shared_sums_count);
  if (bytes * layout.blocks > 12 << 20)
    layout.pools = static_cast<int>(std::bit_floor<std::size_t>((4 << 20) / bytes + 1));
}

LAMINATE_CUDA_INLINE MegakernelLayout lay_out(const MegakernelNeeds& needs, Index rows, int multiprocessors, int room) {
  // Tiles of half the size put a small batch on twice as many multiprocessors.
  const int halves = rows * needs.column_warps > Index{64} * multiprocessors ? 2 : 1;
  MegakernelLayout layout{};
  layout.threads = halves * most_megakernel_threads / 2;
  layout.tile_rows = halves * 64 / needs.column_warps;
  const int tile = needs.tile_bytes * layout.threads;
  const Index weights = total_size(needs.weights);
  const Index inputs = total_size(needs.inputs) * layout.threads;

  // Each block also takes 1 KB for CUDA's own use.
  const Index all =
      reduction_bytes + tile + weights + inputs + total_size(needs.saved) * layout.threads + 4 * total_size(needs.sums);
  const int together = !needs.streams && 2 * all + 1024 <= room ? needs.most_blocks : 1;
  const auto tiles = ceil_div<Index>(rows, layout.tile_rows);
  const auto waves = ceil_div<Index>(tiles, Index{together} * multiprocessors);
  layout.blocks = static_cast<int>(ceil_div(tiles, waves));

  int& used = layout.shared_bytes = reduction_bytes;
  const auto take = [&](int bytes) { return std::exchange(used, used + bytes); };
  const auto take_weights = [&] {
    for (const auto& [size, place] : needs.weights) *place = used + size <= room ? take(size) : nowhere;
  };
  layout.work_tile = take(tile);
  const bool streams = needs.streams || used + weights + std::min<Index>(inputs, tile) > room;
  streams ? void(layout.chunk = take(most_chunk_bytes)) : take_weights();
  if (used + inputs > room) layout.input_tile = take(tile);
  for (const auto* list : {&needs.inputs, &needs.saved}) {
    for (const auto& [size, place] : *list | std::views::reverse) {
      const int bytes = size * layout.threads;
      *place = used + bytes <= room ? take(bytes)
                                    : first_spilled + std::exchange(layout.spill_bytes, layout.spill_bytes + bytes);
    }
  }
  if (streams) take_weights();
  place_sums(needs, waves > 1 ? room - used : 0, layout);
  if (waves > 1 && !needs.deterministic) pool_sums(layout);
  return layout;
}

LAMINATE_CUDA_INLINE std::string_view why_slower(const MegakernelNeeds& needs, const MegakernelLayout& layout,
                                                 Index rows) {
  if (needs.matrix_bytes > 1U << 20U) return "its matrices take more than 1 MiB, and every block would read them all";
  if (rows > 8192 && needs.strict) return "tf32 is off, and then the layers' own kernels are faster beyond 8192 rows";
  // For each tile, a block adds to its sums in L2, where the layers' own kernels would move the tile's activations.
  const Index spilled_sums = Index{4} * (layout.sums_count - layout.shared_sums_count);
  if (rows > 8192 && 2 * spilled_sums > 5 * total_size(needs.inputs) * layout.threads)
    return "its layers are so wide that their own kernels are faster beyond 8192 rows";
  return {};
}

}  // namespace laminate::detail::gpu
