#pragma once
/// Times sampling on the wall clock, from the first new token to the last.

#include <chrono>
#include <laminate/models/any_decoder.hpp>
#include <laminate/models/generate.hpp>

#include "../common/harness.hpp"
#include "../common/models.hpp"

namespace laminate::bench {

struct GenerateCase {
  std::string model;
  Index prompts;
  Index length;  ///< of each
  Index tokens = 256;
};

/// A token from the cache must be as likely as the likeliest, up to rounding, when the whole text runs without one.
template <AnyModel M>
void check_greedy(M& model, const std::vector<std::vector<Token>>& prompts) {
  std::vector<Token> text = prompts.back();
  const std::vector<Token> added = generate_each(model, prompts, {.tokens = 8, .temperature = 0}).back();
  text.insert(text.end(), added.begin(), added.end());
  const auto logits = model.predict(buffer(text, 1, std::ssize(text)));
  for (Index row = std::ssize(prompts.back()) - 1; const Token token : added) {
    const auto [least, most] = std::ranges::minmax(std::span(&logits(row, 0), static_cast<std::size_t>(logits.cols)));
    require(most - logits(row, token) <= 0.03 * (most - least), "generation is wrong: its token has a logit of ",
            logits(row, token), ", and the likeliest has ", most);
    ++row;
  }
}

template <PrecisionName T, Device D>
void add_generate_case(const std::string& device_name, const GenerateCase& task) {
  const auto name = message("generate/", device_name, '/', task.model, '/', task.prompts, 'x', task.length, "/token");
  add_case(name, 3, [task](benchmark::State& state) {
    using Clock = std::chrono::steady_clock;
    D device;
    const DecoderConfig config = find_model(task.model).config;
    auto model = make_model<T>(device, AnyDecoder<ContextOf<D, T>>(config));
    std::vector prompts(static_cast<std::size_t>(task.prompts),
                        std::vector<Token>(static_cast<std::size_t>(task.length)));
    for (std::uint64_t index = 0; std::vector<Token>& prompt : prompts) {
      for (Token& token : prompt) token = static_cast<Token>(RandomKey(index++).bits() % config.shape.vocabulary);
    }
    std::vector<Clock::time_point> times;
    const GenerateOptions options{.tokens = 1 + task.tokens, .on_token = [&](Index prompt, Token /*token*/) {
                                    if (prompt == task.prompts - 1) times.push_back(Clock::now());
                                  }};
    check_greedy(model, prompts);
    for ([[maybe_unused]] auto iteration : state) {
      times.clear();
      generate_each(model, prompts, options);
      state.SetIterationTime(std::chrono::duration<double>(times.back() - times.front()).count() /
                             static_cast<double>(task.tokens));
    }
    state.counters["peak_bytes"] = static_cast<double>(device.memory().peak_bytes());
  });
}

void add_cuda_generate_cases();

}  // namespace laminate::bench
