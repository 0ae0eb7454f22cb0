#pragma once

#include <laminate/layers/context.hpp>
#include <string>
#include <tuple>

namespace laminate {

namespace detail {

template <class C, class X, class Branches>
inline constexpr bool branches_take = false;

template <LayerContext C, Scalar T, Layer... Branches>
inline constexpr bool branches_take<C, Tensor<T>, std::tuple<Branches...>> = (Takes<Branches, C, Tensor<T>> && ...);

template <LayerContext C, Value... Items, Layer... Branches>
  requires(sizeof...(Items) == sizeof...(Branches))
inline constexpr bool branches_take<C, std::tuple<Items...>, std::tuple<Branches...>> =
    (Takes<Branches, C, Items> && ...);

}  // namespace detail

/// Runs its branches side by side, and returns a tuple of their outputs. Given a tensor, every branch gets
/// it. Given a tuple, each branch gets its own item. The branches' parameters are named "0.…", "1.…".
template <Layer... Branches>
class Parallel : public LayerBase<any_width, unknown_width> {
  static_assert(sizeof...(Branches) > 0, "a Parallel needs at least one branch");
  using Indices = std::index_sequence_for<Branches...>;

public:
  Parallel() = default;
  explicit Parallel(Branches... branches) : branches_(std::move(branches)...) {}

  void parameters(ParameterVisitor& visitor) {
    int index = 0;
    std::apply([&](auto&... branch) { (visitor.child(std::to_string(index++), branch), ...); }, branches_);
  }

  template <Value X, detail::Movable Traces>
  struct Saved {
    Traces traces;
  };

  template <LayerContext C, Value X>
    requires detail::branches_take<C, X, std::tuple<Branches...>>
  auto forward(C& ctx, X x) const {
    return forward_branches(ctx, x, Indices{});
  }

  template <LayerContext C, Value X, detail::Movable Traces, Value Y>
  X backward(C& ctx, Saved<X, Traces> saved, Y dy) const {
    X dx;
    backward_branches(ctx, saved.traces, dy, dx, Indices{});
    return dx;
  }

private:
  template <std::size_t I, Value X>
  static auto input_of(X& x) {
    if constexpr (detail::is_tensor<X>) {
      return x;
    } else {
      return std::move(std::get<I>(x));
    }
  }

  template <LayerContext C, Value X, std::size_t... Is>
  auto forward_branches(C& ctx, X& x, std::index_sequence<Is...> /*branches*/) const {
    std::tuple<ForwardOf<Branches, C, decltype(input_of<Is>(x))>...> results;
    ((std::get<Is>(results) = ctx.forward(std::get<Is>(branches_), input_of<Is>(x))), ...);
    auto traces = std::make_tuple(std::move(std::get<Is>(results).saved)...);
    return Forward{std::make_tuple(std::move(std::get<Is>(results).output)...),
                   Saved<X, decltype(traces)>{std::move(traces)}};
  }

  template <std::size_t I, LayerContext C, detail::Movable Traces, Value Y, Value X>
  void backward_branch(C& ctx, Traces& traces, Y& dy, X& dx) const {
    auto own = ctx.backward(std::get<I>(branches_), std::move(std::get<I>(traces)), std::move(std::get<I>(dy)));
    if constexpr (detail::is_tensor<X>) {
      dx = detail::add(ctx, std::move(dx), std::move(own));
    } else {
      std::get<I>(dx) = std::move(own);
    }
  }

  template <LayerContext C, detail::Movable Traces, Value Y, Value X, std::size_t... Is>
  void backward_branches(C& ctx, Traces& traces, Y& dy, X& dx, std::index_sequence<Is...> /*branches*/) const {
    (backward_branch<sizeof...(Is) - 1 - Is>(ctx, traces, dy, dx), ...);
  }

  std::tuple<Branches...> branches_;
};

}  // namespace laminate
