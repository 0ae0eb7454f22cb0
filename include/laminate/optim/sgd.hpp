#pragma once

#include <laminate/optim/rule.hpp>

namespace laminate {

/// Stochastic gradient descent, with the formula of PyTorch's: the decay joins the gradient, ahead of the
/// momentum. Without momentum it keeps no state.
struct Sgd {
  static constexpr int moments = 1;
  static constexpr MomentKind moment_kinds[] = {MomentKind::mean};

  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;

  struct Update {
    float lr, momentum, weight_decay;

    template <std::floating_point R>
    LAMINATE_HD void operator()(R& weight, R gradient, R* velocity) const {
      *velocity = momentum * *velocity + (gradient + weight_decay * weight);
      weight -= lr * *velocity;
    }
  };

  LAMINATE_HD Update at(Step step) const {
    return {static_cast<float>(step.lr), static_cast<float>(momentum), static_cast<float>(weight_decay)};
  }
};

template <>
struct RuleTraits<Sgd> {
  static int moments_used(const Sgd& rule) { return rule.momentum == 0 ? 0 : 1; }

  static void check(const Sgd& rule) {
    detail::require_fraction("momentum", rule.momentum);
    detail::require_non_negative("weight_decay", rule.weight_decay);
  }
};

}  // namespace laminate
