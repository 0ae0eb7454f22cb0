#pragma once

#include <laminate/layers/combinators/chain.hpp>
#include <span>
#include <string>
#include <vector>

namespace laminate {

/// `Count` blocks of one type, each with its own weights, named "0.…", "1.…". The block's code is compiled
/// once, and a loop runs it.
template <Index Count, Layer Block>
class Repeat {
  static_assert(Count > 0 || Count == dynamic, "a Repeat needs at least one block");
  static_assert(Count == 1 || detail::static_widths<Block, Block>().agrees ||
                    detail::widths_agree<1, Block::static_out, Block::static_in>,
                "width mismatch: a repeated block must return the width that it takes");

public:
  static constexpr Index static_in = Block::static_in;
  static constexpr Index static_out = Block::static_out;

  Repeat() : Repeat(Count, Block()) {}

  /// Copies of `block`.
  explicit Repeat(const Block& block) : Repeat(Count, block) {}

  Repeat(Index count, const Block& block)
      : Repeat(std::vector<Block>(static_cast<std::size_t>(checked_extent("a Repeat's count", Count, count)), block)) {}

  /// Blocks whose settings differ.
  explicit Repeat(std::vector<Block> blocks) : blocks_(std::move(blocks)) {
    checked_extent("a Repeat's count", Count, static_cast<Index>(blocks_.size()));
    for (const Block& block : blocks_) widths_.then(block.in(), block.out());
    require(widths_.agrees, "width mismatch: block ", widths_.layers, " of a Repeat receives width ", widths_.out,
            ", but expects ", widths_.expected);
  }

  Index in() const { return widths_.in; }
  Index out() const { return widths_.out; }
  std::span<const Block> blocks() const { return blocks_; }

  void parameters(ParameterVisitor& visitor) {
    for (std::size_t i = 0; i < blocks_.size(); ++i) visitor.child(std::to_string(i), blocks_[i]);
  }

  template <LayerContext C, Value X>
    requires detail::Takes<Block, C, X>
  auto forward(C& ctx, X x) const {
    std::vector<TraceOf<Block, C, X>> traces;
    traces.reserve(blocks_.size());
    for (const Block& block : blocks_) {
      auto result = ctx.forward(block, std::move(x));
      x = std::move(result.output);
      traces.push_back(std::move(result.saved));
    }
    return Forward{std::move(x), std::move(traces)};
  }

  template <LayerContext C, detail::Movable Traces, Value X>
  X backward(C& ctx, Traces traces, X dy) const {
    for (std::size_t i = blocks_.size(); i-- > 0;) dy = ctx.backward(blocks_[i], std::move(traces[i]), std::move(dy));
    return dy;
  }

private:
  std::vector<Block> blocks_;
  detail::WidthWalk widths_;
};

}  // namespace laminate
