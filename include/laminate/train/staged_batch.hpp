#pragma once

#include <laminate/layers/layer.hpp>
#include <laminate/layers/sequences.hpp>
#include <vector>

namespace laminate::detail {

/// Floating-point values of T, or a column of tokens. The other tensor is empty.
template <Floating T>
struct StagedTensor {
  Tensor<T> values{};
  Tensor<Token> tokens{};

  Index rows() const { return values ? values.rows() : tokens.rows(); }
};

/// Moves staged tensors out, as a tensor or a tuple.
template <Value V, Floating T>
V take(std::vector<StagedTensor<T>>& staged) {
  V value;
  auto next = staged.begin();
  for_each_tensor(value, [&]<Scalar Own>(Tensor<Own>& tensor) {
    if constexpr (std::same_as<Own, Token>) {
      tensor = std::move(next++->tokens);
    } else {
      tensor = std::move(next++->values);
    }
  });
  return value;
}

/// A batch in the arena, where a captured graph always finds it.
template <Floating T>
struct Batch {
  using R = RealOf<T>;

  std::vector<StagedTensor<T>> inputs{};
  std::vector<StagedTensor<R>> targets{};
  Sequences sequences{};
  Index rows = 0;
  Index micro_batches = 1;
  Carried<R> carried{};

  /// Where micro-batch number `index` starts. Each holds whole sequences, and their numbers of sequences differ by at
  /// most one.
  Index first_row(Index index) const { return rows / unit() * index / micro_batches * unit(); }
  Index part_rows(Index index) const { return first_row(index + 1) - first_row(index); }
  Index unit() const { return std::max<Index>(sequences.length, 1); }

  Batch part(Index index) const {
    const Index first = first_row(index);
    Batch result = *this;
    result.rows = part_rows(index);
    result.sequences.rows = result.rows;
    result.sequences.share *= static_cast<double>(result.rows) / static_cast<double>(rows);
    // Each tensor has a whole number of rows for each sequence.
    const auto own = [&](const auto& tensor) {
      const Index each = tensor.rows() / (rows / unit());
      return tensor ? tensor.slice_rows(first / unit() * each, result.rows / unit() * each) : tensor;
    };
    const auto cut = [&](auto&... tensors) { ((tensors = own(tensors)), ...); };
    for (StagedTensor<T>& input : result.inputs) cut(input.values, input.tokens);
    for (StagedTensor<R>& target : result.targets) cut(target.values, target.tokens);
    cut(result.sequences.positions, result.sequences.starts, result.sequences.lengths);
    cut(result.carried.initial, result.carried.final);
    return result;
  }
};

/// The floating-point tensors of a value, in order.
template <Floating T, Value V>
std::vector<Tensor<T>> flatten(const V& value) {
  std::vector<Tensor<T>> tensors;
  for_each_tensor(value, [&]<Scalar Own>(const Tensor<Own>& tensor) {
    if constexpr (std::same_as<Own, T>) tensors.push_back(tensor);
  });
  return tensors;
}

}  // namespace laminate::detail
