#pragma once

/// Checks the application's buffers, and copies them into the arena and out of it.

#include <laminate/train/buffers.hpp>
#include <laminate/train/staged_batch.hpp>

namespace laminate::detail {

/// Copies a buffer into the arena, unless the application `lends` one that the megakernel can read in place. An integer
/// buffer is flattened to one column of tokens.
template <Operations Ops, Floating T>
StagedTensor<T> stage(Ops& ops, const InputBuffer<Ops, T>& from, const char* what,
                      [[maybe_unused]] bool lends = false) {
  require(from.rows > 0 && from.cols > 0, what, " is [", from.rows, ", ", from.cols, "], but must not be empty");
  require(from.data != nullptr || ops.dry_run(), what, " is a null pointer");
  StagedTensor<T> staged;
  if constexpr (Ops::has_megakernel) {
    if (lends && from.lendable.data != nullptr && ops.on_device(from.data)) staged.lent = from.lendable;
  }
  const auto copy = [&](void* to, Index stride) {
    if (staged.lent.data == nullptr) from.copy_to(ops, to, stride);
  };
  if (from.wide) {
    staged.reals = ops.template allocate<RealOf<T>>(from.rows, from.cols);
    copy(staged.reals.view().data, staged.reals.view().stride);
  } else if (from.floating) {
    staged.values = ops.template allocate<T>(from.rows, from.cols);
    copy(staged.values.view().data, staged.values.view().stride);
  } else {
    staged.tokens = ops.template allocate<Token>(from.rows * from.cols, 1);
    copy(staged.tokens.view().data, from.cols);
  }
  return staged;
}

template <Floating T>
std::vector<View<const T>> views_of(const std::vector<Tensor<T>>& tensors) {
  return {tensors.begin(), tensors.end()};
}

/// Throws unless each view has a buffer of its shape.
template <Operations Ops, Floating T>
void check_outputs(const std::vector<View<const T>>& views, std::span<const OutputBuffer<Ops, T>> buffers,
                   const char* what, bool may_be_null) {
  require(buffers.size() == views.size(), "there are ", buffers.size(), " buffers for ", what, ", which has ",
          views.size(), " tensors");
  for (auto view = views.begin(); const auto& to : buffers) {
    require(to.rows == view->rows && to.cols == view->cols, "the buffer for ", what, " is [", to.rows, ", ", to.cols,
            "], but must be [", view->rows, ", ", view->cols, "]");
    require(to.data != nullptr || may_be_null, "the buffer for ", what, " is a null pointer");
    ++view;
  }
}

/// Copies each view to the application's buffer of the same index.
template <Operations Ops, Floating T>
void deliver(Ops& ops, const std::vector<View<const T>>& views, const std::vector<OutputBuffer<Ops, T>>& buffers,
             const char* what) {
  check_outputs<Ops, T>(views, buffers, what, ops.dry_run());
  for (std::size_t i = 0; i < views.size(); ++i) buffers[i].copy_from(ops, views[i]);
}

/// For `each` over sequences: finds where each row's document starts.
struct FindDocumentStarts {
  View<const Token> positions;
  View<Token> starts;
  Index length;

  LAMINATE_HD void operator()(Index sequence, Index /*col*/) const {
    Token start = 0;
    for (Token t = 0; t < length; ++t) {
      if (positions(sequence * length + t, 0) == 0) start = t;
      starts(sequence * length + t, 0) = start;
    }
  }
};

/// For `each` over sequences: notes a length that is out of range, and replaces it by one that kernels can index by.
struct CheckLengths {
  View<Token> lengths;
  Token most;
  RangeCheck check;

  LAMINATE_HD void operator()(Index sequence, Index /*col*/) const {
    Token& own = lengths(sequence, 0);
    if (own >= 1 && own <= most) return;
    check.fail(RangeCheck::Of::length, own, most);
    own = most;
  }
};

template <Scalar T>
bool given(Buffer<T> option) {
  return option.rows != 0 || option.data != nullptr;
}

/// Allocates the recurrent layers' states. The final state starts as a copy of the initial one, so a layer that does
/// not run leaves its state unchanged.
template <std::floating_point R, Operations Ops>
Carried<R> stage_state(Ops& ops, Index sequences, Index width, const BatchOptions& options) {
  const auto wanted = [&](Buffer<const double> state, const char* what) {
    if (!given(state)) return false;
    require(width > 0, what, " was given, but no layer of the model carries a state");
    require(state.rows == sequences && state.cols == width, what, " is [", state.rows, ", ", state.cols,
            "], but must be [", sequences, ", ", width, "]: the batch's sequences by the model's state_width()");
    require(state.data != nullptr || ops.dry_run(), what, " is a null pointer");
    return true;
  };
  Carried<R> carried;
  if (wanted(options.initial_state, "initial_state"))
    carried.initial = stage(ops, InputBuffer<Ops, R>(options.initial_state), "initial_state").values;
  if (!wanted(options.final_state, "final_state")) return carried;
  carried.final = ops.template allocate<R>(sequences, width);
  if (carried.initial) {
    ops.map("carry state", sequences, width, Read<R>{carried.initial}, Store(carried.final.view()));
  } else {
    ops.map("carry state", sequences, width, Constant<R>{0}, Store(carried.final.view()));
  }
  return carried;
}

/// The sequence length that the options and the integer inputs agree on, or 0. A column of tokens agrees with any.
template <LayerContext C>
Index sequence_length(const BatchBuffers<C>& batch) {
  Index length = batch.options.length;
  require(length >= 0, "the batch's length must not be negative, but is ", length);
  bool has_column = false;
  for (const auto& input : batch.inputs) {
    has_column = has_column || (!input.floating && input.cols == 1);
    if (input.floating || input.cols == 1) continue;
    require(length == 0 || length == input.cols, "the batch's sequences have length ", length,
            ", but tokens were given in rows of ", input.cols);
    length = input.cols;
  }
  return length == 0 && has_column ? 1 : length;
}

/// Everything about a batch that the launches of a step depend on.
template <LayerContext C>
std::vector<Index> shape_key(const BatchBuffers<C>& batch) {
  const BatchOptions& options = batch.options;
  std::vector<Index> key{options.length, options.micro_batches, options.positions.rows, options.positions.cols};
  key.insert(key.end(), {given(options.initial_state), given(options.final_state), options.depth});
  key.insert(key.end(), {options.lengths.rows, options.lengths.cols, options.documents});
  for (const auto& input : batch.inputs) key.insert(key.end(), {input.floating, input.rows, input.cols});
  for (const auto& target : batch.targets) {
    if (target) key.insert(key.end(), {target->floating, target->rows, target->cols});
  }
  return key;
}

/// A target must have a whole number of rows for each sequence. Whether that is as many as the net returns is found
/// when it is scored.
template <Operations Ops, std::floating_point R>
StagedTensor<R> stage_target(Ops& ops, const InputBuffer<Ops, R>& from, Index sequences, Index length, bool lends) {
  StagedTensor<R> target = stage(ops, from, "the target", lends);
  require(target.rows() % sequences == 0, "there are ", target.rows(), " targets for ", sequences,
          length > 0 ? " sequences" : " rows", " of input");
  require(from.floating || length == 0 || from.rows == sequences || from.cols == 1 || from.rows == 1,
          "the labels are [", from.rows, ", ", from.cols, "], but the batch has ", sequences, " sequences of length ",
          length);
  return target;
}

/// Copies in where the sequences' documents start, and where their padding does.
template <std::floating_point R, Operations Ops>
void stage_boundaries(Ops& ops, const BatchOptions& options, Index count, Sequences& sequences) {
  const Index length = sequences.length;
  const auto tokens = [&](Buffer<const Token> from, Index cols, const char* what) {
    require(length > 0 && from.rows == count && from.cols == cols, what, " are [", from.rows, ", ", from.cols,
            "], but the batch has ", count, " sequences of length ", length);
    return stage(ops, InputBuffer<Ops, R>(from), what).tokens;
  };
  if (given(options.positions)) {
    sequences.positions = tokens(options.positions, length, "the positions");
    sequences.starts = ops.template allocate<Token>(sequences.rows, 1);
    ops.each("document starts", count, 1, FindDocumentStarts{sequences.positions, sequences.starts.view(), length});
  }
  if (given(options.lengths)) sequences.lengths = tokens(options.lengths, 1, "the lengths");
  sequences.documents = options.documents;
  require(options.documents == 1 || (sequences.positions && options.documents > 1 && options.documents <= length),
          "documents is ", options.documents, ", but must be 1 or, with positions, at most the sequences' length");
}

/// Checks a batch and copies it into the arena. The inputs start untracked, as with requires_grad=False.
template <LayerContext C>
Batch<typename C::Element> stage_batch(typename C::Ops& ops, const ParameterTable& model, const BatchBuffers<C>& from,
                                       bool lends = false) {
  const BatchOptions& options = from.options;
  Batch<typename C::Element> batch{.rows = 1, .micro_batches = options.micro_batches};
  for (const auto& input : from.inputs) {
    auto& staged = batch.inputs.emplace_back(stage(ops, input, "the input", lends));
    batch.rows = std::max(batch.rows, staged.rows());
    staged.track(false);
  }
  require(batch.rows <= INT32_MAX, "a batch can have at most ", INT32_MAX, " rows, but has ", batch.rows);
  const Index length = batch.sequences.length = sequence_length(from);
  const Index sequences = batch.rows / batch.unit();
  require(sequences * batch.unit() == batch.rows, batch.rows, " rows do not make whole sequences of length ", length);
  for (auto& input : batch.inputs) {
    if (input.rows() == batch.rows) continue;
    require(input.rows() == sequences, "the inputs have ", batch.rows, " and ", input.rows(), " rows");
    input.values.set_grid({1, 1});
    input.tokens.set_grid({1, 1});
    input.reals.set_grid({1, 1});
  }
  for (const auto& target : from.targets)
    batch.targets.push_back(target ? stage_target(ops, *target, sequences, length, lends)
                                   : StagedTensor<typename C::Real>{});
  for (const auto& target : batch.targets) {
    // A Loop's passes lie one below another, so targets for each could not be cut into micro-batches by sequence.
    require(!model.loops() || target.rows() <= batch.rows, "there are ", target.rows(), " targets for ", batch.rows,
            " rows of input");
  }

  require(options.depth >= 0, "the batch's depth must not be negative, but is ", options.depth);
  require(options.depth == 0 || model.loops(), "the batch gives a depth, but the model has no Loop");
  batch.sequences.depth = options.depth;
  batch.sequences.rows = batch.rows;
  require(options.micro_batches >= 1 && options.micro_batches <= sequences, "micro_batches is ", options.micro_batches,
          ", but must be from 1 to the batch's ", sequences, length > 0 ? " sequences" : " rows");
  stage_boundaries<typename C::Real>(ops, options, sequences, batch.sequences);
  batch.carried = stage_state<typename C::Real>(ops, sequences, model.state_width(), options);
  return batch;
}

}  // namespace laminate::detail
