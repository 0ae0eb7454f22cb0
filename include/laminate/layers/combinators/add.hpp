#pragma once
/// With a Parallel, these two make any shortcut: Stack<Parallel<Body, Passthrough>, AddBranches> is a Residual<Body>.

#include <laminate/layers/basic/pointwise.hpp>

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

namespace detail {

/// Source: a + b, where b may be empty.
template <Floating T>
struct ReadSum {
  using Element = T;
  View<const T> a;
  View<const T> b;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return b ? plus(load(a, at), load(b, at)) : load(a, at);
  }
};

}  // namespace detail

template <PointwiseFunction F>
struct Fusion<AddBranches, Pointwise<F>> : LayerBase<any_width, unknown_width> {
  static constexpr bool enabled = true;
  const AddBranches& adder;
  const Pointwise<F>& activation;

  Fusion(const AddBranches& first, const Pointwise<F>& second) : adder(first), activation(second) {}

  template <Floating T, Value X>
  struct Saved {
    Tensor<T> argument;  ///< of the derivative
  };

  template <LayerContext C, Value X>
  auto forward(C& ctx, X x) const {
    using T = typename C::Element;
    Tensor<T> others;
    Tensor<T> last;
    for_each_tensor(x, [&](Tensor<T>& term) {
      others = detail::add(ctx, std::move(others), std::exchange(last, std::move(term)));
    });
    if (others) detail::require_addable(others, last);
    auto y = others.unique() ? others : ctx.overwrite(last);
    const bool keeps_sum = ctx.saves() && !detail::has_derivative_of_output<F>;
    const auto sum = keeps_sum ? ctx.tensor(y.rows(), y.cols()) : Tensor<T>{};
    ctx.map("add + activation", y.rows(), y.cols(), detail::ReadSum<T>{last, others},
            detail::Activate<F, T>{{}, activation.function, sum.view(), Store(y.view())});
    Saved<T, X> saved{keeps_sum ? sum : y};
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C, Value X>
  X backward(C& ctx, Saved<typename C::Element, X> saved, TensorOf<C> dy) const {
    return adder.backward(ctx, AddBranches::Saved<X>{},
                          activation.backward(ctx, std::move(saved.argument), std::move(dy)));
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
