#pragma once
#include <laminate/layers/combinators/two_sides.hpp>
#include <laminate/layers/host/host.hpp>

namespace laminate {

/// y = predicate(x) ? then(x) : otherwise(x), decided on the host, which splits the step's graph. Only the side
/// that is taken runs, and a weight that no micro-batch has taken is not updated. Memory is set aside for both.
template <Layer Then, Layer Otherwise>
class HostBranch : public detail::TwoSides<Then, Otherwise> {
  using Base = detail::TwoSides<Then, Otherwise>;

public:
  using Predicate = std::function<bool(const HostValues& x)>;

  HostBranch(Predicate predicate, Then then, Otherwise otherwise)
      : Base(std::move(then), std::move(otherwise)), predicate_(std::move(predicate)) {
    require(predicate_ != nullptr, "a HostBranch needs a predicate");
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const bool taken = ctx.decide_on_host("branches on the host", [&] { return predicate_(to_host(ctx, x)); });
    TensorOf<C> y;
    const auto run = [&](bool own, const auto& side) {
      return ctx.only_if(own, [&] {
        auto result = ctx.forward(side, x);
        join(ctx, result.output, y);
        return std::move(result.saved);
      });
    };
    auto then = run(taken, this->then_);
    auto otherwise = run(!taken, this->otherwise_);
    using Saved = typename Base::template Saved<bool, decltype(then), decltype(otherwise)>;
    return Forward{std::move(y), Saved{taken, std::move(then), std::move(otherwise)}};
  }

  template <LayerContext C, detail::Movable Saved>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    TensorOf<C> dx;
    ctx.only_if(saved.choice, [&] { join(ctx, ctx.backward(this->then_, std::move(saved.then), dy), dx); });
    ctx.only_if(!saved.choice, [&] { join(ctx, ctx.backward(this->otherwise_, std::move(saved.otherwise), dy), dx); });
    return dx;
  }

private:
  /// Both sides leave their result in one tensor, so that what follows finds it in one place.
  template <LayerContext C>
  static void join(C& ctx, const TensorOf<C>& own, TensorOf<C>& shared) {
    if (!own) return;
    if (!shared) shared = ctx.tensor(own.rows(), own.cols());
    Base::require_alike(shared, own);
    ctx.map("join", own.rows(), own.cols(), Read<typename C::Element>{own}, Store(shared.view()));
  }

  Predicate predicate_;
};

}  // namespace laminate
