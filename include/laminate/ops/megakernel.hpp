#pragma once
/// A small net as plain data, for the megakernel. Each layer becomes a step, in which a row of the result depends on
/// that row alone. The back end fills in the `Place`s.

#include <algorithm>
#include <cstddef>
#include <laminate/core/functor.hpp>
#include <laminate/memory/tensor.hpp>
#include <span>
#include <string>
#include <vector>

namespace laminate::detail {

/// No layer in the megakernel has more columns.
inline constexpr Index widest_in_megakernel = 256;

/// Where in a block's memory a copy of a weight, a saved activation or a gradient's sums lie.
using Place = int;
inline constexpr Place nowhere = -1;

struct StepTraits {
  Index widest = 0;
  int length = 1;        ///< of its code, in layers
  bool encodes = false;  ///< it starts from the batch's coordinates, and not from the step before it
};

template <class S>
concept NetStep = Functor<S> && std::same_as<decltype(S::traits), const StepTraits>;

template <class S>
concept RunnableStep = NetStep<S> && S::traits.widest <= widest_in_megakernel;

/// In place of a layer or a loss that the megakernel cannot run.
struct NoStep {
  static constexpr StepTraits traits{.widest = widest_in_megakernel + 1};
};

template <Floating T>
struct StepWeight {
  const T* values = nullptr;  ///< null if it is absent
  int slot = -1;              ///< negative unless it learns
  Place sums = nowhere;       ///< of its gradient
};

template <Floating T, int In, int Out>
struct LinearStep {
  static constexpr StepTraits traits{.widest = std::max(In, Out)};
  static constexpr int stride = padded_stride<T>(In);

  StepWeight<T> weight, bias;
  Place resident = nowhere;  ///< a copy of the weight
  Place saved = nowhere;     ///< x
};

template <Floating T, int Width, bool Centred, bool Offset>
struct NormStep {
  static constexpr StepTraits traits{.widest = Width};

  StepWeight<T> weight, bias;
  float eps;
  Place saved = nowhere;  ///< x̂, and each row's scale
};

/// If `Binary`, the derivative is always 0 or 1, and is saved as a bit.
template <Functor F, bool Binary>
struct ActivationStep {
  static constexpr StepTraits traits{};

  F function;
  Place saved = nowhere;  ///< the derivative
};

/// Features that are a fixed function of `in` coordinates: `pair(x, col)` gives two of the `out`, from an even column.
template <class F>
concept FeatureMap = Functor<F> && requires(const F map, const float* x) { map.pair(x, F::in + F::out)[1]; };

/// Features that are interpolated from a table. `each_corner(x, col, side, visit)` calls `visit(entry, weight)` for
/// half of the entries behind a column. The two sides' entries mostly lie next to each other.
template <class F>
concept TableLookup = Functor<F> && (F::in > 0) && (F::out % F::features == 0);

/// Whether a layer has an `encoding()`, which is one of those two.
template <class L>
inline constexpr bool is_encoding = false;

template <FeatureMap F>
struct FeatureStep {
  static constexpr StepTraits traits{.widest = std::max(F::in, F::out), .encodes = true};

  F map;
};

template <Floating T, TableLookup F>
struct TableStep {
  static constexpr StepTraits traits{.widest = F::out, .encodes = true};

  F lookup;
  View<const T> stored;  ///< the table in the shape that the model holds it in, which may be folded
  int entry_stride;
  int slot;               ///< negative unless it learns
  float* sums = nullptr;  ///< of its gradient, laid out as the table is. All blocks add to them
};

template <std::size_t I, NetStep S>
struct NthStep {
  S step;
};

template <class Indices, NetStep... Steps>
struct StackStep;

template <std::size_t... Is, NetStep... Steps>
struct StackStep<std::index_sequence<Is...>, Steps...> : NthStep<Is, Steps>... {
  static constexpr StepTraits traits{std::max({Steps::traits.widest...}), (Steps::traits.length + ...),
                                     (Steps::traits.encodes || ...)};
};

template <std::size_t I, NetStep S>
LAMINATE_HD const S& nth(const NthStep<I, S>& own) {
  return own.step;
}

template <NetStep Body>
struct ResidualStep {
  static constexpr StepTraits traits = Body::traits;

  Body body;
};

/// Its blocks are held as bytes, since a user's function may have no default constructor.
template <NetStep Block, int Capacity>
struct RepeatStep {
  static constexpr StepTraits traits = Block::traits;

  int count;
  alignas(Block) std::byte bytes[Capacity][sizeof(Block)];

  LAMINATE_HD const Block& operator[](int index) const { return *reinterpret_cast<const Block*>(bytes[index]); }
};

/// A matrix of a batch, in the arena or where the application has it.
struct BatchRows {
  const void* data = nullptr;
  Index stride = 0;
  bool narrow = false;  ///< it is in bf16, and not in fp32 or of tokens
};

// A net ends in one of these three.

template <Functor F>
struct ErrorStep {
  F function;
  BatchRows targets;  ///< without data, they are zeros
};

/// `check(label, classes)` says whether a label is in range, and reports it otherwise.
template <Functor Check>
struct CrossEntropyStep {
  BatchRows labels;
  Token ignored;
  Check check;
};

template <Floating T>
struct OutputStep {
  View<T> out;
};

/// What the megakernel is given beside its steps.
struct MegakernelBatch {
  BatchRows input;
  Index rows;
  std::span<const std::int64_t> state{};  ///< the optimizer's, which the kernel copies to MegakernelSums::state
};

/// A gradient, as `count` partial sums.
struct GradientParts {
  const float* data;
  int size;   ///< of each, in floats
  int pitch;  ///< from one to the next
  int count;
  int width;          ///< of a row, with its padding
  bool in_fragments;  ///< it is laid out as MMA's accumulators are, tile by tile, and not row by row
};

/// What a block has found in its rows.
struct BlockScore {
  float loss;  ///< over the number of the batch's rows, as the gradients are
  int targets;
  int faults;
};

/// The blocks' scores, added up. The loss and the norm are those of the mean over the targets.
struct BatchScore {
  double loss, squared_norm, targets;
  bool faulted;
};

/// What the megakernel leaves for the update.
struct MegakernelSums {
  struct Weight {
    int slot;
    GradientParts gradient;
  };

  std::string why_not{};  ///< unless it is empty, nothing was launched
  Allocation memory{};    ///< in which all of these lie
  std::vector<Weight> weights{};
  Index rows = 0;
  std::span<const BlockScore> scores{};
  std::span<const float> squares{};  ///< when clipping, they add up to the squared norm

  /// The optimizer's state from before the step. The update's blocks read this copy while some write the original.
  const std::int64_t* state = nullptr;
};

/// Updates many weights from those sums, in one kernel. Each block calls `begin` in one thread, and then uses the
/// `epilogue`. One block for each weight `counts` the update, and one of all makes the `report`.
template <class U>
concept JointUpdate = Functor<U> && requires(const U update, typename U::Weight weight, BatchScore score, bool counts,
                                             const typename U::Constants* constants) {
  update.report(score);
  { update.begin(weight, score, counts) } -> std::same_as<typename U::Constants>;
  { update.epilogue(weight, constants) } -> Epilogue;
};

}  // namespace laminate::detail
