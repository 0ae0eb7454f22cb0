#pragma once
/// How the Hopper GEMM divides its result into tiles, orders them, and schedules them on clusters.

#include <cstddef>
#include <laminate/core/extent.hpp>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/sm90.cuh>

namespace laminate::detail::sm90 {

/// The shape of a block's work. A tile is what its consumer warpgroups accumulate in their registers.
///   m_atoms  one warpgroup's rows of the tile, in wgmma atoms of 64
///   cols     the tile's columns
///   cluster  1 block, or 2 that share one operand by TMA multicast
///   stages   the length of the operand pipeline
///   sharers  the warpgroups that work on each tile: 1 if the two take turns, or 2
template <class T>
concept Tiling =
    (T::m_atoms * T::cols == 256) && (T::cluster == 1 || T::cluster == 2) && (T::stages >= 2) && (T::stages <= 8);

template <Tiling Tile>
inline constexpr int tile_rows = Tile::sharers * Tile::m_atoms * box_rows;

template <Tiling Tile>
__device__ int cluster_rank() {
  return static_cast<int>(blockIdx.x % Tile::cluster);
}

/// The first row and column of a block's tile.
struct TileCoord {
  int row, col;
  int part = 0;  ///< the slice of K in a split-K GEMM, or the group in a grouped GEMM
};

/// Maps tile numbers to coordinates. A number stands for one tile in each block of a cluster, stacked vertically. The
/// numbers run row by row within a band of columns, and then through the next band, so that the band of B stays in L2.
template <Tiling Tile>
class TileOrder {
public:
  TileOrder(Index height, Index width, Index band_cols)
      : rows(static_cast<int>(height)),
        cols(static_cast<int>(width)),
        down_(ceil_div(rows, tile_rows<Tile> * Tile::cluster)),
        across_(ceil_div(cols, Tile::cols)),
        band_(ceil_div(across_, static_cast<int>(ceil_div(width, band_cols)))) {}

  /// The tiles on and above the diagonal of a square result, with K split into `parts` slices. The slices' results are
  /// stacked vertically.
  static TileOrder triangle(Index size, int parts) {
    static_assert(tile_rows<Tile> == Tile::cols && Tile::cluster == 1);
    TileOrder order(size, size, size);
    order.triangle_ = order.across_ * (order.across_ + 1) / 2;
    order.parts = parts;
    order.rows = parts * order.down_ * Tile::cols;
    return order;
  }

  LAMINATE_HD int count() const { return triangle_ > 0 ? parts * triangle_ : down_ * across_; }

  /// Where this block's tile lies, for the cluster's tile number `tile`.
  __device__ TileCoord coord(int tile) const {
    if (Tile::cluster == 1 && triangle_ > 0) {
      int row = tile % triangle_;
      int col = 0;
      while (row > col) row -= ++col;
      return {row * Tile::cols, col * Tile::cols, tile / triangle_};
    }
    const int left = tile / (band_ * down_) * band_;
    const int width = min(band_, across_ - left);
    const int index = tile - left * down_;
    return {(index / width * Tile::cluster + cluster_rank<Tile>()) * tile_rows<Tile>,
            (left + index % width) * Tile::cols};
  }

  /// The row of the result where a tile goes.
  __device__ int result_row(TileCoord coord) const { return coord.row + coord.part * down_ * tile_rows<Tile>; }

  /// The first row of the result that the tile must not write.
  __device__ int end_row(TileCoord /*coord*/) const { return rows; }

  int rows, cols;  ///< of the result
  int parts = 1;

private:
  int down_, across_, band_;
  int triangle_ = 0;  // the number of tiles in a triangle, or 0 for a rectangle
};

/// A dynamic tile scheduler: the sequence of tiles that a cluster works on. The cluster takes its next tile from a
/// global counter as it becomes free. The tiles in flight on the card therefore stay neighbours, which share operands
/// in L2 and pages in DRAM.
///
/// The first block's producer publishes each tile number in a ring in shared memory. A slot has 16 bytes: an mbarrier,
/// and then the number.
template <Tiling Tile>
class TileScheduler {
  /// Slots are reused without waiting, so there must be more than the producer can be ahead of the slowest reader: one
  /// tile for each pipeline stage, and three in epilogues.
  static constexpr int slots = 16;

public:
  static constexpr int shared_bytes = slots * 16;
  static constexpr int end = -1;

  __device__ explicit TileScheduler(std::byte* shared) : shared_(shared) {}

  __device__ void init() const {
    for (int slot = 0; slot < slots; ++slot) barrier(slot).init(1);
  }

  /// The tile that the cluster works on in `iteration`, or `end`. Waits until it has been published.
  __device__ int operator[](int iteration) const {
    if (iteration == 0) return static_cast<int>(blockIdx.x / Tile::cluster);
    barrier(iteration - 1).wait((iteration - 1) / slots % 2);
    return *reinterpret_cast<const volatile int*>(slot(iteration - 1) + 8);
  }

  /// Publishes the tile of `iteration` to every block of the cluster. Only one thread of the cluster calls this.
  __device__ void publish(int iteration, int tile) const {
    if constexpr (Tile::cluster == 1) {
      *reinterpret_cast<volatile int*>(slot(iteration - 1) + 8) = tile;
      barrier(iteration - 1).arrive();
    } else {
      for (unsigned rank = 0; rank < Tile::cluster; ++rank)
        barrier(iteration - 1).store_remote(rank, barrier(iteration - 1).address + 8, tile);
    }
  }

private:
  __device__ std::byte* slot(unsigned index) const { return shared_ + index % slots * 16; }
  __device__ Mbarrier barrier(unsigned index) const { return {shared_address(slot(index))}; }

  std::byte* shared_;
};

}  // namespace laminate::detail::sm90
