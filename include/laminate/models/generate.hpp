#pragma once

#include <algorithm>
#include <cmath>
#include <laminate/train/model.hpp>
#include <numeric>
#include <vector>

namespace laminate {

struct GenerateOptions {
  Index tokens = 64;       ///< the most to add
  double temperature = 1;  ///< 0 always takes the likeliest token
  std::uint64_t seed = 0;
  Index context_length = 2048;      ///< the model sees at most this many of the latest tokens
  std::vector<Token> end_tokens{};  ///< it stops after adding one of these
};

namespace detail {

template <std::floating_point R>
Token sample(std::span<const R> logits, double temperature, RandomKey key) {
  require(std::ranges::all_of(logits, [](R logit) { return std::isfinite(logit); }),
          "the model's logits are not finite");
  const auto best = std::ranges::max_element(logits);
  if (temperature == 0) return static_cast<Token>(best - logits.begin());
  std::vector<double> cumulative(logits.size());
  std::transform_inclusive_scan(logits.begin(), logits.end(), cumulative.begin(), std::plus{},
                                [&](R logit) { return std::exp((logit - *best) / temperature); });
  return static_cast<Token>(std::ranges::lower_bound(cumulative, key.uniform() * cumulative.back()) -
                            cumulative.begin());
}

/// `next_logits` is given the latest tokens, as [1, length].
template <std::invocable<Buffer<const Token>> NextLogits>
std::vector<Token> continue_text(std::vector<Token> text, const GenerateOptions& options,
                                 const NextLogits& next_logits) {
  require(!text.empty(), "the prompt is empty, but must have a token to continue from");
  require(options.tokens >= 0 && options.context_length > 0,
          "tokens must not be negative, and context_length must be positive");
  require_non_negative("temperature", options.temperature);
  const auto given = std::ssize(text);
  for (Index added = 0; added < options.tokens; ++added) {
    const Index length = std::min<Index>(std::ssize(text), options.context_length);
    const auto logits = next_logits(buffer<const Token>(text.data() + (std::ssize(text) - length), 1, length));
    const std::span last(&logits(logits.rows - 1, 0), static_cast<std::size_t>(logits.cols));
    text.push_back(sample(last, options.temperature, RandomKey(options.seed).fork(added)));
    if (std::ranges::count(options.end_tokens, text.back()) > 0) break;
  }
  return {text.begin() + given, text.end()};
}

}  // namespace detail

/// The tokens that a language model adds to `prompt`. It runs the whole context for each one, with no cache:
/// this is for looking at a model, not for serving it.
template <AnyModel M>
std::vector<Token> generate(M& model, std::vector<Token> prompt, const GenerateOptions& options = {}) {
  return detail::continue_text(std::move(prompt), options,
                               [&](Buffer<const Token> tokens) { return model.predict(tokens); });
}

}  // namespace laminate
