#pragma once
/// The types that tensors hold, and the policy that picks among them.

#include <concepts>
#include <cstdint>
#include <cstring>
#include <laminate/core/portability.hpp>
#include <type_traits>

namespace laminate {

namespace detail {

LAMINATE_HD inline std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

LAMINATE_HD inline float float_of(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// The bits of `value` with `nudge` added, so that dropping the low half rounds it. NaN stays NaN.
LAMINATE_HD inline std::uint32_t nudged(float value, std::uint32_t nudge) {
  return value == value ? bits_of(value) + nudge : 0x7fc00000U;  // NOLINT(misc-redundant-expression)
}

}  // namespace detail

/// bfloat16, for storage only: arithmetic happens in float. It has the layout of __nv_bfloat16.
struct bf16 {
  std::uint16_t bits;

  bf16() = default;

  /// Rounds to the nearest value, ties to even.
  LAMINATE_HD explicit bf16(float value)
      : bits(static_cast<std::uint16_t>(detail::nudged(value, 0x7fffU + ((detail::bits_of(value) >> 16U) & 1U)) >>
                                        16U)) {}

  LAMINATE_HD explicit operator float() const { return detail::float_of(std::uint32_t{bits} << 16U); }
};

/// A token id, a label or a position.
using Token = std::int32_t;

template <class T>
concept Floating = std::floating_point<T> || std::same_as<std::remove_cv_t<T>, bf16>;

template <class T>
concept Scalar = Floating<T> || std::integral<T>;

/// The type in which arithmetic on T is done.
template <Scalar T>
using RealOf = std::conditional_t<std::same_as<std::remove_cv_t<T>, double>, double, float>;

/// How a floating-point type is stored. cuda/arch/element.cuh has what the tensor cores make of it.
///   Word       what a register holds of it between a load and its use
///   per_word   how many elements that is
///   is_narrow  whether it has fewer digits than its arithmetic, so that a store rounds
///   name       as PyTorch's dtype
template <Floating T>
struct ElementTraits {
  using Word = RealOf<T>;
  static constexpr int per_word = 1;
  static constexpr bool is_narrow = false;
  static constexpr const char* name = std::same_as<T, double> ? "float64" : "float32";
};

template <>
struct ElementTraits<bf16> {
  using Word = std::uint32_t;
  static constexpr int per_word = 2;
  static constexpr bool is_narrow = true;
  static constexpr const char* name = "bfloat16";
};

template <Floating T>
struct ElementTraits<const T> : ElementTraits<T> {};

/// Converts between element types. An integer that does not fit saturates, so that it stays out of range.
template <Scalar To, Scalar From>
LAMINATE_HD To convert(From value) {
  if constexpr (std::same_as<To, From>) {
    return value;
  } else if constexpr (std::same_as<To, bf16> || std::same_as<From, bf16>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (std::same_as<To, Token> && sizeof(From) >= sizeof(Token)) {
    if (value > From{INT32_MAX}) return INT32_MAX;
    if constexpr (std::is_signed_v<From>) {
      if (value < From{INT32_MIN}) return INT32_MIN;
    }
    return static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

/// How a model stores its weights, its activations and the optimizer's moments.
/// Where the first two differ, each update also writes a copy of the weights in the compute type.
template <Floating ParameterType, Floating ComputeType = ParameterType, Floating MomentType = ParameterType>
struct Precision {
  using Master = ParameterType;
  using Compute = ComputeType;
  using Moment = MomentType;
  using Real = RealOf<Compute>;
  static constexpr bool keeps_copy = !std::same_as<Master, Compute>;

  static_assert(std::same_as<RealOf<Master>, Real> && std::same_as<RealOf<Moment>, Real>,
                "double does not mix with other types in a Precision");
};

/// fp32 weights and moments, with bf16 activations and products.
using Mixed = Precision<float, bf16, float>;

template <class P>
concept PrecisionPolicy = Floating<typename P::Master> && Floating<typename P::Compute> && Floating<typename P::Moment>;

/// A Precision, or one element type that stands for all three.
template <class P>
concept PrecisionName = Floating<P> || PrecisionPolicy<P>;

namespace detail {

template <PrecisionName P>
struct PolicyOf : std::type_identity<P> {};

template <PrecisionName P>
  requires Floating<P>
struct PolicyOf<P> : std::type_identity<Precision<P>> {};

}  // namespace detail

/// A precision that computes in bf16, except that in training the GEMMs of wide linear maps run in FP8. Model::use_fp8
/// says which.
template <PrecisionName Base = bf16>
struct Fp8 : detail::PolicyOf<Base>::type {
  static constexpr bool has_fp8 = true;
  static_assert(std::same_as<typename detail::PolicyOf<Base>::type::Compute, bf16>,
                "Fp8 needs a precision that computes in bf16");
};

template <class P>
concept Fp8Policy = PrecisionPolicy<P> && P::has_fp8;

}  // namespace laminate
