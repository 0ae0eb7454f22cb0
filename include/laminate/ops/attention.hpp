#pragma once

#include <laminate/core/math.hpp>
#include <laminate/core/view.hpp>
#include <laminate/ops/dropout.hpp>

namespace laminate::detail {

/// Describes grouped-query attention to either back end. A row of `qkv` holds the query heads, then
/// the key heads, then the value heads. Rows form sequences of `length`, one after another.
struct AttentionShape {
  Index rows = 0;
  Index length = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  Index window = 0;                ///< how many keys a query sees, its own included; 0 for all
  const Token* starts = nullptr;   ///< per row, where in its sequence its document starts; null if unpacked
  bool causal = true;              ///< otherwise a query sees its whole document, or a window to either side
  const Token* lengths = nullptr;  ///< per sequence, the rows before its padding; null if there is none
  DropMask dropout{};              ///< of the probabilities

  LAMINATE_HD int group() const { return heads / kv_heads; }
  LAMINATE_HD int query_col(int head) const { return head * head_dim; }
  LAMINATE_HD int key_col(int kv_head) const { return (heads + kv_head) * head_dim; }
  LAMINATE_HD int value_col(int kv_head) const { return (heads + kv_heads + kv_head) * head_dim; }

  /// Which of a row's heads, counting all three kinds, hold the keys and the values of a query head.
  LAMINATE_HD int key_head(int head) const { return heads + head / group(); }
  LAMINATE_HD int value_head(int head) const { return key_head(head) + kv_heads; }

  template <std::floating_point R>
  LAMINATE_HD R scale() const {
    return R{1} / std::sqrt(static_cast<R>(head_dim));
  }

  /// The earliest row that the query in `row` sees. It never decreases with `row`.
  LAMINATE_HD Index first_key(Index row) const {
    const Index document = sequence_start(row) + (starts != nullptr ? starts[row] : 0);
    return window > 0 ? math::max(document, row - window + 1) : document;
  }

  /// One past the last key that the query in `row` sees. It never decreases with `row`. A query in the padding sees at
  /// least one key, so that its softmax is finite.
  LAMINATE_HD Index key_end(Index row) const {
    if (causal) return row + 1;
    return math::max(math::min(query_end(row), padding_start(row)), first_key(row) + 1);
  }

  /// What dropout multiplies a probability by. `dropout.begin()` comes first.
  template <std::floating_point R>
  LAMINATE_HD R kept(int head, Index query, Index key) const {
    const auto pair_of = [](Index row) { return static_cast<std::uint32_t>(row / 2); };
    return dropout.factor<R>(dropout.row_number(pair_of(query) * heads + head, query % 2 != 0) *
                             dropout.col_number(pair_of(key), key % 2 != 0));
  }

  /// The earliest query that may see the key in `row`, or query_end if none does. It never decreases with `row`.
  LAMINATE_HD Index first_query(Index row) const {
    if (causal) return row;
    const bool is_padding = row >= padding_start(row) && row > sequence_start(row);
    return is_padding ? query_end(row - 1) : first_key(row);
  }

  /// One past the last query that may see the key in `row`. It never decreases with `row`.
  LAMINATE_HD Index query_end(Index row) const {
    Index end = sequence_start(row) + length;
    if (window > 0) end = math::min(end, row + math::min(window, length));
    for (Index sees = row; starts != nullptr && sees + 1 < end;) {
      const Index middle = (sees + end) / 2;
      (first_key(middle) <= row ? sees : end) = middle;
    }
    return end;
  }

  LAMINATE_HD Index padding_start(Index row) const {
    const std::uint32_t sequence = static_cast<std::uint32_t>(row) / static_cast<std::uint32_t>(length);
    return sequence * length + (lengths != nullptr ? lengths[sequence] : length);
  }

  /// A batch has fewer than 2³¹ rows, and a GPU divides far faster in 32 bits.
  LAMINATE_HD Index sequence_start(Index row) const {
    return row - static_cast<std::uint32_t>(row) % static_cast<std::uint32_t>(length);
  }
};

/// The tensors of attention's backward pass. `log_sums` is [heads, rows]: each softmax's log denominator.
template <Floating T>
struct AttentionGradient {
  View<const T> qkv;
  View<const T> out;
  View<const RealOf<T>> log_sums;
  View<const T> d_out;
  View<T> d_qkv;
};

}  // namespace laminate::detail
