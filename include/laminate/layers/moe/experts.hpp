#pragma once

#include <cmath>
#include <laminate/layers/moe/expert_mlps.hpp>

namespace laminate {

/// A mixture of SwiGlu experts. Over the resident experts, P = softmax(router (u + offset)), and each token u keeps its
/// `top` likeliest:
///
///   y = Σ gateₑ × Pₑ / (Σ kept P) × expertₑ(u)
///
/// An expert takes the earliest ⌈capacity × rows × top / resident⌉ tokens that choose it. It drops the rest, and their
/// other shares do not grow. In a Loop, only the last pass adds the balance loss.
///
/// `router`, `offset` and `gate` cover all experts. gate_proj, up_proj and down_proj have a block of rows for each
/// slot, and an ExpertPool says which expert that holds.
template <Index Width = dynamic, Index Hidden = dynamic>
class Experts : public LayerBase<Width, Width> {
public:
  struct Options {
    Index width = Width;
    Index hidden = Hidden;
    Index experts = 8;
    Index resident = dynamic;  ///< if dynamic, all; fewer need an ExpertPool
    Index top = 2;
    double capacity = 1.5;
    double balance = 0.01;  ///< × resident × Σ φₑ mean(Pₑ), where φₑ is the share of tokens that choose e first
    double z_loss = 1e-5;   ///< × mean (log Σ exp logits)²
    Init init = Init::normal(0.02);
    std::optional<Init> out_init{};  ///< of down_proj, where that differs
  };

  template <Floating T>
  struct Saved : detail::Routed<T> {
    Tensor<T> shifted;
    Tensor<RealOf<T>> logits, firsts, statistics;  ///< only for the balance loss
  };

  Parameter router;   ///< [experts, width]
  Parameter offset;   ///< [width]
  Parameter gate;     ///< [experts]
  Parameter gate_up;  ///< [resident × 2 × hidden, width], with the rows of gate_proj and up_proj alternating
  Parameter down;     ///< [resident × width, hidden]

  Experts() : Experts(Options{}) {}

  explicit Experts(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width), options_(checked(options)) {
    const Index rows = options_.resident * options.hidden;
    router = Parameter::matrix(options.experts, options.width, options.init);
    offset = Parameter::vector(options.width, Init::constant(0));
    gate = Parameter::vector(options.experts, Init::constant(1));
    gate_up = Parameter::matrix(2 * rows, options.width, options.init, detail::gate_and_up(rows));
    down =
        Parameter::matrix(options_.resident * options.width, options.hidden, options.out_init.value_or(options.init));
  }

  /// With `resident` filled in.
  const Options& options() const { return options_; }

  /// How many of so many tokens an expert takes.
  Index capacity(Index rows) const {
    const double even = static_cast<double>(rows * options_.top) / static_cast<double>(options_.resident);
    // The nudge keeps a product that should be whole from rounding up.
    return static_cast<Index>(std::min(std::ceil(options_.capacity * even * (1 - 1e-14)), static_cast<double>(rows)));
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("router.weight", router);
    visitor.add("offset", offset);
    visitor.add("gate", gate);
    visitor.add("weight", gate_up);
    visitor.add("down_proj.weight", down);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> u, const Ending<C>& ending = {}) const {
    auto saved = route(ctx, std::move(u));
    auto y = detail::ExpertMlps{gate_up, down}.forward(ctx, saved, ending);
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    return detail::ExpertMlps{gate_up, down}.backward(ctx, saved, dy, [&](const Tensor<typename C::Real>& d_weights) {
      return route_backward(ctx, saved, d_weights);
    });
  }

private:
  static Options checked(Options options) {
    checked_extent("the hidden width", Hidden, options.hidden);
    checked_extent("the number of experts", dynamic, options.experts);
    if (options.resident == dynamic) options.resident = options.experts;
    require(options.resident > 0 && options.resident <= options.experts, "resident is ", options.resident,
            ", but must be from 1 to the ", options.experts, " experts");
    require(options.top > 0 && options.top <= options.resident, "top is ", options.top, ", but must be from 1 to the ",
            options.resident, " resident experts");
    require(options.capacity > 0, "the experts' capacity must be positive, but is ", options.capacity);
    detail::require_non_negative("balance", options.balance);
    detail::require_non_negative("z_loss", options.z_loss);
    return options;
  }

  template <LayerContext C>
  detail::Residents residents(C& ctx) const {
    if (const auto* residency = ctx.residency(gate_up)) return residency->residents();
    require(options_.resident == options_.experts || ctx.dry_run(), "only ", options_.resident, " of ",
            options_.experts, " experts are resident, so the model needs an ExpertPool");
    return {options_.resident};
  }

  /// Everything up to the dispatch.
  template <LayerContext C>
  Saved<typename C::Element> route(C& ctx, TensorOf<C> u) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const auto scope = ctx.without_fp8("it is a router");
    const Index tokens = u.rows();
    Saved<T> saved;
    saved.u = std::move(u);
    saved.shifted = ctx.tensor(tokens, saved.u.cols());
    ctx.map("router input", tokens, saved.u.cols(), Read<T>{saved.u}, shift(ctx, saved.shifted));
    const auto logits = ctx.template allocate<R>(tokens, options_.experts);
    ctx.linear(router, saved.shifted, Store(logits.view()), "router");

    saved.allocate_choices(ctx, options_.top);
    ctx.each("choose experts", tokens, options_.resident,
             detail::Choose<R, typename C::Master>{logits, residents(ctx), ctx.master(gate), saved.choices()});
    saved.dispatch = ctx.template dispatch<T>(saved.slots, options_.resident, capacity(tokens));

    if (ctx.pass().last() && options_.balance + options_.z_loss > 0) {
      saved.logits = logits;
      saved.firsts = ctx.column_sums("balance", tokens, options_.resident, detail::FirstChoices<R>{saved.slots});
      saved.statistics = ctx.template allocate<R>(3, tokens);
      ctx.each("balance", 1, tokens, balance(ctx, saved));
      ctx.add_loss(1, tokens, Read<R>{saved.statistics});
    }
    return saved;
  }

  /// Hands the router's three gradients to the sink, and returns that of its input.
  template <LayerContext C>
  TensorOf<C> route_backward(C& ctx, Saved<typename C::Element>& saved,
                             const Tensor<typename C::Real>& d_weights) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const auto scope = ctx.without_fp8("it is a router");
    const Index tokens = d_weights.rows();
    auto d_logits = ctx.tensor(tokens, options_.experts);
    const auto d_gates = ctx.template allocate<R>(tokens, options_.experts);
    ctx.each("router gradient", tokens, options_.experts,
             detail::RouterGradient<T>{residents(ctx), saved.choices(), saved.dispatch.places, d_weights,
                                       balance(ctx, saved), d_logits.view(), d_gates.view()});
    auto d_shifted = ctx.tensor(tokens, this->in());
    ctx.linear_input_gradient(router, d_logits, Store(d_shifted.view()));
    ctx.sink().add_column_sums(gate, d_gates);
    ctx.sink().add_column_sums(offset, d_shifted);
    ctx.linear_weight_gradient(router, std::move(d_logits), std::move(saved.shifted));
    return d_shifted;
  }

  template <LayerContext C>
  auto shift(C& ctx, const TensorOf<C>& shifted) const {
    detail::ShiftInput<typename C::Element, typename C::Master> epilogue{{}, ctx.master(offset), shifted.view()};
    const auto* residency = ctx.residency(gate_up);
    if (residency == nullptr || ctx.mode() == C::Mode::infer || ctx.mode() == C::Mode::redo) return epilogue;
    const Index stride = std::max<Index>(1, shifted.rows() / detail::samples_per_pass);
    const Index count = ceil_div(shifted.rows(), stride);
    const Index first = ctx.pass().index * count;
    require(first + count <= residency->samples.rows(), "a depth of ", ctx.pass().count,
            " is more than the ExpertPool's most_passes");
    epilogue.samples = residency->samples.view().slice_rows(first, count);
    epilogue.sample_count = residency->sample_count.view().data;
    epilogue.samples_so_far = static_cast<Token>(first + count);
    epilogue.stride = static_cast<unsigned>(stride);
    return epilogue;
  }

  template <LayerContext C>
  detail::Balance<typename C::Real> balance(C& ctx, const Saved<typename C::Element>& saved) const {
    using R = typename C::Real;
    const double share = ctx.sequences().share / static_cast<double>(saved.u.rows());
    return {saved.logits,
            residents(ctx),
            saved.firsts,
            saved.statistics.view(),
            static_cast<R>(share * options_.balance * static_cast<double>(options_.resident)),
            static_cast<R>(share * options_.z_loss)};
  }

  Options options_;
};

}  // namespace laminate
