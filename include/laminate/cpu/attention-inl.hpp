#pragma once
#include <algorithm>
#include <laminate/cpu/attention.hpp>
#include <laminate/cpu/micro_kernel.hpp>
#include <laminate/cpu/threads.hpp>

namespace laminate::detail::cpu {

/// Adjacent queries of one head, and the keys that any of them sees.
template <Floating T>
struct QueryBlock {
  using R = RealOf<T>;
  static constexpr Index most = 64;

  QueryBlock(const AttentionShape& problem, View<const T> qkv, Index first_row, int query_head)
      : shape(problem),
        row(first_row),
        count(std::min(most, shape.length - row % shape.length)),
        first_key(shape.first_key(row)),
        keys(shape.key_end(row + count - 1) - first_key),
        head(query_head),
        q(qkv.slice_rows(row, count).slice_cols(shape.query_col(query_head), shape.head_dim)),
        k(qkv.slice_rows(first_key, keys).slice_cols(shape.key_col(query_head / shape.group()), shape.head_dim)),
        v(qkv.slice_rows(first_key, keys).slice_cols(shape.value_col(query_head / shape.group()), shape.head_dim)) {
    shape.dropout.begin();
  }

  /// exp(score − normaliser(row, scores)) where the query sees the key, and 0 elsewhere.
  template <Callable<Index, const Eigen::Array<R, 1, Eigen::Dynamic>&> Normaliser>
  Dense<R> probabilities(const Normaliser& normaliser) const {
    Dense<R> p = Dense<R>::Zero(count, keys);
    multiply_add<Form::abt, R>(q, k, as_view(p));
    for (Index i = 0; i < count; ++i) {
      const Index begin = shape.first_key(row + i) - first_key;
      const Index end = shape.key_end(row + i) - first_key;
      auto seen = p.row(i).segment(begin, end - begin).array();
      seen *= shape.scale<R>();
      seen = (seen - normaliser(row + i, seen)).exp();
      p.row(i).head(begin).setZero();
      p.row(i).tail(keys - end).setZero();
    }
    return p;
  }

  /// Applies dropout to the probabilities, or to their gradients.
  void drop(Dense<R>& values) const {
    for (Index i = 0; shape.dropout && i < count; ++i) {
      for (Index j = 0; j < keys; ++j) values(i, j) *= shape.kept<R>(head, row + i, first_key + j);
    }
  }

  AttentionShape shape;
  Index row, count, first_key, keys;
  int head;
  Widened<T> q, k, v;
};

template <Floating T>
void store_block(const Dense<RealOf<T>>& block, View<T> out, Index row, Index col) {
  for (Index r = 0; r < block.rows(); ++r) {
    for (Index c = 0; c < block.cols(); ++c) out(row + r, col + c) = convert<T>(block(r, c));
  }
}

template <Floating T>
void attention(const AttentionShape& shape, View<const T> qkv, View<T> out, View<RealOf<T>> log_sums) {
  using R = RealOf<T>;
  parallel_for(shape.rows / shape.length * shape.heads, [&](Index task) {
    const Index start = task / shape.heads * shape.length;
    const auto head = static_cast<int>(task % shape.heads);
    for (Index row = start; row < start + shape.length; row += QueryBlock<T>::most) {
      const QueryBlock<T> block(shape, qkv, row, head);
      Dense<R> p = block.probabilities([&](Index query, const auto& scores) {
        const R top = scores.maxCoeff();
        return log_sums(head, query) = top + std::log((scores - top).exp().sum());
      });
      block.drop(p);
      Dense<R> mixed = Dense<R>::Zero(block.count, shape.head_dim);
      multiply_add<Form::ab, R>(as_view(p), block.v, as_view(mixed));
      store_block(mixed, out, row, shape.query_col(head));
    }
  });
}

/// Writes the block's dq, and adds to the dk and dv of the keys that it sees.
template <Floating T>
void block_backward(const QueryBlock<T>& block, const AttentionGradient<T>& io, int head, View<RealOf<T>> dk,
                    View<RealOf<T>> dv) {
  using R = RealOf<T>;
  const AttentionShape& shape = block.shape;
  const Widened<T> d_out(io.d_out.slice_rows(block.row, block.count).slice_cols(shape.query_col(head), shape.head_dim));
  Dense<R> p = block.probabilities([&](Index query, const auto&) { return io.log_sums(head, query); });
  Dense<R> ds = Dense<R>::Zero(block.count, block.keys);
  multiply_add<Form::abt, R>(d_out, block.v, as_view(ds));
  block.drop(ds);
  for (Index i = 0; i < block.count; ++i) {
    ds.row(i) = p.row(i).array() * (ds.row(i).array() - p.row(i).dot(ds.row(i))) * shape.scale<R>();
  }
  Dense<R> dq = Dense<R>::Zero(block.count, shape.head_dim);
  multiply_add<Form::ab, R>(as_view(ds), block.k, as_view(dq));
  multiply_add<Form::atb, R>(as_view(ds), block.q, dk);
  block.drop(p);
  multiply_add<Form::atb, R>(as_view(p), d_out, dv);
  store_block(dq, io.d_qkv, block.row, shape.query_col(head));
}

template <Floating T>
void attention_backward(const AttentionShape& shape, const AttentionGradient<T>& io) {
  using R = RealOf<T>;
  parallel_for(shape.rows / shape.length * shape.kv_heads, [&](Index task) {
    const Index start = task / shape.kv_heads * shape.length;
    const auto kv_head = static_cast<int>(task % shape.kv_heads);
    Dense<R> dk = Dense<R>::Zero(shape.length, shape.head_dim);
    Dense<R> dv = dk;
    for (int head = kv_head * shape.group(); head < (kv_head + 1) * shape.group(); ++head) {
      for (Index row = start; row < start + shape.length; row += QueryBlock<T>::most) {
        const QueryBlock<T> block(shape, io.qkv, row, head);
        const auto seen = [&](Dense<R>& all) { return as_view(all).slice_rows(block.first_key - start, block.keys); };
        block_backward(block, io, head, seen(dk), seen(dv));
      }
    }
    store_block(dk, io.d_qkv, start, shape.key_col(kv_head));
    store_block(dv, io.d_qkv, start, shape.value_col(kv_head));
  });
}

}  // namespace laminate::detail::cpu
