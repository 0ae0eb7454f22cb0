/// Groups with different rules, weights that are frozen for a while, and updates from Gradients.

#include <laminate/io/checkpoint.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"
#include "support/networks.hpp"

namespace laminate::test {
namespace {

using Optimizers = BackEnd;
using MuonInBf16 = BackEnd;
ON_THE_DEVICE(Optimizers);
ON_EVERY_PATH(MuonInBf16);

/// The run of `rules` in tests/reference/networks.py.
struct MixedRules {
  using Net = Stack<Linear<>, Attention<>, SwiGlu<>, Linear<>>;

  explicit MixedRules(TestDevice& device, const TrainerOptions& options = {.clip = 0.3})
      : model(device, Net(linear(5, 6), Attention<>({.width = 6, .heads = 2, .rotary = std::nullopt, .causal = false}),
                          SwiGlu<>({.width = 6, .hidden = 10}), linear(6, 3))),
        trainer(model, MeanSquaredError{}, AdamW{.lr = 0.02}, options) {
    networks::load(model, "rules/start");
    trainer.add_group("1.*", Muon{.lr = 0.05, .momentum = 0.8, .nesterov = false, .match_rms_adamw = true});
    trainer.add_group("2.*", Muon{.lr = 0.03});
    trainer.add_group("3.bias", Sgd{.lr = 0.1, .momentum = 0.5});
  }

  void steps(Index first, Index last, Gradients<Model<Net, float, TestDevice>>* gradients = nullptr) {
    for (Index step = first; step <= last; ++step) {
      step <= 2 || step == 5 ? model.freeze("0.*") : model.unfreeze("0.*");
      const auto x = rows_of(inputs, 20 * (step - 1), 20);
      const auto y = rows_of(targets, 20 * (step - 1), 20);
      if (gradients == nullptr) {
        trainer.step(x, y, {.length = 5, .micro_batches = 1 + step % 2});
        continue;
      }
      gradients->clear();
      gradients->add(MeanSquaredError{}, x, y, {.length = 5});
      trainer.update(*gradients);
      EXPECT_FLOAT_EQ(trainer.loss(), gradients->score().loss);
    }
  }

  HostMatrix<float> inputs = networks::tensor("rules/inputs");
  HostMatrix<float> targets = networks::tensor("rules/targets");
  Model<Net, float, TestDevice> model;
  Trainer<decltype(model), MeanSquaredError, AdamW> trainer;
};

TEST_P(Optimizers, MuonAdamWAndSgdTogetherMatchPyTorch) {
  for (const SinkMode sink : {SinkMode::automatic, SinkMode::defer, SinkMode::apply}) {
    MixedRules run(device(), {.clip = 0.3, .sink = sink, .backward_passes = sink == SinkMode::apply ? 2 : 1});
    run.steps(1, 6);
    networks::expect_weights(run.model, "rules/unrounded", 2e-5);
    networks::expect_weights(run.model, "rules/end", 1.5e-2);  // PyTorch's own rounding is 8e-3
  }
}

std::ptrdiff_t newton_schulz_launches(const Plan& plan) {
  return std::ranges::count(plan.launches, "newton-schulz", &Launch::name);
}

TEST_P(Optimizers, MuonMatchesPyTorchWhereIterationsShareTheirLongGemms) {
  auto model = make_model(device(), Stack(linear(6, 21, false), linear(21, 5, false)));
  networks::load(model, "long/start");
  Trainer trainer(model, MeanSquaredError{}, Muon{.lr = 0.5});
  trainer.step(networks::tensor("long/inputs"), networks::tensor("long/targets"));
  networks::expect_weights(model, "long/end", 1e-4);

  const auto launches = [&](Index out) {
    auto one = make_model(device(), linear(8, out, false));
    return newton_schulz_launches(Trainer(one, Mean{}, Muon{}).plan(HostMatrix<float>(4, 8)));
  };
  EXPECT_EQ(launches(32), launches(24) + 2) << "two pairs of iterations each trade two long GEMMs for three short ones";
}

/// The columns' sizes fall as a power, as a real gradient's singular values do.
TEST_P(MuonInBf16, StaysNearItsResultInFloat) {
  for (const auto& [in, out] : {std::pair<Index, Index>{136, 552}, {552, 136}, {264, 264}}) {
    auto x = random_matrix(600, in, 1);
    for (Index i = 0; float& value : x.values) value /= std::sqrt(static_cast<float>(1 + i++ % in));
    const auto step = [&]<class T>(T /*precision*/) {
      auto model = make_model<T>(device(), Linear<>({.in = in, .out = out, .bias = false, .init = Init::constant(0)}));
      Trainer(model, MeanSquaredError{}, Muon{.lr = 1}).step(x, random_matrix(600, out, 2));
      return model.get("weight");
    };
    EXPECT_LT(relative_error(step(bf16{}), step(float{})), 0.04) << in << " " << out;
  }
}

TEST_P(Optimizers, UpdatesFromGradientsMatchPyTorch) {
  MixedRules run(device());
  Gradients gradients(run.model);
  run.steps(1, 6, &gradients);
  networks::expect_weights(run.model, "rules/unrounded", 2e-5);

  Trainer other(run.model, Sgd{.lr = 1});
  auto expected = run.model.get("3.bias");
  std::ranges::transform(expected, gradients.get("3.bias"), expected.begin(), std::minus{});
  other.update(gradients);
  EXPECT_EQ(run.model.get("3.bias"), expected);
  gradients.add(MeanSquaredError{}, HostMatrix<float>(5, 5, NAN), rows_of(run.targets, 0, 5), {.length = 5});
  gradients.add(MeanSquaredError{}, run.inputs, run.targets, {.length = 5});
  other.update(gradients);
  EXPECT_EQ(other.report().outcome, Outcome::non_finite);
  gradients.clear();
  EXPECT_TRUE(throws([&] { other.update(gradients); }, {"nothing to update from"}));
  EXPECT_TRUE(throws([&] { MixedRules(device()).trainer.update(gradients); }, {"another model"}));
}

TEST_P(Optimizers, ACheckpointKeepsEachWeightsCount) {
  const ScratchFolder folder;
  for (const Index stop : {2, 3}) {
    MixedRules first(device());
    first.steps(1, stop);
    save_checkpoint(first.trainer, folder / "saved");
    const auto counts = read_checkpoint_info(folder / "saved").weight_updates;
    EXPECT_EQ(counts, stop == 2 ? decltype(counts){} : (decltype(counts){{"0.bias", 1}, {"0.weight", 1}}));
    EXPECT_EQ(SafetensorsReader(folder / "saved").metadata().at("laminate_checkpoint_version"), stop == 2 ? "1" : "2");
    MixedRules resumed(device());
    load_checkpoint(resumed.trainer, folder / "saved");
    resumed.steps(stop + 1, 6);
    first.steps(stop + 1, 6);
    EXPECT_EQ(all_weights(resumed.model), all_weights(first.model));
  }
}

TEST_P(Optimizers, FreezingInTurnCapturesNothingAgain) {
  MixedRules run(device());
  const auto round = [&] { run.steps(4, 5); };
  round();
  const CaptureCounts before = run.trainer.counts();
  for (int i = 0; i < 3; ++i) round();
  EXPECT_EQ(run.trainer.counts().captures + run.trainer.counts().updates, before.captures + before.updates);
  EXPECT_EQ(run.trainer.counts().replays, before.replays + 6);
}

TEST_P(Optimizers, ARuleOfTheWrongTypeIsNamed) {
  MixedRules run(device());
  EXPECT_EQ(run.trainer.rule<Muon>(2).lr, 0.03);
  EXPECT_TRUE(throws([&] { run.trainer.set_rule(AdamW{}, 2); }, {"group 2 has another type"}));
  run.trainer.set_rule(Muon{.lr = 0}, 2);
  run.steps(3, 3);
  EXPECT_EQ(run.model.get("2.up_proj.weight"), networks::tensor("rules/start/2.up_proj.weight").values);
  EXPECT_TRUE(throws([&] { run.trainer.add_group("0.weight", Muon{}); }, {"0.weight already has the moments"}));
  MixedRules vectors(device());
  vectors.trainer.add_group("0.*", Muon{});
  EXPECT_TRUE(throws([&] { vectors.steps(3, 3); }, {"only matrices", "0.bias"}));
}

/// Every gradient is 1, so Adam's first update is its rate.
TEST_P(Optimizers, AWeightThatChangesItsTypeOfRuleCountsFromZero) {
  auto model = make_model(device(), linear(1, 1));
  Trainer trainer(model, Mean{}, Sgd{});
  const HostMatrix<float> x(2, 1, 1);
  for (int step = 0; step < 20; ++step) trainer.step(x);
  trainer.add_group("weight", AdamW{.lr = 0.01, .weight_decay = 0});
  const float before = model.get("weight")[0];
  trainer.step(x);
  EXPECT_NEAR(before - model.get("weight")[0], 0.01, 1e-6);
}

TEST_P(Optimizers, OneGroupMayHaveEightBitMoments) {
  auto model = make_model(device(), linear(256, 256, false));
  Trainer trainer(model, Mean{}, AdamW{});
  const HostMatrix<float> x(2, 256);
  const std::size_t full = trainer.plan(x).optimizer_bytes;
  trainer.add_group("weight", EightBit(AdamW{}));
  EXPECT_LT(trainer.plan(x).optimizer_bytes, full / 3);
}

/// One launch prepares the constants of 512 weights.
TEST_P(Optimizers, EveryWeightOfAVeryDeepNetIsUpdated) {
  auto model =
      make_model(device(), Repeat<dynamic, Linear<>>(300, Linear<>({.in = 1, .out = 1, .init = Init::identity()})));
  Trainer trainer(model, Mean{}, Sgd{.lr = 0.25});
  trainer.step(HostMatrix<float>(2, 1, 1));
  EXPECT_EQ(trainer.report().updates, 1);
  for (const WeightInfo& weight : model.weights())
    EXPECT_EQ(model.get(weight.name)[0], weight.shape.size() == 1 ? -0.25 : 0.75) << weight.name;
}

}  // namespace
}  // namespace laminate::test
