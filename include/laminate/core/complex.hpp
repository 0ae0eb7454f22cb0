#pragma once
/// Complex numbers for functors. std::complex is not device code, and its product checks for infinities.

#include <concepts>
#include <laminate/core/portability.hpp>

namespace laminate {

template <std::floating_point R>
struct Complex {
  R re;
  R im;

  friend LAMINATE_HD Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend LAMINATE_HD Complex operator*(R a, Complex b) { return {a * b.re, a * b.im}; }
  friend LAMINATE_HD Complex operator*(Complex a, Complex b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  }
};

template <std::floating_point R>
LAMINATE_HD Complex<R> conj(Complex<R> z) {
  return {z.re, -z.im};
}

template <std::floating_point R>
LAMINATE_HD R conj(R x) {
  return x;
}

/// a b + c, in a form that compilers turn into fused multiply-adds alone.
template <std::floating_point R>
LAMINATE_HD Complex<R> multiply_add(Complex<R> a, Complex<R> b, Complex<R> c) {
  return {a.re * b.re + (c.re - a.im * b.im), a.re * b.im + (c.im + a.im * b.re)};
}

template <std::floating_point R>
LAMINATE_HD R multiply_add(R a, R b, R c) {
  return a * b + c;
}

}  // namespace laminate
