#pragma once
/// The gate of an Attention's output: the heads times the sigmoid of some more columns of the projection.

#include <laminate/core/column_span.hpp>
#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

/// Source: `values` times the gate, which lies in the last columns of `projected`.
template <Floating T>
struct GatedHeads {
  using Element = T;
  View<const T> values, projected;

  LAMINATE_HD ColumnSpan span(Index row) const { return {row, projected.cols - values.cols, values.cols}; }

  template <int W>
  LAMINATE_HD auto gate(Cell<W> at) const {
    const auto logits = span(at.row).read(projected, at);
    return lanes<W>([&](int i) { return math::sigmoid(logits[i]); });
  }

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return times(load(values, at), gate(at));
  }
};

/// Epilogue: given the gradient of the gated `heads`, writes that of the gate's logits.
template <Floating T>
struct OutputGateGradient : EpilogueBase<T> {
  GatedHeads<T> heads;
  View<T> d_projected;

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& dy, Nothing /*fetched*/) const {
    const auto gate = heads.gate(at);
    const auto values = load(heads.values, at);
    heads.span(at.row).write(d_projected, at,
                             lanes<W>([&](int i) { return dy[i] * values[i] * gate[i] * (1 - gate[i]); }));
  }
};

}  // namespace laminate::detail
