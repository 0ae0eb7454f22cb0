#pragma once

#include <laminate/train/lag_planner.hpp>
#include <laminate/train/step.hpp>

namespace laminate::detail {

using StepProgram = Programs<StepDetails>::Program;

/// Fills in the program of a training step for one batch shape.
template <Device D, PrecisionPolicy P>
class StepPlanner {
public:
  using Ctx = Context<D, P>;

  StepPlanner(const TrainingStep<D, P>& step, StepProgram& program) : step_(step), program_(program) {}

  /// A first dry run counts each weight's uses. Further dry runs try memory strategies until the step fits. `placed` is
  /// the strategy that decided which moments are offloaded now.
  void plan(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers,
            const std::optional<MemoryStrategy>& placed) const {
    StepDetails& details = program_.details;
    for (int slot = 0; slot < weights().size() && step_.options.ranks != nullptr; ++slot) {
      require(!weights()[slot].learns() || !step_.optimizer.traits(slot).whole_matrices, "Muon needs all of ",
              weights()[slot].name, " at once, but ranks update a shard each");
    }
    UseCounts uses(weights().size());
    const Plan first = step_.engine.plan(buffers, [&](Driver<D, P>& run, BatchOf<Ctx>& batch) {
      program_.first_launch = run.ops().log().launches().size();
      run.router().open([&](int slot, const auto& gradient) {
        uses.count(slot, gradient, run.ops().conditional(), run.router().repeats());
      });
      step_.sums_shards() ? step_.engine.forward_backward(run, Mode::train, objective, batch, 0)
                          : step_.engine.forward_backward(run, Mode::train, objective, batch);
      details.rows = std::max(batch.part_rows(0), run.most_rows());
    });
    require(step_.options.ranks == nullptr || !uses.any_conditional(),
            "ranks cannot train weights behind a host's branch, since each might take another side");

    UpdateOrder order;
    const auto dry_run = [&](MemoryStrategy strategy) {
      details.routes = uses.routes(route_policy(strategy));
      details.strategy = std::move(strategy);
      program_.plan = step_.engine.plan(
          buffers, [&](Driver<D, P>& run, BatchOf<Ctx>& batch) { order = step_.run(run, objective, batch, details); });
      std::erase_if(order.moments, [&](const MomentUse& use) { return !step_.may_offload(use.slot); });
      return Trial{program_.plan.working_bytes, program_.plan.flops, order.flops_before, order.moments};
    };
    std::string why_not = step_.megakernel ? why_not_megakernel(objective, buffers, uses) : "";
    details.megakernel = step_.megakernel && why_not.empty();
    if (details.megakernel &&
        step_.held_with(dry_run({}).working_bytes, {}) > step_.engine.device().memory().capacity()) {
      details.megakernel = false;
      why_not = "the memory has no room for each block's sums of the gradients";
    }
    const Index wanted = step_.options.recompute.value_or(0);
    require(wanted <= first.recomputable || weights().loops() || objective.identity() != 0, "recompute is ", wanted,
            ", but only ", first.recomputable, " blocks leave it to the plan");
    MemoryStrategy chosen = choose_strategy(uses, details.rows, first.recomputable, dry_run, placed);
    const bool was_last_tried = chosen.backward_passes == details.strategy.backward_passes &&
                                chosen.frugal == details.strategy.frugal &&
                                chosen.recomputed == details.strategy.recomputed && chosen.offloaded.empty();
    if (!was_last_tried) dry_run(chosen);
    details.strategy = std::move(chosen);
    if (may_lag(uses)) add_lag(order, [&] { dry_run(details.strategy); });
    describe();
    program_.plan.why_not_megakernel = std::move(why_not);
  }

private:
  const Weights<P>& weights() const { return step_.engine.weights(); }

  /// With ranks, gradients do not wait for the norm: only their shards are kept for clipping.
  RoutePolicy route_policy(const MemoryStrategy& strategy) const {
    const TrainerOptions& options = step_.options;
    const bool waits_for_norm = step_.clips() && strategy.backward_passes == 1 && options.ranks == nullptr;
    return {.asked = options.sink,
            .hold = step_.sink_holds() || waits_for_norm,
            .needs_norm = waits_for_norm,
            .smallest = strategy.frugal || options.ranks != nullptr,
            .least_narrow = least_narrow(),
            .flops_per_byte = step_.engine.device().flops_per_byte(),
            .update_bytes = update_bytes()};
  }

  /// What an update reads and writes for each element, its gradient aside.
  double update_bytes() const {
    return 2 * static_cast<double>(sizeof(typename P::Master) +
                                   step_.optimizer.most_moments() * sizeof(typename P::Moment));
  }

  bool may_lag(const UseCounts& uses) const {
    const Lag asked = step_.options.lag;
    if (asked == Lag::never || (asked == Lag::automatic && D::uses_host_memory)) return false;
    for (int slot = 0; slot < weights().size(); ++slot) {
      // Muon and 8-bit moments are bound by their arithmetic, which a few multiprocessors cannot do in time.
      if (step_.optimizer.moments().coded(slot) || step_.optimizer.traits(slot).whole_matrices) return false;
      if (weights().handle(slot).residency) return false;
    }
    // A lagged update always runs, which that of a weight behind a host's branch must not.
    if (uses.any_conditional() || program_.plan.host_work() != nullptr) return false;
    const StepDetails& details = program_.details;
    return step_.options.ranks == nullptr && !details.megakernel && details.strategy.backward_passes == 1 &&
           details.strategy.offloaded.empty();
  }

  /// Lets updates lag, if their sums fit beside the activations. `dry_run` plans the step again, and renews `order`.
  void add_lag(const UpdateOrder& order, FunctionRef<void()> dry_run) const {
    const Plan without = program_.plan;
    LagPlan& lag = program_.details.lag;
    lag = lag_narrow_sums<typename P::Compute>(order.moments, program_.details.routes, weights());
    if (!lag) return;
    dry_run();
    D& device = step_.engine.device();
    const double moved = static_cast<double>(lag.bytes) * (1 + update_bytes() / sizeof(typename P::Compute));
    lag.multiprocessors = device.multiprocessors_to_move(moved, order.flops_beside);
    lag.base = program_.plan.working_bytes;
    program_.plan.working_bytes += lag.bytes;

    // It saves about half of the update's time. Each percent of the step that it saves may cost five of memory.
    const std::size_t held = step_.held_with(program_.plan.working_bytes, {});
    const double update = moved * device.flops_per_byte();
    const double saved = update / 2 / (update + without.flops);
    const double grown =
        static_cast<double>(held) / static_cast<double>(step_.held_with(without.working_bytes, {})) - 1;
    const bool pays = step_.options.lag == Lag::always || grown < 5 * saved;
    if (pays && held + device.headroom() <= device.memory().capacity()) return;
    lag = {};
    program_.plan = without;
  }

  /// See SumPrecision.
  Index least_narrow() const {
    const TrainerOptions& options = step_.options;
    if (options.sums == SumPrecision::bf16) return 0;
    const bool narrows = options.sums == SumPrecision::automatic && ElementTraits<typename P::Master>::is_narrow &&
                         options.sink == SinkMode::automatic && options.ranks == nullptr;
    return narrows ? Index{1} << 20 : INT64_MAX;
  }

  std::string why_not_megakernel(const Objective<Ctx>& objective, const BatchBuffers<Ctx>& buffers,
                                 const UseCounts& uses) const {
    const TrainerOptions& options = step_.options;
    if (!options.whole_stack) return "whole_stack is off";
    if (objective.identity() != 0) return "the step updates from Gradients";
    std::string of_net;
    step_.engine.plan(
        buffers, [&](Driver<D, P>& run, BatchOf<Ctx>& batch) { of_net = step_.megakernel(run, batch, {}).why_not; });
    if (!of_net.empty()) return of_net;
    if (options.ranks != nullptr) return "the trainer has ranks";
    if (buffers.options.micro_batches > 1) return "the batch has micro-batches";
    if (!uses.all_single()) return "a weight is used twice";
    if (options.sink != SinkMode::automatic || options.backward_passes == 2) return "sink or backward_passes is set";
    if (options.offload.value_or(0) > 0 || !step_.optimizer.moments().offloaded().empty())
      return "moments are offloaded";
    return step_.optimizer.has_plain_rules() ? "" : "a rule is Muon or has 8-bit moments";
  }

  MemoryStrategy choose_strategy(const UseCounts& uses, Index rows, Index recomputable,
                                 FunctionRef<Trial(MemoryStrategy)> dry_run,
                                 const std::optional<MemoryStrategy>& placed) const {
    const TrainerOptions& options = step_.options;
    const Index recompute = std::min(options.recompute.value_or(0), recomputable);  // a loop's next batch may be deeper
    D& device = step_.engine.device();
    std::vector<MemoryStrategy> starts;
    const auto add_starts = [&](int passes) {
      const MemoryStrategy fastest{passes, options.frugal.value_or(false)};
      const MemoryStrategy smallest{passes, options.frugal.value_or(true)};
      starts.push_back(fastest);
      if (uses.routes(route_policy(smallest)) != uses.routes(route_policy(fastest)) ||
          step_.aside(smallest, rows) != step_.aside(fastest, rows))
        starts.push_back(smallest);
    };
    add_starts(std::max(options.backward_passes, 1));
    if (step_.clips() && options.backward_passes == 0 && options.ranks == nullptr) add_starts(2);
    const MemoryPlanner planner{
        std::move(starts),
        recompute,
        options.recompute ? recompute : recomputable,
        D::uses_host_memory ? options.offload.value_or(0) : options.offload,
        device.flops_per_paged_byte(),
        dry_run,
        [&](std::size_t working, const Offloaded& away) { return step_.held_with(working, away); }};
    return planner.plan(device.memory().capacity(), device.headroom(), placed);
  }

  /// Completes the plan from the details.
  void describe() const {
    const MemoryStrategy& strategy = program_.details.strategy;
    Plan& plan = program_.plan;
    plan.backward_passes = strategy.backward_passes;
    plan.frugal = strategy.frugal;
    plan.megakernel = program_.details.megakernel;
    plan.recomputed = strategy.recomputed;
    plan.offload = strategy.offload;
    plan.optimizer_bytes = step_.optimizer.bytes(strategy.offloaded);
    plan.host_bytes = step_.optimizer.bytes({}) - plan.optimizer_bytes;
    for (int slot = 0; slot < weights().size(); ++slot) {
      const Route route = program_.details.routes[static_cast<std::size_t>(slot)];
      if (route.uses > 0)
        plan.weights.push_back({weights()[slot].name, route.mode, route.uses, strategy.offloaded.contains(slot),
                                route.narrow, program_.details.lag.has(slot)});
      if (route.uses == 0 && weights()[slot].learns()) plan.without_gradient.push_back(weights()[slot].name);
    }
    require(!plan.weights.empty(), "there is nothing to train: no weight that is not frozen gets a gradient");
  }

  const TrainingStep<D, P>& step_;
  StepProgram& program_;
};

}  // namespace laminate::detail
