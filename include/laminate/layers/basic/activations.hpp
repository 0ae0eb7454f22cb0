#pragma once
/// The built-in pointwise functions. Yours look the same.

#include <laminate/core/math.hpp>
#include <laminate/layers/basic/pointwise.hpp>

namespace laminate {

struct ReluFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return math::max(x, R{0});
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    return x > 0 ? R{1} : R{0};
  }
};

template <>
inline constexpr bool detail::has_derivative_of_output<ReluFunction> = true;
template <>
inline constexpr bool detail::has_binary_derivative<ReluFunction> = true;

/// x Φ(x), with the exact normal distribution.
struct GeluFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x * cumulative(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    return cumulative(x) + x * density(x);
  }

private:
  template <std::floating_point R>
  LAMINATE_HD static R density(R x) {
    return static_cast<R>(0.39894228040143267794) * math::exp(-x * x / 2);
  }

  template <std::floating_point R>
  LAMINATE_HD static R cumulative(R x) {
#ifdef __CUDA_ARCH__
    if constexpr (std::same_as<R, float>) {
      // Formula 26.2.17 of Abramowitz and Stegun, whose error of 7.5e-8 is about float's own. It takes half of erf's
      // instructions, and shares its exponential with the derivative.
      const float t = math::divide(1.0F, 1 + 0.2316419F * math::abs(x));
      const float tail =
          density(x) * t *
          (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
      return x < 0 ? tail : 1 - tail;
    }
#endif
    return (1 + math::erf(x * static_cast<R>(0.70710678118654752440))) / 2;
  }
};

/// x σ(x).
struct SiluFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return math::silu(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    return math::silu_derivative(x);
  }
};

using Relu = Pointwise<ReluFunction>;
using Gelu = Pointwise<GeluFunction>;
using Silu = Pointwise<SiluFunction>;

}  // namespace laminate
