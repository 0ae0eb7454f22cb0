/// Flash attention and cuDNN against the CPU in double, across tiles, windows and documents.

#include <laminate/cuda/attention/choice.cuh>
#include <laminate/cuda/attention/sm90_backward_problem.cuh>

#include "support/attention_cases.hpp"
#include "support/back_end.hpp"

namespace laminate::test {
namespace {

class FlashAttention : public BackEnd {
protected:
  Cuda& device_for(AttentionBackEnd back_end, bool deterministic = false) {
    auto settings = options();
    settings.attention = back_end;
    settings.deterministic = deterministic;
    return device(settings);
  }

  static void expect_right(std::initializer_list<Cuda*> devices, const AttentionCase& task, Cuda* in_tf32 = nullptr) {
    const AttentionProblem problem(task);
    if (in_tf32 != nullptr) {
      for (const auto& [name, error] : problem.errors(problem.run<float>(*in_tf32))) {
        EXPECT_LT(error, 6e-4) << task << " in TF32: " << name;
        if (name == "out" && task.length > 1) EXPECT_GT(error, 1e-5) << task << " did not run in TF32";
      }
    }
    for (Cuda* device : devices) {
      for (const auto& [name, error] : problem.errors(problem.run<bf16>(*device)))
        EXPECT_LT(error, 6e-3) << task << ": " << name;
    }
  }

  /// In bf16, in the fastest mode and the deterministic one, and in TF32. The head sizes by default are the kernels'
  /// own.
  void expect_flash_right(AttentionCase task, const std::vector<int>& head_dims = {64, 128, 256}) {
    for (const int head_dim : head_dims) {
      task.head_dim = head_dim;
      Cuda& fastest = device_for(AttentionBackEnd::own);
      Cuda& deterministic = device_for(AttentionBackEnd::own, true);
      expect_right({&fastest, &deterministic}, task, &device(options(true)));
      EXPECT_EQ(fastest.launched(Path::hopper), fastest.hopper() ? 2 : 0);
      EXPECT_EQ(deterministic.launched(Path::hopper), fastest.hopper() ? 1 : 0);  // only forward
    }
  }
};
using FlashAttentionOnTheDevice = FlashAttention;
ON_EVERY_PATH(FlashAttention);
ON_THE_DEVICE(FlashAttentionOnTheDevice);

TEST_P(FlashAttention, IsRightAtAnyLength) {
  expect_flash_right({.sequences = 1, .length = 1, .heads = 1, .kv_heads = 1});
  expect_flash_right({.sequences = 2, .length = 256, .heads = 2, .kv_heads = 2});
  expect_flash_right({.sequences = 3, .length = 333, .heads = 2, .kv_heads = 1});
}

TEST_P(FlashAttention, IsRightAtEveryHeadSize) {
  for (int head_dim = 8; head_dim <= 256; head_dim += 8)
    expect_flash_right({.sequences = 2, .length = 170, .heads = 2, .kv_heads = 1, .document = 120}, {head_dim});
}

TEST_P(FlashAttention, IsRightWithMoreTasksThanBlocks) {
  expect_flash_right({.sequences = 8, .length = 17, .heads = 70, .kv_heads = 2});
}

TEST_P(FlashAttention, IsRightWithWindows) {
  expect_flash_right({.sequences = 1, .length = 641, .heads = 3, .kv_heads = 1, .window = 200});
  expect_flash_right({.sequences = 1, .length = 300, .heads = 2, .kv_heads = 1, .window = 2});
}

TEST_P(FlashAttention, IsRightWithPackedDocuments) {
  expect_flash_right({.sequences = 2, .length = 512, .heads = 2, .kv_heads = 1, .document = 150});
  expect_flash_right({.sequences = 3, .length = 300, .heads = 1, .kv_heads = 1, .window = 70, .document = 40});
}

TEST_P(FlashAttention, IsRightWhenATaskTakesAWholeGroupOfHeads) {
  const AttentionCase task{.sequences = 40, .length = 256, .heads = 21, .kv_heads = 7, .head_dim = 8, .dropout = 0.1};
  EXPECT_TRUE(detail::sm90::takes_whole_groups({task.sequences * task.length, task.length, 21, 7, 8}, 132));
  expect_flash_right(task, {8});
}

TEST_P(FlashAttention, IsRightInBothDirections) {
  AttentionCase task{.sequences = 4, .length = 400, .heads = 2, .kv_heads = 2, .causal = false, .padded = true};
  expect_flash_right(task);
  task.kv_heads = 1;
  task.window = 90;
  expect_flash_right(task, {64, 256});
  task.document = 130;
  task.window = 0;
  expect_flash_right(task, {128});
  expect_flash_right({.sequences = 5, .length = 197, .heads = 1, .kv_heads = 1, .causal = false}, {64});
}

TEST_P(FlashAttention, DropsWhatTheCpuDrops) {
  expect_flash_right({.sequences = 2, .length = 333, .heads = 4, .kv_heads = 2, .dropout = 0.3});
  expect_flash_right({.sequences = 2, .length = 201, .heads = 2, .kv_heads = 2, .causal = false, .dropout = 0.1}, {64});
}

TEST_P(FlashAttention, RepeatsBitForBitWhenDeterministic) {
  const AttentionProblem problem({.sequences = 1, .length = 1500, .heads = 4, .kv_heads = 1});
  Cuda& own = device_for(AttentionBackEnd::own, true);
  const auto first = problem.run<bf16>(own).second;
  for (int run = 0; run < 3; ++run) {
    EXPECT_EQ(std::memcmp(problem.run<bf16>(own).second.data(), first.data(), first.size() * sizeof(bf16)), 0);
  }
}

TEST_P(FlashAttention, ThePlanNamesItsPathAndItsLayer) {
  const auto path_of = [](Cuda& own, std::string_view operation) {
    auto model = make_model<Stack<RmsNorm<128>, Attention<128, 2>>, bf16>(own);
    Trainer trainer(model, Mean{}, AdamW{});
    const auto x = random_matrix(64, 128, 1);
    trainer.step(x, Nothing{}, {.length = 32});
    const Plan plan = trainer.plan(x, Nothing{}, {.length = 32});
    const auto found = std::ranges::find(plan.launches, operation, &Launch::name);
    require(found != plan.launches.end() && found->layer == "1", "layer 1 has no ", operation);
    return found->path;
  };
  const Path fastest = tuned_path();
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own), "attention"), fastest);
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own), "attention backward"), fastest);
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own, true), "attention backward"), Path::portable);
}

TEST_P(FlashAttentionOnTheDevice, ThePlainKernelTakesTheRestAndThePlanSaysWhy) {
  const AttentionProblem problem({.sequences = 2, .length = 70, .heads = 2, .kv_heads = 1, .head_dim = 264});
  for (const auto& [name, error] : problem.errors(problem.run<bf16>(device()))) EXPECT_LT(error, 6e-3) << name;
  const auto slow_paths = [&](Index head_dim) {
    auto model = make_model<bf16>(device(), Attention<>({.width = 64, .heads = 2, .head_dim = head_dim}));
    return Trainer(model, Mean{}, AdamW{}).plan(random_matrix(256, 64, 1), Nothing{}, {.length = 64}).slow_paths;
  };
  EXPECT_TRUE(slow_paths(40).empty());
  ASSERT_EQ(slow_paths(36).size(), 1U);
  EXPECT_NE(slow_paths(36).front().find("36 columns"), std::string::npos);
}

/// It needs no GPU.
TEST(AttentionChoice, IsCudnnOnOtherCardsWhereThatCanRun) {
  using enum detail::gpu::AttentionKernel;
  const auto choose = [](int head_dim, bool hopper_card, bool linked, const CudaOptions& options = {},
                         const Token* starts = nullptr) {
    const auto card = detail::gpu::traits_of({.runs_hopper_kernels = hopper_card});
    return detail::gpu::choose_attention({1024, 1024, 8, 2, head_dim, 0, starts}, true, card, options, linked);
  };
  const Token start = 0;
  for (const int head_dim : {64, 96, 128}) {
    EXPECT_EQ(choose(head_dim, true, true).backward, hopper);
    EXPECT_EQ(choose(head_dim, false, true).backward, cudnn);
  }
  EXPECT_EQ(choose(128, false, true, {.deterministic = true}).backward, portable);
  for (const auto& [choice, cause] : {std::pair{choose(128, false, false), "link"},
                                      {choose(256, false, true), "128"},
                                      {choose(128, false, true, {}, &start), "packed"}}) {
    EXPECT_EQ(choice.backward, portable);
    EXPECT_NE(choice.slow_path.find(cause), std::string::npos) << choice.slow_path;
  }
}

#ifdef LAMINATE_WITH_CUDNN
TEST_P(FlashAttentionOnTheDevice, CudnnMatchesTheCpuAndNamesWhatItCannotTake) {
  Cuda& vendor = device_for(AttentionBackEnd::cudnn);
  expect_right({&vendor, &device_for(AttentionBackEnd::cudnn, true)},
               {.sequences = 2, .length = 333, .heads = 4, .kv_heads = 2, .window = 200});
  expect_right({&vendor}, {.sequences = 2, .length = 200, .heads = 2, .kv_heads = 1, .head_dim = 96});
  const AttentionProblem packed({.sequences = 1, .length = 64, .heads = 1, .kv_heads = 1, .document = 9});
  EXPECT_TRUE(throws([&] { packed.run<bf16>(vendor); }, {"cuDNN", "packed"}));
  EXPECT_TRUE(throws([&] { packed.run<float>(vendor); }, {"cuDNN", "bf16"}));
}
#else
TEST_P(FlashAttentionOnTheDevice, CudnnIsRefusedByABuildWithoutIt) {
  EXPECT_TRUE(throws([&] { device_for(AttentionBackEnd::cudnn); }, {"laminate::cudnn"}));
}
#endif

}  // namespace
}  // namespace laminate::test
