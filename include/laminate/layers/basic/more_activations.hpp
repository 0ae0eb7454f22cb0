#pragma once
/// The activations of networks.hpp.

#include <laminate/core/math.hpp>
#include <laminate/layers/basic/pointwise.hpp>

namespace laminate {

/// GELU with Φ approximated by a tanh, as in GPT-2: Φ(x) ≈ σ(√(8/π) (x + 0.044715 x³)).
struct GeluTanhFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x * cumulative(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    const R s = cumulative(x);
    return s + x * s * (1 - s) * (static_cast<R>(slope) + static_cast<R>(3 * slope * cubic) * (x * x));
  }

private:
  static constexpr double slope = 1.59576912160573071176;
  static constexpr double cubic = 0.044715;

  template <std::floating_point R>
  LAMINATE_HD static R cumulative(R x) {
    return math::sigmoid(x * (static_cast<R>(slope) + static_cast<R>(slope * cubic) * (x * x)));
  }
};

/// sin(frequency × x). SIREN (Sitzmann et al.) takes a frequency of 30.
struct SineFunction {
  double frequency = 1;

  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return math::sin(static_cast<R>(frequency) * x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    return static_cast<R>(frequency) * math::cos(static_cast<R>(frequency) * x);
  }
};

/// cap × tanh(x / cap), which keeps values within ±cap.
struct SoftCapFunction {
  double cap = 30;

  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return static_cast<R>(cap) * math::tanh(x / static_cast<R>(cap));
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    const R y = math::tanh(x / static_cast<R>(cap));
    return 1 - y * y;
  }
};

struct LeakyReluFunction {
  double slope = 0.01;  ///< below zero

  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x * derivative(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    return x > 0 ? R{1} : static_cast<R>(slope);
  }
};

struct TanhFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return math::tanh(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    const R y = math::tanh(x);
    return 1 - y * y;
  }
};

struct SigmoidFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return math::sigmoid(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    const R y = math::sigmoid(x);
    return y * (1 - y);
  }
};

using GeluTanh = Pointwise<GeluTanhFunction>;
using LeakyRelu = Pointwise<LeakyReluFunction>;
using Sine = Pointwise<SineFunction>;
using SoftCap = Pointwise<SoftCapFunction>;
using Tanh = Pointwise<TanhFunction>;
using Sigmoid = Pointwise<SigmoidFunction>;

}  // namespace laminate
