#pragma once
/// Column sums, in a fixed order. A block takes up to 16 cells side by side, and its other threads divide their rows.
/// Those threads' partial sums are added in shared memory. Several blocks may share a column, and each then writes a
/// row of partial sums.

#include <algorithm>
#include <bit>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/reduce/rows.cuh>
#include <laminate/ops/column_sums.hpp>

namespace laminate::detail::gpu {

/// The launch shape for a source of T. Its grid has as many rows as the partial sums.
template <Floating T>
struct ColumnGrid {
  ColumnGrid(Index rows, Index cols) {
    const auto cells = static_cast<unsigned>(std::max<Index>(1, ceil_div<Index>(cols, pack_width<T>)));
    block.x = std::clamp(std::bit_ceil(cells), 4U, 16U);
    block.y = block_size / block.x;
    grid.x = ceil_div(cells, block.x);
    // A few waves of blocks, so that the last is short, and at least eight rows for each thread.
    const auto wanted = ceil_div<Index>(4 * card_threads / block_size, grid.x);
    grid.y = static_cast<unsigned>(std::clamp<Index>(rows / (Index{8} * block.y), 1, wanted));
  }

  dim3 block;
  dim3 grid;
};

/// Source: another one, whose values it also stores. `column_sums_kernel` asks for each cell once.
template <Source S, Floating T>
struct StoredOnTheWay {
  using Element = T;
  S source;
  View<T> out;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = source(at);
    store(out, at, values);
    return values;
  }
};

/// The rows are taken in bands of blockDim.y. Row y of `sums` gets the column sums of band y, and of every gridDim.y-th
/// band after it.
template <Source S>
__global__ void __launch_bounds__(block_size) column_sums_kernel(Index rows, Index cols, S source, View<float> sums) {
  constexpr int width = pack_width<typename S::Element>;
  __shared__ CellSums<S, width> partial[block_size];
  static_assert(sizeof partial <= portable_shared_bytes);
  const Index col = (Index{blockIdx.x} * blockDim.x + threadIdx.x) * width;
  CellSums<S, width> own{};
  if (col < cols) {
#pragma unroll 4
    for (unsigned row = blockIdx.y * blockDim.y + threadIdx.y; row < static_cast<unsigned>(rows);
         row += gridDim.y * blockDim.y) {
      own.add(as_few(source(Cell<width>{row, col})));
    }
  }
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = block_size / 2; half >= blockDim.x; half /= 2) {
    if (thread >= half && thread < 2 * half) partial[thread] = own;
    __syncthreads();
    if (thread < half) own.add(partial[thread + half].sums);
  }
  if (threadIdx.y == 0 && col < cols) own.write(sums, Cell<width>{blockIdx.y, col});
}

}  // namespace laminate::detail::gpu
