#pragma once
/// A long table that is narrower than a cell would be mostly padding. The model therefore folds it: `fold` of its rows
/// lie end to end in each stored row. Optimizers and ranks see only the stored shape, and layers and files only the
/// table's own.

#include <laminate/core/functor.hpp>
#include <laminate/params/parameter.hpp>

namespace laminate::detail {

/// A stored parameter in its own shape. Unless its fold is 1, the rows are not whole cells.
template <Scalar T>
View<T> in_own_shape(View<T> stored, Index rows, Index cols) {
  return stored.cols == cols ? stored : View<T>{stored.data, rows, cols, cols};
}

/// A cell of such a view.
template <Floating T, int W>
LAMINATE_HD Pack<RealOf<T>, W> load_unpadded(View<const T> table, Cell<W> at) {
  return lanes<W>([&](int i) { return at.col + i < table.cols ? convert<RealOf<T>>(table(at.row, at.col + i)) : 0; });
}

/// A function of a weight's own row and column.
template <class F, class R>
concept ElementFunction = Functor<F> && std::is_invocable_r_v<R, const F&, Index, Index>;

/// For `each` over the stored elements: writes a [rows, cols] matrix in its parameter's stored shape.
template <std::floating_point R, ElementFunction<R> F>
struct Fold {
  F element;
  Index rows;
  int cols;
  View<R> stored;

  LAMINATE_HD void operator()(Index row, Index col) const {
    const Index own = row * (static_cast<int>(stored.cols) / cols) + static_cast<int>(col) / cols;
    stored(row, col) = own < rows ? element(own, static_cast<int>(col) % cols) : 0;
  }
};

}  // namespace laminate::detail
