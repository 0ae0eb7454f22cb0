#pragma once

#include <laminate/layers/row_local.hpp>
#include <laminate/memory/timeline.hpp>
#include <laminate/train/explain.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/planner.hpp>
#include <laminate/train/programs.hpp>
#include <laminate/train/updater.hpp>

namespace laminate {

struct TrainerOptions {
  Schedule schedule{};
  double clip = 0;  ///< scales all gradients so that their global norm is at most this; 0 for no clipping

  /// `defer` and `materialise` hold every gradient until backward ends, and `apply` none. A gradient that
  /// does not exist in the form asked for takes the nearest: Plan::weights says which.
  SinkMode sink = SinkMode::automatic;

  /// When clipping: 1 holds all gradients for the norm, and 2 runs the batch twice instead, first for the
  /// norm alone. 0 leaves it to the planner, or with `ranks` means 1.
  int backward_passes = 0;

  CaptureOptions capture{};

  /// Whether a small net may run forward, loss and backward as one kernel. docs/capture.md says which do.
  bool whole_stack = true;

  /// Two ways to fit the device's memory limit. What is left empty, the planner chooses.
  std::optional<Index> recompute{};  ///< how many of the blocks with Recompute::if_needed run again in backward
  std::optional<double> offload{};   ///< the share of the matrices' moments that live in pinned host memory

  /// Whether a net with a Loop forms its weights' gradients on a second stream, beside backward.
  bool overlap = true;

  /// For data parallelism. Each rank makes the same calls with its own rows. They must outlive the trainer.
  Ranks* ranks = nullptr;
};

/// Trains a model, which must outlive it. Each batch shape is planned once, and on CUDA captured once.
template <AnyModel M, Loss L, UpdateRule Rule>
class Trainer {
public:
  Trainer(M& model, L loss, const Rule& rule, const TrainerOptions& options = {})
      : model_(model),
        loss_(std::move(loss)),
        options_(options),
        optimizer_(model.engine().weights(), rule, options.ranks),
        seed_(model.options().seed),
        programs_(options.capture) {
    options.schedule.check();
    detail::require_non_negative("clip", options.clip);
    require(options.backward_passes >= 0 && options.backward_passes <= (clips() ? 2 : 1), "backward_passes is ",
            options.backward_passes, ", but can only be 0, 1 or, when clipping, 2");
    require(!clips() || options.sink != SinkMode::apply || options.backward_passes == 2,
            "clipping needs the norm before any update, so SinkMode::apply needs backward_passes = 2");
    require(options.recompute.value_or(0) >= 0, "recompute must not be negative, but is ",
            options.recompute.value_or(0));
    const double offload = options.offload.value_or(0);
    require(offload >= 0 && offload <= 1, "offload must be a share from 0 to 1, but is ", offload);
    if (options.ranks == nullptr || model.device().plans_only()) return;
    for (const auto& other : options.ranks->gather(
             Agreement{seed_, model.parameter_count(), options.clip, options.backward_passes == 2 ? 2 : 1})) {
      require(other.seed == seed_ && other.parameters == model.parameter_count() && other.clip == options.clip &&
                  (other.backward_passes == 2) == (options.backward_passes == 2),
              "the ranks differ in their model's size or seed, in clip or in backward_passes");
    }
  }

  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  M& model() const { return model_; }
  const TrainerOptions& options() const { return options_; }

  /// Gives some weights their own settings, and returns the group's number. The rest are group 0.
  /// A weight belongs to the last group that picks it.
  int add_group(const Selector& selector, const Rule& rule) {
    const int group = optimizer_.add_group(selector.slots(model_.weights()), rule);
    programs_.clear();
    send_rules();
    return group;
  }

  const Rule& rule(int group = 0) const { return optimizer_.rule(group); }

  /// Changes a group's settings from the next step on. No graph is captured again for it.
  void set_rule(const Rule& rule, int group = 0) {
    if (optimizer_.set_rule(group, rule)) programs_.clear();
    send_rules();
  }

  /// One update. On CUDA it returns once the work is queued, and host buffers may be reused at once.
  /// It waits only to fill a final_state in host memory.
  template <Matrices Input, Targets Target = Nothing>
  void step(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    wait_for_ranks();
    Program& program = prepared(input, target, options);
    engine().check_capture(program.plan);
    const auto ctx = engine().context(program.plan.working_bytes);
    const auto batch = stage(*ctx, input, target, options);
    in_foreign_graph_ = in_foreign_graph_ || model_.device().capturing();
    if (uses_nccl()) {
      ctx->keep_scalars(program.plan.host_scalars);
      run(*ctx, batch, program);
    } else {
      programs_.run(*ctx, program, [&] { run(*ctx, batch, program); });
    }
    detail::deliver_state(*ctx, batch.carried, options);
    engine().raise_fault();
  }

  /// The memory and the launches of a step on batches of this shape. It allocates nothing, and does not look
  /// at the buffers' contents, so their pointers may be null.
  template <Matrices Input, Targets Target = Nothing>
  Plan plan(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    return planned(input, target, options).plan;
  }

  /// The same step as graphs, breaks and kernels.
  template <Matrices Input, Targets Target = Nothing>
  Explanation explain(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    const Program& program = planned(input, target, options);
    return {program.plan, program.details.first_launch, counts()};
  }

  const CaptureCounts& counts() const { return programs_.counts(); }

  /// Allocates all that such a step needs, without training. Do this before capturing `step` in a graph of
  /// your own. Throws OutOfMemory, having allocated nothing, if the step does not fit.
  template <Matrices Input, Targets Target = Nothing>
  void prepare(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    prepared(input, target, options);
  }

  /// The same, and on CUDA captures the step's graph too, so that the first such step is as quick as later ones. A
  /// step with host work is captured only as it runs. Prepare the largest shape first: more memory outdates all graphs.
  template <Matrices Input, Targets Target = Nothing>
  void warm_up(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    Program& program = prepared(input, target, options);
    require(!model_.device().capturing(), "warm_up cannot run inside a graph capture");
    if (uses_nccl() || std::ranges::count(program.plan.launches, Path::host, &Launch::path) > 0) return;
    const auto ctx = engine().context(program.plan.working_bytes);
    const auto batch = stage(*ctx, input, target, options);
    ctx->record(programs_.cue(*ctx, program), [&] { run(*ctx, batch, program); });
  }

  /// Takes a step, without a graph, and returns its memory over time.
  template <Matrices Input, Targets Target = Nothing>
  Timeline trace(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    const Program& program = prepared(input, target, options);
    Timeline timeline{program.plan.parameter_bytes, program.plan.optimizer_bytes, 0, {}};
    typename Dev::Clock clock(model_.device());
    const auto arena = engine().reserve(program.plan.working_bytes);
    const auto watch = arena->observe([&](std::size_t live) {
      clock.mark();
      timeline.events.push_back({0, live});
    });
    {
      const auto ctx = engine().context(program.plan.working_bytes);
      const auto batch = stage(*ctx, input, target, options);
      run(*ctx, batch, program);
      detail::deliver_state(*ctx, batch.carried, options);
    }
    for (std::size_t i = 0; i < timeline.events.size(); ++i) timeline.events[i].ms = clock.ms(i);
    timeline.high_water = arena->high_water();
    engine().raise_fault();
    return timeline;
  }

  /// About the last step. It waits for the device.
  StepReport report() const {
    StepReport copy;
    wait_for_ranks();
    if (optimizer_.report() != nullptr) model_.device().copy_bytes(&copy, optimizer_.report(), sizeof copy);
    engine().raise_fault();
    return copy;
  }

  float loss() const { return report().loss; }

  /// Where in device memory each step leaves its report, and in it the loss. The addresses never change.
  const StepReport* device_report() const {
    require(optimizer_.report() != nullptr, "there is no report on the device before the first step or prepare");
    return optimizer_.report();
  }

  const float* device_loss() const { return &device_report()->loss; }

  /// Of stochastic rounding: the model's, or that of the checkpoint that was loaded.
  std::uint64_t seed() const { return seed_; }

  /// For the library's own use.
  const detail::Optimizer<Rule, typename M::Policy>& optimizer() const { return optimizer_; }
  const detail::Recording& latest_recording() const { return programs_.latest(); }

  /// For the library's own use: makes the moments ahead of any plan. If the device has no room for them, they wait on
  /// the host.
  void allocate_moments() {
    detail::Offloaded offloaded = optimizer_.moments().offloaded();
    const Ledger& memory = model_.device().memory();
    if (!Dev::uses_host_memory &&
        memory.held_bytes() - optimizer_.held_bytes() + optimizer_.bytes(offloaded) > memory.capacity()) {
      for (int slot = 0; slot < engine().weights().size(); ++slot) {
        if (may_offload(slot)) offloaded.insert(slot);
      }
    }
    auto ops = engine().operations();
    optimizer_.allocate(model_.device(), ops, offloaded);
  }

  /// For the library's own use: takes over a checkpoint's counts and seed, and makes room for its moments.
  void restore(const StepReport& report, std::uint64_t seed, const std::map<int, std::size_t>& moments) {
    auto ops = engine().operations();
    optimizer_.reset(model_.device(), ops, moments);
    allocate_moments();
    optimizer_.set_report(ops, report);
    seed_ = seed;
    programs_.clear();
  }

private:
  using Ctx = typename M::Ctx;
  using Dev = typename M::DeviceType;
  using Real = typename M::Real;
  using Gradient = detail::Gradient<typename M::Element>;

  using Steps = decltype(detail::whole_stack_steps<Ctx, typename M::NetType, L>());
  static constexpr bool can_fuse_stack = detail::AllSupported<Steps>;

  /// What is known about the step for one batch shape, beside its plan.
  struct Details {
    std::vector<detail::Route> routes;
    bool whole_stack = false;
    std::size_t first_launch = 0;
    detail::Economy economy;
  };

  /// What ranks must have in common, or their collectives would not match.
  struct Agreement {
    std::uint64_t seed;
    Index parameters;
    double clip;
    Index backward_passes;
  };
  using Program = typename detail::Programs<Details>::Program;

  auto& engine() const { return model_.engine(); }
  bool clips() const { return options_.clip > 0; }

  bool sink_holds() const { return options_.sink == SinkMode::defer || options_.sink == SinkMode::materialise; }

  /// Whether gradients wait for the end of backward. With ranks, only their shards do.
  bool holds(int backward_passes) const {
    return sink_holds() || (clips() && backward_passes == 1 && options_.ranks == nullptr);
  }

  bool may_offload(int slot) const {
    const auto& own = engine().weights()[slot];
    return !own.parameter.is_vector() && !own.residency;
  }

  /// Such a step has no graph: NCCL needs all ranks to capture together, but each meets new shapes by itself.
  bool uses_nccl() const {
    return !Dev::uses_host_memory && options_.ranks != nullptr && options_.ranks->reaches_gpu();
  }

  void wait_for_ranks() const {
    if (options_.ranks != nullptr && !model_.device().capturing()) options_.ranks->wait();
  }

  void send_rules() {
    auto ops = engine().operations();
    optimizer_.send_rules(ops);
  }

  template <Matrices Input, Targets Target>
  auto stage(Ctx& ctx, const Input& input, const Target& target, const BatchOptions& options) const {
    auto batch = detail::stage_batch<typename L::Target>(ctx, input, target, options);
    if (options_.ranks != nullptr) batch.sequences.share /= options_.ranks->size();
    return batch;
  }

  template <Value X, Scalar Target>
  void sweep(Ctx& ctx, const detail::Batch<X, Target, Real>& batch) const {
    detail::sweep(ctx, Ctx::Mode::train, model_.net(), loss_, batch, model_.options().prediction_budget);
  }

  /// The step itself.
  template <Value X, Scalar Target>
  detail::UpdateOrder run(Ctx& ctx, const detail::Batch<X, Target, Real>& batch, const Program& program) const {
    if constexpr (can_fuse_stack) {
      if (program.details.whole_stack) {
        run_whole_stack(ctx, batch, program);
        return {};
      }
    }
    using Updater = detail::Updater<Dev, typename M::Policy, Rule>;
    const detail::Economy& economy = program.details.economy;
    const int passes = economy.backward_passes;
    const bool aside = options_.overlap && ctx.loops() && options_.ranks == nullptr && economy.offloaded.empty();
    ctx.recompute(economy.recomputed);
    detail::count_targets(ctx, loss_, batch);
    Updater updater(engine(), ctx, optimizer_, economy.stream,
                    [&] { optimizer_.begin(ctx, ctx.totals(), options_.schedule, options_.clip, seed_); });
    for (int pass = 1; pass <= passes; ++pass) {
      if (pass == 2) ctx.each("clear loss", 1, 1, detail::Assign<double>{&ctx.totals()->loss, 0});
      using Aim = typename Updater::Aim;
      ctx.sink().open(updater.consumer(pass < passes            ? Aim::norm
                                       : clips() && passes == 1 ? Aim::both
                                                                : Aim::update),
                      program.details.routes, sink_holds(), aside);
      sweep(ctx, batch);
      ctx.sink().release();
      updater.end_pass(aside);
    }
    if (const auto state = batch.carried.final.view())
      ctx.each("clear spoilt state", state.rows, state.cols, detail::ClearSpoiltState<Real>{state});
    return updater.order();
  }

  template <Value X, Scalar Target>
  void run_whole_stack(Ctx& ctx, const detail::Batch<X, Target, Real>& batch, const Program& program) const {
    std::map<int, Gradient> gradients;
    detail::count_targets(ctx, loss_, batch);
    ctx.sink().open([&](int slot, const Gradient& gradient) { gradients[slot] = gradient; }, program.details.routes);
    ctx.begin_stack(Steps{}, batch.rows);
    sweep(ctx, batch);
    ctx.sink().release();
    ctx.end_stack();
    optimizer_.begin(ctx, ctx.totals(), options_.schedule, options_.clip, seed_);
    optimizer_.update_all(ctx, gradients);
  }

  /// Every block reads all the weights, so they must stay in cache, and a large batch is better served by
  /// large products.
  bool suits_whole_stack(const detail::Census& census, Index rows) const {
    return can_fuse_stack && options_.whole_stack && !clips() && options_.sink == SinkMode::automatic &&
           options_.ranks == nullptr && options_.offload.value_or(0) == 0 && optimizer_.moments().offloaded().empty() &&
           census.all_single() && engine().weights().bytes() <= std::size_t{1} << 20U && rows <= 8192;
  }

  /// Rehearses once to count each weight's uses, and then as the step would really run, until that fits.
  template <Matrices Input, Targets Target>
  void make_plan(Program& program, const Input& input, const Target& target, const BatchOptions& options) const {
    const auto& weights = engine().weights();
    Details& details = program.details;
    detail::Census census(weights.size());
    const Plan first = engine().rehearse([&](Ctx& ctx) {
      ctx.sink().open([&](int slot, const Gradient& gradient) { census.count(slot, gradient, ctx.conditional()); });
      const auto batch = stage(ctx, input, target, options);
      details.first_launch = ctx.launches().size();
      sweep(ctx, batch);
      details.whole_stack = suits_whole_stack(census, batch.rows);
    });
    require(options_.ranks == nullptr || !census.any_conditional(),
            "ranks cannot train weights behind a host's branch, since each might take another side");

    const auto rehearse = [&](detail::Economy economy) {
      details.routes = census.routes(options_.sink, holds(economy.backward_passes));
      details.economy = std::move(economy);
      detail::UpdateOrder order;
      program.plan =
          engine().rehearse([&](Ctx& ctx) { order = run(ctx, stage(ctx, input, target, options), program); });
      std::erase_if(order.visits, [&](const detail::Visit& visit) { return !may_offload(visit.slot); });
      return detail::Trial{program.plan.working_bytes, program.plan.flops, order.flops_before, std::move(order.visits)};
    };
    // A whole stack holds every activation and gradient at once.
    if (details.whole_stack && held_with(rehearse({}).working_bytes, {}) > model_.device().memory().capacity())
      details.whole_stack = false;
    rehearse(economise(first.recomputable, rehearse));
    describe(program);
  }

  detail::Economy economise(Index recomputable, const std::function<detail::Trial(detail::Economy)>& rehearse) const {
    const Index recompute = options_.recompute.value_or(0);
    require(recompute <= recomputable, "recompute is ", recompute, ", but only ", recomputable,
            " blocks leave it to the plan");
    Dev& device = model_.device();
    detail::Planner planner{
        {std::max(options_.backward_passes, 1)},
        recompute,
        options_.recompute.value_or(recomputable),
        Dev::uses_host_memory ? options_.offload.value_or(0) : options_.offload,
        device.flops_per_paged_byte(),
        [&](int passes, Index recomputed) { return rehearse({passes, recomputed}); },
        [&](std::size_t working, const detail::Offloaded& away) { return held_with(working, away); }};
    if (clips() && options_.backward_passes == 0 && options_.ranks == nullptr) planner.backward_passes.push_back(2);
    return planner.plan(device.memory().capacity(), device.headroom(), placed_);
  }

  /// Completes a plan from its details.
  void describe(Program& program) const {
    const auto& weights = engine().weights();
    const detail::Economy& economy = program.details.economy;
    Plan& plan = program.plan;
    plan.backward_passes = economy.backward_passes;
    plan.recomputed = economy.recomputed;
    plan.offload = economy.offload;
    plan.optimizer_bytes = optimizer_.bytes(economy.offloaded);
    plan.host_bytes = optimizer_.bytes({}) - plan.optimizer_bytes;
    for (int slot = 0; slot < weights.size(); ++slot) {
      const detail::Route route = program.details.routes[static_cast<std::size_t>(slot)];
      if (route.uses > 0)
        plan.weights.push_back({weights[slot].name, route.mode, route.uses, economy.offloaded.contains(slot)});
    }
    require(!plan.weights.empty(), "there is nothing to train: no weight that is not frozen gets a gradient");
  }

  std::size_t held_with(std::size_t working_bytes, const detail::Offloaded& offloaded) const {
    return engine().held_with(working_bytes) - optimizer_.held_bytes() + optimizer_.bytes(offloaded);
  }

  template <Matrices Input, Targets Target>
  Program& planned(const Input& input, const Target& target, const BatchOptions& options) {
    return programs_.find(detail::shape_key(input, target, options), engine().revision(),
                          [&](Program& program) { make_plan(program, input, target, options); });
  }

  template <Matrices Input, Targets Target>
  Program& prepared(const Input& input, const Target& target, const BatchOptions& options) {
    Program& program = planned(input, target, options);
    const detail::Offloaded& offloaded = program.details.economy.offloaded;
    if (placed_ && optimizer_.allocated(offloaded) && engine().has_room(program.plan.working_bytes)) return program;
    require(!model_.device().capturing(), "call prepare with this batch shape before capturing a step");
    model_.device().memory().require_room("a training step", held_with(program.plan.working_bytes, offloaded));
    if (offloaded != optimizer_.moments().offloaded()) {
      require(!in_foreign_graph_, "this batch fits only if the moments move, but the application's graph has their ",
              "addresses: prepare the largest shape before capturing");
      programs_.keep_only_latest();
      engine().await_paging();
    }
    optimizer_.make_way(model_.device(), offloaded);
    engine().reserve(program.plan.working_bytes);
    auto ops = engine().operations();
    optimizer_.allocate(model_.device(), ops, offloaded);
    placed_ = program.details.economy;
    return program;
  }

  M& model_;
  L loss_;
  TrainerOptions options_;
  detail::Optimizer<Rule, typename M::Policy> optimizer_;
  std::uint64_t seed_;
  detail::Programs<Details> programs_;
  std::optional<detail::Economy> placed_;  // of the step that last said where the moments live
  bool in_foreign_graph_ = false;
};

}  // namespace laminate
