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

/// x Φ(x), with the exact normal distribution.
struct GeluFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x * cumulative(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    constexpr auto density_at_zero = static_cast<R>(0.39894228040143267794);
    return cumulative(x) + x * density_at_zero * math::exp(-x * x / 2);
  }

private:
  template <std::floating_point R>
  LAMINATE_HD static R cumulative(R x) {
    return (1 + math::erf(x * static_cast<R>(0.70710678118654752440))) / 2;
  }
};

/// x σ(x).
struct SiluFunction {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R x) const {
    return x * math::sigmoid(x);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R x) const {
    const R s = math::sigmoid(x);
    return s * (1 + x * (1 - s));
  }
};

using Relu = Pointwise<ReluFunction>;
using Gelu = Pointwise<GeluFunction>;
using Silu = Pointwise<SiluFunction>;

}  // namespace laminate
