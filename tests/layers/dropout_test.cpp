#include <laminate/io/checkpoint.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"

namespace laminate::test {
namespace {

using Dropping = BackEnd;
using DroppingOnEveryPath = Dropping;
ON_THE_DEVICE(Dropping);
ON_EVERY_PATH(DroppingOnEveryPath);

template <class M>
HostMatrix<float> in_training(M& model, const HostMatrix<float>& x, const BatchOptions& options = {}) {
  HostMatrix<float> y = x;
  Gradients(model).forward(x, y, options);
  return y;
}

TEST_P(Dropping, ElementsAreDroppedAtTheRateAndIndependently) {
  auto model = make_model(device(), Dropout(0.25));
  const HostMatrix<float> ones(300, 201, 1);
  const auto first = in_training(model, ones).values;
  const auto second = in_training(model, ones).values;
  const auto share = [&](const auto& counts) {
    double sum = 0;
    for (std::size_t i = 0; i < 50000; ++i) sum += counts(i) ? 1 : 0;
    return sum / 50000;
  };
  EXPECT_NEAR(share([&](auto i) { return first[i] == 0; }), 0.25, 0.008);
  EXPECT_EQ(share([&](auto i) { return first[i] == 0 || first[i] == 4.0F / 3; }), 1);
  EXPECT_NEAR(share([&](auto i) { return first[i] == 0 && second[i] == 0; }), 0.0625, 0.004);
  for (const std::size_t apart : {1, 2, 4, 201})
    EXPECT_NEAR(share([&](auto i) { return first[i] == 0 && first[i + apart] == 0; }), 0.0625, 0.004) << apart;
  EXPECT_EQ(model.predict(ones).values, ones.values);
  auto all = make_model(device(), Dropout(1));
  EXPECT_EQ(in_training(all, ones).values, std::vector<float>(ones.values.size()));
}

/// With values of 1 and equal scores, a head's output is the share of its keys that are kept, over 1 − rate.
TEST_P(Dropping, AttentionDropsItsProbabilitiesOneByOne) {
  auto model = make_model(
      device(),
      Attention<>(
          {.width = 2, .heads = 2, .rotary = std::nullopt, .init = Init::identity(), .causal = false, .dropout = 0.2}));
  model.set("v_proj.weight", std::vector<float>{1, 0, 0, 1});
  const HostMatrix<float> ones(4000, 2, 1);
  double sum = 0;
  double squares = 0;
  double products = 0;
  const auto y = in_training(model, ones, {.length = 100});
  for (Index row = 0; row < y.rows; ++row) {
    sum += y(row, 0);
    squares += std::pow(y(row, 0) - 1, 2);
    products += (y(row, 0) - 1) * (y(row, 1) - 1);
  }
  EXPECT_NEAR(sum / 4000, 1, 0.003);
  EXPECT_NEAR(squares / 4000, 0.2 / 0.8 / 100, 2e-4);
  EXPECT_NEAR(products / 4000, 0, 2e-4);
  EXPECT_LT(max_difference(model.predict(ones, {.length = 100}).values, ones.values), 1e-5);
}

TEST(DropMask, DropsEverythingAtARateJustBelowOne) {
  for (const std::uint32_t product : {0U, UINT32_MAX})
    EXPECT_EQ(detail::DropMask(1 - 1e-6, {RandomKey()}).factor<float>(product), 0);
}

auto dropping_net(Index width, Recompute recompute) {
  const Residual block(linear(width, 2 * width), Gelu{}, Dropout(0.3), linear(2 * width, width), Dropout(0.2));
  return Repeat<2, Checkpoint<std::remove_const_t<decltype(block)>>>(Checkpoint(block, recompute));
}

TEST_P(DroppingOnEveryPath, TheEpiloguesDropWhatTheLayerWould) {
  constexpr Index width = 200;
  const auto x = random_matrix(300, width, 1);
  auto fused = make_model<float>(device(options(true)), dropping_net(width, Recompute::never));
  const Residual apart(Stack(linear(width, 2 * width), Gelu{}), Dropout(0.3), Stack(linear(2 * width, width)),
                       Dropout(0.2));
  auto plain = make_model<float>(device(options(true)), Repeat<2, std::remove_const_t<decltype(apart)>>(apart));
  EXPECT_LT(relative_error(in_training(fused, x).values, in_training(plain, x).values), 1e-3);
  const Plan plan = Trainer(fused, Mean{}, Sgd{}).plan(x);
  for (const char* name : {"linear + activation + dropout", "linear + dropout + residual"})
    EXPECT_TRUE(runs_on(tuned_path(), plan.launches, name));
}

TEST_P(Dropping, RecomputingASecondPassAndResumingChangeNoMask) {
  const ScratchFolder folder;
  const auto x = random_matrix(12, 5, 1);
  const auto train = [&](Recompute recompute, int passes, bool resumes) {
    auto model = make_model<float>(device(), dropping_net(5, recompute), {.seed = resumes ? 9U : 1U});
    Trainer trainer(model, Mean{}, Sgd{.lr = 0.1}, {.clip = 0.1, .sink = SinkMode::defer, .backward_passes = passes});
    if (resumes) load_checkpoint(trainer, folder / "saved");
    for (Index step = resumes ? 2 : 0; step < 4; ++step) {
      if (step == 2) save_checkpoint(trainer, folder / "saved");
      trainer.step(x, {}, {.micro_batches = 2});
    }
    return all_weights(model);
  };
  const auto expected = train(Recompute::never, 1, false);
  EXPECT_EQ(train(Recompute::never, 1, true), expected);
  EXPECT_EQ(train(Recompute::always, 1, false), expected);
  EXPECT_EQ(train(Recompute::always, 2, false), expected);
}

TEST_P(Dropping, ResumingALoopOfOnesOwnChangesNoMask) {
  const ScratchFolder folder;
  const auto x = random_matrix(12, 5, 1);
  const auto train = [&](bool resumes) {
    auto model = make_model<float>(device(), dropping_net(5, Recompute::never), {.seed = resumes ? 9U : 1U});
    Trainer trainer(model, Sgd{.lr = 0.1});
    Gradients gradients(model);
    if (resumes) load_checkpoint(trainer, folder / "saved");
    for (Index step = resumes ? 2 : 0; step < 4; ++step) {
      if (step == 2) save_checkpoint(trainer, folder / "saved");
      gradients.clear();
      gradients.add(MeanSquaredError{}, x, x);
      trainer.update(gradients);
    }
    return all_weights(model);
  };
  const auto expected = train(false);
  EXPECT_EQ(read_checkpoint_info(folder / "saved").passes, 2);
  EXPECT_EQ(train(true), expected);
}

/// The weights stay as they are, and both micro-batches are the same rows, so only the masks can change the loss.
TEST_P(Dropping, EachStepAndMicroBatchHasItsOwnMask) {
  const HostMatrix<float> ones(8, 5, 1);
  const auto losses = [&](Index micro_batches) {
    auto model = make_model<float>(device(), dropping_net(5, Recompute::never));
    Trainer trainer(model, Mean{}, Sgd{.lr = 0});
    std::set<float> seen;
    for (int step = 0; step < 3; ++step) {
      trainer.step(rows_of(ones, 0, 4 * micro_batches), {}, {.micro_batches = micro_batches});
      seen.insert(std::round(trainer.loss() * 1e5F));
    }
    return seen;
  };
  auto all = losses(1);
  all.merge(losses(2));
  EXPECT_EQ(all.size(), 6);
}

}  // namespace
}  // namespace laminate::test
