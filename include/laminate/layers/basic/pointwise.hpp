#pragma once

#include <functional>
#include <laminate/layers/basic/linear.hpp>

namespace laminate {

/// A scalar function and its derivative, both of the input. Define it at namespace scope, mark both
/// LAMINATE_HD, and template them on the real type so that the gradient checker can run them in double.
template <class F>
concept PointwiseFunction = Functor<F> && requires(const F function, float x) {
  { function(x) } -> std::convertible_to<float>;
  { function.derivative(x) } -> std::convertible_to<float>;
};

namespace detail {

/// Epilogue: passes f(values) to one that fetches nothing, keeping the values in `before` if that is not empty.
template <PointwiseFunction F, Floating T, Epilogue Next = Store<T>>
struct Activate : EpilogueBase<T> {
  F function;
  View<T> before;
  Next next;

  LAMINATE_HD bool begin() { return next.begin(); }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& values, Nothing /*fetched*/) const {
    if (before) store(before, at, values);
    next.finish(at, lanes<W>([&](int i) { return static_cast<RealOf<T>>(function(values[i])); }), Nothing{});
  }
};

template <PointwiseFunction F, Epilogue Next>
inline constexpr int rounded_cost<Activate<F, bf16, Next>> = rounded_cost_before<Next>(30);

/// Whether f′(f(x)) = f′(x), so that a layer may save its output in place of its input.
template <class F>
inline constexpr bool has_derivative_of_output = false;

/// Whether f′ is always 0 or 1, so that a bit can hold it.
template <class F>
inline constexpr bool has_binary_derivative = false;

/// Source: dy f′(x).
template <PointwiseFunction F, Floating T>
struct ThroughDerivative {
  using Element = T;
  F function;
  View<const T> x;
  View<const T> dy;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto inputs = load(x, at);
    const auto gradients = load(dy, at);
    return lanes<W>([&](int i) { return gradients[i] * static_cast<RealOf<T>>(function.derivative(inputs[i])); });
  }
};

}  // namespace detail

/// y = f(x), element by element. Saves x. After a Linear, it runs in the product's epilogue.
template <PointwiseFunction F>
struct Pointwise : LayerBase<> {
  F function{};

  Pointwise() = default;
  explicit Pointwise(const F& settings) : function(settings) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    auto y = ctx.wants_input_gradient() ? ctx.tensor(x.rows(), x.cols()) : ctx.overwrite(x);
    ctx.map("activation", x.rows(), x.cols(), Read<T>{x}, detail::Activate<F, T>{{}, function, {}, Store(y.view())});
    return Forward{std::move(y), std::move(x)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, TensorOf<C> x, TensorOf<C> dy) const {
    auto dx = dy.unique() ? dy : ctx.overwrite(x);
    ctx.map("activation gradient", x.rows(), x.cols(),
            detail::ThroughDerivative<F, typename C::Element>{function, x, dy}, Store(dx.view()));
    return dx;
  }
};

template <Index In, Index Out, PointwiseFunction F>
struct Fusion<Linear<In, Out>, Pointwise<F>> : LayerBase<In, Out> {
  static constexpr bool enabled = true;
  const Linear<In, Out>& linear;
  const Pointwise<F>& activation;

  Fusion(const Linear<In, Out>& first, const Pointwise<F>& second)
      : LayerBase<In, Out>(first), linear(first), activation(second) {}

  template <Floating T, detail::Movable X = detail::DenseOperand<T>>
  struct Saved {
    X x;
    Tensor<T> before;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return forward_through(ctx, "linear + activation", std::move(x), std::identity{});
  }

  /// `wrap` makes an epilogue around the one that stores the output.
  template <LayerContext C, detail::Callable<Store<typename C::Element>> Wrap>
  auto forward_through(C& ctx, std::string_view name, TensorOf<C> x, const Wrap& wrap) const {
    using T = typename C::Element;
    auto input = linear.for_forward(ctx, std::move(x));
    auto before = ctx.saves() ? ctx.tensor(input.rows(), linear.out()) : Tensor<T>{};
    auto y = ctx.tensor(input.rows(), linear.out());
    auto next = wrap(Store(y.view()));
    linear.project(ctx, name, input,
                   detail::Activate<F, T, decltype(next)>{{}, activation.function, before.view(), next});
    return Forward{std::move(y), Saved<T, detail::OperandOf<C>>{linear.keep(ctx, std::move(input)), std::move(before)}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element, detail::OperandOf<C>> saved, TensorOf<C> dy) const {
    return backward_through(ctx, "activation gradient", std::move(saved), std::move(dy), std::identity{});
  }

  /// `wrap` makes a source around that of the activation's gradient.
  template <LayerContext C, detail::Callable<detail::ThroughDerivative<F, typename C::Element>> Wrap>
  TensorOf<C> backward_through(C& ctx, std::string_view name, Saved<typename C::Element, detail::OperandOf<C>> saved,
                               TensorOf<C> dy, const Wrap& wrap) const {
    auto gradient = dy.unique() ? dy : ctx.overwrite(saved.before);
    const detail::ThroughDerivative<F, typename C::Element> source{activation.function, saved.before, dy};
    const auto sums = linear.store_gradient(ctx, name, wrap(source), gradient);
    saved.before = {};
    dy = {};
    return linear.backward_with(ctx, std::move(saved.x), std::move(gradient), sums);
  }
};

}  // namespace laminate
