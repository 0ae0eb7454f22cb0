#pragma once
/// A TmaEpilogue's chunk for an InPlaceEpilogue: a box of 64 rows × 128 bytes from every plane.

#include <cstddef>
#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>

namespace laminate::detail::sm90 {

/// The first of a consumer warp's 16 rows of a chunk.
__device__ inline int warp_top() { return static_cast<int>(threadIdx.x / 32 % 4) * 16; }

/// A lane's eight elements of a 16 × 16 block, in the layout of the accumulators.
template <Floating T>
using Pairs = Stored<T, 2>[4];

/// Reads, or with `Writes` writes, the `index`-th 16 × 16 block of this warp's rows of a box.
template <bool Writes, Floating T>
__device__ void transfer(Pairs<T>& pairs, std::byte* box, int index) {
  const int top = warp_top() * box_row_bytes;
  if constexpr (gpu::MmaTraits<T>::has_ldmatrix) {
    const std::uint32_t at = shared_address(box) + top + gpu::ldmatrix_offset<box_rows>(index);
    auto words = lanes<4>([&](int i) { return Writes ? pairs[i][0] : 0U; });
    Writes ? gpu::stmatrix(at, words.values) : gpu::ldmatrix(at, words.values);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i][0] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned byte = (gpu::fragment_col() + 16 * index + gpu::fragment_col_offset(2 * i)) * sizeof(T);
      const int offset = top + i % 2 * 8 * box_row_bytes + gpu::swizzled(gpu::fragment_row(0), byte / 16) + byte % 16;
      auto& cell = *reinterpret_cast<Stored<T, 2>*>(box + offset);
      Writes ? cell = pairs[i] : pairs[i] = cell;
    }
  }
}

/// Where a lane's accumulators number `first` and `first + 1` of the chunk at `corner` belong.
__device__ inline Cell<2> cell_of(TileCoord corner, int first) {
  return {corner.row + warp_top() + gpu::fragment_row(gpu::half_of(first)),
          corner.col + gpu::fragment_col() + gpu::fragment_col_offset(first)};
}

template <InPlaceEpilogue E>
class PlainChunk {
  using T = typename E::Element;

public:
  using Function = E;
  static constexpr int planes = E::planes;

  LAMINATE_HD static constexpr int offset(int plane) { return plane * box_bytes; }
  static bool present(const E& epilogue, int plane) { return static_cast<bool>(epilogue.plane(plane)); }
  static CUtensorMap map(const E& epilogue, int plane) {
    return tensor_map<T>(epilogue.plane(present(epilogue, plane) ? plane : 0));
  }

  __device__ void begin_tile(const E& /*epilogue*/, TileCoord /*corner*/, int /*rows*/) {}
  __device__ void end_tile(const E& /*epilogue*/, TileCoord /*corner*/, int /*rows*/) {}

  __device__ void rewrite(const E& epilogue, std::byte* stage, int /*chunk*/, TileCoord corner, const float* acc) {
    constexpr int matrices = box_cols<T> / 16;
    Pairs<T> blocks[matrices][planes];
    const auto read = [&](int matrix) {
#pragma unroll
      for (int p = 0; p < planes; ++p) transfer<false, T>(blocks[matrix][p], stage + offset(p), matrix);
    };
    read(0);
#pragma unroll
    for (int matrix = 0; matrix < matrices; ++matrix) {
      if (matrix + 1 < matrices) read(matrix + 1);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int first = 8 * matrix + 2 * pair;
        Stored<T, 2> cells[planes];
#pragma unroll
        for (int p = 0; p < planes; ++p) cells[p] = blocks[matrix][p][pair];
        epilogue.rewrite(cell_of(corner, first), Pack<float, 2>{acc[first], acc[first + 1]}, cells);
#pragma unroll
        for (int p = 0; p < planes; ++p) blocks[matrix][p][pair] = cells[p];
      }
#pragma unroll
      for (int p = 0; p < planes; ++p) transfer<true, T>(blocks[matrix][p], stage + offset(p), matrix);
    }
  }
};

}  // namespace laminate::detail::sm90
