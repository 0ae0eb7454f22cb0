#pragma once

#include <laminate/layers/recurrent/delta_rule.hpp>

namespace laminate::bench {

/// A GatedDeltaNet's recurrence, with its gates and the norms of its queries and keys. The input has q, k and v, and
/// then the gates' logits.
class DeltaRuleAlone : public LayerBase<dynamic, dynamic> {
public:
  template <Floating T>
  struct Saved {
    Tensor<T> x;
    detail::DeltaRule::Saved<T> rule;
  };

  explicit DeltaRuleAlone(const detail::DeltaHeads& heads)
      : LayerBase(heads.channels() + 2 * heads.value_heads, heads.outputs()), rule_(heads) {}

  void parameters(ParameterVisitor& visitor) { rule_.parameters(visitor); }

  template <LayerContext C, Floating T = typename C::Element>
  auto forward(C& ctx, TensorOf<C> x) const {
    auto result = rule_.forward<C, T>(ctx, x, logits(x));
    return Forward{std::move(result.output), Saved<T>{std::move(x), std::move(result.saved)}};
  }

  template <LayerContext C, Floating T>
  Tensor<T> backward(C& ctx, Saved<T> saved, Tensor<T> dy) const {
    auto dx = ctx.tensor(dy.rows(), in());
    rule_.backward<C, T>(ctx, std::move(saved.rule), saved.x, logits(saved.x), dy, dx.view(), logits(dx));
    return dx;
  }

private:
  template <Floating T>
  View<T> logits(const Tensor<T>& x) const {
    return x.view().slice_cols(rule_.heads().channels(), 2 * rule_.heads().value_heads);
  }

  detail::DeltaRule rule_;
};

}  // namespace laminate::bench
