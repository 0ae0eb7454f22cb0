#pragma once
/// Attention with a key/value cache: one query for each sequence, against the keys of its earlier tokens.

#include <laminate/layers/basic/softmax_rows.hpp>
#include <laminate/layers/context.hpp>

namespace laminate::detail {

/// For `each` over the rows of `qkv` from `first` on, and the cache's columns.
template <Floating T>
struct AppendToCache {
  CachedHeads<T> heads;
  View<const T> qkv;
  Index first;

  LAMINATE_HD void operator()(Index index, Index col) const {
    const Index row = first + index;
    const Index to = heads.positions ? row * heads.slots + heads.positions(row, 0) % heads.slots : row % heads.slots;
    heads.cache(to, col) = qkv(row, heads.shape.key_col(0) + col);
  }
};

/// For `each` over the scores, which are [sequences × heads, slots].
template <Floating T>
struct CachedScores {
  using R = RealOf<T>;
  CachedHeads<T> heads;
  View<const T> qkv;
  View<R> scores;

  LAMINATE_HD void operator()(Index task, Index slot) const {
    const AttentionShape& shape = heads.shape;
    const int sequence = static_cast<int>(task) / shape.heads;
    const int head = static_cast<int>(task) % shape.heads;
    if (slot >= heads.filled(sequence)) {
      scores(task, slot) = static_cast<R>(-INFINITY);
      return;
    }
    const T* query = &qkv(sequence, shape.query_col(head));
    const T* key = heads.key(sequence, slot, head);
    R dot = 0;
    for (int i = 0; i < shape.head_dim; ++i) dot += convert<R>(query[i]) * convert<R>(key[i]);
    scores(task, slot) = dot * shape.scale<R>();
  }
};

/// For `each` over the heads' outputs.
template <Floating T>
struct MixCachedValues {
  using R = RealOf<T>;
  CachedHeads<T> heads;
  View<const R> probabilities;
  View<T> out;

  LAMINATE_HD void operator()(Index sequence, Index col) const {
    const int head = static_cast<int>(col) / heads.shape.head_dim;
    const T* values = heads.value(sequence, 0, head) + static_cast<int>(col) % heads.shape.head_dim;
    const R* weights = &probabilities(sequence * heads.shape.heads + head, 0);
    const Index filled = heads.filled(sequence);
    R sum = 0;
    for (Index slot = 0; slot < filled; ++slot) sum += weights[slot] * convert<R>(values[slot * heads.cache.stride]);
    out(sequence, col) = convert<T>(sum);
  }
};

/// Adds the keys and values in `qkv` to the running layer's entry of the context's cache. When decoding, it also
/// attends to that entry, in place of ctx.attention, and returns true.
template <LayerContext C, Floating T>
bool attend_to_cache(C& ctx, const AttentionShape& shape, const Tensor<T>& qkv, View<T> out) {
  using R = typename C::Real;
  require(shape.causal, "a key/value cache needs causal attention");
  const bool decodes = ctx.kv_cache()->decodes();
  const auto entry = ctx.kv_cache()->next(shape.window, qkv.cols() - shape.key_col(0));
  const CachedHeads<T> heads{shape, entry.values, entry.slots, ctx.sequences().positions};
  if (decodes && ctx.template try_decoding<T>(heads, qkv, out)) return true;
  const Index rows = decodes ? qkv.rows() : std::min(qkv.rows(), entry.slots);
  ctx.each("append to cache", rows, entry.values.cols, AppendToCache<T>{heads, qkv, qkv.rows() - rows});
  if (!decodes) return false;
  const auto scores = ctx.template allocate<R>(qkv.rows() * shape.heads, heads.slots);
  ctx.each("cached scores", scores.rows(), scores.cols(), CachedScores<T>{heads, qkv, scores.view()});
  ctx.rows("softmax", scores.rows(), scores.cols(), SoftmaxRows<R>{scores.view()});
  ctx.each("mix cached values", out.rows, out.cols, MixCachedValues<T>{heads, scores, out});
  return true;
}

}  // namespace laminate::detail
