#pragma once

#include <algorithm>
#include <laminate/layers/driver.hpp>
#include <laminate/train/fp8_plans.hpp>
#include <laminate/train/micro_batches.hpp>
#include <laminate/train/objective.hpp>
#include <laminate/train/plan.hpp>
#include <laminate/train/staging.hpp>
#include <memory>
#include <vector>

namespace laminate {

/// A loss over some rows.
struct Score {
  double loss = 0;    ///< the mean
  Index targets = 0;  ///< how many rows it is the mean of
};

/// What a LossSum comes to, and by name each of its terms, without its weight.
struct TermScores : Score {
  std::map<std::string, Score> terms;
};

namespace detail {

inline Score score_of(const Totals& totals) { return {totals.loss, static_cast<Index>(totals.targets[0].rows)}; }

/// TermScores for a LossSum, and otherwise a Score.
template <Loss L>
auto score_of(const Totals& totals, [[maybe_unused]] const L& loss) {
  if constexpr (HasTerms<L>) {
    TermScores all{score_of(totals), {}};
    for (int index = 0; const std::string& name : loss.names()) {
      all.terms[name] = {totals.term_losses[index], static_cast<Index>(totals.targets[1 + index].rows)};
      ++index;
    }
    return all;
  } else {
    return score_of(totals);
  }
}

/// Runs every call on a model: a Trainer's step, a prediction, an evaluation, or a pass for Gradients. It owns the
/// weights and the arena. Each call is planned by a dry run, and then goes the same way: check that it can run, stage
/// the batch, compute, and deliver the results.
template <Device D, PrecisionPolicy P>
class StepEngine {
public:
  using Ctx = Context<D, P>;
  using Run = Driver<D, P>;
  using Staged = BatchOf<Ctx>;

  /// The part of a call that a graph can hold. It is not called when a graph is replayed in its place.
  using Compute = FunctionRef<void(Run&, Staged&)>;

  StepEngine(D& device, const ParameterVisitor& declared, const std::vector<int>& quantised)
      : device_(device, "the model"),
        weights_(device, declared, quantised),
        note_(device.host_visible(sizeof(FaultNote))) {}

  D& device() const { return device_.get(); }
  Weights<P>& weights() { return weights_; }
  const Weights<P>& weights() const { return weights_; }
  typename D::Operations operations() const { return bare_operations(device()); }

  /// A dry run of the call: its launches and its working set.
  Plan plan(const BatchBuffers<Ctx>& buffers, Compute compute) const;

  /// Runs a call that has been planned. With a recording, `compute` is captured once and replayed from then on.
  /// `deliver` copies results out after it. Returns the driver, for a caller that has more to compute.
  std::unique_ptr<Run> run(const Plan& plan, const BatchBuffers<Ctx>& buffers, Compute compute, Recording* recording,
                           FunctionRef<void(Run&)> deliver);

  /// Plans a call and runs it, without a graph.
  void run_once(const BatchBuffers<Ctx>& buffers, Compute compute) {
    run(plan(buffers, compute), buffers, compute, nullptr, [](Run&) {});
  }

  /// Captures the graph that `run` would, and launches none of it.
  void capture(const Plan& plan, const BatchBuffers<Ctx>& buffers, Compute compute, Recording& recording);

  /// Starts a batch's totals. Its targets are counted ahead of forward, since every gradient is scaled by that count.
  void count_targets(Run& run, const Objective<Ctx>& objective, const Staged& batch) const;

  /// Runs every micro-batch forward, and in Mode::train backward into the sink, adding to the totals. Returns the last
  /// micro-batch's input gradients.
  Tensors<Ctx> forward_backward(Run& run, Mode mode, const Objective<Ctx>& objective, const Staged& batch) const;

  /// The same for micro-batch number `index` alone.
  Tensors<Ctx> forward_backward(Run& run, Mode mode, const Objective<Ctx>& objective, const Staged& batch,
                                Index index) const;

  /// Starts a forward pass that has no loss but what the layers add.
  void begin_without_loss(Run& run, Mode mode, const Staged& batch) const;

  /// Copies totals from the device, and so waits for it.
  Totals read_totals(const Totals* totals) const {
    Totals copy{};
    device().copy_bytes(&copy, totals, sizeof copy);
    return copy;
  }

  /// An empty arena of at least this size. The same arena is reused until a run needs more, or `make_room` frees it.
  std::shared_ptr<Arena> reserve(std::size_t working_bytes);

  bool has_room(std::size_t working_bytes) const {
    return arena_ && arena_->live_bytes() == 0 && arena_->capacity() >= working_bytes;
  }

  /// Total device bytes after `reserve`. An arena that nobody else holds is replaced, so its bytes do not count.
  std::size_t held_with(std::size_t working_bytes) const {
    const std::size_t held = device().memory().held_bytes();
    if (arena_.use_count() == 1) return held - arena_->capacity() + working_bytes;
    return has_room(working_bytes) ? held : held + working_bytes;
  }

  /// Frees the arena if it is idle and `bytes` more would not fit beside it.
  void make_room(std::size_t bytes) {
    const Ledger& memory = device().memory();
    if (bytes > 0 && arena_.use_count() == 1 && memory.held_bytes() + bytes + device().headroom() > memory.capacity())
      free_arena();
  }

  /// What is queued from now on waits for any ExpertPool's copies.
  void await_paging() const {
    for (int slot = 0; slot < weights_.size(); ++slot) {
      if (const auto& residency = weights_.handle(slot).residency) operations().streams().wait(residency->settled);
    }
  }

  /// Throws if a kernel has so far seen an out-of-range token or label. It does not wait for the device.
  void raise_fault() const { note()->raise(); }

  /// Changes whenever earlier plans no longer hold, as when a weight changes its form.
  int revision() const { return revision_; }
  void revise() { ++revision_; }

  /// Changes with `revision`, and also whenever the library writes or freezes a weight.
  std::int64_t weights_version() const { return revision_ + writes_; }
  void note_write() { ++writes_; }

private:
  FaultNote* note() const { return reinterpret_cast<FaultNote*>(note_.get()); }

  /// The arena may hold the sums of lagged updates.
  void free_arena() {
    weights_.settle();
    arena_.reset();
  }

  static void begin_batch(Run& run, const Staged& batch) {
    run.clear_totals();
    if (const Sequences& own = batch.sequences; own.lengths) {
      run.ops().each("check lengths", own.lengths.rows(), 1,
                     CheckLengths{own.lengths.view(), static_cast<Token>(own.length), run.context().range_check()});
    }
  }

  /// If the application is capturing its own graph, throws if the plan has host work or reads a HostScalar.
  void check_capture(const Plan& plan) const {
    const Launch* host = plan.host_work();
    if ((plan.host_scalars.empty() && host == nullptr) || !device().capturing()) return;
    require(plan.host_scalars.empty(),
            "the application's graph would keep a HostScalar's value for ever: use a DeviceScalar");
    throw Error(reason_for(*host) + ", so it cannot run inside a graph capture");
  }

  std::unique_ptr<Run> start(const Plan& plan) {
    require(!weights_.any_sorted(), "the model cannot run while for_each is visiting a weight that is stored fused");
    check_capture(plan);
    weights_.settle();
    auto arena = reserve(plan.working_bytes);
    // The application may replay its graph at any time, so keep this arena alive.
    if (device().capturing() && (captured_.empty() || captured_.back() != arena)) captured_.push_back(arena);
    auto run = std::make_unique<Run>(device(), std::move(arena), weights_, note());
    run->ops().scalars().keep(plan.host_scalars);
    return run;
  }

  DeviceRef<D> device_;
  Weights<P> weights_;
  Allocation note_;
  std::shared_ptr<Arena> arena_;
  std::vector<std::shared_ptr<Arena>> captured_;
  int revision_ = 0;
  std::int64_t writes_ = 0;
};

template <Device D, PrecisionPolicy P>
Plan StepEngine<D, P>::plan(const BatchBuffers<Ctx>& buffers, Compute compute) const {
  Run run(device(), std::make_shared<Arena>(), weights_, note());
  Staged batch = stage_batch(run.ops(), weights_, buffers);
  compute(run, batch);
  return {.parameter_bytes = weights_.bytes(),
          .working_bytes = run.ops().arena().high_water(),
          .weights = {},
          .launches = run.ops().log().launches(),
          .host_scalars = run.ops().scalars().all(),
          .recomputable = run.recomputable(),
          .flops = run.ops().log().flops(),
          .unlisted_launches = run.ops().log().unlisted(),
          .collectives = run.ops().log().collectives(),
          .slow_paths = run.ops().log().slow_paths(),
          .fp8 = fp8_plans(weights(), run.fp8())};
}

template <Device D, PrecisionPolicy P>
auto StepEngine<D, P>::run(const Plan& plan, const BatchBuffers<Ctx>& buffers, Compute compute, Recording* recording,
                           FunctionRef<void(Run&)> deliver) -> std::unique_ptr<Run> {
  auto run = start(plan);
  Staged batch = stage_batch(run->ops(), weights_, buffers, plan.megakernel);
  if (recording != nullptr) recording->set_eager(plan.megakernel);
  const Tensor<typename P::Real> final_state = batch.carried.final;
  const auto body = [&] { compute(*run, batch); };
  recording != nullptr ? run->ops().graphs().run(*recording, body) : body();
  deliver(*run);
  if (final_state) run->ops().copy_out(View<const typename P::Real>(final_state), buffers.options.final_state);
  raise_fault();
  return run;
}

template <Device D, PrecisionPolicy P>
void StepEngine<D, P>::capture(const Plan& plan, const BatchBuffers<Ctx>& buffers, Compute compute,
                               Recording& recording) {
  const auto run = start(plan);
  Staged batch = stage_batch(run->ops(), weights_, buffers, plan.megakernel);
  recording.set_eager(plan.megakernel);
  run->ops().graphs().capture(recording, [&] { compute(*run, batch); });
}

template <Device D, PrecisionPolicy P>
void StepEngine<D, P>::count_targets(Run& run, const Objective<Ctx>& objective, const Staged& batch) const {
  begin_batch(run, batch);
  objective.count_targets(run.context(), batch);
}

template <Device D, PrecisionPolicy P>
auto StepEngine<D, P>::forward_backward(Run& run, Mode mode, const Objective<Ctx>& objective, const Staged& batch) const
    -> Tensors<Ctx> {
  Tensors<Ctx> dx;
  for_each_micro_batch(run.ops(), batch, [&](Index index, Index repeats) {
    run.router().repeat(repeats);
    dx = forward_backward(run, mode, objective, batch, index);
  });
  return dx;
}

template <Device D, PrecisionPolicy P>
auto StepEngine<D, P>::forward_backward(Run& run, Mode mode, const Objective<Ctx>& objective, const Staged& batch,
                                        Index index) const -> Tensors<Ctx> {
  Staged part = batch.part(index);
  run.begin(mode, std::move(part.sequences), std::move(part.carried), index);
  Tensors<Ctx> dx = objective.forward_backward(run.context(), part);
  if (index + 1 < batch.micro_batches) run.end();
  return dx;
}

template <Device D, PrecisionPolicy P>
void StepEngine<D, P>::begin_without_loss(Run& run, Mode mode, const Staged& batch) const {
  begin_batch(run, batch);
  LossBase<Nothing>{}.count(run.context(), Tensor<Token>{}, batch.rows);
  run.begin(mode, batch.sequences, batch.carried);
}

template <Device D, PrecisionPolicy P>
auto StepEngine<D, P>::reserve(std::size_t working_bytes) -> std::shared_ptr<Arena> {
  require(!device().plans_only(), "this device only plans, so nothing can run on it");
  if (has_room(working_bytes)) return arena_;
  require(!device().capturing(), "memory cannot be allocated inside a graph capture: run or prepare this shape first");
  device().memory().require_room("the model and its working set", held_with(working_bytes));
  free_arena();
  arena_ = std::make_shared<Arena>(device().memory().allocate("the working set", working_bytes), working_bytes);
  return arena_;
}

}  // namespace detail

}  // namespace laminate
