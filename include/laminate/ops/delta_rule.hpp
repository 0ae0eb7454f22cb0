#pragma once
/// The gated delta rule (Yang et al., arXiv 2412.06464). Each value head has a state S [key_dim, value_dim], and with
/// k of unit length, and q of length 1 / √key_dim:
///
///   P = exp(g) S     e = v − Pᵀ k     S = P + β k eᵀ     o = Sᵀ q

#include <laminate/core/math.hpp>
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

/// A vector in a model's parameter type, which is T or else its real type.
template <Floating T>
struct MasterVector {
  const T* own = nullptr;
  const RealOf<T>* real = nullptr;

  template <Floating Master>
  static MasterVector of(View<const Master> values) {
    if constexpr (std::same_as<Master, RealOf<T>>) {
      return {nullptr, values.data};
    } else {
      return {values.data, nullptr};
    }
  }

  LAMINATE_HD RealOf<T> operator[](int i) const { return real != nullptr ? real[i] : convert<RealOf<T>>(own[i]); }
};

/// For one token and head: β = σ(b), and g = −exp(A_log) softplus(a + dt_bias).
template <std::floating_point R>
struct DeltaGate {
  R beta;
  R log_decay;  ///< g, which is −∞ at a reset
  R slope;      ///< of g, by a
};

template <Floating T>
struct DeltaProblem {
  using R = RealOf<T>;
  DeltaHeads heads;
  Index length;
  View<const T> qkv;     ///< q and k are not yet normalised
  View<const T> logits;  ///< each value head's b, and then each one's a. It may start at any column
  MasterVector<T> log_rates, biases;
  View<const Token> positions;
  View<const R> initial;  ///< a row for each sequence; if it is empty, zeros

  LAMINATE_HD Index sequences() const { return qkv.rows / length; }

  LAMINATE_HD DeltaGate<R> gate(Index row, int head) const {
    const T own[] = {logits(row, head), logits(row, heads.value_heads + head)};
    const Token position = positions ? positions(row, 0) : 1;
    const R rate = math::exp(log_rates[head]);
    const R a = convert<R>(own[1]) + biases[head];
    const R b = convert<R>(own[0]);
    const bool resets = position == 0;
    return {math::sigmoid(b), resets ? static_cast<R>(-INFINITY) : -rate * math::softplus(a),
            resets ? 0 : -rate * math::sigmoid(a)};
  }
};

template <Floating T>
struct DeltaGradient {
  using R = RealOf<T>;
  View<const T> d_out;
  View<T> d_qkv;
  View<T> d_logits;
  View<R> d_log_rates, d_biases;  ///< each row's terms

  LAMINATE_HD void through_beta(Index row, int head, R beta, R d_log_beta) const {
    d_logits(row, head) = convert<T>(d_log_beta * (1 - beta));
  }

  LAMINATE_HD void through_decay(Index row, int head, R log_decay, R slope, R dg) const {
    d_logits(row, d_biases.cols + head) = convert<T>(d_biases(row, head) = dg * slope);
    d_log_rates(row, head) = log_decay == -INFINITY ? 0 : dg * log_decay;
  }
};

/// What the chunked form keeps for backward. Each has a row for each chunk of each value head.
struct DeltaChunks {
  Tensor<bf16> records, updates, states;
};

}  // namespace laminate::detail
