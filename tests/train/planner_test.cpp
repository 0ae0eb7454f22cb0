/// Fitting a step into a memory limit. The command's tests cover whole decoders, and ranks.

#include <laminate/io/checkpoint.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"

namespace laminate::test {
namespace {

using Tower = Repeat<dynamic, Checkpoint<Stack<Linear<>, Linear<>>>>;

/// Its weights differ in size, so that their stays in the ring overlap unevenly.
Tower tower() {
  std::vector<Checkpoint<Stack<Linear<>, Linear<>>>> blocks;
  for (const Index hidden : {130, 40, 200, 9, 64, 200, 77, 150, 31})
    blocks.emplace_back(Stack(linear(70, hidden), linear(hidden, 70)), Recompute::if_needed);
  return Tower(blocks);
}

struct TowerRun {
  Model<Tower, bf16, TestDevice> model;
  Trainer<Model<Tower, bf16, TestDevice>, MeanSquaredError, AdamW> trainer;

  TowerRun(TestDevice& device, const TrainerOptions& options)
      : model(device, tower()), trainer(model, {}, AdamW{.lr = 1e-2}, options) {}

  Plan plan(Index rows = 300) { return trainer.plan(random_matrix(rows, 70, 1), random_matrix(rows, 70, 2)); }

  std::vector<double> train(int steps, Index rows = 300) {
    for (int step = 0; step < steps; ++step) trainer.step(random_matrix(rows, 70, 1), random_matrix(rows, 70, 2));
    return all_weights(model);
  }
};

class Planning : public BackEnd {
protected:
  TestDevice& limited(std::size_t limit) {
    auto settings = options();
    settings.memory_limit = limit;
    return device(settings);
  }
};
using PlanningOnTheDevice = Planning;
ON_EVERY_PATH(Planning);
ON_THE_DEVICE(PlanningOnTheDevice);

TEST_P(Planning, StreamedMomentsChangeNoBit) {
  for (const auto& [clip, passes] : {std::pair{0.0, 1}, {0.1, 1}, {0.1, 2}}) {
    const auto resident = TowerRun(device(), {.clip = clip, .backward_passes = passes}).train(4);
    for (const double share : {0.4, 1.0}) {
      TestDevice& own = device();
      TowerRun run(own, {.clip = clip, .backward_passes = passes, .offload = share});
      EXPECT_EQ(run.train(4), resident) << clip << ' ' << passes << ' ' << share;
      const Plan plan = run.plan();
      EXPECT_EQ(own.memory().peak_bytes(), plan.peak_bytes());
      EXPECT_NEAR(static_cast<double>(plan.host_bytes) / static_cast<double>(plan.host_bytes + plan.optimizer_bytes),
                  share, 0.1);
    }
  }
}

TEST_P(Planning, MomentsMoveWhenACheckpointMeetsAnotherPlan) {
  const ScratchFolder folder;
  TowerRun first(device(), {.offload = 0.7});
  first.train(2);
  save_checkpoint(first.trainer, folder / "saved");
  const auto expected = first.train(2);
  for (const double share : {0.0, 0.3}) {
    TowerRun second(device(), {.offload = share});
    load_checkpoint(second.trainer, folder / "saved");
    EXPECT_EQ(second.train(2), expected);
    load_checkpoint(second.trainer, folder / "saved");
    EXPECT_EQ(second.train(2), expected);
  }
}

TEST_P(Planning, ALimitTakesTheLeastRecomputationThatFits) {
  const auto expected = TowerRun(device(), {}).train(2);
  const std::size_t peak = TowerRun(device(), {.recompute = 3}).plan().peak_bytes();
  TowerRun run(limited(peak), {.offload = 0});
  EXPECT_EQ(run.plan().recomputed, 3);
  EXPECT_EQ(run.plan().recomputable, 9);
  EXPECT_EQ(run.train(2), expected);
  EXPECT_EQ(run.plan(8).recomputed, 0);
  EXPECT_TRUE(throws([&] { run.train(1, 3000); }, {"a training step needs", message(run.plan(3000).peak_bytes())}));
  EXPECT_TRUE(throws([&] { TowerRun(device(), {.recompute = 10}).plan(); }, {"recompute is 10", "9"}));
  EXPECT_TRUE(throws([&] { TowerRun(device(), {.offload = NAN}); }, {"offload"}));
}

TEST_P(Planning, AnArenaThatHasGrownMakesRoomForTheMoments) {
  TestDevice& roomy = device();
  TowerRun(roomy, {}).model.predict(random_matrix(900, 70, 1));
  const std::size_t step = TowerRun(device(), {}).plan(8).peak_bytes();
  TowerRun run(limited(std::max(roomy.memory().peak_bytes(), step)), {.offload = 0});
  run.model.predict(random_matrix(900, 70, 1));
  EXPECT_EQ(run.train(2, 8), TowerRun(device(), {}).train(2, 8));
}

#ifndef __CUDACC__  // a GPU would keep the moments on the host
TEST_P(PlanningOnTheDevice, ACheckpointThatDoesNotFitChangesNothing) {
  const ScratchFolder folder;
  TowerRun whole(device(), {});
  whole.train(1, 8);
  save_checkpoint(whole.trainer, folder / "saved");
  TowerRun roomy(device(), {});
  roomy.model.freeze("*.0.*");
  TowerRun run(limited(roomy.plan(8).peak_bytes()), {});
  run.model.freeze("*.0.*");
  EXPECT_EQ(run.train(2, 8), roomy.train(2, 8));
  EXPECT_THROW(load_checkpoint(run.trainer, folder / "saved"), OutOfMemory);
  EXPECT_EQ(run.train(2, 8), roomy.train(2, 8));
}
#endif

TEST_P(Planning, ManyMicroBatchesArePlannedExactlyFromAFew) {
  const auto step = [](TowerRun& run, Index micro_batches, auto call) {
    const Index rows = 40 * micro_batches + micro_batches / 3;  // so that they come in two sizes
    return call(run.trainer, random_matrix(rows, 70, 1), BatchOptions{.micro_batches = micro_batches});
  };
  const auto plan_of = [](auto& trainer, const auto& x, const auto& options) { return trainer.plan(x, x, options); };
  TestDevice& own = device();
  TowerRun run(own, {.clip = 0.1, .recompute = 4});
  const Plan listed = step(run, 15, plan_of);
  const Plan more = step(run, 12, plan_of);
  const Plan many = step(run, 3000, plan_of);
  EXPECT_EQ(listed.unlisted_launches, 0);
  EXPECT_LT(many.launches.size(), listed.launches.size());
  const Index each = (std::ssize(listed.launches) - std::ssize(more.launches)) / 3;
  EXPECT_EQ(std::ssize(many.launches) + many.unlisted_launches, std::ssize(listed.launches) + each * (3000 - 15));
  EXPECT_EQ(many.weights.front().uses, 3000);
  EXPECT_NEAR(many.flops / listed.flops, 200, 1e-9);

  // A trace takes the whole step.
  const Timeline trace =
      step(run, 31, [](auto& trainer, const auto& x, const auto& options) { return trainer.trace(x, x, options); });
  EXPECT_GT(step(run, 31, plan_of).unlisted_launches, 0);
  EXPECT_EQ(trace.high_water, step(run, 31, plan_of).working_bytes);
}

/// On a GPU, their gradients are formed beside backward.
TEST_P(PlanningOnTheDevice, SoAreManyLargeOnes) {
  const Buffer<const float> x{nullptr, Index{100} * 2048, 70, 70};
  EXPECT_GT(TowerRun(device(), {.clip = 0.1}).trainer.plan(x, x, {.micro_batches = 100}).unlisted_launches, 0);
}

/// One rank, whose collectives do what they must and no more.
struct LoneRank : Ranks {
  LoneRank() : Ranks(1) {}
  bool reaches_gpu() const override { return false; }

  Request start(const Collective& collective) override {
    if (collective.kind == Collective::Kind::scatter_sums)
      std::memcpy(collective.own, collective.whole, collective.bytes());
    largest = std::max(largest, collective.bytes());
    return {};
  }

  std::size_t largest = 0;
};

TEST_P(PlanningOnTheDevice, RanksSendOnlyAGradientsOwnColumns) {
  LoneRank lone;
  const auto train = [&](Ranks* ranks) {
    auto model = make_model(device(), RgLru<>({.width = 64, .blocks = 64}));
    model.freeze("*_gate.weight");
    Trainer(model, Mean{}, AdamW{}, {.ranks = ranks, .exchange = {.bucket_size = 1}})
        .step(random_matrix(40, 64, 1), Nothing{}, {.length = 20});
    return all_weights(model);
  };
  EXPECT_EQ(train(&lone), train(nullptr));
  EXPECT_EQ(lone.largest, 64 * sizeof(float));
}

#ifdef __CUDACC__
TEST_P(Planning, ALargerBatchSendsMomentsToTheHost) {
  TowerRun roomy(device(), {});
  roomy.train(2, 8);
  TowerRun run(limited(TowerRun(device(), {.recompute = 9, .offload = 1}).plan().peak_bytes()), {});
  run.train(2, 8);
  EXPECT_EQ(run.plan(8).host_bytes, 0U);
  EXPECT_EQ(run.train(2), roomy.train(2));
  EXPECT_GT(run.plan().host_bytes, 0U);
  EXPECT_EQ(run.train(2, 8), roomy.train(2, 8));
}
#endif

}  // namespace
}  // namespace laminate::test
