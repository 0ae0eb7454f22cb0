#pragma once
/// What a linear map multiplies its weight by.

#include <laminate/ops/fp8.hpp>
#include <laminate/ops/partial_sums.hpp>
#include <laminate/params/adapter.hpp>

namespace laminate::detail {

/// The term that an adapter adds to a linear map's GEMM: H and B for an x, or G and A for a dy.
template <Floating T>
struct AdapterTerm {
  const Adapter* adapter = nullptr;  ///< null if there is no term
  Tensor<T> rows{};
  Tensor<T> factor{};                   ///< backward needs only the `rows` of an x
  PartialSums<RealOf<T>> b_gradient{};  ///< of a dy, if the pass that formed G had H at hand

  /// An empty term, unless it is this adapter's.
  AdapterTerm of(const Adapter* own) const { return own == adapter ? *this : AdapterTerm{}; }
};

/// A matrix of activations or of their gradients. A GEMM forms the `term` that it lacks, so having one only saves a
/// pass over the values.
template <Floating T>
struct DenseOperand : Tensor<T> {
  AdapterTerm<T> term{};

  DenseOperand() = default;
  DenseOperand(Tensor<T> tensor) : Tensor<T>(std::move(tensor)) {}
};

/// The same in a precision that has FP8, in whichever forms it has so far. A GEMM casts what it lacks from `values`, so
/// casting beforehand only saves passes over memory, and lets `values` go.
struct Fp8Operand {
  Tensor<bf16> values{};
  Fp8Matrix plain{};       ///< for x Wᵀ or dy W
  Fp8Matrix transposed{};  ///< for the weight's gradient

  AdapterTerm<bf16> term{};

  Fp8Operand() = default;
  Fp8Operand(Tensor<bf16> tensor) : values(std::move(tensor)) {}

  explicit operator bool() const { return values || plain || transposed; }
  Index rows() const { return plain ? plain.view().rows : transposed ? transposed.view().k : values.rows(); }
};

/// Which of those two forms to make.
struct Fp8Layouts {
  bool plain = false;
  bool transposed = false;
};

/// An operand that has yet to be cast from a source.
template <Source S>
struct PendingCast {
  Fp8Operand operand;
  Fp8Cast<S> work;

  PendingCast(Queue& ops, Index rows, Index cols, const S& source, Fp8Layouts layouts) : work{source, cols, {}, {}} {
    if (layouts.transposed) operand.transposed = Fp8Matrix(ops, cols, rows);
    if (layouts.plain) operand.plain = Fp8Matrix(ops, rows, cols);
    work.plain = operand.plain.view();
    work.transposed = operand.transposed.view();
  }
};

/// An operand's plain values, with FP8 in the precision or without.
inline Tensor<bf16> values_of(const Fp8Operand& operand) { return operand.values; }

template <Floating T>
Tensor<T> values_of(const Tensor<T>& operand) {
  return operand;
}

template <class X>
concept AnyOperand = requires(X operand) { operand.term; };

/// For a layer that does not save an operand, but forms it again in backward: `values`, with the term of `saved`.
template <AnyOperand X>
X with_term_of(const X& saved, std::type_identity_t<X> values = {}) {
  values.term = {saved.term.adapter, saved.term.rows};
  return values;
}

}  // namespace laminate::detail
