#pragma once
/// The arithmetic of a CausalConv. A thread takes four channels down a strip of a sequence, with the latest inputs in
/// its registers.

#include <laminate/core/column_span.hpp>
#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

inline constexpr int most_taps = 4;

/// Each array starts with the latest token.
template <std::floating_point R>
struct ConvWindow {
  using Values = Pack<R, 4>;

  Values weights[most_taps];
  Values inputs[most_taps]{};
  int reach = most_taps;  ///< how many of those are in its document

  /// Takes in a token, and returns the sum.
  LAMINATE_HD Values push(const Values& latest, bool reset) {
    reach = reset ? 1 : reach + 1;
    Values sum = times(weights[0], latest);
    LAMINATE_UNROLL
    for (int back = most_taps - 1; back > 0; --back) {
      inputs[back] = reset ? Values{} : inputs[back - 1];
      sum = plus(sum, times(weights[back], inputs[back]));
    }
    inputs[0] = latest;
    return sum;
  }

  /// Takes in four tokens as they are stored, and calls `visit(i, sum)` after each. Bit i of `resets` is token i's.
  template <Functor Row, Callable<int, Values> Visit>
  LAMINATE_HD void push_four(const Few<Row, 4>& rows, unsigned resets, const Visit& visit) {
    if (resets == 0 && reach >= most_taps - 1) {  // the usual case, which needs no test
      reach = most_taps;
      LAMINATE_UNROLL
      for (int i = 0; i < 4; ++i) visit(i, push(widen(rows[i]), false));
    } else {
      LAMINATE_UNROLL
      for (int i = 0; i < 4; ++i) visit(i, push(widen(rows[i]), (resets >> i & 1U) != 0));
    }
  }
};

/// The gradients that a window has gathered, from the latest token's on.
template <std::floating_point R>
struct ConvAdjoint {
  using Values = Pack<R, 4>;

  Values inputs[most_taps]{};  ///< no later token adds to the last of these
  Values weights[most_taps]{};

  /// Moves on to the token that `window` has just taken in. Only if it `counts` does it add to the weights' gradients.
  LAMINATE_HD void push(const ConvWindow<R>& window, const Values& d_sum, bool counts) {
    LAMINATE_UNROLL
    for (int back = most_taps - 1; back >= 0; --back) {
      inputs[back] = back > 0 ? inputs[back - 1] : Values{};
      if (back < window.reach) inputs[back] = plus(inputs[back], times(window.weights[back], d_sum));
      if (counts) weights[back] = plus(weights[back], times(window.inputs[back], d_sum));
    }
  }
};

template <Floating T>
struct ConvProblem {
  static constexpr int strip = 64;
  using R = RealOf<T>;
  using At = Cell<4>;
  using Values = Pack<R, 4>;

  View<const T> x, weight;
  View<const Token> positions;
  View<const R> initial;  ///< the inputs of the `taps` − 1 tokens before each sequence, from the oldest on
  int length;
  bool silu;

  LAMINATE_HD int taps() const { return static_cast<int>(weight.cols); }
  LAMINATE_HD int in_sequence() const { return ceil_div(length, strip); }
  LAMINATE_HD Index strips() const { return x.rows / length * in_sequence(); }
  LAMINATE_HD Index cells() const { return ceil_div<Index>(weight.rows, 4); }
  LAMINATE_HD ColumnSpan span(Index sequence, int token) const { return {sequence * length + token, 0, weight.rows}; }

  /// Past the sequence's end, its last token repeats.
  LAMINATE_HD Index row_of(Index sequence, int token) const { return sequence * length + math::min(token, length - 1); }

  LAMINATE_HD ColumnSpan history(Index sequence, int back) const {
    return {sequence, (taps() - 1 - back) * weight.rows, weight.rows};
  }

  /// The input that lies `back` tokens ahead of a sequence.
  LAMINATE_HD Values carried(Index sequence, int back, At at) const {
    return initial && back < taps() ? history(sequence, back).read(initial, at) : Values{};
  }

  LAMINATE_HD bool resets(Index sequence, int token) const {
    return positions && positions(row_of(sequence, token), 0) == 0;
  }

  /// The tokens from `token` on, with no branch between their loads.
  template <int Count>
  LAMINATE_HD Few<Stored<T, 4>, Count> rows(View<const T> from, Index sequence, int token, At at) const {
    Few<Stored<T, 4>, Count> all;
    const T* next = &from(row_of(sequence, token), at.col);
    LAMINATE_UNROLL
    for (int i = 0; i < Count; ++i) {
      all[i] = read_aligned<Stored<T, 4>>(next);
      if (token + i + 1 < length) next += from.stride;
    }
    return all;
  }

  /// A bit for each of those tokens that starts a document.
  template <int Count>
  LAMINATE_HD unsigned resets_from(Index sequence, int token) const {
    if (!positions) return 0;
    unsigned all = 0;
    LAMINATE_UNROLL
    for (int i = 0; i < Count; ++i) all |= (positions(row_of(sequence, token + i), 0) == 0 ? 1U : 0U) << i;
    return all;
  }

  /// As it is ahead of `token`, which is 0 or at least 3.
  LAMINATE_HD ConvWindow<R> window(Index sequence, int token, At at) const {
    const auto before = rows<3>(x, sequence, math::max(token - 3, 0), at);
    Few<Stored<T, 4>, 4> of_channels;
    LAMINATE_UNROLL
    for (int i = 0; i < 4; ++i) of_channels[i] = load_stored(weight, At{math::min(at.col + i, weight.rows - 1), 0});
    const unsigned earlier = resets_from<3>(sequence, math::max(token - 3, 0));
    ConvWindow<R> own;
    LAMINATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Values row = widen(of_channels[i]);
      LAMINATE_UNROLL
      for (int back = 0; back < most_taps; ++back) own.weights[back][i] = row[most_taps - 1 - back];
    }
    LAMINATE_NO_UNROLL
    for (int missing = most_taps - taps(); missing > 0; --missing) {
      LAMINATE_UNROLL
      for (int back = 0; back < most_taps; ++back)
        own.weights[back] = back + 1 < most_taps ? own.weights[back + 1] : Values{};
    }
    if (token > 0) {
      LAMINATE_UNROLL
      for (int i = 0; i < 3; ++i) own.push(widen(before[i]), (earlier >> i & 1U) != 0);
    } else {
      LAMINATE_NO_UNROLL
      for (int back = 3; back > 0; --back) own.push(carried(sequence, back, at), false);
    }
    return own;
  }
};

}  // namespace laminate::detail
