#pragma once

#include <laminate/core/random.hpp>
#include <laminate/layers/kv_cache.hpp>
#include <laminate/layers/range_check.hpp>
#include <laminate/layers/sequences.hpp>
#include <laminate/optim/lag.hpp>
#include <laminate/optim/sink.hpp>
#include <laminate/params/weights.hpp>
#include <map>
#include <set>
#include <string>

namespace laminate::detail {

enum class Mode : std::uint8_t {
  infer,    ///< no backward follows
  train,    ///< backward follows
  discard,  ///< backward follows, but this forward will be redone for it: nothing is saved
  redo,     ///< that second forward
};

/// What a Driver shares with its Context. Layers see it only through the context's calls.
template <Operations Ops, PrecisionPolicy P>
struct PassState {
  using Real = typename P::Real;

  const void* device;
  const Weights<P>& weights;
  GradientRouter<Ops, typename P::Compute> router;
  GradientSink<Ops, typename P::Compute> sink;
  Totals* totals;  ///< in device memory
  FaultNote* note;

  Mode mode = Mode::infer;
  Sequences sequences{};
  Carried<Real> carried{};
  KvCache<typename P::Compute>* kv_cache = nullptr;
  std::map<std::string, Tensor<Real>> tables{};  ///< that the layers of this micro-batch share
  std::map<int, DenseWeight<P>> unfolded{};      ///< by slot, its padded copies of folded tables
  std::set<const void*> awaited{};               ///< the pools whose weights the stream has waited for
  UpdatesInFlight updates{};
  Pass pass{};
  SampleGrid grid{};                      ///< of the running layer's input
  std::map<Index, Sequences> reshaped{};  ///< by their length: what layers see in place of `sequences` in other grids
  RandomKey random{};                     ///< the root of this micro-batch's keys
  Index draws = 0;                        ///< how many of them layers have asked for
  bool keys_change = true;                ///< false if `random` would have to change between the replays of a graph
  bool moves_statistics = true;           ///< false in a pass that repeats another, or is only a trial
  int term = 0;                           ///< from 1, the term of a LossSum that is being counted or scored
  const char* why_not_fp8 = nullptr;      ///< while linear maps are kept in bf16
  std::map<int, std::string> fp8{};       ///< by slot, why a linear map has stayed in bf16; empty if it has run in FP8
  Index recomputed = 0;                   ///< how many of the Checkpoints that leave it to the plan are to recompute
  Index recomputable = 0;                 ///< how many of those this micro-batch has met so far
  bool wants_input_gradient = false;

  /// Counts the reads of weights that learn, so that ctx.forward can tell if a layer made one.
  Index learning_reads = 0;
  Index most_rows = 0;  ///< of any layer's output

  /// A key below `random`, made to change from step to step.
  StepKey step_key(RandomKey key) const {
    require(
        keys_change,
        "the application's graph would keep the random keys of Gradients for ever: capture a Trainer's step instead");
    return {key, &totals->step};
  }
};

}  // namespace laminate::detail
