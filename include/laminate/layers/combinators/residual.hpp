#pragma once

#include <laminate/layers/combinators/stack.hpp>

namespace laminate {

/// y = x + layers(x). Its parameters are named as those of a Stack of the layers.
/// The sum is formed by the last layer's product, and its gradient's by the first layer, where they can.
template <Layer... Layers>
class Residual {
  using Body = Stack<Layers...>;
  static_assert(Body::static_in < 0 || Body::static_out < 0 || Body::static_in == Body::static_out ||
                    detail::widths_agree<sizeof...(Layers), Body::static_out, Body::static_in>,
                "width mismatch: a Residual must return the width that it takes");

public:
  static constexpr Index static_in = Body::static_in;
  static constexpr Index static_out = Body::static_in;

  Residual() : Residual(Layers()...) {}

  explicit Residual(Layers... layers) : body_(std::move(layers)...) {
    require(body_.in() < 0 || body_.out() < 0 || body_.in() == body_.out(), "width mismatch: a Residual takes width ",
            body_.in(), ", but its layers return ", body_.out());
  }

  Index in() const { return body_.in(); }
  Index out() const { return body_.in(); }
  Body& body() { return body_; }
  const Body& body() const { return body_; }

  void parameters(ParameterVisitor& visitor) { body_.parameters(visitor); }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, Ending<C> ending = {}) const {
    ending.addend = detail::add(ctx, x, std::move(ending.addend));
    return ctx.forward(body_, std::move(x), std::move(ending));
  }

  template <LayerContext C, detail::Movable Saved>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    return ctx.backward(body_, std::move(saved), dy, dy);
  }

private:
  Body body_;
};

}  // namespace laminate
