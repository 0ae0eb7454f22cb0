#pragma once

#include <bit>
#include <laminate/memory/timeline.hpp>
#include <laminate/train/explain.hpp>
#include <laminate/train/model_core.hpp>
#include <laminate/train/planner.hpp>

namespace laminate::detail {

/// The part of a Trainer that depends on neither the net, the loss nor the rule. Trainer has the contracts.
template <Device D, PrecisionPolicy P>
class TrainerCore {
public:
  using Ctx = Context<D, P>;

  TrainerCore(ModelCore<D, P>& model, Optimizer<D, P>& optimizer, const TrainerOptions& options,
              MegakernelCall<D, P> megakernel, std::uint64_t seed);
  TrainerCore(const TrainerCore&) = delete;
  TrainerCore& operator=(const TrainerCore&) = delete;
  ~TrainerCore();

  ModelCore<D, P>& model() const { return model_; }
  const Optimizer<D, P>& optimizer() const { return step_.optimizer; }
  const TrainerOptions& options() const { return step_.options; }
  std::uint64_t seed() const { return step_.seed; }
  const CaptureCounts& counts() const { return programs_.counts(); }

  /// The graphs of the shape that was used last.
  const Recording& latest_recording() const { return programs_.latest(); }

  /// Sends the optimizer's rules to the device. With `replan`, steps are also planned anew.
  void rules_changed(bool replan);

  void step(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers);

  /// The program for this batch's shape. It allocates nothing on the device.
  StepProgram& plan(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers);

  /// Like `plan`, but also allocates or moves the moments as the plan requires, and reserves the arena.
  StepProgram& prepare(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers);

  void warm_up(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers);

  Timeline trace(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers);

  /// What the last step left on the device. It waits for that.
  Progress progress() const;
  StepReport report() const { return progress().report; }

  /// Allocates the moments before any step is planned. If the device has no room for them, they are offloaded.
  void allocate_moments();

  /// Restores a checkpoint's counts of steps and of each slot's `updates`, and its seed, and allocates `moments[slot]`
  /// zeroed moments for each slot. If there is no room for them, nothing changes.
  void restore(const StepReport& report, const std::vector<std::int64_t>& updates, std::uint64_t seed,
               const std::map<int, std::size_t>& moments);

private:
  /// A step that uses NCCL is not captured: all ranks would have to capture together, but each sees new batch shapes at
  /// different times.
  bool uses_nccl() const {
    return !D::uses_host_memory && options().ranks != nullptr && options().ranks->reaches_gpu();
  }

  void wait_for_ranks() const {
    if (options().ranks != nullptr && !model_.device().capturing()) options().ranks->wait();
  }

  /// Frees device memory before the moments are rearranged: moves them to the host if any must go there, and frees the
  /// arena if they would not fit beside it.
  void make_way(const Offloaded& offloaded) {
    model_.weights().settle();
    step_.optimizer.make_way(model_.device(), offloaded);
    model_.make_room(optimizer().bytes(offloaded) - optimizer().held_bytes());
  }

  Recording& recording(StepProgram& program) {
    return programs_.recording(program, model_.reserve(program.plan.working_bytes));
  }

  auto compute(const StepProgram& program, const Objective<Ctx>& objective) {
    return [this, &program, &objective](Driver<D, P>& run, BatchOf<Ctx>& batch) {
      step_.run(run, objective, batch, program.details);
    };
  }

  void take_step(const StepProgram& program, const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers,
                 Recording* graphs) {
    model_.note_write();
    if (program.details.lag) start_lagging(program);
    // The step runs its own lagged updates, so the engine must not.
    typename Weights<P>::Lagging none;
    const Override hidden(program.details.lag ? model_.weights().lagging() : none, {});
    model_.run(program.plan, buffers, compute(program, objective), graphs,
               [&](Driver<D, P>&) { in_foreign_graph_ = in_foreign_graph_ || model_.device().capturing(); });
  }

  /// Unless this program took the last step too, finishes whatever did, and has this one start with nothing to update.
  void start_lagging(const StepProgram& program) {
    static constexpr const char* captured = "a lagged update cannot be captured in the application's graph: ";
    require(!model_.device().capturing(), captured, "set TrainerOptions::lag to never");
    const Arena* arena = model_.reserve(program.plan.working_bytes).get();
    auto& lagging = model_.weights().lagging();
    if (lagging.trainer == this && lagging_program_ == program.id) return;
    model_.weights().settle();
    auto ops = model_.operations();
    step_.optimizer.end(ops);
    lagging_program_ = program.id;
    lagging = {this, [this, arena, lag = program.details.lag] {
                 require(!model_.device().capturing(), captured, "call the trainer's finish first");
                 auto own = model_.operations();
                 for (const LagPlan::Sum& sum : lag.sums) step_.update_from_sum(own, lag, sum.slot, *arena);
               }};
  }

  ModelCore<D, P>& model_;
  TrainingStep<D, P> step_;
  Programs<StepDetails> programs_;
  std::optional<MemoryStrategy> placed_;  // the strategy that decided which moments are offloaded now
  std::int64_t lagging_program_ = 0;      // the one that last left updates for its next step
  bool in_foreign_graph_ = false;         // the application has captured a step into a graph of its own
};

template <Device D, PrecisionPolicy P>
TrainerCore<D, P>::TrainerCore(ModelCore<D, P>& model, Optimizer<D, P>& optimizer, const TrainerOptions& options,
                               MegakernelCall<D, P> megakernel, std::uint64_t seed)
    : model_(model), step_{model, optimizer, options, std::move(megakernel), seed}, programs_(options.capture) {
  options.check();
  const ExchangeOptions& exchange = options.exchange;
  require(!exchange.narrow || ElementTraits<typename P::Compute>::is_narrow,
          "gradients can be reduced in bf16 only for a model that computes in bf16");
  require(options.sums != SumPrecision::bf16 || ElementTraits<typename P::Compute>::is_narrow,
          "gradients can be summed in bf16 only for a model that computes in bf16");
  if (options.ranks == nullptr || model.device().plans_only()) return;
  const std::array<std::uint64_t, 7> own{seed,
                                         static_cast<std::uint64_t>(model.parameter_count()),
                                         std::bit_cast<std::uint64_t>(options.clip),
                                         options.backward_passes == 2 ? 2U : 1U,
                                         exchange.shard_sums ? 1U : 0U,
                                         exchange.narrow ? 1U : 0U,
                                         static_cast<std::uint64_t>(exchange.bucket_size)};
  require(agree(*options.ranks, own),
          "the ranks differ in their model's size or seed, in clip, in backward_passes or in exchange");
}

template <Device D, PrecisionPolicy P>
TrainerCore<D, P>::~TrainerCore() {
  if (model_.weights().lagging().trainer != this) return;
  try {
    model_.weights().settle();
  } catch (const Error&) {  // the device has failed, which its next call reports
    model_.weights().lagging() = {};
  }
}

template <Device D, PrecisionPolicy P>
void TrainerCore<D, P>::rules_changed(bool replan) {
  if (replan) programs_.clear();
  auto ops = model_.operations();
  step_.optimizer.send_rules(ops);
}

template <Device D, PrecisionPolicy P>
void TrainerCore<D, P>::step(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers) {
  require(options().ranks == nullptr || objective.identity() == 0, "a trainer with ranks cannot update from Gradients");
  wait_for_ranks();
  if (const Index own = buffers.options.micro_batches; step_.sums_shards()) {
    require(agree(*options().ranks, own), "with shard_sums, all ranks need the same micro_batches, but they differ");
  }
  StepProgram& program = prepare(objective, buffers);
  take_step(program, objective, buffers, uses_nccl() ? nullptr : &recording(program));
}

template <Device D, PrecisionPolicy P>
auto TrainerCore<D, P>::plan(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers) -> StepProgram& {
  // What is frozen is part of the key, so that steps that freeze in turn each keep their plan and graph.
  std::vector<Index> key{objective.identity()};
  for (int slot = 0; slot < model_.weights().size(); ++slot) key.push_back(model_.weights()[slot].frozen);
  for (const Index part : shape_key(buffers)) key.push_back(part);
  return programs_.find(std::move(key), model_.revision(), [&](StepProgram& program) {
    StepPlanner<D, P>(step_, program).plan(objective, buffers, placed_);
  });
}

template <Device D, PrecisionPolicy P>
auto TrainerCore<D, P>::prepare(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers) -> StepProgram& {
  StepProgram& program = plan(objective, buffers);
  const Offloaded& offloaded = program.details.strategy.offloaded;
  const std::size_t working_bytes = program.plan.working_bytes;
  if (placed_ && optimizer().allocated(offloaded) && model_.has_room(working_bytes)) return program;
  require(!model_.device().capturing(), "call prepare with this batch shape before capturing a step");
  model_.device().memory().require_room("a training step", step_.held_with(working_bytes, offloaded));
  if (offloaded != optimizer().moments().offloaded()) {
    require(!in_foreign_graph_, "this batch fits only if the moments move, but the application's graph has their ",
            "addresses: prepare the largest shape before capturing");
    programs_.keep_only_latest();
    model_.await_paging();
  } else if (placed_ && !optimizer().complete()) {
    programs_.keep_only_latest();  // the others were planned with fewer moments
  }
  make_way(offloaded);
  model_.reserve(working_bytes);
  auto ops = model_.operations();
  step_.optimizer.allocate(model_.device(), ops, offloaded);
  placed_ = program.details.strategy;
  return program;
}

template <Device D, PrecisionPolicy P>
void TrainerCore<D, P>::warm_up(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers) {
  StepProgram& program = prepare(objective, buffers);
  require(!model_.device().capturing(), "warm_up cannot run inside a graph capture");
  if (uses_nccl() || program.plan.host_work() != nullptr) return;
  model_.capture(program.plan, buffers, compute(program, objective), recording(program));
}

template <Device D, PrecisionPolicy P>
Timeline TrainerCore<D, P>::trace(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers) {
  const StepProgram& program = prepare(objective, buffers);
  Timeline timeline{program.plan.parameter_bytes, program.plan.optimizer_bytes, 0, {}};
  typename D::Clock clock(model_.device());
  const auto arena = model_.reserve(program.plan.working_bytes);
  const auto watch = arena->observe([&](std::size_t live) {
    clock.mark();
    timeline.events.push_back({0, live});
  });
  take_step(program, objective, buffers, nullptr);
  for (std::size_t i = 0; i < timeline.events.size(); ++i) timeline.events[i].ms = clock.ms(i);
  timeline.high_water = arena->high_water() + program.details.lag.bytes;
  model_.raise_fault();
  return timeline;
}

template <Device D, PrecisionPolicy P>
Progress TrainerCore<D, P>::progress() const {
  Progress copy{};
  wait_for_ranks();
  if (optimizer().progress() != nullptr) model_.device().copy_bytes(&copy, optimizer().progress(), sizeof copy);
  model_.raise_fault();
  return copy;
}

template <Device D, PrecisionPolicy P>
void TrainerCore<D, P>::allocate_moments() {
  Offloaded offloaded = optimizer().moments().offloaded();
  if (!D::uses_host_memory && step_.held_with(0, offloaded) > model_.device().memory().capacity()) {
    for (int slot = 0; slot < model_.weights().size(); ++slot) {
      if (step_.may_offload(slot)) offloaded.insert(slot);
    }
  }
  make_way(offloaded);
  auto ops = model_.operations();
  step_.optimizer.allocate(model_.device(), ops, offloaded);
}

template <Device D, PrecisionPolicy P>
void TrainerCore<D, P>::restore(const StepReport& report, const std::vector<std::int64_t>& updates, std::uint64_t seed,
                                const std::map<int, std::size_t>& moments) {
  model_.weights().settle();
  programs_.clear();
  const auto before = step_.optimizer.keep_moments(moments);
  try {
    allocate_moments();
  } catch (const Error&) {
    step_.optimizer.keep_moments(before);
    throw;
  }
  auto ops = model_.operations();
  step_.optimizer.clear_moments(model_.device(), ops);
  step_.optimizer.set_report(ops, report);
  step_.optimizer.set_updates(model_.device(), updates);
  step_.seed = seed;
}

}  // namespace laminate::detail
