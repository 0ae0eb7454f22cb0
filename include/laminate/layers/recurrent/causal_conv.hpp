#pragma once

#include <laminate/core/column_span.hpp>
#include <laminate/layers/basic/activations.hpp>

namespace laminate {

namespace detail {

/// What a CausalConv's functors share. A thread takes four channels down a strip of a sequence, four tokens at a time,
/// with the latest inputs in its registers.
template <Floating T>
struct ConvStrips {
  static constexpr int most_taps = 4;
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
  LAMINATE_HD Index row_of(Index sequence, int token) const { return sequence * length + math::min(token, length - 1); }
  LAMINATE_HD ColumnSpan span(Index sequence, int token) const { return {sequence * length + token, 0, weight.rows}; }
  LAMINATE_HD ColumnSpan history(Index sequence, int back) const {
    return {sequence, (taps() - 1 - back) * weight.rows, weight.rows};
  }

  LAMINATE_HD Values input(Index sequence, int token, At at) const {
    if (token >= 0) return span(sequence, token).read(x, at);
    return initial && -token < taps() ? history(sequence, -token).read(initial, at) : Values{};
  }

  LAMINATE_HD bool resets(Index sequence, int token) const {
    return positions && token >= 0 && positions(sequence * length + token, 0) == 0;
  }

  /// Four tokens from `token` on, with no branch between their loads. Past the sequence's end, its last one repeats.
  LAMINATE_HD Few<Stored<T, 4>, 4> four_rows(View<const T> from, Index sequence, int token, At at) const {
    Few<Stored<T, 4>, 4> rows;
    LAMINATE_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = load_stored(from, At{row_of(sequence, token + i), at.col});
    return rows;
  }

  LAMINATE_HD Pack<Token, 4> four_positions(Index sequence, int token) const {
    if (!positions) return {1, 1, 1, 1};
    return lanes<4>([&](int i) { return positions(row_of(sequence, token + i), 0); });
  }

  /// Each array starts with the latest token.
  struct Window {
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
  };

  /// As it is ahead of `token`.
  LAMINATE_HD Window window(Index sequence, int token, At at) const {
    Window own;
    LAMINATE_UNROLL
    for (int back = 0; back < most_taps; ++back) {
      own.weights[back] = lanes<4>([&](int i) {
        return back < taps() && at.col + i < weight.rows ? convert<R>(weight(at.col + i, taps() - 1 - back)) : 0;
      });
    }
    for (int back = most_taps - 1; back > 0; --back)
      own.push(input(sequence, token - back, at), resets(sequence, token - back));
    return own;
  }
};

/// For `each` over the strips, and the cells of four channels.
template <Floating T>
struct ConvolveStrips {
  using Strips = ConvStrips<T>;
  Strips own;
  View<T> y;

  LAMINATE_HD void operator()(Index strip, Index cell) const {
    const typename Strips::At at{0, 4 * cell};
    const Index sequence = static_cast<int>(strip) / own.in_sequence();
    const int first = static_cast<int>(strip) % own.in_sequence() * own.strip;
    auto window = own.window(sequence, first, at);
    for (int token = first; token < math::min(first + own.strip, own.length); token += 4) {
      const auto inputs = own.four_rows(own.x, sequence, token, at);
      const auto positions = own.four_positions(sequence, token);
      LAMINATE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto sum = window.push(widen(inputs[i]), positions[i] == 0);
        if (token + i >= own.length) continue;
        own.span(sequence, token + i)
            .write(y, at, own.silu ? lanes<4>([&](int k) { return SiluFunction{}(sum[k]); }) : sum);
      }
    }
  }
};

/// The same for backward. It runs three tokens past its strip, whose outputs the strip's last inputs reach.
template <Floating T>
struct ConvolveStripsGradient {
  using Strips = ConvStrips<T>;
  using Values = typename Strips::Values;
  Strips own;
  View<const T> dy;
  View<T> dx;
  View<RealOf<T>> tallies;  ///< for each strip and cell, the weight's gradient by tap, from the latest token's on

  LAMINATE_HD void operator()(Index strip, Index cell) const {
    const typename Strips::At at{0, 4 * cell};
    const Index sequence = static_cast<int>(strip) / own.in_sequence();
    const int first = static_cast<int>(strip) % own.in_sequence() * own.strip;
    const int end = math::min(first + own.strip, own.length);
    auto window = own.window(sequence, first, at);
    Values pending[Strips::most_taps]{};
    Values sums[Strips::most_taps]{};
    for (int token = first; token < end + 3; token += 4) {
      const auto inputs = own.four_rows(own.x, sequence, token, at);
      const auto gradients = own.four_rows(dy, sequence, token, at);
      const auto positions = own.four_positions(sequence, token);
      LAMINATE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Values sum = window.push(widen(inputs[i]), positions[i] == 0);
        const Values d_sum = token + i < own.length ? through_activation(sum, widen(gradients[i])) : Values{};
        spread(window, d_sum, token < end, pending, sums);
        if (const int done = token + i - 3; done >= first && done < end)
          own.span(sequence, done).write(dx, at, pending[3]);
      }
    }
    LAMINATE_UNROLL
    for (int back = 0; back < 4; ++back) store(tallies, Cell<4>{strip, 4 * (at.col + back)}, sums[back]);
  }

private:
  LAMINATE_HD Values through_activation(const Values& sum, const Values& gradient) const {
    return own.silu ? lanes<4>([&](int k) { return gradient[k] * SiluFunction{}.derivative(sum[k]); }) : gradient;
  }

  /// Moves the `pending` input gradients on by a token, and adds that token's terms.
  LAMINATE_HD static void spread(const typename Strips::Window& window, const Values& d_sum, bool in_strip,
                                 Values (&pending)[4], Values (&sums)[4]) {
    LAMINATE_UNROLL
    for (int back = 3; back >= 0; --back) {
      pending[back] = back > 0 ? pending[back - 1] : Values{};
      if (back < window.reach) pending[back] = plus(pending[back], times(window.weights[back], d_sum));
      if (in_strip) sums[back] = plus(sums[back], times(window.inputs[back], d_sum));
    }
  }
};

/// For the sink: the weight's gradient, from the sums of those tallies.
template <std::floating_point R>
struct TapGradient {
  View<const R> sums;
  Index taps;

  LAMINATE_HD R operator()(Index channel, Index tap) const {
    return sums(0, channel / 4 * 16 + 4 * (taps - 1 - tap) + channel % 4);
  }
};

/// For `each` over the sequences and cells: writes the state that they leave.
template <Floating T>
struct KeepLastInputs {
  ConvStrips<T> own;
  View<RealOf<T>> final;

  LAMINATE_HD void operator()(Index sequence, Index cell) const {
    const Cell<4> at{0, 4 * cell};
    bool cut_off = false;
    for (int back = 1; back < own.taps(); ++back) {
      own.history(sequence, back)
          .write(final, at, cut_off ? Pack<RealOf<T>, 4>{} : own.input(sequence, own.length - back, at));
      cut_off = cut_off || own.resets(sequence, own.length - back);
    }
  }
};

}  // namespace detail

/// A short convolution along each sequence, channel by channel: y[t] = Σ weight[j] x[t − taps + 1 + j], with zeros
/// before a document's start. `weight` is [Width, 1, taps] in files, as in a depthwise Conv1d. It carries its last
/// inputs as state, and saves x.
template <Index Width = dynamic>
class CausalConv : public LayerBase<Width, Width> {
public:
  struct Options {
    Index width = Width;
    Index taps = 4;              ///< from 2 to 4
    bool silu = false;           ///< of the result, in the same pass
    std::optional<Init> init{};  ///< by default, PyTorch's
  };

  template <Floating T>
  struct Saved {
    Tensor<T> x;
    Tensor<RealOf<T>> initial;
  };

  Parameter weight;

  CausalConv() : CausalConv(Options{}) {}

  explicit CausalConv(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width), state_(history(options)), silu_(options.silu) {
    weight = Parameter::tensor(std::vector<Index>{options.width, 1, options.taps},
                               options.init.value_or(Init::uniform(1 / std::sqrt(static_cast<double>(options.taps)))));
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", weight);
    visitor.add(state_);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    const auto carried = ctx.carried(state_);
    detail::require_continued_sequences(ctx.sequences(), x.rows(), "CausalConv", carried.initial || carried.final);
    Saved<T> saved{std::move(x), carried.initial};
    const detail::ConvStrips<T> own = strips(ctx, saved);
    const Index sequences = own.x.rows / own.length;
    auto y = ctx.tensor(own.x.rows, this->in());
    ctx.each("causal conv", sequences * own.in_sequence(), cells(), detail::ConvolveStrips<T>{own, y.view()});
    if (carried.final)
      ctx.each("carry inputs", sequences, cells(), detail::KeepLastInputs<T>{own, carried.final.view()});
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    auto dx = ctx.tensor(dy.rows(), dy.cols());
    backward_into(ctx, saved, dy.view(), dx.view());
    return dx;
  }

  /// `dx` may be the first columns of a wider tensor.
  template <LayerContext C, Floating T>
  void backward_into(C& ctx, const Saved<T>& saved, View<T> dy, View<T> dx) const {
    using R = RealOf<T>;
    const detail::ConvStrips<T> own = strips(ctx, saved);
    const auto tallies = ctx.template allocate<R>(dy.rows / own.length * own.in_sequence(), 16 * cells());
    ctx.each("causal conv gradient", tallies.rows(), cells(),
             detail::ConvolveStripsGradient<T>{own, dy, dx, tallies.view()});
    if (!ctx.learns(weight)) return;
    const auto sums = ctx.column_sums("causal conv weight gradient", tallies.rows(), tallies.cols(), Read<R>{tallies});
    ctx.sink().add_elements(weight, detail::TapGradient<R>{sums, weight.cols()});
  }

private:
  static Index history(const Options& options) {
    require(options.taps >= 2 && options.taps <= 4, "a CausalConv has from 2 to 4 taps, but was given ", options.taps);
    return (options.taps - 1) * options.width;
  }

  Index cells() const { return ceil_div<Index>(this->in(), 4); }

  template <LayerContext C, Floating T>
  detail::ConvStrips<T> strips(C& ctx, const Saved<T>& saved) const {
    const Sequences& sequences = ctx.sequences();
    return {saved.x, ctx.weight(weight), sequences.positions, saved.initial, static_cast<int>(sequences.length), silu_};
  }

  CarriedState state_;
  bool silu_;
};

}  // namespace laminate
