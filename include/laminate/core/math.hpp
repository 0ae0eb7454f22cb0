#pragma once
/// Scalar functions for functors, callable on both back ends. In float on a GPU, exp, exp2, sqrt, rsqrt and divide
/// are the hardware's approximations, which are good to a few units in the last place.

#include <cmath>
#include <concepts>
#include <laminate/core/portability.hpp>

namespace laminate::math {

inline constexpr float log2_e = 1.4426950408889634F;  // NOLINT(modernize-use-std-numbers): also device code

template <std::floating_point R>
LAMINATE_HD R exp2(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<R, float>) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::exp2(x);
}

template <std::floating_point R>
LAMINATE_HD R exp(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<R, float>) return exp2(x * log2_e);
#endif
  return std::exp(x);
}

template <std::floating_point R>
LAMINATE_HD R sqrt(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<R, float>) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::sqrt(x);
}

/// 1 / √x.
template <std::floating_point R>
LAMINATE_HD R rsqrt(R x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<R, float>) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / std::sqrt(x);
}

/// a b + c. Given two products to add, g++ fuses one or the other according to the code around them, which changes the
/// last bit. This says which.
template <std::floating_point R>
LAMINATE_HD R multiply_add(R a, R b, R c) {
#if defined(__FP_FAST_FMA) && !defined(__CUDA_ARCH__)
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <std::floating_point R>
LAMINATE_HD R divide(R x, R y) {
#ifdef __CUDA_ARCH__
  if constexpr (std::same_as<R, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return x * y;
  }
#endif
  return x / y;
}

using std::abs;
using std::cos;
using std::erf;
using std::log;
using std::sin;
using std::tanh;

template <std::totally_ordered T>
LAMINATE_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <std::totally_ordered T>
LAMINATE_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

/// Whether `value` replaces a running maximum. NaN does, so that it is not hidden.
template <std::floating_point R>
LAMINATE_HD bool exceeds(R value, R maximum) {
  return value > maximum || std::isnan(value);
}

template <std::floating_point R>
LAMINATE_HD R sigmoid(R x) {
  return divide(R{1}, R{1} + exp(-x));
}

/// x σ(x).
template <std::floating_point R>
LAMINATE_HD R silu(R x) {
  return x * sigmoid(x);
}

template <std::floating_point R>
LAMINATE_HD R silu_derivative(R x) {
  const R s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

/// ln(1 + eˣ).
template <std::floating_point R>
LAMINATE_HD R softplus(R x) {
  return max(x, R{0}) + std::log1p(std::exp(-abs(x)));
}

template <std::floating_point R>
LAMINATE_HD bool is_finite(R x) {
  return abs(x) < static_cast<R>(INFINITY);
}

/// Where a running maximum starts. It is finite, so that the difference of two is never NaN.
inline constexpr float lowest = -3e38F;

inline constexpr double ln_2 = 0.69314718055994530942;  // NOLINT(modernize-use-std-numbers): also device code
inline constexpr double pi = 3.14159265358979323846;    // NOLINT(modernize-use-std-numbers): also device code

}  // namespace laminate::math
