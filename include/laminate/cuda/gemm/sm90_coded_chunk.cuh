#pragma once
/// A TmaEpilogue's chunk for an InPlaceGroupEpilogue in bf16: 64 × 64 elements of its tensor, and as many codes of each
/// quantised plane.
///
/// In the accumulators, a row of the chunk lies in the four lanes of a quad, so two shuffles find a group's peak. A row
/// of a tile has only 8 bytes of scales, too few for TMA. Instead, lane c of each quad loads those of chunk c ahead of
/// the mainloop, hands them round when they are due, and stores the new ones after the tile.

#include <laminate/cuda/elementwise/group.cuh>
#include <laminate/cuda/gemm/sm90_plain_chunk.cuh>

namespace laminate::detail::sm90 {

template <InPlaceGroupEpilogue E>
  requires std::same_as<typename E::Element, bf16>
class CodedChunk {
  static constexpr int cols = box_cols<bf16>;
  static constexpr int coded = E::coded_planes;

public:
  using Function = E;
  static constexpr int planes = 1 + coded;

  LAMINATE_HD static constexpr int offset(int plane) {
    return plane == 0 ? 0 : box_bytes + (plane - 1) * box_rows * cols;
  }
  static bool present(const E& epilogue, int plane) { return plane == 0 || epilogue.coded_plane(plane - 1); }

  static CUtensorMap map(const E& epilogue, int plane) {
    const View<bf16> own = epilogue.plane(0);
    if (plane == 0) return tensor_map<bf16>(own);
    const CodedView codes = epilogue.coded_plane(plane - 1);
    return encode_tensor_map(CU_TENSOR_MAP_DATA_TYPE_UINT8, codes ? static_cast<void*>(codes.data) : own.data,
                             {own.cols, own.rows}, {codes ? codes.stride : own.stride * 2}, {cols, box_rows},
                             CU_TENSOR_MAP_SWIZZLE_64B);
  }

  __device__ void begin_tile(const E& epilogue, TileCoord tile, int rows) {
    for_own_scales(epilogue, tile, rows,
                   [](std::uint32_t& held, const std::uint32_t* stored) { held = stored != nullptr ? *stored : 0; });
  }

  __device__ void end_tile(const E& epilogue, TileCoord tile, int rows) {
    for_own_scales(epilogue, tile, rows, [](std::uint32_t held, std::uint32_t* stored) {
      if (stored != nullptr) *stored = held;
    });
  }

  __device__ void rewrite(const E& epilogue, std::byte* stage, int chunk, TileCoord corner, const float* acc) {
    Scales scales;
    for_each_scale([&](int half, int k) { scales[half][k] = __shfl_sync(gpu::whole_warp, held_[half][k], chunk, 4); });
    rewrite_group(epilogue, stage, 0, corner, acc, scales);
    rewrite_group(epilogue, stage, 1, corner, acc, scales);
    for_each_scale([&](int half, int k) {
      if (gpu::lane_id() % 4 == chunk) held_[half][k] = scales[half][k];
    });
  }

private:
  /// By half of the fragment and by plane: the scales of a row's two groups in a chunk, in one word.
  using Scales = std::uint32_t[2][coded];

  /// Of a lane's accumulators in a group. Pair p lies in half p % 2 of the fragment.
  static constexpr int pairs = 8;

  /// The group's scales leave the low ends of `scales`, and its new ones enter at the high ends.
  __device__ static void rewrite_group(const E& epilogue, std::byte* stage, int group, TileCoord corner,
                                       const float* acc, Scales& scales) {
    const auto cell = [&](int pair) { return cell_of(corner, 2 * (pairs * group + pair)); };
    Pairs<bf16> values[2];
    CodedCell<2> cells[pairs][coded];
#pragma unroll
    for (int i = 0; i < 2; ++i) transfer<false, bf16>(values[i], stage, 2 * group + i);
    for_each_code(
        [&](int pair, int k) { cells[pair][k] = {{*codes(stage, pairs * group + pair, k)}, scales[pair % 2][k]}; });

    Levels<coded, 2> levels[pairs];
    Peaks<coded> peaks[2]{};
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      const float* sums = acc + 2 * (pairs * group + pair);
      levels[pair] =
          epilogue.rewrite(cell(pair), Pack<float, 2>{sums[0], sums[1]}, values[pair / 4][pair % 4], cells[pair]);
      peaks[pair % 2].include(levels[pair].peaks());
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) transfer<true, bf16>(values[i], stage, 2 * group + i);
    if (const auto end = static_cast<int>(epilogue.coded_plane(0).cols); corner.col + cols > end) {
      peaks[0] = peaks[1] = {};
#pragma unroll
      for (int pair = 0; pair < pairs; ++pair)
        peaks[pair % 2].include(levels[pair].peaks(end - static_cast<int>(cell(pair).col)));
    }
    gpu::share<4>(peaks[0]);
    gpu::share<4>(peaks[1]);

    for_each_code([&](int pair, int k) {
      cells[pair][k] = epilogue.encode(k, cell(pair), levels[pair], peaks[pair % 2]);
      *codes(stage, pairs * group + pair, k) = static_cast<std::uint16_t>(cells[pair][k].codes[0]);
    });
    for_each_scale(
        [&](int half, int k) { scales[half][k] = __byte_perm(scales[half][k], cells[half][k].scale, 0x5432); });
  }

  template <Callable<int, int> Visit>
  __device__ static void for_each_code(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < pairs * coded; ++i) visit(i / coded, i % coded);
  }

  template <Callable<int, int> Visit>
  __device__ static void for_each_scale(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 2 * coded; ++i) visit(i / coded, i % coded);
  }

  /// The two codes of a lane's pair of the chunk. With the 64-byte swizzle, a warp's eight rows lie in different banks.
  __device__ static std::uint16_t* codes(std::byte* stage, int pair, int k) {
    const int row = warp_top() + gpu::fragment_row(0);
    const int unit = pair / 4 ^ (row >> 1 & 3);
    const int within = pair / 2 % 2 * 8 + gpu::fragment_col();
    return reinterpret_cast<std::uint16_t*>(stage + offset(1 + k) + (row + pair % 2 * 8) * cols + 16 * unit + within);
  }

  /// Calls `visit(held, stored)` on each of this lane's words of two scales. `stored` is null where there is none.
  template <Callable<std::uint32_t&, std::uint32_t*> Visit>
  __device__ void for_own_scales(const E& epilogue, TileCoord tile, int rows, const Visit& visit) {
    const int chunk = gpu::lane_id() % 4;
    const int col = tile.col + chunk % 2 * cols;
    for_each_scale([&](int half, int k) {
      const int row = tile.row + chunk / 2 * box_rows + warp_top() + gpu::fragment_row(half);
      const CodedView plane = epilogue.coded_plane(k);
      const bool inside = plane && row < rows && col < plane.cols;
      visit(held_[half][k], inside ? reinterpret_cast<std::uint32_t*>(plane.scale(row, col)) : nullptr);
    });
  }

  Scales held_{};
};

}  // namespace laminate::detail::sm90
