#pragma once

#include <laminate/layers/context.hpp>
#include <optional>

namespace laminate {

/// When a Checkpoint runs its block again.
enum class Recompute : std::uint8_t {
  never,  ///< it is the plain block
  always,
  if_needed,  ///< when a Trainer's plan needs the memory. The earliest such blocks go first
};

/// Saves only the block's input, and runs the block forward again during backward. That trades time for
/// memory, and changes neither a result nor a parameter's name.
template <Layer Block>
class Checkpoint {
public:
  static constexpr Index static_in = Block::static_in;
  static constexpr Index static_out = Block::static_out;

  Checkpoint() = default;

  explicit Checkpoint(Block block, Recompute recompute = Recompute::always)
      : block_(std::move(block)), recompute_(recompute) {}

  Index in() const { return block_.in(); }
  Index out() const { return block_.out(); }
  const Block& block() const { return block_; }

  void parameters(ParameterVisitor& visitor) { block_.parameters(visitor); }

  template <detail::Movable BlockTrace, Value X>
  struct Saved {
    BlockTrace trace;
    std::optional<X> input;
    Index draws = 0;
  };

  template <LayerContext C, Value X>
    requires detail::Takes<Block, C, X>
  auto forward(C& ctx, X x, Ending<C> ending = {}) const {
    Saved<TraceOf<Block, C, X>, X> saved;
    // Inside another checkpoint's second forward, the block's losses have been counted: run it plainly.
    const bool discard = ctx.mode() == C::Mode::train &&
                         (recompute_ == Recompute::if_needed ? ctx.must_recompute() : recompute_ == Recompute::always);
    if (discard) saved.input = x;
    saved.draws = ctx.draws();
    auto result = ctx.in_mode(discard ? C::Mode::discard : ctx.mode(),
                              [&] { return ctx.forward(block_, std::move(x), std::move(ending)); });
    saved.trace = std::move(result.saved);
    return Forward{std::move(result.output), std::move(saved)};
  }

  template <LayerContext C, detail::Movable BlockTrace, Value X, Value Y>
  X backward(C& ctx, Saved<BlockTrace, X> saved, Y dy) const {
    if (saved.input) {
      const auto same_keys = ctx.draw_again(saved.draws);
      saved.trace = ctx.in_mode(C::Mode::redo, [&] {
        return ctx.forward(block_, std::move(*saved.input), Ending<C>{.wanted = false}).saved;
      });
    }
    return ctx.backward(block_, std::move(saved.trace), std::move(dy));
  }

private:
  Block block_;
  Recompute recompute_ = Recompute::always;
};

}  // namespace laminate
