#pragma once

#include <laminate/layers/recurrent/causal_conv.hpp>
#include <laminate/layers/recurrent/delta_rule.hpp>
#include <laminate/layers/recurrent/gated_head_norm.hpp>
#include <laminate/layers/transformer/attention.hpp>

namespace laminate {

/// The mixer of Qwen3.5, with its weights' names. One projection gives q, k and v, a gate z, and two logits for each
/// value head. q, k and v go through a CausalConv with SiLU, and then the gated delta rule of ops/delta_rule.hpp. Each
/// head's result is normalised and gated by SiLU(z), and all are projected back. It carries both parts' states, and
/// resets them at each document. It saves x, the result of each of those stages, and on a GPU a state for each 64
/// tokens.
template <Index Width = dynamic>
class GatedDeltaNet : public LayerBase<Width, Width> {
public:
  struct Options {
    Index width = Width;
    Index key_heads = 16;
    Index value_heads = 32;  ///< a multiple of key_heads
    Index key_dim = 128;
    Index value_dim = 128;
    Index taps = 4;
    double eps = 1e-6;  ///< of the norm
    std::optional<Init> init{};
    std::optional<Init> out_init{};  ///< of out_proj, where that differs
  };

  template <Floating T, detail::Movable X = detail::DenseOperand<T>>
  struct Saved {
    X x;
    Tensor<T> projected, qkv, mixed;
    typename CausalConv<>::template Saved<T> conv;
    detail::DeltaRule::Saved<T> rule;
    X gated;
  };

  GatedDeltaNet() : GatedDeltaNet(Options{}) {}

  explicit GatedDeltaNet(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width),
        rule_(heads_from(options)),
        in_(options.width, logits_col() + 2 * options.value_heads, false, options.init, parts()),
        conv_({heads().channels(), options.taps, true, options.init}),
        norm_(Parameter::vector(options.value_dim, Init::constant(1))),
        out_(heads().outputs(), options.width, false, options.out_init ? options.out_init : options.init),
        eps_(options.eps) {}

  void parameters(ParameterVisitor& visitor) {
    visitor.child("", in_);
    visitor.child("conv1d", conv_);
    rule_.parameters(visitor);
    visitor.add("norm.weight", norm_);
    visitor.child("out_proj", out_);
  }

  template <LayerContext C>
  auto forward(C& ctx, detail::OperandOf<C> x, const Ending<C>& ending = {}) const {
    using T = typename C::Element;
    Saved<T, detail::OperandOf<C>> saved;
    x = in_.for_forward(ctx, std::move(x));
    saved.projected = in_.project(ctx, x);
    saved.x = in_.keep(ctx, std::move(x));
    auto convolved = conv_.forward(ctx, saved.projected.slice_cols(0, heads().channels()));
    saved.qkv = std::move(convolved.output);
    saved.conv = std::move(convolved.saved);
    auto mixed = rule_.template forward<C, T>(ctx, saved.qkv, logits(saved.projected));
    saved.mixed = std::move(mixed.output);
    saved.rule = std::move(mixed.saved);
    auto operand = out_.for_forward(ctx, through_norm(ctx, saved));
    auto y = out_.project(ctx, operand, ending);
    saved.gated = out_.keep(ctx, std::move(operand));
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element, detail::OperandOf<C>> saved, TensorOf<C> dy) const {
    auto gradient = back_to_opening(ctx, saved, std::move(dy));
    return in_.backward(ctx, std::move(saved.x), std::move(gradient));
  }

  const Projection& opening() const { return in_; }

  template <LayerContext C>
  detail::OperandOf<C> back_to_opening(C& ctx, Saved<typename C::Element, detail::OperandOf<C>>& saved,
                                       detail::OperandOf<C> dy) const {
    using T = typename C::Element;
    const Index rows = dy.rows();
    dy = out_.for_backward(ctx, std::move(dy), saved.gated);
    auto d_mixed = ctx.tensor(rows, heads().outputs());
    auto d_projected = ctx.tensor(rows, saved.projected.cols());
    back_through_norm(ctx, saved, dy, d_mixed, d_projected);
    out_.learn(ctx, std::move(saved.gated), std::move(dy));
    saved.mixed = {};
    const auto d_qkv = ctx.tensor(rows, heads().channels());
    rule_.template backward<C, T>(ctx, std::move(saved.rule), saved.qkv, logits(saved.projected), d_mixed, d_qkv.view(),
                                  logits(d_projected));
    d_mixed = saved.qkv = saved.projected = {};
    conv_.backward_into(ctx, std::exchange(saved.conv, {}), d_qkv.view(), d_projected.view());
    return d_projected;
  }

private:
  template <LayerContext C, Floating T>
  Tensor<T> through_norm(C& ctx, const Saved<T, detail::OperandOf<C>>& saved) const {
    auto y = ctx.tensor(saved.mixed.rows(), saved.mixed.cols());
    if constexpr (C::template may_share_heads<T>) {
      if (shares_heads(ctx)) {
        ctx.map("gated head norm", y.rows(), y.cols(), Read<T>{saved.mixed},
                detail::NormAndGateHeads{norm_heads(ctx), gate(saved.projected), y.view()});
        return y;
      }
    }
    ctx.rows("gated head norm", y.rows() * heads().value_heads, heads().value_dim, norm(ctx, saved, y));
    return y;
  }

  /// From the layer's dy to the gradients of the rule's output, of z and of the norm's weight.
  template <LayerContext C, Floating T>
  void back_through_norm(C& ctx, const Saved<T, detail::OperandOf<C>>& saved, const detail::OperandOf<C>& dy,
                         const Tensor<T>& d_mixed, const Tensor<T>& d_projected) const {
    using Fused = detail::ThroughGatedHeadNorm;
    const Index rows = dy.rows();
    if constexpr (C::template may_share_heads<T>) {
      if (shares_heads(ctx) && ctx.input_gradient_tallies(out_.weight, dy)) {
        const auto tallies =
            ctx.template allocate<float>(ceil_div(rows, Fused::rows_in_strip) * heads().value_heads, heads().value_dim);
        const Fused through{
            norm_heads(ctx), {saved.mixed, gate(saved.projected)}, d_mixed.view(), gate(d_projected), tallies.view()};
        ctx.linear_input_gradient(out_.weight, dy, through, "input gradient + gated head norm");
        return ctx.sink().add_column_sums(norm_, tallies);
      }
    }
    ctx.linear_input_gradient(out_.weight, dy, Store(d_mixed.view()));
    ctx.sink().add_dense(
        norm_, ctx.tallied_rows("gated head norm gradient", rows * heads().value_heads, heads().value_dim,
                                detail::GatedHeadNormGradient<T>{norm(ctx, saved, d_mixed), d_projected.view()}));
  }

  static detail::DeltaHeads heads_from(const Options& options) {
    const auto size = [](const char* name, Index value) {
      require(value > 0 && value <= 1024, "a GatedDeltaNet's ", name, " must be from 1 to 1024, but is ", value);
      return static_cast<int>(value);
    };
    const detail::DeltaHeads heads{size("key_heads", options.key_heads), size("value_heads", options.value_heads),
                                   size("key_dim", options.key_dim), size("value_dim", options.value_dim)};
    require(heads.value_heads % heads.key_heads == 0, heads.key_heads, " key heads do not divide ", heads.value_heads,
            " value heads");
    detail::require_non_negative("a norm's eps", options.eps);
    return heads;
  }

  const detail::DeltaHeads& heads() const { return rule_.heads(); }
  Index logits_col() const { return heads().channels() + heads().outputs(); }

  template <Floating T>
  View<T> logits(const Tensor<T>& projected) const {
    return projected.view().slice_cols(logits_col(), 2 * heads().value_heads);
  }

  template <Floating T>
  View<T> gate(const Tensor<T>& projected) const {
    return projected.view().slice_cols(heads().channels(), heads().outputs());
  }

  template <LayerContext C>
  bool shares_heads(const C& ctx) const {
    return ctx.shares_heads(heads().value_dim) && heads().channels() % row_padding == 0;
  }

  template <LayerContext C>
  detail::GatedNormHeads norm_heads(C& ctx) const {
    return {{}, ctx.weight(norm_), static_cast<float>(eps_)};
  }

  std::vector<Part> parts() const {
    std::vector<Part> all{{"in_proj_qkv", heads().channels(), {}},
                          {"in_proj_z", heads().outputs(), {}},
                          {"in_proj_b", heads().value_heads, {}},
                          {"in_proj_a", heads().value_heads, {}}};
    for (Index next = 0; Part& part : all)
      part.place = [first = std::exchange(next, next + part.size)](Index row) { return first + row; };
    return all;
  }

  template <LayerContext C, Floating T>
  detail::GatedHeadNorm<T> norm(C& ctx, const Saved<T, detail::OperandOf<C>>& saved, const Tensor<T>& result) const {
    return {{0, static_cast<unsigned>(heads().value_heads), ctx.weight(norm_), 0, static_cast<RealOf<T>>(eps_)},
            saved.mixed,
            saved.projected,
            heads().channels(),
            result.view()};
  }

  detail::DeltaRule rule_;
  Projection in_;
  CausalConv<> conv_;
  Parameter norm_;
  Projection out_;
  double eps_;
};

template <Index Width>
inline constexpr bool detail::opens_with_projection<GatedDeltaNet<Width>> = true;

}  // namespace laminate
