#pragma once
/// The recurrence of a GatedDeltaNet, with its gates.

#include <laminate/layers/context.hpp>
#include <laminate/layers/recurrent/plain_delta_rule.hpp>

namespace laminate::detail {

/// β = σ(b) and g = −exp(A_log) softplus(a + dt_bias). For `each` over the rows and value heads.
template <Floating T, Floating Master>
struct DeltaGates {
  using R = RealOf<T>;
  View<const T> logits;  ///< each head's b, and then each one's a. It may start at any column
  View<const Master> log_rates, biases;
  View<const Token> positions;
  View<R> gates;

  LAMINATE_HD Index heads() const { return biases.cols; }
  LAMINATE_HD bool resets(Index row) const { return positions && positions(row, 0) == 0; }
  LAMINATE_HD R rate(Index head) const { return math::exp(convert<R>(log_rates(0, head))); }
  LAMINATE_HD R shifted(Index row, Index head) const {
    return convert<R>(logits(row, heads() + head)) + convert<R>(biases(0, head));
  }

  LAMINATE_HD void operator()(Index row, Index head) const {
    gates(row, head) = math::sigmoid(convert<R>(logits(row, head)));
    gates(row, heads() + head) =
        resets(row) ? static_cast<R>(-INFINITY) : -rate(head) * math::softplus(shifted(row, head));
  }
};

template <Floating T, Floating Master>
struct DeltaGatesGradient {
  using R = RealOf<T>;
  DeltaGates<T, Master> forward;
  View<const R> d_gates;
  View<T> d_logits;
  View<R> d_log_rates, d_biases;  ///< each row's terms

  LAMINATE_HD void operator()(Index row, Index head) const {
    const Index second = forward.heads() + head;
    const R dg = forward.resets(row) ? 0 : d_gates(row, second);
    const R da = -dg * forward.rate(head) * math::sigmoid(forward.shifted(row, head));
    d_logits(row, head) = convert<T>(d_gates(row, head) * (1 - forward.gates(row, head)));
    d_logits(row, second) = convert<T>(da);
    d_biases(row, head) = da;
    d_log_rates(row, head) = forward.resets(row) ? 0 : dg * forward.gates(row, second);
  }
};

class DeltaRule {
public:
  template <Floating T>
  struct Saved {
    Tensor<RealOf<T>> gates, initial;
    DeltaChunks chunks;
  };

  explicit DeltaRule(const DeltaHeads& heads)
      : heads_(heads),
        log_rates_(
            Parameter::vector(heads.value_heads, Init::mapped([](double u) { return std::log(0.01 + 15.99 * u); }))),
        biases_(Parameter::vector(heads.value_heads, Init::constant(1))),
        state_(heads.state_col(heads.value_heads, 0)) {}

  const DeltaHeads& heads() const { return heads_; }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("A_log", log_rates_);
    visitor.add("dt_bias", biases_);
    visitor.add(state_);
  }

  template <LayerContext C, Floating T = typename C::Element>
  Forward<Tensor<T>, Saved<T>> forward(C& ctx, View<const T> qkv, View<const T> logits) const {
    using R = RealOf<T>;
    const Carried<R> carried = ctx.carried(state_);
    require_continued_sequences(ctx.sequences(), qkv.rows, "GatedDeltaNet", carried.initial || carried.final);
    Saved<T> saved{ctx.template allocate<R>(qkv.rows, 2 * Index{heads_.value_heads}), carried.initial, {}};
    ctx.each("delta gates", qkv.rows, heads_.value_heads, gates(ctx, logits, saved));
    const DeltaProblem<T> problem{heads_, ctx.sequences().length, qkv, saved.gates, saved.initial};
    auto out = ctx.tensor(qkv.rows, heads_.outputs());
    saved.chunks = ctx.try_delta_chunks(problem, out.view(), carried.final.view(), ctx.saves());
    if (!saved.chunks.records) {
      const auto states = ctx.template allocate<R>(teams(problem) * heads_.key_dim, heads_.value_dim);
      ctx.rows("delta rule", teams(problem), heads_.value_dim,
               PlainDeltaRule<T>{problem, states.view(), out.view(), carried.final.view()});
    }
    return {std::move(out), std::move(saved)};
  }

  template <LayerContext C, Floating T>
  void backward(C& ctx, Saved<T> saved, View<const T> qkv, View<const T> logits, View<const T> d_out, View<T> d_qkv,
                View<T> d_logits) const {
    using R = RealOf<T>;
    const DeltaProblem<T> problem{heads_, ctx.sequences().length, qkv, saved.gates, saved.initial};
    const auto d_gates = ctx.template allocate<R>(qkv.rows, saved.gates.cols());
    const DeltaGradient<T> gradient{d_out, d_qkv, d_gates.view()};
    if (saved.chunks.records) {
      ctx.delta_chunks_backward(problem, std::exchange(saved.chunks, {}), gradient);
    } else {
      plain_backward(ctx, problem, gradient);
    }
    const auto d_log_rates = ctx.template allocate<R>(qkv.rows, heads_.value_heads);
    const auto d_biases = ctx.template allocate<R>(qkv.rows, heads_.value_heads);
    ctx.each("delta gates gradient", qkv.rows, heads_.value_heads,
             DeltaGatesGradient<T, typename C::Master>{gates(ctx, logits, saved), d_gates, d_logits, d_log_rates.view(),
                                                       d_biases.view()});
    ctx.sink().add_column_sums(log_rates_, d_log_rates);
    ctx.sink().add_column_sums(biases_, d_biases);
  }

private:
  template <Floating T>
  Index teams(const DeltaProblem<T>& problem) const {
    return problem.sequences() * heads_.value_heads;
  }

  template <LayerContext C, Floating T>
  DeltaGates<T, typename C::Master> gates(C& ctx, View<const T> logits, const Saved<T>& saved) const {
    return {logits, ctx.master(log_rates_), ctx.master(biases_), ctx.sequences().positions, saved.gates.view()};
  }

  template <LayerContext C, Floating T>
  void plain_backward(C& ctx, const DeltaProblem<T>& problem, const DeltaGradient<T>& gradient) const {
    using R = RealOf<T>;
    const Index rows = problem.qkv.rows;
    const auto states = ctx.template allocate<R>(teams(problem) * heads_.key_dim, heads_.value_dim);
    const auto errors = ctx.template allocate<R>(rows, heads_.outputs());
    const auto d_values = ctx.template allocate<R>(rows, heads_.outputs());
    const auto d_units = ctx.template allocate<R>(rows, Index{2} * heads_.value_heads * heads_.key_dim);
    ctx.rows("delta rule gradient", teams(problem), heads_.value_dim,
             PlainDeltaGradient<T>{problem, gradient, states.view(), errors.view(), d_values.view(), d_units.view()});
    ctx.each("unit vectors gradient", rows, 2 * Index{heads_.key_heads},
             ThroughUnitVectors<T>{problem, d_units, gradient.d_qkv});
  }

  DeltaHeads heads_;
  Parameter log_rates_, biases_;
  CarriedState state_;
};

}  // namespace laminate::detail
