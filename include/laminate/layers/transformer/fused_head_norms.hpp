#pragma once
/// The norms of each query and key head, in the kernels that already rotate them: the projection's GEMM, and the last
/// of attention's backward pass. query_key_norm.hpp has the passes of their own, which take any heads on any device.

#include <laminate/layers/transformer/rotary.hpp>
#include <laminate/ops/whole_heads.hpp>

namespace laminate::detail {

/// What both directions share. A row has the query heads, then from `first_key` the key heads, and then the values.
struct NormedHeads {
  using Values = Pack<float, row_padding>;
  using At = Cell<row_padding>;

  Rotate<bf16> rotate;
  View<const bf16> weights[2];  ///< of the queries, and of the keys
  int first_key;
  float offset, eps;
  View<bf16> raw;  ///< the queries and keys ahead of their norms; it may be empty in forward

  LAMINATE_HD int head_dim() const { return static_cast<int>(weights[0].cols); }
  LAMINATE_HD int in_head(Index col) const { return static_cast<int>(col) & (head_dim() - 1); }
  LAMINATE_HD bool is_value(Index col) const { return col >= rotate.rotated; }

  LAMINATE_HD int cells() const { return head_dim() / int{row_padding}; }
  LAMINATE_HD float dot(const Values& a, const Values& b) const {
    return head_sum<1>({sum_of_lanes(times(a, b))}, cells())[0];
  }
  LAMINATE_HD float mean(float sum) const { return math::divide(sum, static_cast<float>(head_dim())); }
  LAMINATE_HD float inverse_rms(float squares) const { return math::rsqrt(eps + mean(squares)); }

  LAMINATE_HD Stored<bf16, row_padding> weight(At at) const {
    return read_aligned<Stored<bf16, row_padding>>((at.col < first_key ? weights[0].data : weights[1].data) +
                                                   in_head(at.col));
  }

  LAMINATE_HD Values weighted(const Stored<bf16, row_padding>& stored, const Values& x) const {
    const Values factors = widen(stored);
    return lanes<row_padding>([&](int i) { return x[i] * (offset + factors[i]); });
  }
};

/// Epilogue of the projection.
struct NormHeads : NormedHeads {
  using Element = bf16;

  struct Fetched {
    Values turns;
    Stored<bf16, row_padding> weight;
  };

  LAMINATE_HD bool begin() { return true; }
  LAMINATE_HD Fetched fetch(At at) const { return {rotate.fetch(at), weight(at)}; }

  LAMINATE_HD void finish(At at, const Values& values, const Fetched& fetched) const {
    finish(at, values, fetched, dot(values, values));
  }

  LAMINATE_HD void finish(At at, const Values& values, const Fetched& fetched, float squares) const {
    if (is_value(at.col)) return store(rotate.out, at, values);
    if (raw) store(raw, at, values);
    store(rotate.out, at,
          scaled(rotate.turned(at, weighted(fetched.weight, values), fetched.turns), inverse_rms(squares)));
  }
};

/// Epilogue of attention_backward. It tallies the weights' gradients.
struct NormHeadsGradient : NormedHeads {
  using Element = bf16;
  static constexpr Index rows_in_strip = 16;

  View<float> tallies[2];  ///< [strips × heads, head_dim], of the queries and of the keys

  struct Fetched {
    Values turns;
    Stored<bf16, row_padding> weight, raw;
  };

  LAMINATE_HD bool begin() { return true; }
  LAMINATE_HD Fetched fetch(At at) const {
    return {rotate.fetch(at), weight(at), is_value(at.col) ? Stored<bf16, row_padding>{} : load_stored(raw, at)};
  }

  LAMINATE_HD Values finish(At at, const Values& values, const Fetched& fetched) const {
    if (is_value(at.col)) {
      store(rotate.out, at, values);
      return {};
    }
    const Values x = widen(fetched.raw);
    const float scale = inverse_rms(dot(x, x));
    const Values unit = scaled(x, scale);
    const Values dy = rotate.turned(at, values, fetched.turns);
    const Values g = weighted(fetched.weight, dy);
    store(rotate.out, at, scaled(plus(g, scaled(unit, -mean(dot(g, unit)))), scale));
    return times(dy, unit);
  }

  LAMINATE_HD void keep(Index strip, Index col, const Values& sums) const {
    if (is_value(col)) return;
    float* const to = col < first_key ? tallies[0].data + strip * first_key + col
                                      : tallies[1].data + strip * (rotate.rotated - first_key) + (col - first_key);
    write_aligned(to, sums);
  }
};

template <>
inline constexpr bool sums_heads<NormHeads> = true;
template <>
inline constexpr bool sums_heads<NormHeadsGradient> = true;
template <>
inline constexpr int rounded_cost<NormHeads> = 28;

}  // namespace laminate::detail
