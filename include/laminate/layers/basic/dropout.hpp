#pragma once

#include <laminate/layers/basic/pointwise.hpp>

namespace laminate {

namespace detail {

/// Calls `run` with the epilogue that drops, adds the Ending's addend if there is one, and stores to y.
template <LayerContext C, Callable<Drop<Store<typename C::Element>>> Run>
void drop_into(const TensorOf<C>& y, const DropMask& mask, const Ending<C>& ending, const Run& run) {
  using T = typename C::Element;
  if (!ending.addend) return run(Drop<Store<T>>{mask, Store(y.view())});
  require_addable(y, ending.addend);
  run(Drop<StoreSum<T>>{mask, {y.view(), ending.addend}});
}

}  // namespace detail

/// In training, zeroes each element with probability `rate`, and scales the others by 1 / (1 − rate). It saves only a
/// key. After a Linear, or a Linear and an activation, it runs in the GEMM's epilogue.
class Dropout : public LayerBase<> {
public:
  explicit Dropout(double rate = 0.5) : rate_(detail::checked_dropout(rate)) {}

  double rate() const { return rate_; }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, Ending<C> ending = {}) const {
    const detail::DropMask mask = ctx.dropout_mask(rate_);
    if (!ending.wanted) return Forward{TensorOf<C>{}, mask};
    if (!mask) return Forward{detail::add(ctx, std::move(x), std::move(ending.addend)), mask};
    auto y = ctx.overwrite(x);
    detail::drop_into(y, mask, ending, [&](const auto& epilogue) {
      ctx.map(ending.addend ? "dropout + residual" : "dropout", x.rows(), x.cols(), Read<typename C::Element>{x},
              epilogue);
    });
    return Forward{std::move(y), mask};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, detail::DropMask mask, TensorOf<C> dy) const {
    using T = typename C::Element;
    if (!mask) return dy;
    auto dx = ctx.overwrite(dy);
    ctx.map("dropout gradient", dy.rows(), dy.cols(), detail::Dropped<Read<T>>{mask, {dy}}, Store(dx.view()));
    return dx;
  }

private:
  double rate_;
};

template <Index In, Index Out>
struct Fusion<Linear<In, Out>, Dropout> : LayerBase<In, Out> {
  static constexpr bool enabled = true;
  const Linear<In, Out>& linear;
  const Dropout& dropout;

  Fusion(const Linear<In, Out>& first, const Dropout& second)
      : LayerBase<In, Out>(first), linear(first), dropout(second) {}

  template <LayerContext C>
  struct Saved {
    detail::OperandOf<C> x;
    detail::DropMask mask;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, const Ending<C>& ending) const {
    const detail::DropMask mask = ctx.dropout_mask(dropout.rate());
    const bool drops = mask && ending.wanted;
    auto input = linear.for_forward(ctx, std::move(x));
    auto y = drops ? ctx.tensor(input.rows(), linear.out()) : linear.project(ctx, input, ending);
    if (drops) {
      detail::drop_into(y, mask, ending, [&](const auto& epilogue) {
        linear.project(ctx, ending.addend ? "linear + dropout + residual" : "linear + dropout", input, epilogue);
      });
    }
    return Forward{std::move(y), Saved<C>{linear.keep(ctx, std::move(input)), mask}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<C> saved, TensorOf<C> dy) const {
    if (!saved.mask) return linear.backward(ctx, std::move(saved.x), std::move(dy));
    auto gradient = ctx.overwrite(dy);
    const detail::Dropped<Read<typename C::Element>> source{saved.mask, {dy}};
    const auto sums = linear.store_gradient(ctx, "dropout gradient", source, gradient);
    dy = {};
    return linear.backward_with(ctx, std::move(saved.x), std::move(gradient), sums);
  }
};

template <Index In, Index Out, PointwiseFunction F>
struct Fusion<Fusion<Linear<In, Out>, Pointwise<F>>, Dropout> : LayerBase<In, Out> {
  using Front = Fusion<Linear<In, Out>, Pointwise<F>>;
  static constexpr bool enabled = true;
  Front front;
  const Dropout& dropout;

  Fusion(const Front& first, const Dropout& second) : LayerBase<In, Out>(first), front(first), dropout(second) {}

  template <LayerContext C>
  struct Saved {
    typename Front::template Saved<typename C::Element, detail::OperandOf<C>> front;
    detail::DropMask mask;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    const detail::DropMask mask = ctx.dropout_mask(dropout.rate());
    const auto drop = [&](const Store<T>& store) { return detail::Drop<Store<T>>{mask, store}; };
    auto result = mask ? front.forward_through(ctx, "linear + activation + dropout", std::move(x), drop)
                       : front.forward(ctx, std::move(x));
    return Forward{std::move(result.output), Saved<C>{std::move(result.saved), mask}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<C> saved, TensorOf<C> dy) const {
    if (!saved.mask) return front.backward(ctx, std::move(saved.front), std::move(dy));
    const auto drop = [&]<Source S>(const S& source) { return detail::Dropped<S>{saved.mask, source}; };
    return front.backward_through(ctx, "dropout gradient + activation gradient", std::move(saved.front), std::move(dy),
                                  drop);
  }
};

}  // namespace laminate
