#pragma once
/// The Hopper GEMM's shared-memory epilogue, which works with any epilogue functor.
///
/// wgmma scatters each row of accumulators over a warp's lanes, in pairs of columns. Each consumer warp therefore
/// passes them through its own shared memory, one subtile of 8 rows × 16 cells at a time. A lane then holds whole cells
/// of 16 bytes, and a half-warp covers 256 contiguous bytes of a row.
///
/// The functor's reads (`fetch`) run one subtile ahead. Those of the first subtile start before the mainloop.

#include <cstddef>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/elementwise/group.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/ops/summing.hpp>
#include <utility>

namespace laminate::detail::sm90 {

/// A SummingEpilogue, and where each warp leaves the sum of its cells of each tile. `sums` may be empty.
template <SummingEpilogue E>
struct WithWarpSums : E {
  View<float> sums;

  /// Adds up the lanes' sums, and leaves the result at (row, col).
  __device__ void keep(int row, int col, float sum) const {
    sum = gpu::warp_sum(sum);
    if (sums && gpu::lane_id() == 0) sums(row, col) = sum;
  }
};

/// Passes a cell to any kind of epilogue. `inside` of its elements lie in the result, which is 0 or less past its edge.
/// `sum` gains what a SummingEpilogue returns. The whole warp must call this.
template <Epilogue E, int W, Functor Fetched>
__device__ void finish_cell(const E& epilogue, Cell<W> at, int inside, const Pack<float, W>& values,
                            const Fetched& fetched, [[maybe_unused]] float& sum) {
  if constexpr (GroupEpilogue<E>) {
    gpu::finish_in_group(epilogue, at, inside, [&] { return epilogue.finish(at, values, fetched); });
  } else if constexpr (SummingEpilogue<E>) {
    if (inside > 0) sum += epilogue.finish(at, values, fetched);
  } else {
    if (inside > 0) epilogue.finish(at, values, fetched);
  }
}

template <class>
inline constexpr bool adds_bias = false;
template <Epilogue Next>
inline constexpr bool adds_bias<AddBias<Next>> = true;

template <Epilogue E, Tiling Tile>
class SharedEpilogue {
  static constexpr int warp_bytes = 8 * 128 * sizeof(float);

public:
  using Function = E;
  static constexpr int shared_bytes = 8 * warp_bytes;
  static constexpr int producer_registers = 40;

  /// Whether what begin_tile reads ahead is small enough to stay in registers through an FP8 mainloop.
  static constexpr bool holds_little = sizeof(std::declval<E>().fetch(Cell<row_padding>{})) <= 16;

  struct Setup {
    explicit Setup(const E& /*epilogue*/) {}
  };

  template <Functor Order>
  __device__ SharedEpilogue(const Setup& /*setup*/, const E& epilogue, const Order& order, std::byte* shared)
      : epilogue_(epilogue),
        cols_(order.cols),
        staging_(reinterpret_cast<float*>(shared + threadIdx.x / 32 % 8 * warp_bytes)) {}

  __device__ void init() const {}
  __device__ void assist(int /*warp*/, const TileScheduler<Tile>& /*scheduler*/) const {}

  __device__ void begin_tile(TileCoord coord, int end_row) {
    end_row_ = end_row;
    row_ = coord.row + static_cast<int>(threadIdx.x / 32 % 4) * 16 + lane() / 16;
    col_ = coord.col + lane() % 16 * width;
    interior_ = coord.row + Tile::m_atoms * box_rows <= end_row && coord.col + Tile::cols <= cols_;
    sum_ = 0;
    if constexpr (holds_bias) {
      const bool present = epilogue_.bias && col_ < cols_;
      bias_ = present ? load_stored(epilogue_.bias, Cell<width>{0, col_}) : Stored<typename E::Element, width>{};
    }
#pragma unroll  // or what the last tile left in the cells beyond the edge would keep its registers
    for (Fetched& cell : fetched_) cell = {};
    fetch<false>(0);
  }

  __device__ void finish_tile(const float (&acc)[Tile::m_atoms][Tile::cols / 2], int /*iteration*/, bool /*last*/) {
#pragma unroll 1  // the functor may be long, and many copies of it would overflow the instruction cache
    for (int subtile = 0; subtile < subtiles; ++subtile) {
#pragma unroll
      for (int candidate = 0; candidate < subtiles; ++candidate) {
        if (candidate == subtile) stage(acc, candidate);
      }
      __syncwarp();
      // A tile away from the result's edges needs no branches, so the long chains of arithmetic of its cells can
      // overlap.
      interior_ ? finish_subtile<true>(subtile) : finish_subtile<false>(subtile);
      __syncwarp();
    }
    if constexpr (SummingEpilogue<E>) {
      const int row = row_ / (Tile::m_atoms * box_rows) * 4 + static_cast<int>(threadIdx.x / 32 % 4);
      epilogue_.keep(row, col_ / Tile::cols, sum_);
    }
  }

private:
  static constexpr int width = gpu::pack_width<typename E::Element>;
  static constexpr int subtile_cols = 16 * width;
  static constexpr int across = Tile::cols / subtile_cols;
  static constexpr int subtiles = Tile::m_atoms * 2 * across;
  static constexpr int cells = 4;  // for each lane, in one subtile
  using Fetched = decltype(std::declval<E>().fetch(Cell<width>{}));
  static constexpr bool fetches_early = sizeof(Fetched) <= 32;  // there are registers for two subtiles' reads

  /// Where all of a lane's cells lie in the same columns, their bias is read once for the tile.
  static constexpr bool holds_bias = adds_bias<E> && across == 1;

  __device__ static int lane() { return gpu::lane_id(); }

  __device__ Cell<width> cell(int subtile, int i) const {
    const int band = subtile / across;
    return {row_ + band / 2 * 64 + band % 2 * 8 + 2 * i, col_ + subtile % across * subtile_cols};
  }

  template <bool Interior>
  __device__ bool inside(Cell<width> at) const {
    return Interior || (static_cast<int>(at.row) < end_row_ && static_cast<int>(at.col) < cols_);
  }

  template <bool Interior>
  __device__ void fetch(int subtile) {
#pragma unroll
    for (int i = 0; i < cells; ++i) {
      if (const Cell<width> at = cell(subtile, i); inside<Interior>(at)) fetched_[i] = epilogue_.fetch(at);
    }
  }

  template <bool Interior>
  __device__ void finish_subtile(int subtile) {
    Fetched ready[cells];
#pragma unroll
    for (int i = 0; i < cells; ++i) ready[i] = fetched_[i];
    if (Interior && fetches_early && subtile + 1 < subtiles) fetch<Interior>(subtile + 1);
    // The compiler will not move a read of the staging memory above the functor's stores, so it is made a cell ahead.
    Pack<float, width> next = staged(0);
#pragma unroll
    for (int i = 0; i < cells; ++i) {
      const Cell<width> at = cell(subtile, i);
      const Pack<float, width> values = next;
      if (i + 1 < cells) next = staged(i + 1);
      const int elements = Interior                              ? width
                           : static_cast<int>(at.row) < end_row_ ? cols_ - static_cast<int>(at.col)
                                                                 : 0;
      if constexpr (holds_bias) {
        finish_cell(epilogue_.next, at, elements, plus(values, widen(bias_)), ready[i], sum_);
      } else {
        finish_cell(epilogue_, at, elements, values, ready[i], sum_);
      }
    }
    if (!(Interior && fetches_early) && subtile + 1 < subtiles) fetch<Interior>(subtile + 1);
  }

  /// The offset, in floats, of a row's `quad`-th four accumulators in the staging memory. The swizzle avoids bank
  /// conflicts for both the writes and the reads.
  __device__ static int offset(int row, int quad) {
    return row * subtile_cols + (quad & ~7) * 4 + 4 * ((quad & 7) ^ (row & 3) * 2 ^ (quad >> 3 & 1));
  }

  /// Writes this lane's accumulators of a subtile to the staging memory.
  __device__ void stage(const float (&acc)[Tile::m_atoms][Tile::cols / 2], int subtile) const {
    const int band = subtile / across;
#pragma unroll
    for (int group = 0; group < subtile_cols / 8; ++group) {
      const int first = 4 * (subtile % across * (subtile_cols / 8) + group) + band % 2 * 2;
      float* to =
          staging_ + offset(lane() / 4, (2 * group & 15) | (lane() >> 1 & 1)) + group / 8 * 64 + (lane() & 1) * 2;
      *reinterpret_cast<float2*>(to) = {acc[band / 2][first], acc[band / 2][first + 1]};
    }
  }

  /// Reads this lane's cell number `i` from the staging memory.
  __device__ Pack<float, width> staged(int i) const {
    Pack<float, 4> quads[width / 4];
#pragma unroll
    for (int q = 0; q < width / 4; ++q) {
      quads[q] = *reinterpret_cast<const Pack<float, 4>*>(staging_ +
                                                          offset(2 * i + lane() / 16, lane() % 16 * (width / 4) + q));
    }
    return lanes<width>([&](int j) { return quads[j / 4][j % 4]; });
  }

  const E& epilogue_;
  const int& cols_;
  float* staging_;
  int end_row_ = 0;
  int row_ = 0;
  int col_ = 0;
  bool interior_ = false;
  float sum_ = 0;  // of what a SummingEpilogue has returned in this tile
  Stored<typename E::Element, width> bias_{};
  Fetched fetched_[cells];
};

}  // namespace laminate::detail::sm90
