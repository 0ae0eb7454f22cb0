#pragma once
/// The SwiGlu experts behind any router: tokens are sorted by expert, go through grouped GEMMs, and are mixed again.

#include <laminate/layers/moe/routing.hpp>
#include <laminate/layers/transformer/swiglu.hpp>

namespace laminate::detail {

/// What a router decides for its input u, and what the experts then save.
template <Floating T>
struct Routed {
  using R = RealOf<T>;
  Tensor<T> u;
  Tensor<Token> slots;
  Tensor<R> odds, gated;
  Dispatch dispatch;
  Tensor<T> both, outputs;  ///< in the groups' rows

  /// Makes room for `top` choices of each token.
  template <LayerContext C>
  void allocate_choices(C& ctx, Index top) {
    slots = ctx.template allocate<Token>(u.rows(), top);
    odds = ctx.template allocate<R>(u.rows(), top);
    gated = ctx.template allocate<R>(u.rows(), top);
  }

  Choices<R> choices() const { return {slots.view(), odds.view(), gated.view()}; }

  PermuteTokens<T> permute(View<T> permuted) const {
    return {{dispatch.groups(), dispatch.sources, static_cast<unsigned>(slots.cols())}, u, permuted};
  }
};

struct ExpertMlps {
  const Parameter& gate_up;  ///< [experts × 2 × hidden, width], with the rows of gate_proj and up_proj alternating
  const Parameter& down;     ///< [experts × width, hidden]

  template <LayerContext C, Floating T>
  Tensor<T> forward(C& ctx, Routed<T>& saved, const Ending<C>& ending) const {
    const Index width = saved.u.cols();
    const Index rows = saved.dispatch.rows();

    auto permuted = ctx.tensor(rows, width);
    ctx.each("permute tokens", rows, ceil_div(width, row_padding), saved.permute(permuted.view()));
    if (ctx.saves()) saved.both = ctx.tensor(rows, 2 * down.cols());
    const auto hidden = ctx.tensor(rows, down.cols());
    ctx.grouped_linear(gate_up, permuted, saved.dispatch, Gate<T>{{}, saved.both.view(), hidden.view()},
                       "grouped linear + swiglu");
    saved.outputs = std::move(permuted);
    ctx.grouped_linear(down, hidden, saved.dispatch, Store(saved.outputs.view()));

    auto y = ending.wanted ? ctx.tensor(saved.u.rows(), width) : Tensor<T>{};
    const CollectRows<T, true> mixed{saved.outputs, saved.dispatch.places, saved.choices()};
    if (y && ending.addend) {
      require_addable(y, ending.addend);
      ctx.map("mix experts + residual", y.rows(), width, mixed, StoreSum<T>(y.view(), ending.addend));
    } else if (y) {
      ctx.map("mix experts", y.rows(), width, mixed, Store(y.view()));
    }
    return y;
  }

  /// `through_router` takes the gradient of the choices' weights, [tokens, top], and returns its share of u's.
  template <LayerContext C, Floating T, Callable<const Tensor<RealOf<T>>&> ThroughRouter>
  Tensor<T> backward(C& ctx, Routed<T>& saved, const Tensor<T>& dy, const ThroughRouter& through_router) const {
    const Index tokens = dy.rows();
    const Index width = dy.cols();
    const Dispatch& dispatch = saved.dispatch;
    const auto grouped = [&](bool wanted, Index cols) {
      return wanted ? ctx.tensor(dispatch.rows(), cols) : Tensor<T>{};
    };

    auto permuted = grouped(ctx.learns(gate_up), width);
    const auto d_weights = ctx.template allocate<RealOf<T>>(tokens, saved.slots.cols());
    ctx.rows("permute gradient", dispatch.rows(), width,
             PermuteGradient<T>{saved.permute(permuted.view()), saved.choices(), dy, saved.outputs.view(),
                                d_weights.view()});
    Tensor<T> du = through_router(d_weights);

    auto hidden = grouped(ctx.learns(down), down.cols());
    ctx.grouped_linear_input_gradient(down, saved.outputs, dispatch,
                                      GateGradient<T>{{}, saved.both.view(), hidden.view()},
                                      "grouped input gradient + swiglu gradient");
    if (ctx.wants_input_gradient()) {
      const auto d_permuted = grouped(true, width);
      ctx.grouped_linear_input_gradient(gate_up, saved.both, dispatch, Store(d_permuted.view()));
      const auto from_router = std::exchange(du, ctx.tensor(tokens, width));
      ctx.map("collect gradient", tokens, width, CollectRows<T, false>{d_permuted, dispatch.places, {}},
              StoreSum<T>(du.view(), from_router));
    }
    ctx.grouped_linear_weight_gradient(down, std::move(saved.outputs), std::move(hidden), dispatch);
    ctx.grouped_linear_weight_gradient(gate_up, std::move(saved.both), std::move(permuted), dispatch);
    return du;
  }
};

}  // namespace laminate::detail
