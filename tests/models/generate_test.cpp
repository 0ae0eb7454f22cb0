/// Sampling, and the key/value cache against whole passes. tests/tools has transformers' greedy tokens.

#include <laminate/models/decoder.hpp>
#include <laminate/models/generate.hpp>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

using Prompts = std::vector<std::vector<Token>>;

const Prompts uneven_prompts{{3, 1, 4, 1, 5, 9, 2}, {6}, {5, 3, 5}};

/// Large weights, so that each token depends on the earlier ones.
DecoderConfig sampled_config() {
  return {.shape = {23, 16, 2, 4, 2, 24},
          .head_dim = 6,
          .windows = {4, 0},
          .init_deviation = 0.4,
          .qk_norm = DecoderConfig::QkNorm::each_head};
}

template <class M>
void expect_cache_changes_nothing(M& model, GenerateOptions options) {
  options.cache = false;
  const Prompts whole = generate_each(model, uneven_prompts, options);
  options.cache = true;
  EXPECT_EQ(generate_each(model, uneven_prompts, options), whole);
  EXPECT_EQ(generate(model, uneven_prompts[0], options), whole[0]);
}

using Generation = BackEnd;
using GenerationOnEveryPath = Generation;
ON_THE_DEVICE(Generation);
ON_EVERY_PATH(GenerationOnEveryPath);

TEST_P(Generation, IsTheSameWithACache) {
  auto model = make_model(device(), Decoder<>(sampled_config()));
  expect_cache_changes_nothing(model, {.tokens = 20});
  expect_cache_changes_nothing(model, {.tokens = 20, .end_tokens = {2, 7, 11}});
  expect_cache_changes_nothing(model, {.tokens = 12, .context_length = 5});
  expect_cache_changes_nothing(model, {.tokens = 3, .context_length = 1});
  expect_cache_changes_nothing(model, {.tokens = 270, .temperature = 2});  // the cache grows
}

/// The logits of the last of `tokens`, for each of `texts` that start at further and further of them.
template <class M>
std::pair<std::vector<float>, std::vector<float>> cached_and_whole(M& model, const std::vector<Token>& tokens,
                                                                   Index texts) {
  using Ctx = typename M::Ctx;
  const auto net = [&](Ctx& ctx, Tensor<Token> ids, Ending<Ctx> ending) {
    return ctx.forward(model.net(), std::move(ids), std::move(ending)).output;
  };
  detail::CachedDecoding<TestDevice, typename M::Policy> decoding(detail::engine_of(model), net, texts,
                                                                  std::ssize(tokens), 1);
  detail::Contexts contexts(static_cast<std::size_t>(texts));
  detail::Logits<float> cached;
  for (std::size_t end = tokens.size() - 3; end <= tokens.size(); ++end) {
    for (std::size_t text = 0; text < contexts.size(); ++text)
      contexts[text] = std::span(tokens).first(end).subspan(19 * text);
    cached = decoding.next_logits(contexts);
  }
  const auto values = [&](const detail::Logits<float>& own) {
    return std::vector(own.values().data, own.values().data + texts * own.values().cols);
  };
  return {values(cached), values(detail::last_logits(model, contexts, 1))};
}

/// On a GPU, these heads and widths reach flash decoding with several splits, and the GEMM for few rows.
TEST_P(GenerationOnEveryPath, GivesTheLogitsOfAWholePassOverALongCache) {
  const bool large = !TestDevice::uses_host_memory;
  const std::vector<Token> tokens = random_tokens(1, large ? 700 : 60, 520, 1).values;
  for (const auto& [head_dim, texts] : {std::pair<Index, Index>{128, 1}, {96, large ? 11 : 2}, {256, 3}, {8, 2}}) {
    const DecoderConfig config{.shape = {520, large ? 520 : 16, 2, 6, 2, large ? 1000 : 8},
                               .head_dim = head_dim,
                               .windows = {large ? 301 : 21, 0},
                               .init_deviation = 0.05,
                               .qkv_bias = true};
    auto exact = make_model(device(), Decoder<>(config));
    const auto [cached, whole] = cached_and_whole(exact, tokens, texts);
    EXPECT_LT(relative_error(cached, whole), 1e-4) << head_dim;
    auto narrow = exact.clone<bf16>();
    narrow.adapt("*_proj.weight");
    EXPECT_LT(relative_error(cached_and_whole(narrow, tokens, texts).first, whole), 0.04) << head_dim;
    if (!large || head_dim == 8) continue;
    const auto launches = Predictor(narrow).explain(buffer(tokens.data(), texts, 1)).segments.front().launches;
    EXPECT_TRUE(runs_on(Path::portable, launches, "linear + swiglu for few rows"));
  }
}

TEST_P(Generation, FollowsEachTextAcrossTheSwitchOfLongrope) {
  DecoderConfig config = sampled_config();
  config.rotary = {.theta = 20,
                   .scaling = Rotary::Scaling::longrope,
                   .original_length = 6,
                   .short_factors = {1, 1, 1},
                   .long_factors = {3, 5, 9}};
  auto model = make_model(device(), Decoder<>(config));
  expect_cache_changes_nothing(model, {.tokens = 20});
}

TEST_P(Generation, CarriesTheStatesAndPositionsOfATypedNet) {
  const Init init = Init::normal(0.5);
  const Attention<> attention({.width = 16, .heads = 2, .rotary = std::nullopt, .init = init});
  auto model =
      make_model(device(), Stack(Embedding<>({23, 16, init}), LearnedPositions<>({40, 16, init}),
                                 RgLru<>({.width = 16, .blocks = 2}), attention, Linear<>({16, 23, true, init})));
  expect_cache_changes_nothing(model, {.tokens = 30});
}

TEST_P(Generation, ReportsEachTokenAsItComes) {
  auto model = make_model(device(), Decoder<>(sampled_config()));
  Prompts seen(2);
  const auto note = [&](Index prompt, Token token) { seen.at(prompt).push_back(token); };
  const Prompts added = generate_each(model, {{1}, {1}}, {.tokens = 9, .temperature = 3, .on_token = note});
  EXPECT_EQ(seen, added);
  EXPECT_NE(added[0], added[1]);
}

TEST_P(Generation, RefusesWhatItCannotDo) {
  auto model = make_model(
      device(), Stack(Embedding<>({23, 16}), Attention<>({.width = 16, .heads = 2, .causal = false}), linear(16, 23)));
  EXPECT_EQ(generate(model, {1, 2}, {.tokens = 2}).size(), 2U);
  EXPECT_TRUE(throws([&] { generate(model, {1, 2}, {.cache = true}); }, {"causal"}));
  EXPECT_TRUE(throws([&] { generate(model, {1}, {.top_k = -1}); }, {"top_k"}));
  EXPECT_TRUE(throws([&] { generate(model, {1}, {.top_p = 0}); }, {"top_p"}));
  EXPECT_TRUE(throws([&] { generate_each(model, {{1}, {}}); }, {"empty"}));
}

/// Five tokens matter, which lie in several chunks or all in one.
TEST_P(Generation, DrawsFromTheTokensThatTopKAndTopPKeep) {
  const std::vector<double> odds{0.1, 0.4, 0.05, 0.3, 0.15};
  auto& own = device();
  const auto expect_shares = [&](const GenerateOptions& options, const std::vector<double>& expected) {
    constexpr Index draws = 10000;
    for (const std::size_t apart : {1, 75}) {
      std::vector<double> values(4 * apart + 1, -40);
      for (std::size_t i = 0; i < odds.size(); ++i) values[i * apart] = std::log(odds[i]);
      const detail::Logits<double> logits(own, 1, std::ssize(values));
      logits.set_row(0, values.data(), options.temperature);
      std::vector<double> shares(values.size());
      for (Index i = 0; i < draws; ++i)
        shares.at(detail::Sampler(logits, 0, options).draw(RandomKey(1).fork(i))) += 1.0 / draws;
      for (std::size_t i = 0; i < odds.size(); ++i)
        EXPECT_NEAR(shares[i * apart], expected[i], expected[i] > 0 ? 0.015 : 0) << i;
    }
  };
  expect_shares({}, odds);
  expect_shares({.temperature = 0}, {0, 1, 0, 0, 0});
  expect_shares({.top_k = 9}, {0.1, 0.4, 0.05, 0.3, 0.15});
  expect_shares({.top_k = 2}, {0, 0.4 / 0.7, 0, 0.3 / 0.7, 0});
  expect_shares({.top_p = 0.8}, {0, 0.4 / 0.85, 0, 0.3 / 0.85, 0.15 / 0.85});
  expect_shares({.top_k = 3, .top_p = 0.8}, {0, 0.4 / 0.7, 0, 0.3 / 0.7, 0});
  expect_shares({.temperature = 0.5, .top_p = 0.8}, {0, 0.16 / 0.25, 0, 0.09 / 0.25, 0});
}

}  // namespace
}  // namespace laminate::test
