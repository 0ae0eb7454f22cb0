#pragma once

#include <laminate/layers/row_local.hpp>
#include <laminate/memory/timeline.hpp>
#include <laminate/optim/norm.hpp>
#include <laminate/train/explain.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/programs.hpp>

namespace laminate {

struct TrainerOptions {
  Schedule schedule{};
  double clip = 0;  ///< scales all gradients so that their global norm is at most this; 0 for no clipping

  /// `defer` and `materialise` hold every gradient until backward ends, and `apply` none. A gradient that
  /// does not exist in the form asked for takes the nearest: Plan::weights says which.
  SinkMode sink = SinkMode::automatic;

  /// When clipping: 1 holds all gradients for the norm, and 2 runs the batch twice instead, first for the
  /// norm alone. 0 takes the first if it fits.
  int backward_passes = 0;

  CaptureOptions capture{};

  /// Whether a small net may run forward, loss and backward as one kernel. docs/capture.md says which do.
  bool whole_stack = true;
};

/// Trains a model, which must outlive it. Each batch shape is planned once, and on CUDA captured once.
template <AnyModel M, Loss L, UpdateRule Rule>
class Trainer {
public:
  Trainer(M& model, L loss, const Rule& rule, const TrainerOptions& options = {})
      : model_(model),
        loss_(std::move(loss)),
        options_(options),
        optimizer_(model.engine().weights(), rule),
        seed_(model.options().seed),
        programs_(options.capture) {
    options.schedule.check();
    detail::require_non_negative("clip", options.clip);
    require(options.backward_passes >= 0 && options.backward_passes <= (clips() ? 2 : 1), "backward_passes is ",
            options.backward_passes, ", but can only be 0, 1 or, when clipping, 2");
    require(!clips() || options.sink != SinkMode::apply || options.backward_passes == 2,
            "clipping needs the norm before any update, so SinkMode::apply needs backward_passes = 2");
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
    Program& program = prepared(input, target, options);
    engine().check_capture(program.plan);
    const auto ctx = engine().context(program.plan.working_bytes);
    const auto batch = stage(*ctx, input, target, options);
    programs_.run(*ctx, program, [&] { run(*ctx, batch, program); });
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

  /// Takes a step, without a graph, and returns its memory over time.
  template <Matrices Input, Targets Target = Nothing>
  Timeline trace(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    const Program& program = prepared(input, target, options);
    Timeline timeline{program.plan.parameter_bytes, program.plan.optimizer_bytes, 0, {}};
    typename M::DeviceType::Clock clock(model_.device());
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

  /// For the library's own use: takes over a checkpoint's counts and seed, and makes room for its moments.
  void restore(const StepReport& report, std::uint64_t seed, const std::map<int, std::size_t>& moments) {
    auto ops = engine().operations();
    optimizer_.reset(ops, moments);
    optimizer_.allocate(ops, model_.device().memory());
    optimizer_.set_report(ops, report);
    seed_ = seed;
    programs_.clear();
  }

private:
  using Ctx = typename M::Ctx;
  using Real = typename M::Real;
  using Gradient = detail::Gradient<typename M::Element>;

  using Steps = decltype(detail::whole_stack_steps<Ctx, typename M::NetType, L>());
  static constexpr bool can_fuse_stack = detail::AllSupported<Steps>;

  /// What is known about the step for one batch shape, beside its plan.
  struct Details {
    std::vector<detail::Route> routes;
    bool whole_stack = false;
    std::size_t first_launch = 0;
  };
  using Program = typename detail::Programs<Details>::Program;

  auto& engine() const { return model_.engine(); }
  bool clips() const { return options_.clip > 0; }

  bool holds(int backward_passes) const {
    return (clips() && backward_passes == 1) || options_.sink == SinkMode::defer ||
           options_.sink == SinkMode::materialise;
  }

  void send_rules() {
    auto ops = engine().operations();
    optimizer_.send_rules(ops);
  }

  template <Matrices Input, Targets Target>
  static auto stage(Ctx& ctx, const Input& input, const Target& target, const BatchOptions& options) {
    return detail::stage_batch<typename L::Target>(ctx, input, target, options);
  }

  template <Value X, Scalar Target>
  void sweep(Ctx& ctx, const detail::Batch<X, Target, Real>& batch) const {
    detail::sweep(ctx, Ctx::Mode::train, model_.net(), loss_, batch, model_.options().prediction_budget);
  }

  /// The step itself.
  template <Value X, Scalar Target>
  void run(Ctx& ctx, const detail::Batch<X, Target, Real>& batch, const Program& program) const {
    if constexpr (can_fuse_stack) {
      if (program.details.whole_stack) return run_whole_stack(ctx, batch, program);
    }
    const auto measure = [&](int /*slot*/, const Gradient& gradient) {
      detail::add_squared_norm(ctx, gradient, &ctx.totals()->squared_norm);
    };
    bool begun = false;
    const auto update = [&](int slot, const Gradient& gradient) {
      // No gradient is complete before the last micro-batch has been scored, so the loss is whole by now.
      if (!std::exchange(begun, true)) optimizer_.begin(ctx, ctx.totals(), options_.schedule, options_.clip, seed_);
      optimizer_.update(ctx, slot, gradient);
    };
    const int passes = program.plan.backward_passes;
    for (int pass = 1; pass <= passes; ++pass) {
      if (pass == 1) {
        detail::count_targets(ctx, loss_, batch);
      } else {
        ctx.each("clear loss", 1, 1, detail::Assign<double>{&ctx.totals()->loss, 0});
      }
      using Consumer = typename std::remove_reference_t<decltype(ctx.sink())>::Consumer;
      ctx.sink().open(pass < passes ? Consumer(measure) : Consumer(update), program.details.routes, holds(passes));
      sweep(ctx, batch);
      if (clips() && passes == 1) ctx.sink().inspect(measure);
      ctx.sink().release();
    }
    if (const auto state = batch.carried.final.view())
      ctx.each("clear spoilt state", state.rows, state.cols, detail::ClearSpoiltState<Real>{state});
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
           census.all_single() && engine().weights().bytes() <= std::size_t{1} << 20U && rows <= 8192;
  }

  /// Rehearses twice: once to count each weight's uses, and once as the step will really run.
  template <Matrices Input, Targets Target>
  void make_plan(Program& program, const Input& input, const Target& target, const BatchOptions& options) const {
    const auto& weights = engine().weights();
    detail::Census census(weights.size());
    engine().rehearse([&](Ctx& ctx) {
      ctx.sink().open([&](int slot, const Gradient& gradient) { census.count(slot, gradient, ctx.conditional()); });
      const auto batch = stage(ctx, input, target, options);
      program.details.first_launch = ctx.launches().size();
      sweep(ctx, batch);
      program.details.whole_stack = suits_whole_stack(census, batch.rows);
    });
    const auto plan_with = [&](int passes) {
      program.details.routes = census.routes(options_.sink, holds(passes));
      program.plan.backward_passes = passes;
      program.plan = engine().rehearse([&](Ctx& ctx) { run(ctx, stage(ctx, input, target, options), program); });
      program.plan.backward_passes = passes;
    };
    const auto too_large = [&] { return held_with(program.plan) > model_.device().memory().capacity(); };
    plan_with(std::max(options_.backward_passes, 1));
    if (program.details.whole_stack && too_large()) {
      program.details.whole_stack = false;  // it holds every activation and gradient at once
      plan_with(1);
    }
    if (clips() && options_.backward_passes == 0 && too_large()) {
      const std::size_t in_one_pass = program.plan.working_bytes;
      plan_with(2);
      if (program.plan.working_bytes >= in_one_pass) plan_with(1);
    }
    program.plan.optimizer_bytes = optimizer_.bytes();
    for (int slot = 0; slot < weights.size(); ++slot) {
      const detail::Route route = program.details.routes[static_cast<std::size_t>(slot)];
      if (route.uses > 0) program.plan.weights.push_back({weights[slot].name, route.mode, route.uses});
    }
    require(!program.plan.weights.empty(), "there is nothing to train: no weight that is not frozen gets a gradient");
  }

  std::size_t held_with(const Plan& plan) const {
    return engine().held_with(plan.working_bytes) + optimizer_.missing_bytes();
  }

  template <Matrices Input, Targets Target>
  Program& planned(const Input& input, const Target& target, const BatchOptions& options) {
    return programs_.find(detail::shape_key(input, target, options), engine().revision(),
                          [&](Program& program) { make_plan(program, input, target, options); });
  }

  template <Matrices Input, Targets Target>
  Program& prepared(const Input& input, const Target& target, const BatchOptions& options) {
    Program& program = planned(input, target, options);
    if (optimizer_.missing_bytes() == 0 && engine().has_room(program.plan.working_bytes)) return program;
    require(!model_.device().capturing(), "call prepare with this batch shape before capturing a step");
    model_.device().memory().require_room("a training step", held_with(program.plan));
    engine().reserve(program.plan.working_bytes);
    auto ops = engine().operations();
    optimizer_.allocate(ops, model_.device().memory());
    return program;
  }

  M& model_;
  L loss_;
  TrainerOptions options_;
  detail::Optimizer<Rule, typename M::Policy> optimizer_;
  std::uint64_t seed_;
  detail::Programs<Details> programs_;
};

}  // namespace laminate
