#pragma once

#include <laminate/layers/context.hpp>

namespace laminate {

namespace detail {

/// Source: factor × x.
template <Floating T>
struct Scaled {
  using Element = T;
  View<const T> x;
  ScalarValue factor;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = load(x, at);
    const auto own = static_cast<RealOf<T>>(factor());
    return lanes<W>([&](int i) { return own * values[i]; });
  }
};

/// factor × x, in x's place if nobody else holds it.
template <LayerContext C>
TensorOf<C> scaled(C& ctx, const TensorOf<C>& x, ScalarValue factor) {
  auto y = ctx.overwrite(x);
  ctx.map("scale", x.rows(), x.cols(), Scaled<typename C::Element>{x, factor}, Store(y.view()));
  return y;
}

}  // namespace detail

/// y = factor × x, where the application may change the factor between steps. Saves nothing.
template <StepScalar S>
struct Scale : LayerBase<> {
  S factor;

  explicit Scale(S scalar) : factor(std::move(scalar)) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return Forward{backward(ctx, Nothing{}, std::move(x)), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    return detail::scaled(ctx, dy, ctx.read(factor));
  }
};

}  // namespace laminate
