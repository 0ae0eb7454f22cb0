#pragma once

#include <laminate/layers/basic/more_activations.hpp>
#include <laminate/layers/losses/chunked_head.hpp>

namespace laminate {

/// A head whose logits go through a SoftCap, unless `cap` is 0. Like a Linear, it is scored in chunks.
template <Index In = dynamic, Index Out = dynamic>
struct CappedLinear : Linear<In, Out> {
  double cap;

  CappedLinear(const Linear<In, Out>& linear, double limit) : Linear<In, Out>(linear), cap(limit) {
    detail::require_non_negative("a soft cap", cap);
  }

  SoftCap soft_cap() const { return SoftCap({cap}); }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    auto [y, input] = Linear<In, Out>::forward(ctx, std::move(x));
    TensorOf<C> uncapped;
    if (cap > 0) y = soft_cap().forward(ctx, uncapped = y).output;
    return Forward{std::move(y), std::pair(std::move(input), std::move(uncapped))};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, std::pair<detail::OperandOf<C>, TensorOf<C>> saved, TensorOf<C> dy) const {
    if (cap > 0) dy = soft_cap().backward(ctx, std::move(saved.second), std::move(dy));
    return Linear<In, Out>::backward(ctx, std::move(saved.first), std::move(dy));
  }
};

template <Index In, Index Out, Loss L, Value Target>
struct Fusion<CappedLinear<In, Out>, detail::Scored<L, Target>>
    : detail::ChunkedHead<CappedLinear<In, Out>, L, Target> {
  using detail::ChunkedHead<CappedLinear<In, Out>, L, Target>::ChunkedHead;
};

}  // namespace laminate
