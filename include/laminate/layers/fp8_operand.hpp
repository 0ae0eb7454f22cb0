#pragma once
/// What a linear map multiplies its weight by, in a precision that has FP8.

#include <laminate/ops/fp8.hpp>

namespace laminate::detail {

/// A matrix of activations or of their gradients, in whichever forms it has so far. A GEMM casts what it lacks from
/// `values`, so casting beforehand only saves passes over memory, and lets `values` go.
struct Fp8Operand {
  Tensor<bf16> values{};
  Fp8Matrix plain{};       ///< for x Wᵀ or dy W
  Fp8Matrix transposed{};  ///< for the weight's gradient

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

/// An operand's bf16 values, with FP8 in the precision or without.
inline Tensor<bf16> values_of(const Fp8Operand& operand) { return operand.values; }

template <Floating T>
Tensor<T> values_of(const Tensor<T>& operand) {
  return operand;
}

}  // namespace laminate::detail
