#pragma once

#include <laminate/layers/basic/softmax_rows.hpp>
#include <laminate/layers/moe/dropless_routing.hpp>
#include <laminate/layers/moe/expert_mlps.hpp>

namespace laminate {

/// A mixture of SwiGlu experts that drops no token, as in Qwen3-MoE. With P = softmax(gate u), each token u takes its
/// `top` likeliest:
///
///   y = Σ Pₑ × expertₑ(u), over Σ kept P if it `normalises`
///
/// The weights are named gate, and experts.0.gate_proj, experts.0.up_proj, experts.0.down_proj and so on.
template <Index Width = dynamic, Index Hidden = dynamic>
class DroplessExperts : public LayerBase<Width, Width> {
public:
  struct Options {
    Index width = Width;
    Index hidden = Hidden;
    Index experts = 8;
    Index top = 2;
    bool normalises = true;

    /// The loss gains this × experts × Σ φₑ mean(Pₑ), where φₑ is e's picks for each token. Both means are over the
    /// unpadded tokens of a micro-batch, in all layers that have the same settings.
    double balance = 0;
    Init init = Init::normal(0.02);
    std::optional<Init> out_init{};  ///< of down_proj, where that differs
  };

  template <Floating T>
  struct Saved : detail::Routed<T> {
    Tensor<RealOf<T>> probabilities;
    Tensor<RealOf<T>> pooled;  ///< only for the balance loss
  };

  DroplessExperts() : DroplessExperts(Options{}) {}

  explicit DroplessExperts(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width), options_(options) {
    const Index hidden = checked_extent("the hidden width", Hidden, options.hidden);
    const Index experts = checked_extent("the number of experts", dynamic, options.experts);
    require(options.top > 0 && options.top <= experts, "top is ", options.top, ", but must be from 1 to the ", experts,
            " experts");
    detail::require_non_negative("balance", options.balance);
    std::vector<Part> gates_and_ups;
    std::vector<Part> downs;
    for (Index expert = 0; expert < experts; ++expert) {
      const std::string prefix = message("experts.", expert, '.');
      for (const Part& part : detail::gate_and_up(hidden)) {
        gates_and_ups.push_back(
            {prefix + part.name, hidden, [=, own = part.place](Index row) { return 2 * hidden * expert + own(row); }});
      }
      downs.push_back(
          {prefix + "down_proj", options.width, [first = options.width * expert](Index row) { return first + row; }});
    }
    router_ = Parameter::matrix(experts, options.width, options.init);
    gate_up_ = Parameter::matrix(experts * 2 * hidden, options.width, options.init, std::move(gates_and_ups));
    down_ =
        Parameter::matrix(experts * options.width, hidden, options.out_init.value_or(options.init), std::move(downs));
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("gate.weight", router_);
    visitor.add("weight", gate_up_);
    visitor.add("weight", down_);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> u, const Ending<C>& ending = {}) const {
    auto saved = route(ctx, std::move(u));
    auto y = detail::ExpertMlps{gate_up_, down_}.forward(ctx, saved, ending);
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    return detail::ExpertMlps{gate_up_, down_}.backward(ctx, saved, dy, [&](const Tensor<typename C::Real>& d_weights) {
      return route_backward(ctx, saved, d_weights);
    });
  }

private:
  template <LayerContext C>
  Saved<typename C::Element> route(C& ctx, TensorOf<C> u) const {
    using R = typename C::Real;
    const auto scope = ctx.without_fp8("it is a router");
    const Index tokens = u.rows();
    Saved<typename C::Element> saved;
    saved.u = std::move(u);
    saved.probabilities = ctx.template allocate<R>(tokens, options_.experts);
    ctx.linear(router_, saved.u, Store(saved.probabilities.view()), "router");
    ctx.rows("softmax", tokens, options_.experts, detail::SoftmaxRows<R>{saved.probabilities.view()});
    saved.allocate_choices(ctx, options_.top);
    ctx.each("choose experts", tokens, options_.experts,
             detail::PickLikeliest<R>{saved.probabilities, options_.normalises, saved.choices()});
    saved.dispatch = ctx.template dispatch<typename C::Element>(saved.slots, options_.experts, tokens);
    if (options_.balance > 0 && ctx.kv_cache() == nullptr) add_balance_loss(ctx, saved);
    return saved;
  }

  template <LayerContext C>
  void add_balance_loss(C& ctx, Saved<typename C::Element>& saved) const {
    using R = typename C::Real;
    const Index experts = options_.experts;
    saved.pooled = ctx.shared_table(message("balance ", experts, ' ', options_.top, ' ', options_.balance), [&] {
      auto table = ctx.template allocate<R>(detail::PooledBalance::rows, experts);
      ctx.map("balance", table.rows(), experts, Constant<R>{0}, Store(table.view()));
      return table;
    });
    if (ctx.mode() == C::Mode::redo) return;
    const auto [picks, probabilities] = ctx.paired_column_sums(
        "balance", saved.u.rows(), experts,
        detail::PicksAndProbabilities<R>{saved.slots, saved.probabilities, unpadded(ctx, saved.u.rows())});
    const auto change = ctx.template allocate<R>(1, 1);
    const double factor = ctx.sequences().share * options_.balance * static_cast<double>(experts);
    ctx.rows("balance", 1, experts,
             detail::PoolBalance<R>{picks, probabilities, saved.pooled.view(), static_cast<R>(options_.top),
                                    static_cast<R>(factor), change.view().data});
    ctx.add_loss(1, 1, Read<R>{change});
  }

  /// Hands the router's gradient to the sink, and returns that of its input.
  template <LayerContext C>
  TensorOf<C> route_backward(C& ctx, const Saved<typename C::Element>& saved,
                             const Tensor<typename C::Real>& d_weights) const {
    const auto scope = ctx.without_fp8("it is a router");
    const Index tokens = d_weights.rows();
    const auto slopes = saved.pooled ? saved.pooled.slice_rows(detail::PooledBalance::slopes, 1) : saved.pooled;
    auto d_logits = ctx.tensor(tokens, options_.experts);
    ctx.rows(
        "router gradient", tokens, options_.experts,
        detail::DroplessRouterGradient<typename C::Element>{saved.probabilities, options_.normalises, saved.choices(),
                                                            d_weights, slopes, unpadded(ctx, tokens), d_logits.view()});
    auto du = ctx.tensor(tokens, this->in());
    ctx.linear_input_gradient(router_, d_logits, Store(du.view()));
    ctx.linear_weight_gradient(router_, std::move(d_logits), saved.u);
    return du;
  }

  template <LayerContext C>
  static detail::Unpadded unpadded(const C& ctx, Index rows) {
    const Sequences& sequences = ctx.sequences();
    if (sequences.lengths) detail::require_sequences(sequences, rows, "DroplessExperts");
    return {sequences.lengths, sequences.length};
  }

  Options options_;
  Parameter router_;
  Parameter gate_up_;
  Parameter down_;
};

}  // namespace laminate
