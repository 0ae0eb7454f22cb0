/// Updates that lag behind their step must change no bit, whatever happens between two steps.

#include <laminate/io/checkpoint.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"

namespace laminate::test {
namespace {

using LaggingModel = Model<Stack<Linear<>, Linear<>, Linear<>, Linear<>>, bf16, TestDevice>;

struct LaggingRun {
  static constexpr Index width = 70;
  LaggingModel model;
  std::unique_ptr<Trainer<LaggingModel, MeanSquaredError, AdamW>> trainer;
  std::vector<double> seen;
  int steps = 0;
  bool finishes_each_step = false;

  /// On a GPU, a middle weight has more cells than the multiprocessors that are set aside have threads.
  LaggingRun(TestDevice& device, Lag lag, double clip, Index hidden = TestDevice::uses_host_memory ? 50 : 1203)
      : model(device, Stack(linear(width, hidden), linear(hidden, hidden), linear(hidden, 90), linear(90, width))) {
    trainer = std::make_unique<Trainer<LaggingModel, MeanSquaredError, AdamW>>(
        model, MeanSquaredError{}, AdamW{.lr = 1e-3},
        TrainerOptions{.clip = clip, .sink = SinkMode::materialise, .sums = SumPrecision::bf16, .lag = lag});
  }

  void train(int count, Index rows = 60, float first = 0) {
    for (int step = 0; step < count; ++step) {
      auto x = random_matrix(rows, width, ++steps);
      x(0, 0) = first;
      trainer->step(x, random_matrix(rows, width, 0), {.micro_batches = 2});
      if (finishes_each_step) trainer->finish();
      if (first == 0) seen.push_back(trainer->loss());
    }
  }

  Plan plan() const {
    return trainer->plan(random_matrix(60, width, 0), random_matrix(60, width, 0), {.micro_batches = 2});
  }
};

using Lagging = BackEnd;
ON_EVERY_PATH(Lagging);

TEST_P(Lagging, ChangesNoBitWhateverComesBetweenSteps) {
  const ScratchFolder folder;
  const auto history = [&](Lag lag, double clip, bool finishes_each_step = false) {
    LaggingRun run(device(), lag, clip);
    run.finishes_each_step = finishes_each_step;
    const auto between = [&](const std::function<void()>& action) {
      run.train(2);
      action();
    };
    const auto x = random_matrix(500, LaggingRun::width, 0);
    between([&] { run.seen.push_back(run.model.get("1.weight").back()); });
    between([&] { run.seen.push_back(run.model.evaluate(MeanSquaredError{}, x, x).loss); });  // the arena grows
    between([&] { run.train(2, 90); });
    between([&] { run.train(1, 60, NAN); });  // a skipped step
    between([&] { EXPECT_THROW(run.trainer->step(x, random_matrix(3, 3, 0)), Error); });
    between([&] { save_checkpoint(*run.trainer, folder / "saved"); });
    between([&] { load_checkpoint(*run.trainer, folder / "saved"); });
    between([&] { run.model.set("2.weight", std::vector(run.model.get("2.weight").size(), 0.01F)); });
    between([&] { run.trainer->add_group("1.*", AdamW{.lr = 1e-4}); });
    between([&] { run.trainer->set_rule(AdamW{.lr = 2e-3}); });
    between([&] { Trainer(run.model, MeanSquaredError{}, Sgd{}).step(x, x); });
    between([&] { run.model.freeze("2.*"); });
    between([&] { run.trainer.reset(); });
    return std::pair(run.seen, all_weights(run.model));
  };
  for (const double clip : {0.0, 0.1}) {
    const auto lagged = history(Lag::always, clip);
    EXPECT_TRUE(lagged == history(Lag::always, clip, true)) << clip;
    // cuBLASLt may sum in another order when it has fewer multiprocessors.
    EXPECT_LE(relative_error(lagged.second, history(Lag::never, clip).second),
              tuned_path() == Path::portable ? 0.02 : 0);
  }
}

TEST_P(Lagging, IsLeftOutOfAStepWithHostWork) {
  const auto never = [](const HostValues& /*x*/) { return false; };
  auto model =
      make_model<bf16>(device(), Stack(linear(5, 5), HostBranch(never, linear(5, 7), linear(5, 7)), linear(7, 2)));
  const std::string unused = model.weights()[2].name;
  const auto before = model.get(unused);
  Trainer trainer(model, Mean{}, AdamW{}, {.sums = SumPrecision::bf16, .lag = Lag::always});
  const auto x = random_matrix(40, 5, 1);
  EXPECT_FALSE(trainer.plan(x, Nothing{}, {.micro_batches = 2}).lags());
  for (int step = 0; step < 2; ++step) trainer.step(x, Nothing{}, {.micro_batches = 2});
  EXPECT_EQ(model.get(unused), before);
}

/// Passes its input on, but throws in a real run once it has been armed.
struct Tripwire : LayerBase<any_width, any_width> {
  const bool* armed;

  template <class C>
  auto forward(C& ctx, TensorOf<C> x) const {
    require(ctx.dry_run() || !*armed, "tripped");
    return Forward{std::move(x), Nothing{}};
  }

  template <class C>
  TensorOf<C> backward(C& /*ctx*/, Nothing /*saved*/, TensorOf<C> dy) const {
    return dy;
  }
};

TEST_P(Lagging, AppliesAnUpdateOnceThoughTheNextStepThrows) {
  const auto weights = [&](bool trips) {
    bool armed = false;
    auto model =
        make_model<bf16>(device(), Stack(Tripwire{{}, &armed}, linear(70, 1500), linear(1500, 1500), linear(1500, 9)));
    Trainer trainer(model, Mean{}, AdamW{},
                    {.clip = 1, .sink = SinkMode::materialise, .sums = SumPrecision::bf16, .lag = Lag::always});
    const auto x = random_matrix(8, 70, 1);
    trainer.step(x);
    armed = true;
    if (trips) {
      EXPECT_TRUE(throws([&] { trainer.trace(x); }, {"tripped"}));  // a trace has no graph
    }
    return all_weights(model);
  };
  EXPECT_TRUE(weights(true) == weights(false));
}

TEST_P(Lagging, IsPlannedExactlyAndOnlyWhereItFits) {
  TestDevice& own = device();
  LaggingRun run(own, Lag::always, 1);
  const Plan plan = run.plan();
  run.train(3);
  EXPECT_EQ(own.memory().peak_bytes(), plan.peak_bytes());
  EXPECT_GE(std::ranges::count(plan.weights, true, &WeightPlan::lags), 3);
  const auto first = [&](std::string_view name) { return std::ranges::find(plan.launches, name, &Launch::name); };
  EXPECT_LT(first("update"), first("linear + bias"));

  auto settings = options();
  settings.memory_limit = plan.peak_bytes() - 1;
  EXPECT_EQ(std::ranges::count(LaggingRun(device(settings), Lag::always, 1).plan().weights, true, &WeightPlan::lags),
            0);
}

}  // namespace
}  // namespace laminate::test
