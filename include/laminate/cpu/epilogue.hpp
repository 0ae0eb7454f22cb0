#pragma once

#include <algorithm>
#include <laminate/ops/grouping.hpp>

namespace laminate::detail::cpu {

/// Passes `values(at)` to the epilogue for the cells of a row from column `first` to `end`.
template <Epilogue E, Callable<Cell<row_padding>> Values>
void finish_row(const E& epilogue, Index row, Index first, Index end, const Values& values) {
  using At = Cell<row_padding>;
  const auto finish = [&](At at) { return epilogue.finish(at, values(at), epilogue.fetch(at)); };
  if constexpr (GroupEpilogue<E>) {
    for (Index left = first; left < end; left += group_size) {
      const Index cells = ceil_div(std::min<Index>(group_size, end - left), row_padding);
      const auto cell = [&](Index i) { return At{row, left + i * row_padding}; };
      decltype(finish(At{})) levels[group_size / row_padding];
      decltype(levels[0].peaks()) peaks{};
      for (Index i = 0; i < cells; ++i) {
        levels[i] = finish(cell(i));
        peaks.include(levels[i].peaks(static_cast<int>(end - cell(i).col)));
      }
      for (Index i = 0; i < cells; ++i) epilogue.commit(cell(i), levels[i], peaks);
    }
  } else {
    for (At at{row, first}; at.col < end; at.col += row_padding) finish(at);
  }
}

}  // namespace laminate::detail::cpu
