#pragma once
/// A batch as the application gives it.

#include <laminate/core/buffer.hpp>
#include <laminate/layers/layer.hpp>
#include <tuple>
#include <vector>

namespace laminate {

/// What a batch's buffers do not say themselves.
///
/// A floating-point input is [rows, width]. An integer input is [sequences, length], and so are its labels:
/// they flow as one row for each token. Beside those, an input or a target may have just one row for each sequence.
struct BatchOptions {
  Index length = 0;                 ///< rows in each sequence; integer inputs give their own
  Index micro_batches = 1;          ///< runs the sequences in this many parts, and sums their gradients
  Buffer<const Token> positions{};  ///< [sequences, length]; a 0 starts a new packed document

  /// For feeding recurrent layers a long sequence in pieces. Both are [sequences, model.state_width()], and may be
  /// the same buffer. No gradient flows through them.
  Buffer<const double> initial_state{};  ///< if absent, the batch starts new sequences
  Buffer<double> final_state{};

  Index depth = 0;  ///< how many passes each Loop makes; 0 for its own default

  /// [sequences, 1]: how many tokens of each come before its padding. For pooling and bidirectional attention.
  Buffer<const Token> lengths{};

  Index documents = 1;  ///< with `positions`, the most that a sequence has: pooling gives this many rows for each
};

namespace detail {

template <class T>
inline constexpr bool is_matrices = Matrix<T>;
template <class... Items>
inline constexpr bool is_matrices<std::tuple<Items...>> = (is_matrices<std::remove_cvref_t<Items>> && ...);

template <class T>
inline constexpr bool is_targets = Matrix<T> || std::same_as<T, Nothing>;
template <class... Items>
inline constexpr bool is_targets<std::tuple<Items...>> = (is_targets<std::remove_cvref_t<Items>> && ...);

}  // namespace detail

/// A matrix, or a tuple of them for a net that takes or returns a tuple.
template <class T>
concept Matrices = detail::is_matrices<std::remove_cvref_t<T>>;

/// A matrix, or Nothing for a loss that takes no target, or a tuple of these for a loss that takes several.
template <class T>
concept Targets = detail::is_targets<T>;

namespace detail {

/// Calls `visit` on each matrix, in order.
template <Matrices M, VisitorOf<M> Visit>
void for_each_matrix(M&& matrices, const Visit& visit) {
  if constexpr (Matrix<std::remove_reference_t<M>>) {
    visit(matrices);
  } else {
    std::apply([&](auto&&... items) { (for_each_matrix(items, visit), ...); }, matrices);
  }
}

}  // namespace detail
}  // namespace laminate
