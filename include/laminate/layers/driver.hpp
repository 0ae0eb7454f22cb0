#pragma once

#include <laminate/layers/context.hpp>
#include <memory>

namespace laminate::detail {

/// For `each` over one element.
struct ClearTotals {
  Totals* totals;
  const std::int64_t* steps;  ///< or null

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    *totals = {};
    if (steps != nullptr) totals->step = *steps;
  }
};

/// Runs layers: it owns the queue and the state behind a Context, for the length of one call on a model.
template <Device D, PrecisionPolicy P>
class Driver {
public:
  using Ops = typename D::Operations;

  Driver(D& device, std::shared_ptr<Arena> arena, const Weights<P>& weights, FaultNote* note)
      : ops_(device, std::move(arena)),
        totals_(ops_.allocate_bytes(sizeof(Totals))),
        state_{&device, weights, {ops_, weights}, {ops_, weights, state_.router}, totals(), note},
        context_(ops_, state_) {}

  Ops& ops() { return ops_; }
  Context<D, P>& context() { return context_; }
  GradientRouter<Ops, typename P::Compute>& router() { return state_.router; }
  const std::map<int, std::string>& fp8() const { return state_.fp8; }
  UpdatesInFlight& updates() { return state_.updates; }

  /// In device memory.
  Totals* totals() const { return reinterpret_cast<Totals*>(totals_.get()); }

  /// Of any layer's output so far.
  Index most_rows() const { return state_.most_rows; }

  /// The layers' random keys follow from `key`, and from the count in device memory at `steps` unless that is null.
  void seed(RandomKey key, const std::int64_t* steps) {
    key_ = key;
    steps_ = steps;
  }

  void refuse_keys() { state_.keys_change = false; }

  /// Starts a run over a batch.
  void clear_totals() { ops_.each("clear totals", 1, 1, ClearTotals{totals(), steps_}); }

  /// Has the passes from now on leave the layers' statistics as they are.
  void keep_statistics() { state_.moves_statistics = false; }

  /// Starts micro-batch number `index`.
  void begin(Mode mode, Sequences sequences, Carried<typename P::Real> carried, Index index = 0) {
    state_.mode = mode;
    state_.random = key_.fork(index);
    state_.draws = 0;
    state_.reshaped.clear();
    state_.carried = std::move(carried);
    state_.sequences = std::move(sequences);
    end();
    state_.recomputable = 0;
  }

  /// After `begin`: the pass continues sequences from this cache, and from these states of the recurrent layers.
  void use_cache(KvCache<typename P::Compute>& cache, Carried<typename P::Real> carried) {
    state_.kv_cache = &cache;
    state_.sequences.cached = true;
    state_.carried = std::move(carried);
  }

  /// Frees the tables that the micro-batch's layers shared, and whatever the sink was still reading.
  void end() {
    state_.router.catch_up();
    state_.tables.clear();
    state_.unfolded.clear();
  }

  /// Of the Checkpoints with Recompute::if_needed, the first `blocks` recompute. `recomputable` counts them all.
  void recompute(Index blocks) { state_.recomputed = blocks; }
  Index recomputable() const { return state_.recomputable; }

private:
  Ops ops_;
  Allocation totals_;
  PassState<Ops, P> state_;
  Context<D, P> context_;
  RandomKey key_;
  const std::int64_t* steps_ = nullptr;
};

}  // namespace laminate::detail
