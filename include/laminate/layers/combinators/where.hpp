#pragma once

#include <laminate/layers/combinators/two_sides.hpp>

namespace laminate {

namespace detail {

/// Source: `a` where the condition is positive, and `b` elsewhere. An empty one counts as zeros.
template <Floating T>
struct Selected {
  using Element = T;
  View<const T> condition;
  View<const T> a;
  View<const T> b;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto either = [&](View<const T> side) { return side ? load(side, at) : Pack<RealOf<T>, W>{}; };
    const auto first = either(a);
    const auto second = either(b);
    const Index row = condition.rows == 1 ? 0 : at.row;
    return lanes<W>([&](int i) {
      return convert<RealOf<T>>(condition(row, condition.cols == 1 ? 0 : at.col + i)) > 0 ? first[i] : second[i];
    });
  }
};

template <Floating T>
struct StoreMean {
  const double* total;
  double count;
  View<T> out;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    out(0, 0) = convert<T>(static_cast<RealOf<T>>(*total / count));
  }
};

}  // namespace detail

/// y = condition(x) > 0 ? then(x) : otherwise(x), on the device, so the graph stays whole. The condition is a
/// layer that returns one value, one for each row or column, or one for each element, and it gets no gradient.
/// Both sides run, and each gets a gradient of zero where it was not chosen.
template <Layer Condition, Layer Then, Layer Otherwise>
class Where : public detail::TwoSides<Then, Otherwise> {
  using Base = detail::TwoSides<Then, Otherwise>;

public:
  Where() : Where(Condition(), Then(), Otherwise()) {}
  Where(Condition condition, Then then, Otherwise otherwise)
      : Base(std::move(then), std::move(otherwise)), condition_(std::move(condition)) {}

  void parameters(ParameterVisitor& visitor) {
    visitor.child("condition", condition_);
    Base::parameters(visitor);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    auto condition = ctx.in_mode(C::Mode::infer, [&] { return ctx.forward(condition_, x).output; });
    auto then = ctx.forward(this->then_, x);
    auto otherwise = ctx.forward(this->otherwise_, std::move(x));
    Base::require_alike(then.output, otherwise.output);
    auto y = ctx.tensor(then.output.rows(), then.output.cols());
    require((condition.rows() == 1 || condition.rows() == y.rows()) &&
                (condition.cols() == 1 || condition.cols() == y.cols()),
            "the condition of a Where is [", condition.rows(), ", ", condition.cols(),
            "], which does not spread over [", y.rows(), ", ", y.cols(), "]");
    ctx.map("where", y.rows(), y.cols(),
            detail::Selected<typename C::Element>{condition, then.output, otherwise.output}, Store(y.view()));
    using Saved = typename Base::template Saved<TensorOf<C>, decltype(then.saved), decltype(otherwise.saved)>;
    return Forward{std::move(y), Saved{std::move(condition), std::move(then.saved), std::move(otherwise.saved)}};
  }

  template <LayerContext C, detail::Movable Saved>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    using T = typename C::Element;
    const auto share = [&](View<const T> a, View<const T> b) {
      auto part = ctx.tensor(dy.rows(), dy.cols());
      ctx.map("where gradient", dy.rows(), dy.cols(), detail::Selected<T>{saved.choice, a, b}, Store(part.view()));
      return part;
    };
    auto dx = ctx.backward(this->then_, std::move(saved.then), share(dy, {}));
    return ctx.backward(this->otherwise_, std::move(saved.otherwise), share({}, dy), std::move(dx));
  }

private:
  Condition condition_;
};

/// A condition for Where: the mean of all of x, as one value. No gradient can pass through it.
struct OverallMean : LayerBase<any_width, unknown_width> {
  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    require(!ctx.wants_input_gradient(), "OverallMean has no gradient: use it as the condition of a Where");
    const auto total = ctx.template allocate<double>(1, 1);
    auto y = ctx.tensor(1, 1);
    ctx.each("clear sum", 1, 1, detail::Assign<double>{total.view().data, 0});
    ctx.sum("sum", x.rows(), x.cols(), Read<typename C::Element>{x}, total.view().data);
    ctx.each(
        "mean", 1, 1,
        detail::StoreMean<typename C::Element>{total.view().data, static_cast<double>(x.rows() * x.cols()), y.view()});
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& /*ctx*/, Nothing /*saved*/, TensorOf<C> /*dy*/) const {
    return {};
  }
};

}  // namespace laminate
