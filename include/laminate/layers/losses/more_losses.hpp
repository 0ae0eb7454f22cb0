#pragma once
/// The losses over elements of networks.hpp.

#include <laminate/core/math.hpp>
#include <laminate/layers/losses/pointwise_loss.hpp>

namespace laminate {

namespace detail {

struct AbsoluteError {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R y, R target) const {
    return math::abs(y - target);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R y, R target) const {
    return y == target ? 0 : (y > target ? R{1} : R{-1});
  }
};

struct HuberError {
  double delta = 1;  ///< the error at which the square gives way to a straight line

  template <std::floating_point R>
  LAMINATE_HD R operator()(R y, R target) const {
    const R slope = derivative(y, target);
    return slope * (y - target - slope / 2);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R y, R target) const {
    return math::min(math::max(y - target, static_cast<R>(-delta)), static_cast<R>(delta));
  }
};

struct LogisticError {
  double pos_weight = 1;  ///< of the positive class

  template <std::floating_point R>
  LAMINATE_HD R operator()(R y, R target) const {
    return static_cast<R>(pos_weight) * target * math::softplus(-y) + (1 - target) * math::softplus(y);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R y, R target) const {
    return (1 - target) * math::sigmoid(y) - static_cast<R>(pos_weight) * target * math::sigmoid(-y);
  }
};

inline void check_settings(const HuberError& function) {
  require(function.delta > 0 && function.delta <= 3e38, "a HuberLoss's delta must be positive, but is ",
          function.delta);
}

inline void check_settings(const LogisticError& function) { require_non_negative("pos_weight", function.pos_weight); }

}  // namespace detail

/// The mean of |prediction − target|.
using L1Loss = PointwiseLoss<detail::AbsoluteError>;

/// Half the squared error up to `delta`, and a straight line beyond: `HuberLoss({.delta = 2})`.
using HuberLoss = PointwiseLoss<detail::HuberError>;

/// Of logits, against targets from 0 to 1: `BinaryCrossEntropy({.pos_weight = 3})`.
using BinaryCrossEntropy = PointwiseLoss<detail::LogisticError>;

}  // namespace laminate
