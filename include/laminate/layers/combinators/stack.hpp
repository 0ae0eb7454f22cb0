#pragma once

#include <array>
#include <laminate/layers/combinators/chain.hpp>
#include <string>

namespace laminate {

/// Layers in data order. Neighbours fuse where a Fusion says how. Their parameters are named "0.…", "1.…".
/// Static widths are checked at compile time, dynamic ones at construction.
template <Layer... Layers>
class Stack {
  static_assert(sizeof...(Layers) > 0, "a Stack needs at least one layer");
  static constexpr detail::WidthWalk walk = detail::static_widths<Layers...>();
  static_assert(walk.agrees || detail::widths_agree<walk.layers, walk.out, walk.expected>,
                "width mismatch: widths_agree<layer's index, width it receives, width it expects>");

public:
  static constexpr Index static_in = walk.in;
  static constexpr Index static_out = walk.out;
  static constexpr std::size_t size = sizeof...(Layers);

  Stack() : Stack(Layers()...) {}

  explicit Stack(Layers... layers) : layers_{{std::move(layers)}...} {
    each_layer([&](std::size_t index, const auto& layer) {
      widths_.then(layer.in(), layer.out());
      names_[index] = std::to_string(index);
    });
    require(widths_.agrees, "width mismatch: layer ", widths_.layers, " of a stack receives width ", widths_.out,
            ", but expects ", widths_.expected);
  }

  Index in() const { return widths_.in; }
  Index out() const { return widths_.out; }

  template <std::size_t I>
  auto& layer() {
    return detail::item<I>(layers_);
  }

  template <std::size_t I>
  const auto& layer() const {
    return detail::item<I>(layers_);
  }

  /// Names the layers in place of their numbers. An empty name adds nothing to its parameters' names.
  void rename(std::array<std::string, size> names) { names_ = std::move(names); }

  void parameters(ParameterVisitor& visitor) {
    each_layer([&](std::size_t index, auto& layer) { visitor.child(names_[index], layer); });
  }

  template <LayerContext C, Value X>
    requires detail::Takes<typename detail::Chain<Layers...>::FirstStage, C, X>
  auto forward(C& ctx, X x, Ending<C> ending = {}) const {
    return followed_by().forward(ctx, std::move(x), std::move(ending));
  }

  template <LayerContext C, detail::Movable Saved, Value Y>
  auto backward(C& ctx, Saved saved, Y dy, TensorOf<C> addend = {}) const {
    return followed_by().backward(ctx, std::move(saved), std::move(dy), std::move(addend));
  }

  /// These layers and then `more`, as one layer that refers to them all. The last may fuse with what follows.
  template <HasWidths... More>
  auto followed_by(const More&... more) const {
    return [&]<std::size_t... Is>(std::index_sequence<Is...>) {
      return detail::Chain<Layers..., More...>(detail::item<Is>(layers_)..., more...);
    }(std::index_sequence_for<Layers...>{});
  }

private:
  template <class Visit>
    requires(detail::Callable<const Visit&, std::size_t, Layers&> && ...)
  void each_layer(const Visit& visit) {
    [&]<std::size_t... Is>(std::index_sequence<Is...>) {
      (visit(Is, detail::item<Is>(layers_)), ...);
    }(std::index_sequence_for<Layers...>{});
  }

  detail::Items<Layers...> layers_;
  detail::WidthWalk widths_;
  std::array<std::string, size> names_;
};

/// A Stack whose last layer shares the `weight` of its first: an Embedding, and the Linear head tied to it.
template <Layer... Layers>
class Tied : public Stack<Layers...> {
public:
  using Stack<Layers...>::Stack;

  bool tied = true;  ///< if false, it is an ordinary Stack

  void parameters(ParameterVisitor& visitor) {
    if (tied) visitor.tie(this->template layer<sizeof...(Layers) - 1>().weight, this->template layer<0>().weight);
    Stack<Layers...>::parameters(visitor);
  }
};

}  // namespace laminate
