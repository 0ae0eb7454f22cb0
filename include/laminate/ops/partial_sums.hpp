#pragma once
/// The result of a GEMM whose K was split, left for the kernel that reads it to add up.

#include <laminate/core/pack.hpp>
#include <laminate/memory/tensor.hpp>

namespace laminate::detail {

/// Source: the sum of `count` matrices, stacked `pitch` rows apart.
template <std::floating_point R>
struct SumOfParts {
  using Element = R;
  View<const R> parts;
  Index pitch;
  int count;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    Pack<R, W> sum = load(parts, at);
    for (int part = 1; part < count; ++part) sum = plus(sum, load(parts, Cell<W>{at.row + part * pitch, at.col}));
    return sum;
  }
};

/// The matrix is the sum of `count` parts, one above the other.
template <std::floating_point R>
struct PartialSums {
  Tensor<R> parts{};
  int count = 1;

  SumOfParts<R> source() const { return {parts, parts.rows() / count, count}; }
};

}  // namespace laminate::detail
