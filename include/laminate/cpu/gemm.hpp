#pragma once

/// GEMMs on the CPU. Each thread forms one tile and hands it to the epilogue while it is still in cache. Tiles depend
/// on the shape alone, so the thread count does not change the bits.

#include <laminate/core/function_ref.hpp>
#include <laminate/cpu/epilogue.hpp>
#include <laminate/ops/gemm.hpp>

namespace laminate::detail::cpu {

/// Takes a tile of accumulators, whose first is at (row, col) of the result. Several threads call it at once.
template <std::floating_point R>
using TileConsumer = FunctionRef<void(View<R> tile, Index row, Index col)>;

template <Form F, Floating T>
void gemm_tiles(const Gemm<F, T>& problem, TileConsumer<RealOf<T>> consume);

template <Form F, Floating T, Epilogue E>
void gemm(const Gemm<F, T>& problem, E epilogue) {
  if (!epilogue.begin()) return;
  gemm_tiles(problem, [&](View<RealOf<T>> tile, Index row, Index col) {
    E own = epilogue;  // a local copy, which the compiler knows that no store changes
    const auto values = [&](Cell<row_padding> at) { return load(tile, Cell<row_padding>{at.row - row, at.col - col}); };
    for (Index r = 0; r < tile.rows; ++r) finish_row(own, row + r, col, col + tile.cols, values);
  });
}

/// Threads share out the blocks, and each block's result in bands of rows.
template <Form F, Floating T>
void block_gemm(const BlockGemm<F, T>& problem, bool add);

}  // namespace laminate::detail::cpu

#ifndef LAMINATE_COMPILED
#include <laminate/cpu/gemm-inl.hpp>
#endif
