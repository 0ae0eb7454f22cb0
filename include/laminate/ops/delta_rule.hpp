#pragma once
/// The gated delta rule (Yang et al., arXiv 2412.06464). Each value head has a state S [key_dim, value_dim], and with
/// k of unit length, and q of length 1 / √key_dim:
///
///   P = exp(g) S     e = v − Pᵀ k     S = P + β k eᵀ     o = Sᵀ q

#include <laminate/memory/tensor.hpp>

namespace laminate::detail {

/// A row has all the queries, then the keys, and then the values. The functions take a value head's number.
struct DeltaHeads {
  static constexpr double eps = 1e-6;  ///< is added to the squared length of q and of k

  int key_heads, value_heads, key_dim, value_dim;

  LAMINATE_HD int group() const { return value_heads / key_heads; }
  LAMINATE_HD int query_col(int head) const { return head / group() * key_dim; }
  LAMINATE_HD int key_col(int head) const { return key_heads * key_dim + query_col(head); }
  LAMINATE_HD int value_col(int head) const { return 2 * key_heads * key_dim + head * value_dim; }
  LAMINATE_HD int channels() const { return value_col(value_heads); }
  LAMINATE_HD int outputs() const { return value_heads * value_dim; }
  LAMINATE_HD Index state_col(int head, int row) const { return (Index{head} * key_dim + row) * value_dim; }
};

template <Floating T>
struct DeltaProblem {
  DeltaHeads heads;
  Index length;
  View<const T> qkv;              ///< q and k are not yet normalised
  View<const RealOf<T>> gates;    ///< each value head's β, and then each one's g, which is −∞ at a reset
  View<const RealOf<T>> initial;  ///< a row for each sequence; if it is empty, zeros

  LAMINATE_HD Index sequences() const { return qkv.rows / length; }
  LAMINATE_HD RealOf<T> beta(Index row, int head) const { return gates(row, head); }
  LAMINATE_HD RealOf<T> log_decay(Index row, int head) const { return gates(row, heads.value_heads + head); }
};

template <Floating T>
struct DeltaGradient {
  View<const T> d_out;
  View<T> d_qkv;
  View<RealOf<T>> d_gates;  ///< by ln β, and by g
};

/// What the chunked form keeps for backward. Each has a row for each chunk of each value head.
struct DeltaChunks {
  Tensor<bf16> records, updates, states;
};

}  // namespace laminate::detail
