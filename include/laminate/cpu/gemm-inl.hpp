#pragma once
#include <algorithm>
#include <laminate/cpu/gemm.hpp>
#include <laminate/cpu/micro_kernel.hpp>
#include <laminate/cpu/threads.hpp>

namespace laminate::detail::cpu {

/// Splits `extent` into equal tiles of at most `most`, in multiples of `unit`, which divides `most`.
inline Index tile_extent(Index extent, Index most, Index unit) {
  return round_up(ceil_div(extent, ceil_div(extent, most)), unit);
}

struct TileShape {
  Index rows;
  Index cols;
};

/// A weight gradient's tiles are wide, so that its epilogue runs along the weight and its
/// moments. The others' are tall, so that a weight is packed once. Both grow once there are enough to share out.
template <Form F>
TileShape tile_shape(Index rows, Index cols) {
  constexpr Index enough = 16;
  constexpr Index col_unit = 64;
  constexpr Index row_unit = Panel<float>::rows;
  const Index most_rows = F == Form::atb ? 96 : 384;
  const Index most_cols = F == Form::atb ? 576 : col_unit;
  const Index growth = std::clamp<Index>(ceil_div(rows, most_rows) * ceil_div(cols, most_cols) / enough, 1, 2);
  return {tile_extent(rows, most_rows * (F == Form::atb ? growth : 1), row_unit),
          tile_extent(cols, most_cols * (F == Form::atb ? 1 : growth), col_unit)};
}

inline constexpr Index few_rows = 3;

/// A forward GEMM by dot products, which allocates nothing.
template <Floating T>
void tiles_of_dots(const Gemm<Form::abt, T>& problem, TileConsumer<RealOf<T>> consume) {
  constexpr Index most_cols = 64;
  const Index across = ceil_div(problem.cols(), most_cols);
  // It takes about a million multiplications to repay waking other threads.
  for_each_row(ceil_div(problem.rows(), few_rows) * across, problem.k(), [&](Index index) {
    const Index top = index / across * few_rows;
    const Index left = index % across * most_cols;
    RealOf<T> sums[few_rows * most_cols]{};
    const View<RealOf<T>> tile{sums, std::min(few_rows, problem.rows() - top),
                               std::min(most_cols, problem.cols() - left), most_cols};
    for (const auto& [a, b] : problem.terms) {
      for (Index col = 0; col < tile.cols; col += 4) {
        for (Index row = 0; row < tile.rows; ++row)
          add_dots(&a(top + row, 0), b.slice_rows(left + col, std::min<Index>(4, tile.cols - col)), &tile(row, col));
      }
    }
    consume(tile, top, left);
  });
}

template <Form F, Floating T>
void gemm_tiles(const Gemm<F, T>& problem, TileConsumer<RealOf<T>> consume) {
  if constexpr (F == Form::abt) {
    if (real_time || problem.rows() <= few_rows) return tiles_of_dots(problem, consume);
  }
  using R = RealOf<T>;
  const Index rows = problem.rows();
  const Index cols = problem.cols();
  const TileShape most = tile_shape<F>(rows, cols);
  const Index across = ceil_div(cols, most.cols);

  parallel_for(ceil_div(rows, most.rows) * across, [&](Index index) {
    const Index row = index / across * most.rows;
    const Index col = index % across * most.cols;
    const Index height = std::min(most.rows, rows - row);
    const Index width = std::min(most.cols, cols - col);
    Dense<R> tile = Dense<R>::Zero(height, padded_stride<R>(width));
    const View<R> sums{tile.data(), height, width, tile.cols()};
    for (const auto& term : problem.terms) {
      const auto [a, b] = problem.block_of(term, row, height, col, width);
      multiply_add<F, R>(Widened<T>(a), Widened<T>(b), sums);
    }
    consume(sums, row, col);
  });
}

template <Form F, Floating T>
void block_gemm(const BlockGemm<F, T>& problem, bool add) {
  using R = RealOf<T>;
  constexpr Index band = 384;
  const Index bands = ceil_div(problem.result(0).rows, band);
  parallel_for(problem.count * bands, [&](Index index) {
    const auto whole = problem.result(index % problem.count);
    const Index first = index / problem.count * band;
    const auto out = whole.slice_rows(first, std::min(band, whole.rows - first));
    const auto [a, b] = Gemm<F, T>::block_of(problem.term(index % problem.count), first, out.rows, 0, out.cols);
    Dense<R> sums = Dense<R>::Zero(out.rows, out.cols);
    multiply_add<F, R>(Widened<T>(a), Widened<T>(b), as_view(sums));
    for (Index row = 0; row < out.rows; ++row) {
      for (Index col = 0; col < out.cols; ++col) {
        out(row, col) = convert<typename BlockGemm<F, T>::Out>(sums(row, col) + (add ? convert<R>(out(row, col)) : 0));
      }
    }
  });
}

}  // namespace laminate::detail::cpu
