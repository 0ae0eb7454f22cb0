#pragma once
/// What the back ends' `column_sums` share. A source may give a `Few` of packs for each cell, one for each of several
/// matrices, which are then summed in one pass. Their sums lie side by side in the result.

#include <laminate/core/functor.hpp>

namespace laminate::detail {

template <std::floating_point R, int W>
LAMINATE_HD Few<Pack<R, W>, 1> as_few(const Pack<R, W>& pack) {
  return {{pack}};
}

template <Functor V, int Count>
LAMINATE_HD Few<V, Count> as_few(const Few<V, Count>& packs) {
  return packs;
}

/// The running sums of one column of cells.
template <Source S, int W>
struct CellSums {
  using Values = Pack<RealOf<typename S::Element>, W>;
  static constexpr int count = sizeof(as_few(std::declval<const S&>()(Cell<W>{}))) / sizeof(Values);
  Few<Values, count> sums;

  /// The columns of the result, for a source of `cols`.
  static Index result_cols(Index cols) { return count == 1 ? cols : count * round_up(cols, row_padding); }

  LAMINATE_HD void add(const Few<Values, count>& packs) {
    LAMINATE_UNROLL
    for (int i = 0; i < count; ++i) sums[i] = plus(sums[i], packs[i]);
  }

  LAMINATE_HD void write(View<RealOf<typename S::Element>> result, Cell<W> at) const {
    LAMINATE_UNROLL
    for (int i = 0; i < count; ++i) store(result, Cell<W>{at.row, at.col + i * (result.cols / count)}, sums[i]);
  }
};

}  // namespace laminate::detail
