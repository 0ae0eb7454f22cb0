#pragma once

#include <laminate/layers/layer.hpp>
#include <laminate/layers/sequences.hpp>
#include <laminate/ops/megakernel.hpp>
#include <vector>

namespace laminate::detail {

/// Floating-point values of T, or a column of tokens, or for a layer that needs more than a narrow T, reals. The other
/// tensors are empty.
template <Floating T>
struct StagedTensor {
  Tensor<T> values{};
  Tensor<Token> tokens{};
  Tensor<RealOf<T>> reals{};
  BatchRows lent{};  ///< the application's own buffer, if the megakernel reads that and nothing has been copied

  BatchRows in_place() const {
    if (lent.data != nullptr) return lent;
    if (tokens) return {tokens.view().data, 1};
    if (reals) return {reals.view().data, reals.view().stride};
    return {values.view().data, values.view().stride, ElementTraits<T>::is_narrow};
  }

  Index rows() const { return values.rows() + tokens.rows() + reals.rows(); }

  void track(bool tracked) {
    values.track(tracked);
    reals.track(tracked);
  }
};

/// Moves staged tensors out, as a tensor or a tuple.
template <Value V, Floating T>
V take(std::vector<StagedTensor<T>>& staged) {
  V value;
  auto next = staged.begin();
  for_each_tensor(value, [&]<Scalar Own>(Tensor<Own>& tensor) {
    if constexpr (std::same_as<Own, Token>) {
      tensor = std::move(next++->tokens);
    } else if constexpr (std::same_as<Own, T>) {
      tensor = std::move(next++->values);
    } else {
      tensor = std::move(next++->reals);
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
    for (StagedTensor<T>& input : result.inputs) cut(input.values, input.tokens, input.reals);
    for (StagedTensor<R>& target : result.targets) cut(target.values, target.tokens);
    cut(result.sequences.positions, result.sequences.starts, result.sequences.lengths);
    cut(result.carried.initial, result.carried.final);
    return result;
  }
};

/// The floating-point tensors of a value, in order and in the context's type.
template <LayerContext C, Value V>
std::vector<TensorOf<C>> flatten(C& ctx, const V& value) {
  using T = typename C::Element;
  std::vector<Tensor<T>> tensors;
  for_each_tensor(value, [&]<Scalar Own>(const Tensor<Own>& tensor) {
    if constexpr (std::same_as<Own, T>) {
      tensors.push_back(tensor);
    } else if constexpr (Floating<Own>) {
      const auto& own = tensors.emplace_back(tensor ? ctx.tensor(tensor.rows(), tensor.cols()) : Tensor<T>{});
      if (own) ctx.map("narrow", own.rows(), own.cols(), Read<Own>{tensor}, Store(own.view()));
    }
  });
  return tensors;
}

}  // namespace laminate::detail
