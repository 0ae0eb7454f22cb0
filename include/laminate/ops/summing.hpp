#pragma once
/// Epilogues that also reduce a GEMM's result to one number.

#include <laminate/core/functor.hpp>
#include <laminate/runtime/queue.hpp>

namespace laminate::detail {

/// An epilogue whose `finish` returns a number for each cell of eight, for `summed_product` to add up.
template <class E>
concept SummingEpilogue =
    Epilogue<E> && requires(const E epilogue, Cell<row_padding> at, Pack<RealOf<typename E::Element>, row_padding> x) {
      { epilogue.finish(at, x, epilogue.fetch(at)) } -> std::floating_point;
    };

/// Epilogue: runs `Inner`, and keeps each cell's number in `sums`, unless that is empty.
template <SummingEpilogue Inner>
struct KeepCellSums : Inner {
  using R = RealOf<typename Inner::Element>;
  View<R> sums;

  template <Functor Fetched>
  LAMINATE_HD void finish(Cell<row_padding> at, const Pack<R, row_padding>& values, const Fetched& fetched) const {
    const R sum = Inner::finish(at, values, fetched);
    if (sums) sums(at.row, at.col / row_padding) = sum;
  }
};

/// `summed_product` by way of memory. `run` passes a result of [rows, cols] to the epilogue that it is given.
template <Operations Ops, SummingEpilogue E, Callable<const KeepCellSums<E>&> Run>
void sum_through_cells(Ops& ops, std::string_view name, Index rows, Index cols, const E& epilogue, double* total,
                       const Run& run) {
  using R = RealOf<typename E::Element>;
  const auto sums = total != nullptr ? ops.template allocate<R>(rows, ceil_div(cols, row_padding)) : Tensor<R>{};
  run(KeepCellSums<E>{epilogue, sums.view()});
  if (sums) ops.sum(name, sums.rows(), sums.cols(), Read<R>{sums}, total);
}

}  // namespace laminate::detail
