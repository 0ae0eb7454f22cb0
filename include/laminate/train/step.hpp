#pragma once

#include <laminate/train/megakernel_pass.hpp>
#include <laminate/train/memory_planner.hpp>
#include <laminate/train/trainer_options.hpp>
#include <laminate/train/updater.hpp>

namespace laminate::detail {

/// What is known about the step for one batch shape, beside its plan.
struct StepDetails {
  std::vector<Route> routes;
  bool megakernel = false;
  MemoryStrategy strategy;
  LagPlan lag;
  Index rows = 0;  ///< the most that a layer has in a micro-batch; an image has one for each pixel
};

/// For `each`: zeroes what is not finite. Otherwise one bad batch would spoil a carried state for good, and every later
/// step would be skipped.
template <std::floating_point R>
struct ClearSpoiltState {
  View<R> state;

  LAMINATE_HD void operator()(Index row, Index col) const {
    if (!math::is_finite(state(row, col))) state(row, col) = 0;
  }
};

/// For `each` over one element: ahead of a second pass over the batch.
struct ClearLosses {
  Totals* totals;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    totals->loss = 0;
    for (double& loss : totals->term_losses) loss = 0;
  }
};

/// What a training step computes, in a dry run or for real.
template <Device D, PrecisionPolicy P>
struct TrainingStep {
  using Ctx = Context<D, P>;
  using Run = Driver<D, P>;
  using Gradient = detail::Gradient<typename P::Compute>;

  StepEngine<D, P>& engine;
  Optimizer<D, P>& optimizer;
  TrainerOptions options;
  MegakernelCall<D, P> megakernel;
  std::uint64_t seed;  ///< of stochastic rounding, and of the layers' random keys

  bool clips() const { return options.clip > 0; }

  /// Whether the options ask for every gradient to be held until backward ends.
  bool sink_holds() const { return options.sink == SinkMode::defer || options.sink == SinkMode::materialise; }

  /// Whether each micro-batch's gradients are routed and sent to the other ranks on their own.
  bool sums_shards() const { return options.ranks != nullptr && options.exchange.shard_sums; }

  bool may_offload(int slot) const {
    return !engine.weights()[slot].parameter.is_vector() && !engine.weights().handle(slot).residency &&
           !optimizer.traits(slot).whole_matrices;
  }

  /// Total device bytes for a step with this working set and these moments offloaded.
  std::size_t held_with(std::size_t working_bytes, const Offloaded& offloaded) const {
    return engine.held_with(working_bytes) - optimizer.held_bytes() + optimizer.bytes(offloaded);
  }

  UpdateOrder run(Run& run, const Objective<Ctx>& objective, BatchOf<Ctx> batch, const StepDetails& details) const {
    if (details.megakernel) {
      run_megakernel(run, batch, details);
      return {};
    }
    if (options.ranks != nullptr) batch.sequences.share /= options.ranks->size();
    run.seed(stream_of(seed, RandomStream::layers).fork(rank()), optimizer.steps());
    engine.count_targets(run, objective, batch);
    try {
      return run_layers(run, objective, batch, details);
    } catch (...) {
      // Without a graph, the side stream is already at work, and this step's sums must not pass for finished ones.
      run.router().catch_up();
      run.updates().await_all(run.ops());
      if (details.lag) optimizer.end(run.ops());
      throw;
    }
  }

  /// Where the sink works, for micro-batches of this many rows.
  Aside aside(const MemoryStrategy& strategy, Index rows) const {
    if (!options.overlap || options.ranks != nullptr || !strategy.offloaded.empty()) return Aside::no;
    if (engine.weights().loops()) return Aside::far;
    const bool pays = !D::uses_host_memory && rows >= 2048;
    return pays && !strategy.frugal && strategy.recomputed == 0 ? Aside::near : Aside::no;
  }

  /// One of the updates that lag.
  void update_from_sum(typename D::Operations& ops, const LagPlan& lag, int slot, const Arena& arena) const {
    const auto sum = lag.sum_of<typename P::Compute>(slot, engine.weights(), arena);
    optimizer.update(ops, slot, Gradient{.rows = sum.rows(), .cols = sum.cols(), .narrow = sum}, {});
  }

private:
  void start_lagged_updates(Run& run, const LagPlan& lag) const {
    for (const LagPlan::Sum& sum : lag.sums) {
      run.updates().start(run.ops(), sum.slot, lag.multiprocessors, [&] {
        update_from_sum(run.ops(), lag, sum.slot, run.ops().arena());
        if (&sum == &lag.sums.back()) optimizer.end(run.ops());
      });
    }
  }

  int rank() const { return options.ranks != nullptr ? options.ranks->rank() : 0; }

  void begin_update(Run& run, const StepDetails& details) const {
    run.updates().await_all(run.ops());
    optimizer.begin(run.ops(), run.totals(), options.schedule, options.clip, seed, details.routes);
  }

  UpdateOrder run_layers(Run& run, const Objective<Ctx>& objective, const BatchOf<Ctx>& batch,
                         const StepDetails& details) const {
    using Aim = typename Updater<D, P>::Aim;
    const MemoryStrategy& strategy = details.strategy;
    const int passes = strategy.backward_passes;
    const Aside sink_aside = aside(strategy, details.rows);
    const auto place_of_sum = [&](int slot) {
      run.updates().await(run.ops(), slot);
      return details.lag.sum_of<typename P::Compute>(slot, engine.weights(), run.ops().arena());
    };
    start_lagged_updates(run, details.lag);
    run.recompute(strategy.recomputed);
    Updater<D, P> updater(engine, run, optimizer, strategy.paging, details.lag, options,
                          [&] { begin_update(run, details); });
    for (int pass = 1; pass <= passes; ++pass) {
      if (pass == 2) {
        run.ops().each("clear loss", 1, 1, ClearLosses{run.totals()});
        run.keep_statistics();
      }
      Aim aim = Aim::update;
      if (clips() && pass == 1) aim = passes == 1 ? Aim::both : Aim::norm;
      const auto round = [&](Index index, bool last, FunctionRef<void()> backward) {
        run.router().open(updater.begin_round(aim, index == 0, last), details.routes, sink_holds(), sink_aside);
        const bool norms = aim != Aim::update && options.ranks == nullptr;
        run.router().sum_narrowly({stream_of(seed, RandomStream::sums).fork(rank()).fork(index), optimizer.steps()},
                                  norms ? &run.totals()->squared_norm : nullptr, place_of_sum);
        backward();
        run.router().release();
        updater.end_round();
      };
      if (sums_shards()) {
        for_each_micro_batch(run.ops(), batch, [&](Index index, Index /*repeats*/) {
          round(index, index + 1 == batch.micro_batches,
                [&] { engine.forward_backward(run, Mode::train, objective, batch, index); });
        });
      } else {
        round(0, true, [&] { engine.forward_backward(run, Mode::train, objective, batch); });
      }
      updater.end_pass(sink_aside != Aside::no);
    }
    if (const auto state = batch.carried.final.view())
      run.ops().each("clear spoilt state", state.rows, state.cols, ClearSpoiltState<typename P::Real>{state});
    UpdateOrder order = updater.order();
    order.flops_beside = run.updates().flops_beside();
    return order;
  }

  void run_megakernel(Run& run, const BatchOf<Ctx>& batch, const StepDetails& details) const {
    MegakernelSums sums = megakernel(run, batch, {.state = optimizer.state()});
    Tensor<float> squares;
    if constexpr (D::Operations::has_megakernel) {
      if (clips()) squares = run.ops().find_squares(sums);
    }
    optimizer.update_all(run.ops(), sums, options.schedule, options.clip, seed, details.routes);
  }
};

}  // namespace laminate::detail
