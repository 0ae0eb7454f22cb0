#include <laminate/io/checkpoint.hpp>
#include <laminate/models/hf/peft.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"
#include "support/reference.hpp"

namespace laminate::test {
namespace {

using Adapters = BackEnd;
using AdaptersOnEveryPath = Adapters;
ON_THE_DEVICE(Adapters);
ON_EVERY_PATH(AdaptersOnEveryPath);

using Perceptron = Stack<Linear<>, Relu, Linear<>>;

Perceptron perceptron() { return Perceptron(linear(11, 20), Relu{}, linear(20, 3)); }

Decoder<> small_decoder(Index width, Index hidden, Index recomputed = 0) {
  return Decoder<>({.shape = {104, width, 2, 4, 2, hidden}, .qkv_bias = true, .recomputed_layers = recomputed});
}

#ifndef __CUDACC__
TEST_P(Adapters, GradientsMatchFiniteDifferencesWithDropoutAndRecomputing) {
  const Selector subset("q, v and up", [](const WeightInfo& own) {
    return own.name.ends_with("q_proj.weight") || own.name.ends_with("v_proj.weight") ||
           own.name.ends_with("up_proj.weight");
  });
  for (const auto& [selector, rank, dropout] :
       {std::tuple{Selector("*"), 3, 0.3}, {subset, 8, 0.0}, {subset, 2, 0.0}}) {
    auto model = make_model<double>(
        device(),
        Decoder<>({.shape = {9, 8, 2, 2, 1, 5}, .init_deviation = 0.3, .tied = true, .recomputed_layers = 1}));
    model.adapt(selector, {.rank = rank, .alpha = 5, .dropout = dropout});
    shake_adapters(model, 0.25);
    if (rank == 2) model.unfreeze("*.mlp.*");  // an adapted weight may train too
    const GradientError worst = check_gradients(model, random_tokens(2, 5, 9, 1));
    EXPECT_LT(worst.error, 1e-6) << worst.where;
    EXPECT_EQ(worst.checked, model.trained_count());
  }
}

TEST_P(Adapters, ALoopSharesOneAdapterAmongItsPasses) {
  auto model = make_model<double>(device(), Loop<6, Stack<Linear<6, 6>, Tanh>>());
  model.adapt("*", {.rank = 2, .dropout = 0.2});
  shake_adapters(model, 0.25);
  const GradientError worst = check_gradients(model, random_matrix(4, 6, 1));
  EXPECT_LT(worst.error, 1e-6) << worst.where;
}

TEST_P(Adapters, ARealTimePredictorTakesBothForms) {
  auto model = make_model(device(), perceptron(), {}, Nf4Weights("0.weight"));
  model.adapt("*");
  shake_adapters(model, 0.25);
  const auto x = random_matrix(2, 11, 1);
  HostMatrix<float> y(2, 3);
  Predictor predictor(model);
  predictor.prepare_real_time(x);
  predictor.predict(x, y);
  EXPECT_EQ(y.values, model.predict(x).values);
}
#endif

void expect_fused_adapters(const Plan& plan, Path path, bool fp8) {
  if (path == Path::portable) return;  // it fuses none of these, and its test fails if a Hopper kernel runs
  for (const char* name : {"linear + rotary", "linear + swiglu"})
    EXPECT_TRUE(runs_on(path, plan.launches, message(fp8 ? "fp8 " : "", name)));
  const bool is_thin = std::ranges::any_of(plan.launches, [&](const Launch& own) {
    return own.name == "adapter output gradient + gradient of B" && own.path == path;
  });
  EXPECT_TRUE(is_thin);
}

template <class M>
std::map<std::string, std::vector<float>> loss_and_gradients(const M& model, Gradients<M>& gradients) {
  std::map<std::string, std::vector<float>> all{{"loss", {static_cast<float>(gradients.score().loss)}}};
  for (const WeightInfo& weight : model.weights()) {
    if (!model.frozen(weight.name)) all[weight.name] = gradients.get(weight.name);
  }
  return all;
}

/// In bf16 and in FP8, over many tiles, against the same model in fp32.
TEST_P(AdaptersOnEveryPath, TheAdapterIsATermOfTheFusedGemms) {
  const bool large = !TestDevice::uses_host_memory;
  const auto tokens = random_tokens(large ? 5 : 1, large ? 333 : 150, 104, 1);
  const auto labels = random_tokens(tokens.rows, tokens.cols, 104, 2);
  for (const auto& [rank, dropout, nf4] :
       {std::tuple{16, 0.0, false}, {5, 0.1, true}, {24, 0.0, true}, {64, 0.0, false}, {3, 0.0, false}}) {
    const auto gradients_of = [&, rank = rank, dropout = dropout, nf4 = nf4]<class T>(T /*precision*/, bool fp8) {
      const Index hidden = (large ? 1104 : 144) + (rank == 3 ? 3 : 0);
      auto model = make_model<T>(device(), small_decoder(large ? 512 : 64, hidden, 1), {},
                                 nf4 ? std::optional(Nf4Weights("*_proj.weight")) : std::nullopt);
      model.adapt("*", {.rank = rank, .dropout = dropout});
      shake_adapters(model, 0.03125);
      if constexpr (Fp8Policy<T>) {
        fp8 ? model.use_fp8("*_proj.weight") : model.use_bf16("*");
        const Plan plan = Trainer(model, CrossEntropy{}, AdamW{}).plan(tokens, labels);
        if (!fp8 || hidden % 16 == 0) expect_fused_adapters(plan, tuned_path(), fp8);
      }
      Gradients gradients(model);
      gradients.add(CrossEntropy{}, tokens, labels);
      return loss_and_gradients(model, gradients);
    };
    const auto exact = gradients_of(float{}, false);
    ASSERT_EQ(exact.size(), 1 + 2 * (2 * 7 + 2));
    for (const bool fp8 : {false, true}) {
      const double bound = fp8 ? 0.2 : 0.03;
      for (const auto& [name, values] : gradients_of(Fp8<Mixed>{}, fp8))
        EXPECT_LT(relative_error(values, exact.at(name)), name == "loss" ? 2e-3 : bound) << name << rank << fp8;
    }
  }
}

TEST_P(Adapters, EveryRouteOfTheGradientsGivesTheSameStep) {
  const auto tokens = random_tokens(4, 16, 104, 1);
  const auto trained = [&](TrainerOptions options, Index micro_batches) {
    auto model = make_model(device(), small_decoder(32, 40));
    model.adapt("*", {.rank = 4});
    shake_adapters(model, 0.125);
    Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0.5, .momentum = 0.5}, options);
    for (int step = 0; step < 3; ++step) trainer.step(tokens, tokens, {.micro_batches = micro_batches});
    return all_weights(model);
  };
  const auto plain = trained({}, 1);
  for (const SinkMode sink : {SinkMode::automatic, SinkMode::defer, SinkMode::materialise}) {
    EXPECT_LT(max_difference(trained({.clip = 1e9, .sink = sink}, 1), plain), 1e-5);
    EXPECT_LT(max_difference(trained({.sink = sink, .recompute = 1}, 2), plain), 1e-5);
  }
}

TEST_P(Adapters, AModelStartsAsItsBaseAndOnlyAdaptersTrain) {
  auto model = make_model(device(), perceptron());
  const auto x = random_matrix(9, 11, 1);
  const auto y = random_matrix(9, 3, 2);
  const auto before = model.predict(x).values;
  const auto base = all_weights(model);
  Trainer early(model, MeanSquaredError{}, AdamW{});
  model.adapt("0.*", {.rank = 2});
  EXPECT_LT(max_difference(model.predict(x).values, before), 1e-6);
  EXPECT_TRUE(throws([&] { early.step(x, y); }, {"before its model was adapted"}));
  EXPECT_EQ(model.trained_count(), 2 * (11 + 20));

  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.05});
  for (int step = 0; step < 5; ++step) trainer.step(x, y);
  auto after = all_weights(model);
  after.resize(base.size());
  EXPECT_EQ(after, base);
  EXPECT_GT(max_difference(model.predict(x).values, before), 0.01);
  EXPECT_EQ(trainer.plan(x, y).weights.size(), 2U);
}

TEST_P(Adapters, ClonesMergesAndFoldersPredictAlike) {
  const ScratchFolder folder;
  auto& own = device();
  const auto fresh = [&] { return make_model(own, perceptron(), {.seed = 3}, Nf4Weights("*")); };
  auto model = fresh();
  model.adapt("2.weight", {.rank = 3, .rank_stabilised = true});
  model.adapt("0.weight", {.rank = 3, .rank_stabilised = true});
  model.unfreeze("2.bias");
  model.set("2.bias", std::vector<float>{1, 2, 3});
  shake_adapters(model, 0.25);
  const auto x = random_matrix(9, 11, 1);
  const auto expected = model.predict(x).values;

  EXPECT_EQ(model.clone().predict(x).values, expected);
  auto merged = model.merged();
  EXPECT_EQ(merged.weights().size(), 4U);
  EXPECT_LT(max_difference(merged.predict(x).values, expected), 1e-5);
  save_adapter(model, folder / "adapter");
  auto loaded = fresh();
  load_adapter(loaded, folder / "adapter");
  load_adapter(loaded, folder / "adapter");
  EXPECT_EQ(loaded.predict(x).values, expected);

  auto other = fresh();
  other.adapt("0.weight", {.rank = 3, .rank_stabilised = true});
  EXPECT_TRUE(throws([&] { load_adapter(other, folder / "adapter"); }, {"already has adapters", "2.weight"}));
  other.adapt("2.weight", {.rank = 4});
  EXPECT_TRUE(throws([&] { save_adapter(other, folder / "other"); }, {"one rank", "2.weight"}));
}

TEST_P(Adapters, ACheckpointLeavesOutTheBaseAndKnowsItInAnyPrecision) {
  const ScratchFolder folder;
  const auto file = folder / "checkpoint.safetensors";
  auto model = make_model(device(), perceptron());
  model.adapt("*");
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.05});
  trainer.step(random_matrix(9, 11, 1), random_matrix(9, 3, 2));
  save_checkpoint(trainer, file);
  EXPECT_EQ(SafetensorsReader(file).entries().size(), 3U * 4);

  auto narrow = make_model<bf16>(device(), perceptron());
  narrow.adapt("*");
  EXPECT_EQ(load_checkpoint_weights(narrow, file).steps, 1);
  EXPECT_LT(relative_error(narrow.get("0.lora_B.weight"), model.get("0.lora_B.weight")), 0.004);
  for (const char* name : {"0.weight", "2.bias"}) {
    auto other = model.clone();
    auto values = other.get(name);
    std::swap(values[0], values[2]);
    other.set(name, values);
    EXPECT_TRUE(throws([&] { load_checkpoint_weights(other, file); }, {"another base"}));
  }
}

TEST_P(Adapters, Nf4HasTheCodesAndValuesOfBitsandbytes) {
  for (const std::string name : {"even/", "odd/"}) {
    const auto stored = [&](const char* part) { return reference("adapters/nf4.safetensors", name + part); };
    const HostMatrix<float> matrix = stored("matrix");
    auto model = make_model(device(), linear(matrix.cols, matrix.rows, false), {}, Nf4Weights("weight"));
    model.set("weight", matrix.values);
    const auto own = detail::engine_of(model).weights().handle(0).nf4->get(model.device(), model.weights().front());
    EXPECT_EQ(max_difference(own.codes, stored("codes").values), 0);
    EXPECT_EQ(own.scales, stored("scales").values);
    EXPECT_EQ(model.get("weight"), stored("values").values);

    HostMatrix<float> identity(matrix.cols, matrix.cols);
    for (Index i = 0; i < matrix.cols; ++i) identity(i, i) = 1;
    EXPECT_EQ(detail::transposed_values(model.predict(identity).values, matrix.rows), stored("values").values);
  }
}

TEST_P(Adapters, FreshNf4WeightsAreTheDenseOnesQuantised) {
  const auto dense = make_model(device(), small_decoder(24, 37), {.seed = 5});
  auto fresh = make_model(device(), small_decoder(24, 37), {.seed = 5}, Nf4Weights("*_proj.*"));
  auto filled = make_model(device(), small_decoder(24, 37), {}, Nf4Weights("*_proj.*"));
  for (const WeightInfo& weight : dense.weights()) filled.set(weight.name, dense.get(weight.name));
  EXPECT_EQ(all_weights(fresh), all_weights(filled));
  const auto tokens = random_tokens(2, 9, 104, 1);
  EXPECT_LT(max_difference(fresh.predict(tokens).values, fresh.merged().predict(tokens).values), 1e-6);
}

TEST_P(Adapters, MistakesAreNamed) {
  auto& own = device();
  auto model = make_model(own, small_decoder(16, 8), {}, Nf4Weights("*down_proj.weight"));
  EXPECT_TRUE(throws([&] { model.adapt("*norm.weight"); }, {"*norm.weight", "no matrix"}));
  EXPECT_TRUE(throws([&] { model.adapt("*", {.rank = 0}); }, {"rank", "is 0"}));
  EXPECT_TRUE(throws([&] { model.adapt("*", {.dropout = 1}); }, {"dropout", "is 1"}));
  EXPECT_TRUE(throws([&] { model.unfreeze("*"); }, {"down_proj.weight", "NF4"}));
  model.adapt("*q_proj.weight");
  EXPECT_TRUE(throws([&] { model.adapt("*q_proj.weight"); }, {"q_proj.weight already has"}));
  EXPECT_TRUE(throws([&] { model.adapt("*v_proj.weight"); }, {"v_proj.weight", "q_proj.weight", "one call"}));
  EXPECT_TRUE(throws([&] { make_model(own, small_decoder(16, 8), {}, Nf4Weights("*")); }, {"embed_tokens", "NF4"}));

  auto tied = make_model(own, Decoder<>({.shape = {9, 8, 1, 2, 1, 5}, .tied = true}));
  tied.adapt("lm_head.weight");
  EXPECT_TRUE(throws([&] { tied.merged(); }, {"lm_head.weight", "tied"}));
}

}  // namespace
}  // namespace laminate::test
