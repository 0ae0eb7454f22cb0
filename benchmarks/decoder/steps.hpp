#pragma once
/// The steps that the decoder benchmark times, each with its check, on either device.

#include <laminate/models/any_decoder.hpp>
#include <laminate/models/hf/peft_folder.hpp>
#include <laminate/models/hf/pretrained.hpp>
#include <laminate/optim/muon.hpp>

#include "../common/harness.hpp"
#include "case.hpp"

namespace laminate::bench {

/// A decoder, and one batch of random tokens and labels.
template <PrecisionName T, Device D>
struct DecoderFixture {
  using Net = AnyDecoder<ContextOf<D, T>>;
  using M = Model<Net, T, D>;

  DecoderFixture(D& device, const DecoderCase& task)
      : model(device, net(task), {},
              task.work == Work::qlora ? std::optional(Nf4Weights(block_projections())) : std::nullopt),
        tokens(random_tensor<Token>(device, task.rows(), task.length, 1, task.model.config.shape.vocabulary)),
        labels(random_tensor<Token>(device, task.rows(), task.length, 2, task.model.config.shape.vocabulary)) {
    if constexpr (Fp8Policy<T>) {
      if (!in_fp8(task.work)) model.use_bf16("*");
    }
    if (adapts(task.work))
      model.adapt(block_projections(), {.rank = 16, .dropout = task.work == Work::lora_dropout ? 0.05 : 0});
  }

  static Net net(const DecoderCase& task) {
    DecoderConfig config = task.model.config;
    config.recomputed_layers = task.work == Work::ckpt ? config.shape.layers : 0;
    return Net(config);
  }

  /// Throws unless a step's loss is that of plain evaluation, up to rounding.
  void check_loss(double loss, double evaluated) const {
    require(std::abs(loss - evaluated) <= (ElementTraits<typename M::Element>::is_narrow ? 5e-3 : 1e-5) * evaluated,
            "the step is wrong: its loss is ", loss, ", but evaluation gives ", evaluated);
  }

  double evaluate(const BatchOptions& options = {}) {
    return model.evaluate(CrossEntropy{}, tokens.view(), labels.view(), options).loss;
  }

  M model;
  Tensor<Token> tokens;
  Tensor<Token> labels;
};

/// The work that trains.
template <PrecisionName T, Device D, UpdateRule Rule>
class TrainingStep : public DecoderFixture<T, D> {
public:
  TrainingStep(D& device, const DecoderCase& task)
      : DecoderFixture<T, D>(device, task),
        trainer_(this->model, CrossEntropy{}, AdamW{.lr = adapts(task.work) ? 1e-4 : 1e-5}, options_for(task.work)),
        options_{.micro_batches = task.micro_batches} {
    if constexpr (std::same_as<Rule, AdamW> && !D::uses_host_memory) {
      if (task.work == Work::muon)
        trainer_.add_group(detail::all_projections, Muon{.lr = 1e-5, .match_rms_adamw = true});
    }
  }

  Plan plan() { return trainer_.plan(this->tokens.view(), this->labels.view(), options_); }

  /// What running adds to the weights and the data.
  std::size_t further_bytes() { return plan().optimizer_bytes + plan().working_bytes; }

  void run() { trainer_.step(this->tokens.view(), this->labels.view(), options_); }

  void finish() { trainer_.finish(); }

  /// The loss on one batch must soon fall. Returns the first.
  double check() {
    trainer_.prepare(this->tokens.view(), this->labels.view(), options_);
    const double first = this->evaluate(options_);
    this->check_loss(updated().loss, first);
    double last = 0;
    for (int step = 0; step < 3; ++step) {
      last = updated().loss;
      if (last < first - 1e-4) return first;
    }
    throw Error(message("the step is wrong: three updates took the loss on one batch from ", first, " to ", last));
  }

private:
  /// Only the cases that say so may trade time for memory.
  static TrainerOptions options_for(Work work) {
    const double clip = clips(work) ? 1 : 0;
    if (offloads(work)) return {.clip = clip};
    if (work == Work::qlora) return {.offload = 0};
    return {.clip = clip, .backward_passes = 1, .recompute = 0, .offload = 0, .lag = Lag::automatic};
  }

  StepReport updated() {
    run();
    const StepReport report = trainer_.report();
    require(report.outcome == Outcome::updated && (trainer_.options().clip == 0 || report.grad_norm > 0),
            "the step is wrong: it made no update, with a loss of ", report.loss, " and a norm of ", report.grad_norm);
    return report;
  }

  Trainer<typename DecoderFixture<T, D>::M, CrossEntropy, Rule> trainer_;
  BatchOptions options_;
};

/// Epilogue: x += distance × values. It rounds stochastically, or bf16 would lose so small a move.
template <Floating T>
struct MoveAlong : EpilogueBase<T> {
  View<T> x;
  RealOf<T> distance;

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& values, Nothing /*fetched*/) const {
    const auto before = load(x, at);
    const auto after = lanes<W>([&](int i) { return before[i] + distance * values[i]; });
    const detail::RoundingNoise noise(1, at.row);
    store_stored(x, at, detail::narrow_stochastically<T>(after, [&](int lane) { return noise(at.col + lane); }));
  }
};

/// A decoder's loss as a function of its embeddings, so that backward has an input gradient to reach.
template <AnyModel M>
class FromEmbeddings final : public detail::Objective<typename M::Ctx> {
public:
  using Ctx = typename M::Ctx;
  using T = typename M::Element;

  explicit FromEmbeddings(const M& model)
      : net_(model.net()), body_(after_embedding(net_)), rest_(body_, loss_, model.options().prediction_budget) {}

  void count_targets(Ctx& ctx, const detail::BatchOf<Ctx>& batch) const override { rest_.count_targets(ctx, batch); }

  detail::Tensors<Ctx> forward_backward(Ctx& ctx, detail::BatchOf<Ctx>& part) const override {
    Tensor<T> x = ctx.forward(net_.template layer<0>(), detail::take<Tensor<Token>>(part.inputs)).output;
    if (direction) ctx.map("move", x.rows(), x.cols(), Read<T>{direction}, MoveAlong<T>{{}, x.view(), distance});
    x.track(true);
    part.inputs.front().values = std::move(x);
    return rest_.forward_backward(ctx, part);
  }

  /// If there is a direction, the embeddings are first moved along it.
  Tensor<T> direction;
  RealOf<T> distance = 0;

private:
  using Net = typename M::NetType;

  static auto after_embedding(const Net& net) {
    static_assert(Net::size == 5,
                  "a decoder is expected to be an embedding, what follows it, blocks, a norm and a head");
    return Stack(net.template layer<1>(), net.template layer<2>(), net.template layer<3>(), net.template layer<4>());
  }

  using Body = decltype(after_embedding(std::declval<const Net&>()));

  const Net& net_;
  Body body_;
  CrossEntropy loss_;
  detail::TypedObjective<Ctx, Body, CrossEntropy, Tensor<T>> rest_;
};

/// Work::forward, Work::frozen and Work::ckpt, replayed as a Trainer's step is.
template <PrecisionName T, Device D>
class FrozenStep : public DecoderFixture<T, D> {
public:
  FrozenStep(D& device, const DecoderCase& task)
      : DecoderFixture<T, D>(device, task),
        objective_(this->model),
        buffers_(detail::batch_buffers<Ctx, Token>(this->tokens.view(), this->labels.view(), {})),
        mode_(task.work == Work::forward ? Mode::infer : Mode::train) {
    this->model.freeze("*");
    plan_ = engine().plan(buffers_, [&](Run& run, Staged& batch) { pass(run, batch, mode_, objective_); });
  }

  std::size_t further_bytes() const { return plan_.working_bytes; }

  void run() {
    replay([](Run&) {});
  }

  void finish() {}

  /// The input gradient must predict how the loss changes. Returns the loss.
  double check() {
    engine().reserve(plan_.working_bytes);
    const double loss = this->evaluate();
    if (mode_ == Mode::train) check_gradient();
    // Last, since the graph holds the addresses of an arena that the runs above may replace.
    replay([&](Run& run) { this->check_loss(totals(run).loss, loss); });
    return loss;
  }

  /// What the gradient check measured, as a multiple of what it expected; 0 if there was none.
  double slope() const { return slope_; }

private:
  using M = typename DecoderFixture<T, D>::M;
  using Ctx = typename M::Ctx;
  using Run = detail::Driver<D, typename M::Policy>;
  using Mode = typename Ctx::Mode;
  using Staged = detail::BatchOf<Ctx>;

  auto& engine() { return detail::engine_of(this->model); }

  detail::Tensors<Ctx> pass(Run& run, const Staged& batch, Mode mode, const FromEmbeddings<M>& objective) {
    engine().count_targets(run, objective, batch);
    return engine().forward_backward(run, mode, objective, batch);
  }

  void replay(detail::FunctionRef<void(Run&)> then) {
    engine().run(
        plan_, buffers_, [&](Run& run, Staged& batch) { pass(run, batch, mode_, objective_); }, &recording_, then);
  }

  detail::Totals totals(Run& run) const {
    detail::Totals copy{};
    if (!run.ops().dry_run()) this->model.device().copy_bytes(&copy, run.totals(), sizeof copy);
    return copy;
  }

  /// Moves the embeddings each way along their gradient, as far as should change the loss by `change`.
  /// Returns the central difference as a multiple of that.
  double slope_ratio(double change) {
    double ratio = 0;
    engine().run_once(buffers_, [&](Run& run, Staged& batch) {
      const bool dry_run = run.ops().dry_run();
      FromEmbeddings<M> moved(this->model);
      const auto dx = moved.direction = pass(run, batch, Mode::train, objective_).front();
      run.ops().sum("squared norm", dx.rows(), dx.cols(), detail::Squares<Read<typename M::Element>>{{dx}},
                    &run.totals()->squared_norm);
      const double squared_norm = totals(run).squared_norm;
      require(dry_run || (squared_norm > 0 && std::isfinite(squared_norm)),
              "the step is wrong: the input gradient's squared norm is ", squared_norm);
      const auto loss_at = [&](double offset) {
        moved.distance = static_cast<typename M::Real>(dry_run ? 0 : offset / squared_norm);
        pass(run, batch, Mode::infer, moved);
        return totals(run).loss;
      };
      const double above = loss_at(change);
      ratio = (above - loss_at(-change)) / (2 * change);
    });
    return ratio;
  }

  /// A long move stands clear of rounding, and a short one of curvature, which pretrained weights have more of.
  void check_gradient() {
    std::string ratios;
    for (const double change : {0.05, 0.01, 0.002}) {
      slope_ = slope_ratio(change);
      if (std::abs(slope_ - 1) < (ElementTraits<typename M::Element>::is_narrow ? 0.05 : 0.01)) return;
      ratios += message(' ', slope_);
    }
    throw Error("the step is wrong: the loss changed by these multiples of what the input gradient predicts:" + ratios);
  }

  FromEmbeddings<M> objective_;
  detail::BatchBuffers<Ctx> buffers_;
  Mode mode_;
  Plan plan_;
  detail::Recording recording_;
  double slope_ = 0;
};

template <class S>
concept DecoderStep = requires(S& step) {
  { step.further_bytes() } -> std::same_as<std::size_t>;
  { step.check() } -> std::same_as<double>;
  step.run();
  step.finish();
};

/// Plans the case first, so that one that does not fit is refused with its whole size before it takes any memory.
template <DecoderStep Step, Device D>
Measurement run_step(benchmark::State& state, const DecoderCase& task, typename D::Options options) {
  if (offloads(task.work)) options.memory_limit = offload_limit;
  if (task.work == Work::qlora) options.memory_limit = qlora_limit;
  const std::size_t needed = [&] {
    auto planning = options;
    planning.plan_only = true;
    D device(planning);
    Step step(device, task);
    return device.memory().held_bytes() + step.further_bytes();
  }();
  if (needed > task.memory_limit) throw OutOfMemory("this case", needed, task.memory_limit);
  options.memory_limit = std::min(options.memory_limit, task.memory_limit);
  Bench<D> bench(options);
  bench.device.memory().require_room("this case", needed);

  Step step(bench.device, task);
  if (!task.model.folder.empty()) load_pretrained(step.model, task.model.folder);
  const double loss = step.check();
  // No model predicts random labels better than a uniform guess does, beyond the luck of a small batch.
  const double chance = std::log(static_cast<double>(task.model.config.shape.vocabulary));
  require(loss > chance - 1, "the step is wrong: its loss on random labels is ", loss, ", and chance gives ", chance);
  const double ms = measure(state, bench, [&] { step.run(); }, task.steps_in_a_row(), [&] { step.finish(); });
  state.counters["first_loss"] = loss;
  if constexpr (requires { step.slope(); }) {
    if (step.slope() != 0) state.counters["slope"] = step.slope();
  }
  if constexpr (requires { step.plan(); }) {
    if (in_fp8(task.work))
      state.counters["fp8_matrices"] = static_cast<double>(std::ranges::count_if(step.plan().fp8, &Fp8Plan::runs));
    if (offloads(task.work) || task.work == Work::qlora) {
      state.counters["host_bytes"] = static_cast<double>(step.plan().host_bytes);
      state.counters["recomputed"] = static_cast<double>(step.plan().recomputed);
      state.counters["card_bytes"] = static_cast<double>(system_bytes(bench.device));
    }
  }
  return {ms, bench.device.memory().peak_bytes()};
}

template <PrecisionName T, Device D>
Measurement run_decoder(benchmark::State& state, const DecoderCase& task, const typename D::Options& options) {
  if constexpr (!D::uses_host_memory) {
    if (in_eight_bits(task.work)) return run_step<TrainingStep<T, D, EightBit<AdamW>>, D>(state, task, options);
  }
  if (trains(task.work)) return run_step<TrainingStep<T, D, AdamW>, D>(state, task, options);
  return run_step<FrozenStep<T, D>, D>(state, task, options);
}

}  // namespace laminate::bench
