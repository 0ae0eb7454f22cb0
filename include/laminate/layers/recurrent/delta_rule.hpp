#pragma once
/// The recurrence of a GatedDeltaNet, with its gates.

#include <laminate/layers/context.hpp>
#include <laminate/layers/recurrent/plain_delta_rule.hpp>

namespace laminate::detail {

class DeltaRule {
public:
  template <Floating T>
  struct Saved {
    Tensor<RealOf<T>> initial;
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
    Saved<T> saved{carried.initial, {}};
    const DeltaProblem<T> problem = problem_for(ctx, qkv, logits, saved);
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
    const DeltaProblem<T> problem = problem_for(ctx, qkv, logits, saved);
    const auto d_log_rates = ctx.template allocate<RealOf<T>>(d_out.rows, heads_.value_heads);
    const auto d_biases = ctx.template allocate<RealOf<T>>(d_out.rows, heads_.value_heads);
    const DeltaGradient<T> gradient{d_out, d_qkv, d_logits, d_log_rates.view(), d_biases.view()};
    if (saved.chunks.records) {
      ctx.delta_chunks_backward(problem, std::exchange(saved.chunks, {}), gradient);
    } else {
      plain_backward(ctx, problem, gradient);
    }
    ctx.sink().add_column_sums(log_rates_, d_log_rates);
    ctx.sink().add_column_sums(biases_, d_biases);
  }

private:
  template <Floating T>
  Index teams(const DeltaProblem<T>& problem) const {
    return problem.sequences() * heads_.value_heads;
  }

  template <LayerContext C, Floating T>
  DeltaProblem<T> problem_for(C& ctx, View<const T> qkv, View<const T> logits, const Saved<T>& saved) const {
    return {heads_,
            ctx.sequences().length,
            qkv,
            logits,
            MasterVector<T>::of(ctx.master(log_rates_)),
            MasterVector<T>::of(ctx.master(biases_)),
            ctx.sequences().positions,
            saved.initial};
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
