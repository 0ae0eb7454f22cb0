#pragma once

#include <laminate/ops/attention.hpp>

namespace laminate::detail {

/// A layer's cache. Each of its rows has a token's key heads, and then its value heads.
template <Floating T>
struct CachedHeads {
  AttentionShape shape;
  View<T> cache;
  Index slots;
  View<const Token> positions;  ///< one for each sequence, when decoding

  /// How many of a sequence's slots are in use, with its new token.
  LAMINATE_HD Index filled(Index sequence) const { return math::min<Index>(positions(sequence, 0) + 1, slots); }

  LAMINATE_HD const T* key(Index sequence, Index slot, int head) const {
    return &cache(sequence * slots + slot, head / shape.group() * shape.head_dim);
  }

  LAMINATE_HD const T* value(Index sequence, Index slot, int head) const {
    return key(sequence, slot, head) + shape.kv_heads * shape.head_dim;
  }
};

}  // namespace laminate::detail
