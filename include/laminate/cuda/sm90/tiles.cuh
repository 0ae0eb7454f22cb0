#pragma once
/// How the Hopper product divides its result among blocks and warpgroups.

#include <algorithm>
#include <laminate/cuda/sm90/tensor_map.cuh>

namespace laminate::detail::sm90 {

///   slabs      a warpgroup's tile has 64 rows for each
///   cols       and this many columns
///   alternate  the warpgroups take turns, one multiplying while the other runs its epilogue; otherwise they
///              work together, one above the other
///   cluster    how many blocks, one above the other, share each load of B
///   stages     the length of the ring of operands
template <class T>
concept Tiling = (T::slabs * T::cols == 256) && (T::cols / box_rows % T::cluster == 0) && (T::stages >= 2);

template <Tiling Tile>
inline constexpr int tile_rows = Tile::slabs * box_rows * (Tile::alternate ? 1 : 2);

struct Corner {
  int row, col;
};

/// The tiles that each cluster takes. They go row by row through bands of columns, so that a band of B stays in L2.
template <Tiling Tile>
class TileWalk {
public:
  TileWalk(Index height, Index width, Index band_cols)
      : rows(static_cast<int>(height)),
        cols(static_cast<int>(width)),
        down_(ceil_div(rows, tile_rows<Tile> * Tile::cluster)),
        across_(ceil_div(cols, Tile::cols)),
        band_(ceil_div(across_, static_cast<int>(ceil_div(width, band_cols)))) {}

  LAMINATE_HD int count() const { return down_ * across_; }
  __device__ static int rank() { return static_cast<int>(blockIdx.x % Tile::cluster); }
  __device__ static int first() { return static_cast<int>(blockIdx.x / Tile::cluster); }
  __device__ static int step() { return static_cast<int>(gridDim.x / Tile::cluster); }

  __device__ Corner corner(int tile) const {
    const int left = tile / (band_ * down_) * band_;
    const int width = min(band_, across_ - left);
    const int index = tile - left * down_;
    return {(index / width * Tile::cluster + rank()) * tile_rows<Tile>, (left + index % width) * Tile::cols};
  }

  int rows, cols;

private:
  int down_, across_, band_;
};

}  // namespace laminate::detail::sm90
