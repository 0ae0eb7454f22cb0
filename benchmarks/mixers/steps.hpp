#pragma once
/// One mixer by itself: x, y and their gradients in bf16, and its parameters and their gradients in fp32.

#include "../common/harness.hpp"
#include "case.hpp"
#include "delta.hpp"

namespace laminate::bench {

/// Source: the squared differences of two tensors, of which the first may be empty.
template <Floating T>
struct SquaredDifference {
  using Element = float;
  View<const T> own;
  View<const float> exact;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto a = own ? load(own, at) : Pack<float, W>{};
    const auto b = load(exact, at);
    return lanes<W>([&](int i) { return (a[i] - b[i]) * (a[i] - b[i]); });
  }
};

/// Runs a mixer's passes on tensors where they lie, so that no copy is timed.
template <Layer Mixer, PrecisionName P, Device D>
class MixerPasses {
public:
  using M = Model<Mixer, P, D>;
  using T = typename M::Element;
  using Ctx = typename M::Ctx;

  struct Results {
    Tensor<T> y;
    TraceOf<Mixer, Ctx, Tensor<T>> trace;
    Tensor<T> dx;
    std::vector<Tensor<float>> gradients;
  };

  MixerPasses(D& device, const Mixer& mixer, const MixerCase& task, Tensor<T> x, Tensor<T> dy)
      : model_(device, mixer, {.seed = task.seed}), length_(task.shape.length), x_(std::move(x)), dy_(std::move(dy)) {}

  Plan plan(Pass pass) {
    Run dry_run(model_.device(), std::make_shared<detail::Arena>(), detail::engine_of(model_).weights(), nullptr);
    prepare(dry_run, pass);
    run(dry_run.context(), pass);
    results_ = {};
    return {
        .working_bytes = dry_run.ops().arena().high_water(), .weights = {}, .launches = dry_run.ops().log().launches()};
  }

  void allocate(std::size_t working_bytes) {
    auto& engine = detail::engine_of(model_);
    run_ = std::make_unique<Run>(model_.device(), engine.reserve(working_bytes), engine.weights(), nullptr);
  }

  void select(Pass pass) {
    prepare(*run_, pass_ = pass);
    replay_.outdate();
  }

  void run() {
    run_->ops().graphs().run(replay_, [&] { run(run_->context(), pass_); });
  }

  const M& model() const { return model_; }
  const Results& results() const { return results_; }

private:
  using Run = detail::Driver<D, typename M::Policy>;

  void prepare(Run& driver, Pass pass) {
    results_ = {};
    driver.begin(Ctx::Mode::train, {.length = length_, .positions = {}, .starts = {}}, {});
    driver.router().open([this](int /*slot*/, const auto& gradient) { results_.gradients.push_back(gradient.dense); });
    if (pass == Pass::backward) run(driver.context(), Pass::forward);
  }

  void run(Ctx& ctx, Pass pass) {
    results_.dx = {};
    results_.gradients.clear();
    if (pass != Pass::backward) {
      results_ = {};
      auto [y, trace] = ctx.forward(model_.net(), x_);
      results_ = {std::move(y), std::move(trace), {}, {}};
    }
    if (pass == Pass::forward) return;
    results_.dx = ctx.backward(model_.net(), pass == Pass::both ? std::move(results_.trace) : results_.trace, dy_);
  }

  M model_;
  Index length_;
  Tensor<T> x_;
  Tensor<T> dy_;
  std::unique_ptr<Run> run_;
  Pass pass_ = Pass::both;
  Results results_;
  detail::Recording replay_;
};

template <Layer Mixer, Device D>
class CheckedMixer : public MixerRun {
public:
  /// `plain` are the options of the run in fp32 that the results are held against.
  CheckedMixer(const Mixer& mixer, const MixerCase& task, Pass largest, const typename D::Options& options,
               const typename D::Options& plain)
      : bench_(options),
        x_(random_tensor<bf16>(bench_.device, task.shape.batch * task.shape.length, mixer.in(), task.seed)),
        dy_(largest == Pass::forward ? x_ : random_tensor<bf16>(bench_.device, x_.rows(), mixer.out(), task.seed + 1)),
        passes_(bench_.device, mixer, task, x_, dy_) {
    const Plan plan = passes_.plan(largest);
    facts_.parameters = passes_.model().parameter_count();
    facts_.baseline_bytes = bench_.device.memory().held_bytes();
    facts_.baseline_reserved_bytes = bench_.reserved_bytes();
    for (const Launch& launch : plan.launches) {
      if (launch.name.find(" scan") != std::string::npos)
        (facts_.forward_scan.empty() ? facts_.forward_scan : facts_.backward_scan) = launch.name;
    }
    passes_.allocate(plan.working_bytes);
    // Twice, since a replay must not depend on what the last one left in scratch.
    passes_.select(largest);
    passes_.run();
    passes_.run();
    bench_.device.synchronize();
    facts_.peak_bytes = bench_.device.memory().peak_bytes();
    facts_.reserved_bytes = bench_.reserved_bytes();
    // In fp32, the delta rule takes far too long over a long sequence.
    if (task.mixer != "delta" || task.shape.length <= 8192) check(mixer, task, largest, plain);
  }

  void select(Pass pass) override { passes_.select(pass); }

  void run_and_wait() override {
    passes_.run();
    bench_.device.synchronize();
  }

  void measure(benchmark::State& state) override {
    bench::measure(state, bench_, [&] { passes_.run(); });
  }

  const MixerFacts& facts() const override { return facts_; }

private:
  void check(const Mixer& mixer, const MixerCase& task, Pass pass, const typename D::Options& plain) const {
    D device(plain);
    const std::size_t bytes = tensor_bytes<double>(1, std::max(x_.rows(), x_.cols() * 16));
    typename D::Operations ops(
        device, std::make_shared<detail::Arena>(device.memory().allocate("the check", 2 * bytes), 2 * bytes));
    const auto widened = [&](const Tensor<bf16>& narrow) {
      auto wide = data_tensor<float>(device, narrow.rows(), narrow.cols());
      ops.map("widen", narrow.rows(), narrow.cols(), Read<bf16>{narrow}, Store(wide.view()));
      return wide;
    };
    MixerPasses<Mixer, float, D> exact(device, mixer, task, widened(x_), widened(dy_));
    exact.allocate(exact.plan(pass).working_bytes);
    exact.select(pass);
    exact.run();

    const auto total = data_tensor<double>(device, 1, 1);
    const auto distance = [&]<Floating T>(const Tensor<T>& own, const Tensor<float>& other) {
      double squares = 0;
      device.copy_bytes(total.view().data, &squares, sizeof squares);
      ops.sum("distance", other.rows(), other.cols(), SquaredDifference<T>{own, other}, total.view().data);
      device.copy_bytes(&squares, total.view().data, sizeof squares);
      return std::sqrt(squares);
    };
    const auto compare = [&]<Floating T>(const std::string& what, const Tensor<T>& own, const Tensor<float>& other) {
      const double error = distance(own, other);
      const double norm = distance(Tensor<T>{}, other);
      require(error == 0 || error < 0.05 * norm, "the mixer is wrong: ", what, " is ", error,
              " from fp32's, whose norm is ", norm);
    };
    compare("y", passes_.results().y, exact.results().y);
    if (pass == Pass::forward) return;
    compare("dx", passes_.results().dx, exact.results().dx);
    for (std::size_t i = 0; i < exact.results().gradients.size(); ++i) {
      // A lone value is a sum that may all but cancel, which leaves nothing to measure an error against.
      if (exact.results().gradients[i].cols() > 1)
        compare(message("gradient ", i), passes_.results().gradients[i], exact.results().gradients[i]);
    }
  }

  Bench<D> bench_;
  Tensor<bf16> x_;
  Tensor<bf16> dy_;
  MixerPasses<Mixer, Mixed, D> passes_;
  MixerFacts facts_{};
};

template <Device D>
std::unique_ptr<MixerRun> open_mixer(const MixerCase& task, Pass largest, const typename D::Options& options,
                                     const typename D::Options& plain) {
  const auto open = [&]<Layer Mixer>(const Mixer& mixer) -> std::unique_ptr<MixerRun> {
    return std::make_unique<CheckedMixer<Mixer, D>>(mixer, task, largest, options, plain);
  };
  const auto size = static_cast<int>(task.shape.width);
  if (task.mixer == "delta") return open(DeltaRuleAlone({task.shape.key_heads, task.shape.value_heads, size, size}));
  if (task.mixer == "rglru") return open(RgLru<>({.width = task.shape.width}));
  return open(Samu<>({.width = task.shape.width, .phase_amplitude = 0.7, .radial_amplitude = 0.5}));
}

}  // namespace laminate::bench
