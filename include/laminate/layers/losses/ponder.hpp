#pragma once
/// The loss of PonderNet (Banino et al., 2021), which trains a HaltingHead.

#include <laminate/layers/losses/cross_entropy.hpp>
#include <laminate/layers/losses/halting.hpp>

namespace laminate {

/// For a net that ends in a HaltingHead. Each row's loss is
///
///   Σ pₙ × cross-entropyₙ + weight × Σ p̃ₙ ln(p̃ₙ / qₙ)
///
/// with p̃ = max(p, 1e-8), and a geometric prior qₙ ∝ (1 − prior)ⁿ⁻¹ over the passes made. The last pass takes all the
/// probability that is left. Labels are as for CrossEntropy.
struct PonderLoss {
  using Target = Token;

  double prior = 0.2;
  double weight = 0.01;

  template <LayerContext C>
  void count(C& ctx, const Tensor<Token>& labels, Index rows) const {
    require(prior > 0 && prior < 1, "the ponder loss's prior must be above 0 and below 1, but is ", prior);
    detail::require_non_negative("the ponder loss's weight", weight);
    CrossEntropy{}.count(ctx, labels, rows);
  }

  template <LayerContext C>
  TensorOf<C> score(C& /*ctx*/, TensorOf<C> /*logits*/, const Tensor<Token>& /*labels*/) const {
    static_assert(sizeof(C) == 0, "PonderLoss needs a Stack whose last layer is a HaltingHead");
    return {};
  }
};

namespace detail {

/// For `each` over rows: ln p of each pass, from the halting logits.
template <std::floating_point R>
struct LogHaltingShares {
  View<const R> logits;
  Index rows;
  View<R> log_shares;  ///< [1, depth × rows]

  LAMINATE_HD void operator()(Index /*row*/, Index row) const {
    R going = 0;
    for (; row + rows < logits.rows; row += rows) {
      log_shares(0, row) = going - math::softplus(-logits(row, 0));
      going -= math::softplus(logits(row, 0));
    }
    log_shares(0, row) = going;
  }
};

/// Row functor: every pass's cross-entropy, with its gradient weighted by p.
template <Floating T>
struct PassCrossEntropy {
  using Element = T;
  CrossEntropyRows<T> plain;
  View<const RealOf<T>> log_shares;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, RealOf<T>>& team) const {
    const Token label = plain.labels(static_cast<unsigned>(team.row()) % static_cast<unsigned>(plain.labels.rows), 0);
    plain.score(team, label, math::exp(log_shares(0, team.row())));
  }
};

/// For `each` over rows: the row's loss, and over each halting logit its gradient.
template <std::floating_point R>
struct Ponder {
  View<const Token> labels;
  View<const R> log_shares;
  View<const R> entropies;  ///< like log_shares, and already over the count of targets
  const double* targets;
  R weight;
  R log_ratio;  ///< of q from one pass to the next
  R log_first;  ///< ln q₁
  View<R> logits;
  View<R> losses;

  LAMINATE_HD void operator()(Index /*row*/, Index row) const {
    constexpr R log_floor = -18.420680743952367;  // ln 1e-8
    const R scale = labels(row, 0) == ignored_label ? 0 : weight * share_of<R>(targets);
    R loss = 0;
    R later = 0;  // the sum of ∂loss/∂ln p over the passes after this one
    const Index depth = logits.rows / labels.rows;
    for (Index pass = depth - 1; pass >= 0; --pass) {
      const Index at = pass * labels.rows + row;
      const R log_share = log_shares(0, at);
      const R share = math::exp(log_share);
      const R floored = math::max(log_share, log_floor);
      const R surprise = floored - (log_first + static_cast<R>(pass) * log_ratio);
      loss += share * entropies(0, at) + scale * math::exp(floored) * surprise;
      const R own = share * (entropies(0, at) + (log_share >= log_floor ? scale * (surprise + 1) : 0));
      const R halts = math::sigmoid(logits(at, 0));
      logits(at, 0) = pass + 1 == depth ? 0 : own * (1 - halts) - later * halts;
      later += own;
    }
    losses(0, row) = loss;
  }
};

/// Row functor: adds the halting logit's share to a state's gradient, unless that is empty, and tallies the weight's.
template <Floating T, Floating Master>
struct HaltingGradient {
  using Element = T;
  using R = RealOf<T>;
  View<const T> states;
  View<const Master> weight;
  View<const R> d_logits;
  View<T> d_states;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team, const Tally<R>& weight_gradient) const {
    const R d_logit = d_logits(team.row(), 0);
    const auto scaled = [&](const auto& values) {
      return lanes<Group::width>([&](int i) { return d_logit * values[i]; });
    };
    team.each([&](Cell<Group::width> at) {
      weight_gradient.add(at, scaled(load(states, at)));
      if (d_states) store(d_states, at, plus(load(d_states, at), scaled(load_vector(weight, at))));
    });
  }
};

}  // namespace detail

/// The head and its loss. As with any loss, forward already finds the gradient.
template <Index Width, Index Vocabulary>
struct Fusion<HaltingHead<Width, Vocabulary>, detail::Scored<PonderLoss, Tensor<Token>>>
    : LayerBase<Width, Vocabulary> {
  static constexpr bool enabled = true;
  const HaltingHead<Width, Vocabulary>& head;
  const detail::Scored<PonderLoss, Tensor<Token>>& scored;

  Fusion(const HaltingHead<Width, Vocabulary>& first, const detail::Scored<PonderLoss, Tensor<Token>>& second)
      : LayerBase<Width, Vocabulary>(first), head(first), scored(second) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> states) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const Index depth = head.depth_of(ctx, states);
    const Index rows = states.rows() / depth;
    scored.expect_rows(rows);
    const auto scope = ctx.without_fp8("it is the head");
    const bool learns = ctx.wants_input_gradient() || ctx.learns(head.weight) || ctx.learns(head.halt_weight) ||
                        ctx.learns(head.halt_bias);

    const auto halting = head.halting_logits(ctx, states);
    const auto log_shares = ctx.template allocate<R>(1, states.rows());
    ctx.each("halting shares", 1, rows, detail::LogHaltingShares<R>{halting, rows, log_shares.view()});
    auto logits = head.project(ctx, states);
    const auto entropies = ctx.template allocate<R>(1, states.rows());
    ctx.rows("cross-entropy", logits.rows(), logits.cols(),
             detail::PassCrossEntropy<T>{{logits, scored.target, entropies.view(), learns ? logits.view() : View<T>{},
                                          ctx.target_count(), ctx.range_check()},
                                         log_shares});
    const auto losses = ctx.template allocate<R>(1, rows);
    const double log_ratio = std::log1p(-scored.loss.prior);
    const double log_first = std::log(scored.loss.prior / -std::expm1(static_cast<double>(depth) * log_ratio));
    ctx.each(
        "ponder", 1, rows,
        detail::Ponder<R>{scored.target, log_shares, entropies, ctx.target_count(), static_cast<R>(scored.loss.weight),
                          static_cast<R>(log_ratio), static_cast<R>(log_first), halting.view(), losses.view()});
    ctx.add_loss(1, rows, Read<R>{losses});
    if (!learns) return Forward{Tensor<T>{}, Tensor<T>{}};

    auto dx = ctx.wants_input_gradient() ? head.input_gradient(ctx, logits) : Tensor<T>{};
    ctx.sink().add_dense(head.halt_weight,
                         ctx.tallied_rows("halting gradient", states.rows(), states.cols(),
                                          detail::HaltingGradient<T, typename C::Master>{
                                              states, ctx.master(head.halt_weight), halting, dx.view()}));
    ctx.sink().add_column_sums(head.halt_bias, halting);
    head.learn(ctx, std::move(states), std::move(logits));
    return Forward{Tensor<T>{}, std::move(dx)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& /*ctx*/, TensorOf<C> dx, TensorOf<C> /*none*/) const {
    return dx;
  }
};

}  // namespace laminate
