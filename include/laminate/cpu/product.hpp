#pragma once
/// Matrix products on the CPU. Each thread forms one tile with Eigen and hands it to the epilogue while it
/// is still in cache. Tiles depend on the shape alone, so the thread count does not change the bits.

#include <algorithm>
#include <laminate/core/functor.hpp>
#include <laminate/core/product.hpp>
#include <laminate/cpu/eigen.hpp>

namespace laminate::detail::cpu {

/// Splits `extent` into an even number of equal tiles of at most `most`, unless one small tile covers it.
inline Index tile_extent(Index extent, Index most) {
  if (extent <= most / 4) return round_up(extent, row_padding);
  return round_up(ceil_div(extent, round_up(ceil_div(extent, most), Index{2})), 2 * row_padding);
}

template <Form F, Floating T, Epilogue E>
void product(const Product<F, T>& product, E epilogue) {
  using R = RealOf<T>;
  if (!epilogue.begin()) return;
  const Index rows = product.rows();
  const Index cols = product.cols();
  constexpr Index most = 512;
  const bool split_rows = rows > most || rows > cols;
  const Index tile_rows = split_rows ? tile_extent(rows, most) : rows;
  const Index tile_cols = split_rows && cols <= most ? round_up(cols, row_padding) : tile_extent(cols, most);
  const Index across = ceil_div(cols, tile_cols);

  parallel_for(ceil_div(rows, tile_rows) * across, [&](Index index) {
    const Index row = index / across * tile_rows;
    const Index col = index % across * tile_cols;
    const Index height = std::min(tile_rows, rows - row);
    const Index width = std::min(tile_cols, cols - col);
    Dense<R> tile = Dense<R>::Zero(height, tile_cols);
    const View<R> sums{tile.data(), height, width, tile_cols};
    for (const auto& term : product.terms) {
      const auto [a, b] = product.block_of(term, row, height, col, width);
      multiply_add<F, R>(Widened<T>(a), Widened<T>(b), sums);
    }
    for (Index r = 0; r < height; ++r) {
      for (Index c = 0; c < width; c += row_padding) {
        const Cell<row_padding> at{row + r, col + c};
        epilogue.finish(at, load(sums, Cell<row_padding>{r, c}), epilogue.fetch(at));
      }
    }
  });
}

}  // namespace laminate::detail::cpu
