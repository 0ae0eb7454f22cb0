#pragma once
/// The GEMMs of a large matrix with thin ones, whose time is that of reading it.

#include <laminate/core/functor.hpp>
#include <laminate/ops/gemm.hpp>
#include <laminate/ops/partial_sums.hpp>
#include <laminate/runtime/queue.hpp>

namespace laminate::detail {

/// matrixᵀ × left, and unless `right` is empty also matrix × rightᵀ. The rank must be whole cells.
template <Floating T>
struct ThinGemms {
  View<const T> matrix;   ///< [rows, cols]
  View<const T> left;     ///< [rows, rank]
  bool transposed;        ///< the first result is [rank, cols], and not [cols, rank]
  View<const T> right{};  ///< [rank, cols]
  View<T> by_rows{};      ///< [rows, rank]: the second result
};

/// As two plain GEMMs.
template <Operations Ops, Floating T>
PartialSums<RealOf<T>> thin_gemms_in_turn(Ops& ops, std::string_view name, const ThinGemms<T>& gemms) {
  if (const Factors<T> term{gemms.matrix, gemms.right}; gemms.right)
    ops.template product<Form::abt, T>(name, {&term, 1}, Store(gemms.by_rows));
  const Factors<T> term =
      gemms.transposed ? Factors<T>{gemms.left, gemms.matrix} : Factors<T>{gemms.matrix, gemms.left};
  const auto sums = ops.template allocate<RealOf<T>>(term.a.cols, term.b.cols);
  ops.template product<Form::atb, T>(name, {&term, 1}, Store(sums.view()));
  return {sums};
}

}  // namespace laminate::detail
