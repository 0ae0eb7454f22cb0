#pragma once
/// Elementwise kernels. `each` gives a thread one element, and `map` gives it one cell of 16 bytes, from a source to an
/// epilogue.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/elementwise/group.cuh>
#include <laminate/ops/whole_heads.hpp>

namespace laminate::detail::gpu {

/// The launch shape for one thread per item of a `rows` × `items` matrix. Blocks have block_size threads, with x along
/// the items, and the grid is one-dimensional.
struct ElementwiseGrid {
  ElementwiseGrid(Index rows, Index items) {
    while (block.x > 1 && block.x / 2 >= items) block = dim3(block.x / 2, block.y * 2);
    across = static_cast<unsigned>(ceil_div<Index>(items, block.x));
    grid = dim3(static_cast<unsigned>(ceil_div<Index>(rows, block.y) * across));
  }

  dim3 block{block_size, 1};
  dim3 grid;
  unsigned across;  ///< blocks side by side
};

__device__ inline Index thread_row(unsigned across) { return Index{blockIdx.x / across} * blockDim.y + threadIdx.y; }
__device__ inline Index thread_item(unsigned across) { return Index{blockIdx.x % across} * blockDim.x + threadIdx.x; }

template <Functor F>
__global__ void __launch_bounds__(block_size) each_kernel(Index rows, Index cols, unsigned across, F functor) {
  const Index row = thread_row(across);
  const Index col = thread_item(across);
  if (row < rows && col < cols) functor(row, col);
}

template <Source S, Epilogue E>
__global__ void __launch_bounds__(block_size)
    map_kernel(Index rows, Index cols, unsigned across, S source, E epilogue) {
  constexpr int width = pack_width<typename E::Element>;
  const Cell<width> at{thread_row(across), thread_item(across) * width};
  if constexpr (GroupEpilogue<E>) {
    if (at.row >= rows || !epilogue.begin()) return;
    finish_in_group(epilogue, at, static_cast<int>(cols - at.col),
                    [&] { return epilogue.finish(at, source(at), epilogue.fetch(at)); });
  } else {
    if (at.row >= rows || at.col >= cols) return;
    const auto values = source(at);
    if (epilogue.begin()) epilogue.finish(at, values, epilogue.fetch(at));
  }
}

/// A thread takes one cell of each of a strip's rows.
template <Source S, TallyingEpilogue E>
__global__ void __launch_bounds__(block_size)
    tallying_map_kernel(Index rows, Index cols, unsigned across, S source, E epilogue) {
  const Index strip = thread_row(across);
  const Index col = thread_item(across) * row_padding;
  if (strip * E::rows_in_strip >= rows || col >= cols || !epilogue.begin()) return;
  Pack<float, row_padding> sums{};
  for (Index row = strip * E::rows_in_strip; row < math::min(rows, (strip + 1) * E::rows_in_strip); ++row) {
    const Cell<row_padding> at{row, col};
    sums = plus(sums, epilogue.finish(at, source(at), epilogue.fetch(at)));
  }
  epilogue.keep(strip, col, sums);
}

template <Functor F>
void each(cudaStream_t stream, Index rows, Index cols, const F& functor) {
  if (rows == 0 || cols == 0) return;
  const ElementwiseGrid shape(rows, cols);
  each_kernel<<<shape.grid, shape.block, 0, stream>>>(rows, cols, shape.across, functor);
}

template <Source S, Epilogue E>
void map(cudaStream_t stream, Index rows, Index cols, const S& source, const E& epilogue) {
  if (rows == 0 || cols == 0) return;
  if constexpr (TallyingEpilogue<E>) {
    const ElementwiseGrid shape(ceil_div(rows, E::rows_in_strip), cells_across<E>(cols));
    tallying_map_kernel<<<shape.grid, shape.block, 0, stream>>>(rows, cols, shape.across, source, epilogue);
  } else {
    const ElementwiseGrid shape(rows, cells_across<E>(cols));
    map_kernel<<<shape.grid, shape.block, 0, stream>>>(rows, cols, shape.across, source, epilogue);
  }
}

}  // namespace laminate::detail::gpu
