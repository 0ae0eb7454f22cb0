#pragma once

#include <cmath>
#include <laminate/core/math.hpp>
#include <laminate/optim/rule.hpp>

namespace laminate {

/// Adam with decoupled weight decay (Loshchilov and Hutter), with the formula and defaults of PyTorch's.
struct AdamW {
  static constexpr int moments = 2;
  static constexpr MomentKind moment_kinds[] = {MomentKind::mean, MomentKind::square};

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;

  /// One step's constants. It holds 1 − beta rather than beta, since float would round a beta near 1 too coarsely.
  struct Update {
    float mean_rate, square_rate, decay, step_size, eps;

    template <std::floating_point R>
    LAMINATE_HD void operator()(R& weight, R gradient, R* state) const {
      R& mean = state[0];
      R& square = state[1];
      mean += mean_rate * (gradient - mean);
      square += square_rate * (gradient * gradient - square);
      weight -= math::multiply_add<R>(decay, weight, step_size * math::divide(mean, math::sqrt(square) + eps));
    }
  };

  LAMINATE_HD Update at(Step step) const {
    const auto count = static_cast<double>(step.count);
    const double root = std::sqrt(1 - std::pow(beta2, count));
    return {static_cast<float>(1 - beta1), static_cast<float>(1 - beta2), static_cast<float>(step.lr * weight_decay),
            static_cast<float>(step.lr * root / (1 - std::pow(beta1, count))), static_cast<float>(eps * root)};
  }
};

template <>
struct RuleTraits<AdamW> {
  static int moments_used(const AdamW& /*rule*/) { return AdamW::moments; }

  static void check(const AdamW& rule) {
    detail::require_fraction("beta1", rule.beta1);
    detail::require_fraction("beta2", rule.beta2);
    require(rule.eps >= 1e-30 && rule.eps <= 3e38, "eps must be a finite number of at least 1e-30, but is ", rule.eps);
    detail::require_non_negative("weight_decay", rule.weight_decay);
  }
};

}  // namespace laminate
