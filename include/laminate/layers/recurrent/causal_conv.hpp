#pragma once

#include <laminate/layers/context.hpp>
#include <laminate/layers/recurrent/conv_window.hpp>

namespace laminate {

namespace detail {

/// For `each` over the strips, and the cells of four channels. It loads four tokens at a time.
template <Floating T>
struct ConvolveStrips {
  ConvProblem<T> own;
  View<T> y;

  LAMINATE_HD void operator()(Index strip, Index cell) const {
    const Cell<4> at{0, 4 * cell};
    const Index sequence = static_cast<int>(strip) / own.in_sequence();
    const int first = static_cast<int>(strip) % own.in_sequence() * own.strip;
    auto window = own.window(sequence, first, at);
    for (int token = first; token < math::min(first + own.strip, own.length); token += 4) {
      const auto inputs = own.template rows<4>(own.x, sequence, token, at);
      window.push_four(inputs, own.template resets_from<4>(sequence, token), [&](int i, const Pack<RealOf<T>, 4>& sum) {
        if (token + i >= own.length) return;
        own.span(sequence, token + i)
            .write(y, at, own.silu ? lanes<4>([&](int k) { return math::silu(sum[k]); }) : sum);
      });
    }
  }
};

/// The same for backward. It runs three tokens past its strip, whose outputs the strip's last inputs reach.
template <Floating T>
struct ConvolveStripsGradient {
  using Values = Pack<RealOf<T>, 4>;
  ConvProblem<T> own;
  View<const T> dy;
  View<T> dx;
  View<RealOf<T>> tallies;  ///< for each strip and cell, a ConvAdjoint's `weights`

  LAMINATE_HD void operator()(Index strip, Index cell) const {
    const Cell<4> at{0, 4 * cell};
    const Index sequence = static_cast<int>(strip) / own.in_sequence();
    const int first = static_cast<int>(strip) % own.in_sequence() * own.strip;
    const int end = math::min(first + own.strip, own.length);
    auto window = own.window(sequence, first, at);
    ConvAdjoint<RealOf<T>> adjoint;
    for (int token = first; token < end + 3; token += 4) {
      const auto inputs = own.template rows<4>(own.x, sequence, token, at);
      const auto gradients = own.template rows<4>(dy, sequence, token, at);
      window.push_four(inputs, own.template resets_from<4>(sequence, token), [&](int i, const Values& sum) {
        const Values d_sum = token + i < own.length ? through_activation(sum, widen(gradients[i])) : Values{};
        adjoint.push(window, d_sum, token < end);
        if (const int done = token + i - 3; done >= first && done < end)
          own.span(sequence, done).write(dx, at, adjoint.inputs[3]);
      });
    }
    LAMINATE_UNROLL
    for (int back = 0; back < 4; ++back) store(tallies, Cell<4>{strip, 4 * (at.col + back)}, adjoint.weights[back]);
  }

private:
  LAMINATE_HD Values through_activation(const Values& sum, const Values& gradient) const {
    return own.silu ? lanes<4>([&](int k) { return gradient[k] * math::silu_derivative(sum[k]); }) : gradient;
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
  ConvProblem<T> own;
  View<RealOf<T>> final;

  LAMINATE_HD void operator()(Index sequence, Index cell) const {
    const Cell<4> at{0, 4 * cell};
    bool cut_off = false;
    for (int back = 1; back < own.taps(); ++back) {
      const int token = own.length - back;
      const auto input = token >= 0 ? own.span(sequence, token).read(own.x, at) : own.carried(sequence, -token, at);
      own.history(sequence, back).write(final, at, cut_off ? Pack<RealOf<T>, 4>{} : input);
      cut_off = cut_off || (token >= 0 && own.resets(sequence, token));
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
    const detail::ConvProblem<T> own = problem(ctx, saved);
    auto y = ctx.tensor(own.x.rows, this->in());
    ctx.each("causal conv", own.strips(), own.cells(), detail::ConvolveStrips<T>{own, y.view()});
    if (carried.final)
      ctx.each("carry inputs", own.x.rows / own.length, own.cells(),
               detail::KeepLastInputs<T>{own, carried.final.view()});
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
    const detail::ConvProblem<T> own = problem(ctx, saved);
    const auto tallies = ctx.template allocate<R>(own.strips(), 4 * detail::most_taps * own.cells());
    ctx.each("causal conv gradient", tallies.rows(), own.cells(),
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

  template <LayerContext C, Floating T>
  detail::ConvProblem<T> problem(C& ctx, const Saved<T>& saved) const {
    const Sequences& sequences = ctx.sequences();
    return {saved.x, ctx.weight(weight), sequences.positions, saved.initial, static_cast<int>(sequences.length), silu_};
  }

  CarriedState state_;
  bool silu_;
};

}  // namespace laminate
