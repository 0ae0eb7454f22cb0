#pragma once
/// With a Parallel, these two make any shortcut: Stack<Parallel<Body, Passthrough>, AddBranches> is a Residual<Body>.

#include <laminate/layers/context.hpp>

namespace laminate {

/// The sum of a tuple of tensors of one shape. Saves nothing.
struct AddBranches : LayerBase<any_width, unknown_width> {
  template <Value X>
  struct Saved {};

  template <LayerContext C, Value X>
  auto forward(C& ctx, X x) const {
    TensorOf<C> sum;
    for_each_tensor(x, [&](TensorOf<C>& term) { sum = detail::add(ctx, std::move(sum), std::move(term)); });
    return Forward{std::move(sum), Saved<X>{}};
  }

  template <LayerContext C, Value X>
  X backward(C& /*ctx*/, Saved<X> /*saved*/, TensorOf<C> dy) const {
    X dx;
    for_each_tensor(dx, [&](TensorOf<C>& term) { term = dy; });
    return dx;
  }
};

/// y = x.
struct Passthrough : LayerBase<> {
  template <LayerContext C, Value X>
  auto forward(C& /*ctx*/, X x) const {
    return Forward{std::move(x), Nothing{}};
  }

  template <LayerContext C, Value X>
  X backward(C& /*ctx*/, Nothing /*saved*/, X dy) const {
    return dy;
  }
};

}  // namespace laminate
