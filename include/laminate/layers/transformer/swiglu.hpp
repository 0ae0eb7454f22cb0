#pragma once

#include <laminate/layers/basic/activations.hpp>
#include <laminate/layers/transformer/pre_norm.hpp>

namespace laminate {

namespace detail {

/// From columns that alternate gate and up: hidden = f(gate) × up.
template <PointwiseFunction F, std::floating_point R, int W>
LAMINATE_HD Pack<R, W / 2> gated(const Pack<R, W>& both) {
  return lanes<W / 2>([&](int i) { return static_cast<R>(F{}(both[2 * i])) * both[2 * i + 1]; });
}

/// The gradient of those columns, from W / 2 values of hidden's.
template <PointwiseFunction F, std::floating_point R, int W>
LAMINATE_HD Pack<R, W> gate_gradient(const Pack<R, W>& both, const R* d_hidden) {
  return lanes<W>([&](int i) {
    if constexpr (std::same_as<F, SiluFunction>) {  // its derivative follows from its value
      const R open = math::sigmoid(both[i & ~1]);
      const R silu = both[i & ~1] * open;
      return i % 2 == 0 ? d_hidden[i / 2] * both[i + 1] * (open + silu * (1 - open)) : d_hidden[i / 2] * silu;
    } else {
      return d_hidden[i / 2] * static_cast<R>(i % 2 == 0 ? both[i + 1] * F{}.derivative(both[i]) : F{}(both[i - 1]));
    }
  });
}

/// The first or second cell of the columns from which a cell of hidden comes.
template <int W>
LAMINATE_HD Cell<W> gate_cell(Cell<W> at, int half) {
  return {at.row, 2 * at.col + Index{half} * W};
}

/// Epilogue: stores hidden, and keeps the columns in `both` if that is not empty. It gates the rounded values, as
/// backward will when it computes hidden again.
template <Floating T, PointwiseFunction F = SiluFunction>
struct Gate : EpilogueBase<T> {
  View<T> both;
  View<T> hidden;

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& values, Nothing /*fetched*/) const {
    const auto stored = narrow<T>(values);
    if (both) store_stored(both, at, stored);
    if (hidden) store(hidden, Cell<W / 2>{at.row, at.col / 2}, gated<F>(widen(stored)));
  }
};

template <PointwiseFunction F>
inline constexpr int rounded_cost<Gate<bf16, F>> = 14;

/// Epilogue: from the gradient of hidden, overwrites `both` with its gradient. Writes hidden again if wanted.
template <Floating T, PointwiseFunction F = SiluFunction>
struct GateGradient : EpilogueBase<T> {
  View<T> both;
  View<T> hidden;

  template <int W>
  struct Fetched {
    Stored<T, W> halves[2];
  };

  template <int W>
  LAMINATE_HD Fetched<W> fetch(Cell<W> at) const {
    Fetched<W> fetched{{load_stored(both, gate_cell(at, 0)), {}}};
    if (gate_cell(at, 1).col < both.cols) fetched.halves[1] = load_stored(both, gate_cell(at, 1));
    return fetched;
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& d_hidden, const Fetched<W>& fetched) const {
    Pack<RealOf<T>, W / 2> again[2];
    LAMINATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto pairs = widen(fetched.halves[half]);
      const auto gradient = gate_gradient<F>(pairs, &d_hidden[half * W / 2]);
      again[half] = gated<F>(pairs);
      if (gate_cell(at, half).col < both.cols) store(both, gate_cell(at, half), gradient);
    }
    if (hidden) store(hidden, at, lanes<W>([&](int i) { return again[i / (W / 2)][i % (W / 2)]; }));
  }
};

template <PointwiseFunction F>
inline constexpr int rounded_cost<GateGradient<bf16, F>> = 24;

/// Source: hidden, whose width must be whole cells.
template <PointwiseFunction F>
struct Gated {
  using Element = bf16;
  View<const bf16> both;

  template <int W>
  LAMINATE_HD Pack<float, W> operator()(Cell<W> at) const {
    const Pack<float, W / 2> halves[] = {gated<F>(load(both, gate_cell(at, 0))),
                                         gated<F>(load(both, gate_cell(at, 1)))};
    return lanes<W>([&](int i) { return halves[i / (W / 2)][i % (W / 2)]; });
  }
};

/// Source: the gradient of `both`.
template <PointwiseFunction F>
struct ThroughGate {
  using Element = bf16;
  View<const bf16> both;
  View<const bf16> d_hidden;

  template <int W>
  LAMINATE_HD Pack<float, W> operator()(Cell<W> at) const {
    return gate_gradient<F>(load(both, at), load(d_hidden, Cell<W / 2>{at.row, at.col / 2}).values);
  }
};

/// The parts of a matrix in which `rows` rows of each alternate.
inline std::vector<Part> gate_and_up(Index rows, bool fused = false) {
  if (fused) return {{"gate_up_proj", 2 * rows, [=](Index i) { return i % rows * 2 + i / rows; }}};
  return {{"gate_proj", rows, [](Index i) { return 2 * i; }}, {"up_proj", rows, [](Index i) { return 2 * i + 1; }}};
}

/// y = down(f(gate x) × up x). Its weights are named gate_proj, up_proj
/// and down_proj. The first two are stored with their rows alternating, so that one product forms both and
/// its epilogue has each pair side by side. Saves x and that product, but not the gated values.
template <PointwiseFunction F, Index Width, Index Hidden>
class GatedMlp : public LayerBase<Width, Width> {
  static_assert(std::is_empty_v<F>, "a gate's activation cannot have settings");

public:
  struct Options {
    Index width = Width;
    Index hidden = Hidden;
    bool bias = false;
    std::optional<Init> init{};
    std::optional<Init> out_init{};  ///< of down_proj, where that differs
    bool fused_names = false;        ///< gate_proj and up_proj are one weight, gate_up_proj, as in Phi-3
  };

  template <Floating T, Movable X = DenseOperand<T>>
  struct Saved {
    X x;
    Tensor<T> both;
    X hidden{};  ///< only its adapter's term
  };

  GatedMlp() : GatedMlp(Options{}) {}

  explicit GatedMlp(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width),
        hidden_(checked_extent("the hidden width", Hidden, options.hidden)),
        gate_up_(options.width, 2 * hidden_, options.bias, options.init, gate_and_up(hidden_, options.fused_names)),
        down_(hidden_, options.width, options.bias, options.out_init ? options.out_init : options.init) {}

  void parameters(ParameterVisitor& visitor) {
    visitor.child("", gate_up_);
    visitor.child("down_proj", down_);
  }

  template <LayerContext C>
  auto forward(C& ctx, OperandOf<C> x, const Ending<C>& ending = {}) const {
    using T = typename C::Element;
    x = gate_up_.for_forward(ctx, std::move(x));
    auto both = ctx.saves() ? ctx.tensor(x.rows(), 2 * hidden_) : Tensor<T>{};
    const auto hidden = ending.wanted ? ctx.tensor(x.rows(), hidden_) : Tensor<T>{};
    gate_up_.project(ctx, "linear + swiglu", x, Gate<T, F>{{}, both.view(), hidden.view()});
    x = gate_up_.keep(ctx, std::move(x));
    const auto gated = hidden ? ctx.with_term(Form::abt, down_.weight, hidden) : OperandOf<C>{};
    return Forward{down_.project(ctx, gated, ending),
                   Saved<T, OperandOf<C>>{std::move(x), std::move(both), with_term_of(gated)}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element, OperandOf<C>> saved, TensorOf<C> dy) const {
    auto gradient = back_to_opening(ctx, saved, std::move(dy));
    return gate_up_.backward(ctx, std::move(saved.x), std::move(gradient));
  }

  const Projection& opening() const { return gate_up_; }

  template <LayerContext C>
  OperandOf<C> back_to_opening(C& ctx, Saved<typename C::Element, OperandOf<C>>& saved, OperandOf<C> dy) const {
    using T = typename C::Element;
    dy = down_.for_backward(ctx, std::move(dy), saved.hidden);
    if constexpr (C::has_fp8) {
      const auto learns_in_fp8 = [&](const Projection& own) {
        return ctx.learns(own.weight) && !ctx.adapted(own.weight) && ctx.in_fp8(own.weight, dy.rows());
      };
      if (learns_in_fp8(gate_up_) && learns_in_fp8(down_) && !ctx.learns(gate_up_.bias))
        return back_in_fp8(ctx, std::move(saved.both), std::move(dy));
    }
    auto hidden = ctx.learns(down_.weight) ? ctx.tensor(dy.rows(), hidden_) : Tensor<T>{};
    ctx.linear_input_gradient(down_.weight, dy, GateGradient<T, F>{{}, saved.both.view(), hidden.view()},
                              "input gradient + swiglu gradient");
    down_.learn(ctx, with_term_of(saved.hidden, std::move(hidden)), std::move(dy));
    return std::move(saved.both);
  }

private:
  /// Only GEMMs read hidden and the gradient of `both`, so one pass forms the two straight in FP8.
  template <LayerContext C>
  Fp8Operand back_in_fp8(C& ctx, Tensor<bf16> both, Fp8Operand dy) const {
    const Index rows = dy.rows();
    auto d_hidden = down_.input_gradient(ctx, dy);
    auto gradient = ctx.plan_cast(rows, 2 * hidden_, ThroughGate<F>{both, d_hidden}, {true, true});
    auto hidden = ctx.plan_cast(rows, hidden_, Gated<F>{both}, {.transposed = true});
    ctx.fp8_cast("swiglu gradient + cast to fp8", rows, gradient.work, hidden.work);
    both = d_hidden = {};
    down_.learn(ctx, std::move(hidden.operand), std::move(dy));
    return std::move(gradient.operand);
  }

  Index hidden_;
  Projection gate_up_;
  Projection down_;
};

template <PointwiseFunction F, Index Width, Index Hidden>
inline constexpr bool opens_with_projection<GatedMlp<F, Width, Hidden>> = true;

}  // namespace detail

/// y = down(silu(gate x) × up x), the feed-forward layer of Llama.
template <Index Width = dynamic, Index Hidden = dynamic>
class SwiGlu : public detail::GatedMlp<SiluFunction, Width, Hidden> {
public:
  using Options = typename detail::GatedMlp<SiluFunction, Width, Hidden>::Options;

  SwiGlu() = default;
  explicit SwiGlu(const Options& options) : detail::GatedMlp<SiluFunction, Width, Hidden>(options) {}
};

template <Index Width, Index Hidden>
inline constexpr bool detail::opens_with_projection<SwiGlu<Width, Hidden>> = true;

}  // namespace laminate
