/// Flash attention and cuDNN against the CPU in double, across tiles, windows and documents.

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

  static void expect_right(Cuda& device, const AttentionCase& task, const AttentionResult& exact) {
    const AttentionResult actual = attend<bf16>(device, task);
    for (const auto& [name, values] : exact) {
      EXPECT_LT(relative_error(actual.at(name), values, 1e-2), 6e-3) << task << ": " << name;
    }
  }
};
ON_EVERY_PATH(FlashAttention);

const std::vector<AttentionCase> unpacked{
    {.sequences = 1, .length = 1, .heads = 1, .kv_heads = 1},
    {.sequences = 2, .length = 256, .heads = 2, .kv_heads = 2},
    {.sequences = 3, .length = 333, .heads = 4, .kv_heads = 2},
    {.sequences = 2, .length = 641, .heads = 3, .kv_heads = 1, .window = 200},
    {.sequences = 1, .length = 300, .heads = 2, .kv_heads = 1, .window = 2},
    {.sequences = 8, .length = 17, .heads = 70, .kv_heads = 2},  // more tasks than the card has blocks
};

TEST_P(FlashAttention, MatchesTheCpu) {
  auto cases = unpacked;
  cases.push_back({.sequences = 2, .length = 512, .heads = 2, .kv_heads = 1, .document = 150});
  cases.push_back({.sequences = 3, .length = 300, .heads = 2, .kv_heads = 2, .window = 70, .document = 40});
  Cuda& fastest = device_for(AttentionBackEnd::own);
  Cuda& deterministic = device_for(AttentionBackEnd::own, true);
  for (AttentionCase task : cases) {
    for (const int head_dim : {64, 128}) {
      task.head_dim = head_dim;
      const AttentionResult exact = exact_attention(task);
      expect_right(fastest, task, exact);
      if (fastest.hopper()) expect_right(deterministic, task, exact);
    }
  }
}

TEST_P(FlashAttention, RepeatsBitForBitWhenDeterministic) {
  const AttentionCase task{.sequences = 2, .length = 900, .heads = 4, .kv_heads = 1, .head_dim = 64};
  Cuda& own = device_for(AttentionBackEnd::own, true);
  const AttentionResult first = attend<bf16>(own, task);
  for (int run = 0; run < 3; ++run) EXPECT_EQ(attend<bf16>(own, task), first);
}

TEST_P(FlashAttention, ThePlanNamesItsPathAndItsLayer) {
  const auto path_of = [](Cuda& own, std::string_view operation) {
    auto model = make_model<Stack<RmsNorm<128>, Attention<128, 2>>, bf16>(own);
    const Plan plan =
        Trainer(model, Mean{}, AdamW{}).plan(Buffer<const float>{nullptr, 64, 128, 128}, Nothing{}, {.length = 32});
    const auto found = std::ranges::find(plan.launches, operation, &Launch::name);
    require(found != plan.launches.end() && found->layer == "1", "layer 1 has no ", operation);
    return found->path;
  };
  const Path fastest = GetParam() == "Hopper" ? Path::hopper : Path::portable;
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own), "attention"), fastest);
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own), "attention backward"), fastest);
  EXPECT_EQ(path_of(device_for(AttentionBackEnd::own, true), "attention backward"), Path::portable);
}

#ifdef LAMINATE_WITH_CUDNN
TEST_P(FlashAttention, CudnnMatchesTheCpuAndNamesWhatItCannotTake) {
  Cuda& vendor = device_for(AttentionBackEnd::cudnn, GetParam() == "Portable");
  for (const std::size_t index : {2, 3}) {
    AttentionCase task = unpacked[index];
    task.head_dim = index == 2 ? 64 : 128;
    expect_right(vendor, task, exact_attention(task));
  }
  const AttentionCase other_size{.sequences = 2, .length = 200, .heads = 2, .kv_heads = 1, .head_dim = 96};
  expect_right(device_for(AttentionBackEnd::automatic), other_size, exact_attention(other_size));
  const AttentionCase packed{.sequences = 1, .length = 64, .heads = 1, .kv_heads = 1, .document = 9};
  EXPECT_TRUE(throws([&] { attend<bf16>(vendor, packed); }, {"cuDNN", "packed"}));
  EXPECT_TRUE(throws([&] { attend<float>(vendor, unpacked[1]); }, {"cuDNN", "bf16"}));
}
#else
TEST_P(FlashAttention, CudnnIsRefusedByABuildWithoutIt) {
  EXPECT_TRUE(throws([&] { device_for(AttentionBackEnd::cudnn); }, {"laminate::cudnn"}));
}
#endif

}  // namespace
}  // namespace laminate::test
