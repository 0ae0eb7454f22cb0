#include <numeric>

#include "support/back_end.hpp"

namespace laminate::test {

/// A user's own rule and loss.
struct SignMomentum {
  static constexpr int moments = 1;
  double lr = 0.01;

  struct Update {
    float lr;

    template <class R>
    LAMINATE_HD void operator()(R& weight, R gradient, R* mean) const {
      *mean = (*mean + gradient) / 2;
      weight -= *mean > 0 ? lr : -lr;
    }
  };

  LAMINATE_HD Update at(Step step) const { return {static_cast<float>(step.lr / static_cast<double>(step.count))}; }
};

struct QuarticError {
  template <class R>
  LAMINATE_HD R operator()(R y, R target) const {
    return (y - target) * (y - target) * (y - target) * (y - target);
  }

  template <class R>
  LAMINATE_HD R derivative(R y, R target) const {
    return 4 * (y - target) * (y - target) * (y - target);
  }
};

namespace {

using Block = Checkpoint<Stack<Residual<RmsNorm<24>, Attention<24, 4, 2>>, Residual<RmsNorm<24>, SwiGlu<24, 37>>>>;
using LanguageModel = Tied<Embedding<17, 24>, Repeat<3, Block>, Linear<24, 17>>;

LanguageModel language_model(bool recompute = false) {
  return LanguageModel({}, Repeat<3, Block>(Block({}, recompute ? Recompute::always : Recompute::never)), {});
}

double mean_of(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

const HostMatrix<Token> tokens = random_tokens(4, 33, 17, 1);
const HostMatrix<Token> labels = random_tokens(4, 33, 17, 2);

struct Result {
  std::vector<double> weights;
  Plan plan;
};

Result train(TestDevice& device, bool recompute, const TrainerOptions& options = {}, Index micro_batches = 1,
             const ModelOptions& settings = {}) {
  auto model = make_model(device, language_model(recompute), settings);
  Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0.2, .momentum = 0.5}, options);
  for (int step = 0; step < 3; ++step) trainer.step(tokens, labels, {.micro_batches = micro_batches});
  return {all_weights(model), trainer.plan(tokens, labels, {.micro_batches = micro_batches})};
}

using Training = BackEnd;
using TrainingOnEveryPath = Training;
ON_THE_DEVICE(Training);
ON_EVERY_PATH(TrainingOnEveryPath);

TEST_P(Training, BatchSizesAlternateWithTheRightMeanAndFlatMemory) {
  TestDevice& on = device();
  auto model = make_model(on, linear(13, 5));
  Trainer trainer(model, MeanSquaredError{}, AdamW{});
  std::size_t held = 0;
  for (int step = 0; step < 100; ++step) {
    const Index rows = std::array{128, 127, 1}[step % 3];
    const auto x = random_matrix(rows, 13, step);
    const auto target = random_matrix(rows, 5, 1000 + step);
    const auto weight = model.get("weight");
    const auto bias = model.get("bias");
    double expected = 0;
    for (Index i = 0; i < rows * 5; ++i) {
      const double y = std::inner_product(&x(i / 5, 0), &x(i / 5, 0) + 13, &weight[i % 5 * 13], double{bias[i % 5]});
      expected += std::pow(y - target.values[i], 2) / static_cast<double>(rows * 5);
    }
    trainer.step(x, target);
    ASSERT_NEAR(trainer.loss(), expected, 1e-5 * expected) << "step " << step;
    if (step == 0) held = on.memory().held_bytes();
    ASSERT_EQ(on.memory().peak_bytes(), held);
  }
}

TEST_P(Training, CrossEntropyIsRightForOddVocabularies) {
  for (const Index vocabulary : {17, 8003}) {
    auto logits = random_matrix(7, vocabulary, 1);
    logits(2, vocabulary - 1) = 200;  // overflows a naive exp
    auto chosen = random_tokens(7, 1, vocabulary, 2);
    chosen(0, 0) = static_cast<Token>(vocabulary - 1);
    chosen(4, 0) = ignored_label;
    double loss = 0;
    HostMatrix<double> expected(7, vocabulary);
    for (const Index row : {0, 1, 2, 3, 5, 6}) {
      double sum = 0;
      for (Index col = 0; col < vocabulary; ++col) sum += std::exp(double{logits(row, col)});
      for (Index col = 0; col < vocabulary; ++col) expected(row, col) = std::exp(double{logits(row, col)}) / sum / 6;
      expected(row, chosen(row, 0)) -= 1.0 / 6;
      loss += (std::log(sum) - logits(row, chosen(row, 0))) / 6;
    }

    auto identity = make_model(device(), Pointwise<ReluFunction>{});
    for (float& logit : logits.values) logit += 16;  // softmax ignores a shift, and ReLU passes it all
    Gradients gradients(identity);
    HostMatrix<float> gradient(7, vocabulary);
    gradients.add(CrossEntropy{}, logits, chosen, {}, gradient);
    EXPECT_NEAR(gradients.score().loss, loss, 1e-4);
    EXPECT_EQ(gradients.score().targets, 6);
    EXPECT_LT(relative_error(gradient.values, expected.values), 1e-5);
  }
}

TEST_P(TrainingOnEveryPath, Bf16WeightsDecayByStepsFarBelowTheirPrecision) {
  auto model = make_model<bf16>(device(), Linear<>({.in = 64, .out = 64, .bias = false, .init = Init::constant(1)}));
  Trainer trainer(model, Mean{}, AdamW{.lr = 1e-3, .weight_decay = 0.01});
  const HostMatrix<float> zeros(1, 64);
  for (int step = 0; step < 10'000; ++step) trainer.step(zeros);
  EXPECT_NEAR(mean_of(model.get("weight")), 0.9048, 0.002);
}

/// The mean second moment after gradients that are first large and then small, so that it must rise and decay.
template <class T>
double second_moment(TestDevice& device, double beta2) {
  auto model = make_model<T>(device, linear(64, 64, false));
  Trainer trainer(model, Mean{}, AdamW{.beta2 = beta2});
  for (int step = 0; step < 3000; ++step) {
    auto x = random_matrix(1, 64, step);
    for (float& value : x.values) value *= step < 1000 ? 4 : 1;
    trainer.step(x);
  }
  return mean_of(
      detail::download<float>(device, model.weights()[0], detail::core_of(trainer).optimizer().moments()[0][1].view()));
}

TEST_P(TrainingOnEveryPath, Bf16MomentsTrackFp32) {
  for (const double beta2 : {0.999, 0.9999}) {
    double expected = 0;
    for (int step = 0; step < 3000; ++step) {
      auto squares = random_matrix(1, 64, step).values;
      for (float& value : squares) value *= value;
      expected = beta2 * expected + (1 - beta2) * mean_of(squares) * (step < 1000 ? 16 : 1) / (64 * 64);
    }
    EXPECT_NEAR(second_moment<float>(device(), beta2) / expected, 1, 1e-4) << beta2;
    EXPECT_NEAR(second_moment<bf16>(device(), beta2) / expected, 1, 0.01) << beta2;
  }
}

TEST_P(TrainingOnEveryPath, MixedPrecisionUpdatesTheMasterAndItsCopy) {
  auto model = make_model<Mixed>(device(), Linear<>({.in = 8, .out = 1, .bias = false, .init = Init::constant(1)}));
  Trainer trainer(model, Mean{}, Sgd{.lr = 1e-4});
  const HostMatrix<float> ones(1, 8, 1);
  for (int step = 0; step < 100; ++step) trainer.step(ones);
  EXPECT_NEAR(model.get("weight")[3], 0.99, 1e-5);
  EXPECT_EQ(model.predict(ones)(0, 0), 8 * static_cast<float>(bf16(0.99F)));
}

TEST_P(TrainingOnEveryPath, ThePlannedPeakIsTheMeasuredPeak) {
  for (const double clip : {0, 1}) {
    TestDevice& on = device(options(true));
    auto model = make_model(on, language_model());
    Trainer trainer(model, CrossEntropy{}, Sgd{.momentum = 0.5}, {.clip = clip});
    const Plan plan = trainer.plan(tokens, labels);
    EXPECT_EQ(on.memory().peak_bytes(), plan.parameter_bytes) << "planning allocates nothing";
    const Timeline timeline = trainer.trace(tokens, labels);
    EXPECT_EQ(timeline.high_water, plan.working_bytes);
    EXPECT_EQ(timeline.events.back().working_bytes, 0U);
    trainer.step(tokens, labels);
    EXPECT_EQ(on.memory().peak_bytes(), plan.peak_bytes());

    auto imagined = options(true);
    imagined.plan_only = true;
    auto planned = make_model(device(imagined), language_model());
    Trainer planner(planned, CrossEntropy{}, Sgd{.momentum = 0.5}, {.clip = clip});
    EXPECT_EQ(planner.plan(tokens, labels).peak_bytes(), plan.peak_bytes());
    EXPECT_TRUE(throws([&] { planner.step(tokens, labels); }, {"only plans"}));
  }
}

TEST_P(Training, WhatDoesNotFitIsRefusedBeforeAllocation) {
  const Plan plan = train(device(), false).plan;
  auto limited = options();
  limited.memory_limit = plan.parameter_bytes - 1;
  TestDevice& tiny = device(limited);
  EXPECT_TRUE(throws([&] { make_model(tiny, language_model()); },
                     {message(plan.parameter_bytes), message(limited.memory_limit)}));
  EXPECT_EQ(tiny.memory().peak_bytes(), 0U);

  limited.memory_limit = plan.peak_bytes() - 1;
  TestDevice& small = device(limited);
  EXPECT_TRUE(throws([&] { train(small, false, {.offload = 0}); },
                     {message(plan.peak_bytes()), message(limited.memory_limit)}));
  EXPECT_EQ(small.memory().peak_bytes(), plan.parameter_bytes);

  limited.memory_limit = plan.peak_bytes();
  EXPECT_NO_THROW(train(device(limited), false));
  EXPECT_THROW(make_model(device(), linear(1 << 22, 1 << 22)), OutOfMemory);
}

TEST_P(Training, CheckpointsSaveMemoryAndKeepTheBits) {
  const Result plain = train(device(), false);
  const Result recomputed = train(device(), true);
  EXPECT_EQ(recomputed.weights, plain.weights);
  EXPECT_LT(recomputed.plan.working_bytes, plain.plan.working_bytes);
}

TEST_P(Training, MicroBatchesAndChunkedHeadsGiveTheSameUpdate) {
  for (const double clip : {0.0, 0.1}) {
    const auto whole = train(device(), false, {.clip = clip}).weights;
    EXPECT_LT(max_difference(train(device(), false, {.clip = clip}, 3).weights, whole), 2e-6);
    EXPECT_LT(max_difference(train(device(), false, {.clip = clip, .sink = SinkMode::defer}, 4).weights, whole), 2e-6);
    const Result chunked = train(device(), false, {.clip = clip}, 1, {.prediction_budget = 4000});
    EXPECT_GT(chunked.plan.weights.back().uses, 2);
    EXPECT_LT(max_difference(chunked.weights, whole), 2e-6);
  }
}

TEST_P(TrainingOnEveryPath, TheNormFromGramMatricesIsTheNormOfTheGradient) {
  const auto expect_exact = [&]<class T>(T /*element*/, Index rows, Index in, Index out) {
    auto model = make_model<T>(device(), linear(in, out, false));
    const auto x = random_matrix(rows, in, 1);
    const auto target = random_matrix(rows, out, 2);
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, target);
    const auto dense = gradients.get("weight");
    const double norm = std::sqrt(std::inner_product(dense.begin(), dense.end(), dense.begin(), 0.0));
    for (const Index micro_batches : {1, 3}) {
      Trainer trainer(model, MeanSquaredError{}, Sgd{.lr = 0}, {.clip = 1});
      const Plan plan = trainer.plan(x, target, {.micro_batches = micro_batches});
      EXPECT_GT(std::ranges::count(plan.launches, "gram matrix", &Launch::name), 0);
      if (ElementTraits<T>::is_narrow && micro_batches == 1 && tuned_path() == Path::hopper) {
        EXPECT_TRUE(runs_on(Path::hopper, plan.launches, "gram matrix"));
      }
      trainer.step(x, target, {.micro_batches = micro_batches});
      EXPECT_NEAR(trainer.report().grad_norm, norm, (ElementTraits<T>::is_narrow ? 1e-4 : 1e-5) * norm);
    }
  };
  expect_exact(float{}, 11, 70, 90);
  expect_exact(bf16{}, 301, 1203, 700);  // several tiles, and several splits of K
}

TEST_P(Training, ClippingRunsBackwardTwiceWhenGradientsDoNotFit) {
  const Result roomy = train(device(), true, {.clip = 0.1}, 1);
  auto limited = options();
  limited.memory_limit = roomy.plan.peak_bytes() - 1;
  const Result tight = train(device(limited), true, {.clip = 0.1}, 1);
  EXPECT_EQ(roomy.plan.backward_passes, 1);
  EXPECT_EQ(tight.plan.backward_passes, 2);
  EXPECT_LT(max_difference(tight.weights, roomy.weights), 2e-6);
}

TEST_P(Training, FrozenWeightsKeepTheirValuesAndCostNothing) {
  auto model = make_model(device(), language_model());
  Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0.1, .momentum = 0.5});
  const Plan full = trainer.plan(tokens, labels);
  model.freeze("*");
  EXPECT_TRUE(throws([&] { trainer.step(tokens, labels); }, {"nothing to train"}));
  model.unfreeze("1.2.1.*");
  const Plan partial = trainer.plan(tokens, labels);
  EXPECT_LT(partial.optimizer_bytes, full.optimizer_bytes / 2);
  EXPECT_LT(partial.working_bytes, full.working_bytes);

  const auto fresh = make_model(device(), language_model());
  trainer.step(tokens, labels);
  for (const auto& weight : model.weights()) {
    EXPECT_EQ(model.get(weight.name) == fresh.get(weight.name), model.frozen(weight.name)) << weight.name;
  }
  model.unfreeze("0.weight");
  trainer.step(tokens, labels);
  EXPECT_NE(model.get("2.weight"), fresh.get("2.weight"));
  EXPECT_TRUE(throws([&] { model.freeze("*.wieght"); }, {"*.wieght", "matches no weight"}));
  EXPECT_TRUE(throws([&] { model.freeze("*q_proj*"); }, {"q_proj", "k_proj"}));
}

TEST_P(TrainingOnEveryPath, AUsersRuleAndLossFollowTheirFormulasAndTheSchedule) {
  auto model =
      make_model(device(options(true)), Linear<>({.in = 1, .out = 1, .bias = false, .init = Init::constant(2)}));
  Trainer trainer(model, PointwiseLoss<QuarticError>{}, SignMomentum{.lr = 0.5}, {.schedule = {.warmup = 2}});
  const HostMatrix<float> one(1, 1, 1);
  const HostMatrix<float> zero(1, 1, 0);
  trainer.step(one, zero);
  EXPECT_FLOAT_EQ(trainer.loss(), 16);
  EXPECT_FLOAT_EQ(model.get("weight")[0], 2 - 0.25F);
  trainer.step(one, zero);
  EXPECT_FLOAT_EQ(model.get("weight")[0], 1.75F - 0.25F);
  trainer.set_rule({.lr = 3});
  trainer.step(one, zero);
  EXPECT_FLOAT_EQ(model.get("weight")[0], 1.5F - 1);
  EXPECT_EQ(trainer.report().lr, 3);
}

TEST_P(Training, ABadBatchChangesNothing) {
  auto model = make_model(device(), language_model());
  Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0.1, .momentum = 0.5, .weight_decay = 0.1});
  const auto before = all_weights(model);
  const auto step = [&](const auto& input, const auto& target) {
    trainer.step(input, target);
    return trainer.report();
  };
  auto wrong = tokens;
  wrong(3, 5) = 17;
  EXPECT_TRUE(throws([&] { step(wrong, labels); }, {"token 17", "vocabulary of 17"}));
  wrong(3, 5) = -3;
  EXPECT_TRUE(throws([&] { step(tokens, wrong); }, {"label -3"}));
  const HostMatrix<std::int64_t> huge(4, 33, std::int64_t{1} << 32);
  EXPECT_TRUE(throws([&] { step(huge, labels); }, {"outside the vocabulary"}));

  const StepReport ignored = step(tokens, HostMatrix<Token>(4, 33, ignored_label));
  EXPECT_EQ(ignored.outcome, Outcome::no_targets);
  EXPECT_EQ(ignored.loss, 0);
  EXPECT_TRUE(throws([&] { step(tokens, rows_of(labels, 0, 3)); }, {"99 targets", "4 sequences"}));
  EXPECT_TRUE(
      throws([&] { trainer.step(tokens, labels, {.micro_batches = 5}); }, {"micro_batches is 5", "4 sequences"}));
  EXPECT_EQ(all_weights(model), before);
  EXPECT_EQ(step(tokens, labels).updates, 1);
}

TEST_P(Training, MisusedBuffersAndStalePassesAreRefused) {
  auto model = make_model(device(), language_model());
  EXPECT_TRUE(throws([&] { model.predict(tokens, Buffer<float>{nullptr, 4 * 33, 17, 17}); }, {"output", "null"}));
  EXPECT_TRUE(throws([&] { model.evaluate(CrossEntropy{}, tokens, random_tokens(33, 4, 17, 2)); }, {"[33, 4]"}));
  Trainer trainer(model, CrossEntropy{}, AdamW{});
  Gradients gradients(model);
  HostMatrix<float> y(4 * 33, 17);
  const std::function<void()> changes[] = {[&] { trainer.step(tokens, tokens); }, [&] { model.freeze("2.bias"); },
                                           [&] { model.set("2.bias", std::vector<float>(17)); }};
  for (const auto& change : changes) {
    gradients.forward(tokens, y);
    change();
    EXPECT_TRUE(throws([&] { gradients.backward(y); }, {"between forward and backward"}));
  }
}

TEST_P(Training, ANonFiniteStepIsSkippedWhole) {
  // The loss is finite, but the gradient's squares overflow.
  auto model = make_model(device(), linear(3, 2));
  Trainer trainer(model, Mean{}, AdamW{}, {.clip = 1});
  const auto before = all_weights(model);
  for (const float poison : {1e30F, NAN}) {
    trainer.step(HostMatrix<float>(2, 3, poison));
    EXPECT_EQ(trainer.report().outcome, Outcome::non_finite);
    EXPECT_EQ(all_weights(model), before);
  }
  trainer.step(HostMatrix<float>(2, 3, 1));
  EXPECT_NEAR(model.get("bias")[0], before[6] * (1 - 1e-5) - 1e-3, 1e-6) << "the first real update has size lr";
}

TEST_P(Training, SenselessSettingsAreNamed) {
  auto model = make_model(device(), linear(3, 2));
  EXPECT_TRUE(throws([&] { Trainer(model, Mean{}, AdamW{.lr = NAN}); }, {"lr"}));
  EXPECT_TRUE(throws([&] { Trainer(model, Mean{}, AdamW{.beta2 = 1}); }, {"beta2"}));
  EXPECT_TRUE(throws([&] { Trainer(model, Mean{}, AdamW{}, {.clip = -1}); }, {"clip"}));
  EXPECT_TRUE(
      throws([&] { Trainer(model, Mean{}, AdamW{}, {.clip = 1, .sink = SinkMode::apply}); }, {"backward_passes"}));
  EXPECT_TRUE(throws([&] { model.set("bias", std::vector<float>(3)); }, {"bias", "2", "3"}));
  EXPECT_TRUE(throws([&] { model.predict(HostMatrix<float>(0, 3)); }, {"must not be empty"}));
}

}  // namespace
}  // namespace laminate::test
