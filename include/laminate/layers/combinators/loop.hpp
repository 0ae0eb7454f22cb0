#pragma once

#include <laminate/layers/basic/projection.hpp>
#include <laminate/layers/combinators/checkpoint.hpp>
#include <optional>
#include <vector>

namespace laminate {

/// What a Loop returns.
enum class Passes : std::uint8_t {
  last,  ///< [rows, Width]
  all,   ///< [depth × rows, Width], one pass below another, for a HaltingHead
};

/// Runs one block again and again with the same weights, and injects the input x at each pass:
///
///   h₀ = 0,   hₙ = block(hₙ₋₁ Sᵀ + x Iᵀ)
///
/// S and I are named state_proj and input_proj, and start as the identity. The batch may give the depth, and each depth
/// has its own plan and graph. Passes recompute if the plan needs the memory.
template <Index Width, Layer Block>
class Loop : public LayerBase<Width, Width> {
public:
  struct Options {
    Index width = Width;
    Index depth = 4;  ///< unless the batch gives one
    Passes returns = Passes::last;

    /// Truncates backward: only the last so many passes send a gradient to the state before them. By default all do.
    std::optional<Index> window{};
  };

  template <Floating T, detail::Movable BlockTrace>
  struct Saved {
    struct OnePass {
      Tensor<T> before;  ///< empty for the first
      BlockTrace trace;
    };

    Tensor<T> x;
    std::vector<OnePass> passes;
  };

  Loop() : Loop(Block(), Options{}) {}

  Loop(Block block, const Options& options)
      : LayerBase<Width, Width>(options.width, options.width),
        options_(options),
        state_(options.width, options.width, false, Init::identity()),
        input_(state_),
        block_(std::move(block), Recompute::if_needed) {
    checked_extent("a Loop's depth", dynamic, options.depth);
    require(options.window.value_or(0) >= 0, "a Loop's window must not be negative, but is ",
            options.window.value_or(0));
    const auto fits = [&](Index width) { return width < 0 || width == options.width; };
    require(fits(block_.in()) && fits(block_.out()), "width mismatch: a Loop of width ", options.width,
            " has a block from width ", block_.in(), " to ", block_.out());
  }

  const Block& block() const { return block_.block(); }
  Index default_depth() const { return options_.depth; }

  void parameters(ParameterVisitor& visitor) {
    visitor.add_loop();
    visitor.add("state_proj.weight", state_.weight);
    visitor.add("input_proj.weight", input_.weight);
    visitor.child("block", block_);
  }

  /// x Iᵀ, which all passes share.
  template <LayerContext C>
  TensorOf<C> inject(C& ctx, const TensorOf<C>& x) const {
    return input_.project(ctx, x);
  }

  /// One pass, from the state `before` it, which is empty for the first.
  template <LayerContext C>
  auto advance(C& ctx, const TensorOf<C>& injected, const TensorOf<C>& before) const {
    auto sum = state_.project(ctx, before, {.addend = injected, .wanted = static_cast<bool>(before)});
    if (!before) sum = injected;
    sum.track(true);
    return ctx.forward(block_, std::move(sum));
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    const Index depth = ctx.sequences().depth > 0 ? ctx.sequences().depth : options_.depth;
    const Index rows = x.rows();
    const auto injected = inject(ctx, x);
    const auto all = options_.returns == Passes::all ? ctx.tensor(depth * rows, x.cols()) : Tensor<T>{};
    Saved<T, TraceOf<Checkpoint<Block>, C, Tensor<T>>> saved{input_.keep(ctx, std::move(x)), {}};
    Tensor<T> state;
    for (Index n = 0; n < depth; ++n) {
      const auto pass = ctx.in_pass({n, depth});
      const bool kept = ctx.saves() && n >= first_reached(depth);
      auto result =
          ctx.in_mode(ctx.saves() && !kept ? unsaved(ctx) : ctx.mode(), [&] { return advance(ctx, injected, state); });
      saved.passes.push_back({kept ? state : Tensor<T>{}, std::move(result.saved)});
      state = std::move(result.output);
      detail::require_addable(state, injected);
      if (!all) continue;
      const auto own = all.slice_rows(n * rows, rows);
      ctx.map("keep state", rows, own.cols(), Read<T>{state}, Store(own.view()));
      state = own;
    }
    return Forward{all ? all : state, std::move(saved)};
  }

  template <LayerContext C, detail::Movable BlockTrace>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element, BlockTrace> saved, TensorOf<C> dy) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const Index depth = std::ssize(saved.passes);
    const Index rows = options_.returns == Passes::all ? dy.rows() / depth : dy.rows();
    const Index width = dy.cols();
    const auto own_gradient = [&](Index n) {
      return options_.returns == Passes::all ? dy.slice_rows(n * rows, rows) : std::exchange(dy, {});
    };
    auto total = ctx.template allocate<R>(rows, width);  // over the passes, which bf16 would round too often
    Tensor<T> d_state = own_gradient(depth - 1);
    // S's last pair waits for the end, so that the weights finish in one order at every depth, as ranks need.
    Tensor<T> d_last;
    Tensor<T> last;
    for (Index n = depth - 1; n >= first_reached(depth); --n) {
      const auto pass = ctx.in_pass({n, depth});
      auto& [before, trace] = saved.passes[static_cast<std::size_t>(n)];
      auto d_sum = ctx.backward(block_, std::move(trace), std::move(d_state));
      ctx.map("add up", rows, width, Read<T>{d_sum}, detail::Accumulate<R>{{}, total.view(), n + 1 < depth});
      if (n == 0) break;
      d_state = own_gradient(n - 1);
      if (n >= first_unbroken(depth)) d_state = through_state(ctx, d_sum, d_state);
      if (last) state_.learn(ctx, last, d_last);
      d_last = std::move(d_sum);
      last = std::move(before);
    }
    dy = {};
    last ? state_.learn(ctx, std::move(last), std::move(d_last)) : step_with_zeros(ctx);

    auto d_injected = ctx.tensor(rows, width);
    ctx.map("add up", rows, width, Read<R>{total}, Store(d_injected.view()));
    total = {};
    return input_.backward(ctx, std::move(saved.x), std::move(d_injected));
  }

private:
  /// The first pass that sends a gradient to the state before it, and the first that any gradient reaches.
  Index first_unbroken(Index depth) const { return depth - options_.window.value_or(depth); }
  Index first_reached(Index depth) const {
    return options_.returns == Passes::all ? 0 : std::max<Index>(first_unbroken(depth) - 1, 0);
  }

  /// The mode of a pass that backward will not reach. A second forward must not count its losses again.
  template <LayerContext C>
  static auto unsaved(const C& ctx) {
    return ctx.mode() == C::Mode::train ? C::Mode::discard : ctx.mode();
  }

  /// d_sum S + addend, where that may be empty.
  template <LayerContext C>
  TensorOf<C> through_state(C& ctx, const TensorOf<C>& d_sum, const TensorOf<C>& addend) const {
    auto result = ctx.tensor(d_sum.rows(), d_sum.cols());
    const auto run = [&]<Epilogue E>(const E& store) {
      ctx.linear_input_gradient(state_.weight, d_sum, store, "state gradient");
    };
    addend ? run(StoreSum<typename C::Element>(result.view(), addend)) : run(Store(result.view()));
    return result;
  }

  /// A single pass never uses S, but its decay and momentum go on.
  template <LayerContext C>
  void step_with_zeros(C& ctx) const {
    auto zeros = ctx.template allocate<typename C::Real>(state_.weight.rows(), state_.weight.cols());
    ctx.map("no gradient", zeros.rows(), zeros.cols(), Constant<typename C::Real>{0}, Store(zeros.view()));
    ctx.sink().add_dense(state_.weight, std::move(zeros));
  }

  Options options_;
  Projection state_;
  Projection input_;
  Checkpoint<Block> block_;
};

}  // namespace laminate
