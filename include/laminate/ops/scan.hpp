#pragma once
/// Describes a scan to either back end.

#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/recurrence.hpp>
#include <laminate/memory/tensor.hpp>
#include <utility>

namespace laminate::detail {

/// Columns of x for each channel.
template <Recurrence C>
inline constexpr int state_parts = std::floating_point<typename C::State> ? 1 : 2;

/// Forward keeps the state at every so many tokens, and backward recomputes the rest. A GPU's thread holds a
/// quarter of a chunk in registers, so gates make it shorter.
template <Recurrence C>
inline constexpr int scan_chunk = C::sizes.gates > 0 ? 32 : 64;

/// The state whose part p is `part(p)`.
template <Recurrence C, Callable<int> Part>
LAMINATE_HD typename C::State state_from(const Part& part) {
  if constexpr (state_parts<C> == 1) {
    return part(0);
  } else {
    return {part(0), part(1)};
  }
}

template <std::floating_point R>
LAMINATE_HD R part_of(R value, int /*part*/) {
  return value;
}

template <std::floating_point R>
LAMINATE_HD R part_of(Complex<R> value, int part) {
  return part == 0 ? value.re : value.im;
}

/// In a class, since clang would look a bare alias's declval up as a device function.
template <Recurrence C>
struct CellResults {
  using Channel = decltype(std::declval<const C&>().channel(0));
  using Step = decltype(std::declval<const C&>().step(std::declval<Channel>(), std::declval<ScanInput<C>>()));
};

template <Recurrence C>
using ChannelOf = typename CellResults<C>::Channel;

template <Recurrence C>
using StepOf = typename CellResults<C>::Step;

/// A step, with its reset.
template <Recurrence C>
LAMINATE_HD StepOf<C> transition(const C& cell, const ChannelOf<C>& channel, const ScanInput<C>& input) {
  auto step = cell.step(channel, input);
  if (input.reset) step.a = {};
  return step;
}

template <Controlled C>
LAMINATE_HD FeaturesOf<C> features_at(View<const RealOf<typename C::Element>> features, Index row) {
  FeaturesOf<C> own;
  for (int i = 0; i < C::sizes.features; ++i) own[i] = features(row, i);
  return own;
}

/// What both passes read. Rows form sequences of `length`, one after another. States have the columns of x.
template <Floating T>
struct ScanProblem {
  using R = RealOf<T>;

  View<const T> x;
  Index length = 0;
  View<const Token> positions{};  ///< a 0 is a reset; may be empty
  View<const R> initial{};        ///< [sequences, width]; if it is empty, each sequence starts with a reset
  View<const T> gate_weights{};   ///< [gates × width, block width], in the order block, gate, output
  View<const T> gates{};          ///< their product with x; empty if the back end fuses it
  View<const R> directions{};     ///< [features, width]
  View<const R> features{};       ///< [rows, features]: their dot products with x
  View<const R> controls{};       ///< [rows, controls]
  View<R> checkpoints{};          ///< [sequences × chunks, width]: the state before each chunk; may be empty

  LAMINATE_HD Index sequences() const { return x.rows / length; }

  LAMINATE_HD bool resets(Index sequence, Index token) const {
    return (token == 0 && !initial) || (positions && positions(sequence * length + token, 0) == 0);
  }

  /// The column of the first of `count` gates for column `col` of x. Each further one lies a block's width on.
  LAMINATE_HD int gate_col(int col, int count) const {
    const auto width = static_cast<int>(gate_weights.cols);
    return count == 0 ? 0 : col / width * count * width + col % width;
  }
};

/// What backward reads and writes beside that.
template <Floating T>
struct ScanAdjoint {
  View<const T> dy;
  View<T> dx;       ///< with the ways through gates and features only where the back end fuses them
  View<T> d_gates;  ///< may be the gates themselves
};

/// Backward's sums over tokens lie side by side in one row: each channel sum, and then, if the back end fuses the
/// controller, each direction's gradient and the control sums.
template <Recurrence C>
struct SumColumns {
  Index width;

  LAMINATE_HD Index channels() const { return width / state_parts<C>; }
  LAMINATE_HD Index channel_sum(int index) const { return index * round_up(channels(), row_padding); }
  LAMINATE_HD Index direction(int index) const {
    return channel_sum(C::sizes.channel_sums) + index * round_up(width, row_padding);
  }
  LAMINATE_HD Index control_sums() const { return direction(C::sizes.features); }
  LAMINATE_HD Index end(bool fused_controller) const {
    return fused_controller ? control_sums() + row_padding : direction(0);
  }
};

/// What a scan's backward pass adds up, in parts that its caller completes.
template <std::floating_point R>
struct ScanSums {
  Tensor<R> over_tokens;    ///< any number of rows, laid out as SumColumns says
  Tensor<R> over_channels;  ///< [groups × features, rows]; empty without features, or with a fused controller
};

/// Which GEMMs a back end's scan runs inside its own kernel.
struct ScanFusion {
  bool gates = false;       ///< the gates in both passes, and their way back to dx
  bool controller = false;  ///< in backward: control_backward, its way back to dx, and the directions' gradient
};

}  // namespace laminate::detail
