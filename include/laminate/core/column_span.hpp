#pragma once

#include <laminate/core/pack.hpp>

namespace laminate::detail {

/// Some columns of one row, such as a head's. They may start and end anywhere, and cells count from their start.
struct ColumnSpan {
  Index row, first, size;

  LAMINATE_HD bool in_cells() const { return (first | size) % row_padding == 0; }

  template <Floating T, int W>
  LAMINATE_HD Pack<RealOf<T>, W> read(const View<T>& view, Cell<W> at) const {
    if (in_cells()) return load(view, Cell<W>{row, first + at.col});
    return lanes<W>([&](int i) { return at.col + i < size ? convert<RealOf<T>>(view(row, first + at.col + i)) : 0; });
  }

  template <Floating T, int W>
  LAMINATE_HD void write(View<T> view, Cell<W> at, const Pack<RealOf<T>, W>& values) const {
    if (in_cells()) return store(view, Cell<W>{row, first + at.col}, values);
    LAMINATE_UNROLL
    for (int i = 0; i < W; ++i) {
      if (at.col + i < size) view(row, first + at.col + i) = convert<T>(values[i]);
    }
  }
};

}  // namespace laminate::detail
