#pragma once
/// Draws tokens from logits, on the host.

#include <algorithm>
#include <cmath>
#include <functional>
#include <laminate/core/buffer.hpp>
#include <laminate/core/random.hpp>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

namespace laminate {

struct GenerateOptions {
  Index tokens = 64;       ///< the most to add
  double temperature = 1;  ///< 0 always takes the likeliest token
  std::uint64_t seed = 0;
  Index context_length = 2048;      ///< the model sees at most this many of the latest tokens
  std::vector<Token> end_tokens{};  ///< it stops after adding one of these
  Index top_k = 0;                  ///< only so many of the likeliest tokens are drawn from; 0 for all
  double top_p = 1;                 ///< of those, only the fewest whose probabilities add up to this

  /// Whether to keep each layer's keys, values and state, so that a token costs one row of work. Your own layers must
  /// then treat each row by itself, or mix rows through Attention or a Scan. By default the library's decoders do.
  std::optional<bool> cache{};

  std::function<void(Index prompt, Token token)> on_token{};  ///< is given each token as it is drawn
};

namespace detail {

/// The least odds that top_k and top_p keep. Tokens that tie with the last one stay too.
inline double least_kept_odds(std::vector<double> odds, Index top_k, double top_p) {
  if (top_k > 0 && top_k < std::ssize(odds)) {
    std::ranges::nth_element(odds, odds.begin() + top_k - 1, std::greater{});
    const double last = odds[static_cast<std::size_t>(top_k - 1)];
    std::erase_if(odds, [&](double own) { return own < last; });
  }
  if (top_p == 1) return std::ranges::min(odds);
  const double total = std::reduce(odds.begin(), odds.end());
  // The tokens below this add up to less than 1 − top_p, so they need not be sorted.
  const double negligible = (1 - top_p) * total / static_cast<double>(odds.size());
  std::erase_if(odds, [&](double own) { return own < std::min(negligible, 1.0); });
  std::ranges::sort(odds, std::greater{});
  double sum = 0;
  for (const double own : odds) {
    sum += own;
    if (sum >= top_p * total) return own;
  }
  return odds.back();
}

template <std::floating_point R>
Token sample(std::span<const R> logits, const GenerateOptions& options, RandomKey key) {
  require(std::ranges::all_of(logits, [](R logit) { return std::isfinite(logit); }),
          "the model's logits are not finite");
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<Token>(best - logits.begin());
  std::vector<double> odds(logits.size());
  std::ranges::transform(logits, odds.begin(),
                         [&](R logit) { return std::exp((logit - *best) / options.temperature); });
  const bool keeps_all = options.top_k == 0 && options.top_p == 1;
  const double least = keeps_all ? 0 : least_kept_odds(odds, options.top_k, options.top_p);
  std::transform_inclusive_scan(odds.begin(), odds.end(), odds.begin(), std::plus{},
                                [&](double own) { return own < least ? 0 : own; });
  return static_cast<Token>(std::ranges::lower_bound(odds, key.uniform() * odds.back()) - odds.begin());
}

inline void check_generation(const std::vector<std::vector<Token>>& prompts, const GenerateOptions& options) {
  require(!prompts.empty() && std::ranges::none_of(prompts, &std::vector<Token>::empty),
          "the prompt is empty, but must have a token to continue from");
  require(options.tokens >= 0 && options.context_length > 0,
          "tokens must not be negative, and context_length must be positive");
  require_non_negative("temperature", options.temperature);
  require(options.top_k >= 0, "top_k must not be negative, but is ", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1, "top_p must be above 0 and at most 1, but is ", options.top_p);
}

/// The latest tokens of each text, as many as the model may see. A text that has ended has none.
using Contexts = std::vector<std::span<const Token>>;

/// The tokens that are added to each text. `next_logits` returns a HostMatrix with a row for each context.
template <std::invocable<const Contexts&> NextLogits>
std::vector<std::vector<Token>> continue_texts(std::vector<std::vector<Token>> texts, const GenerateOptions& options,
                                               const NextLogits& next_logits) {
  check_generation(texts, options);
  const auto context_of = [&](std::span<const Token> text) {
    return text.last(std::min(text.size(), static_cast<std::size_t>(options.context_length)));
  };
  Contexts contexts(texts.size());
  std::ranges::transform(texts, contexts.begin(), context_of);
  std::vector<std::vector<Token>> added(texts.size());
  for (Index step = 0; step < options.tokens && !std::ranges::all_of(contexts, std::ranges::empty); ++step) {
    const auto logits = next_logits(contexts);
    const RandomKey key = RandomKey(options.seed).fork(step);
    for (std::size_t i = 0; i < texts.size(); ++i) {
      if (contexts[i].empty()) continue;
      const auto row = static_cast<Index>(i);
      const std::span own(&logits(row, 0), static_cast<std::size_t>(logits.cols));
      const Token token = sample(own, options, row == 0 ? key : key.fork(row));
      texts[i].push_back(token);
      added[i].push_back(token);
      contexts[i] = std::ranges::count(options.end_tokens, token) > 0 ? std::span<const Token>{} : context_of(texts[i]);
      if (options.on_token) options.on_token(row, token);
    }
  }
  return added;
}

/// Tokens, as a batch of one sequence.
inline Buffer<const Token> as_sequence(std::span<const Token> tokens) {
  return buffer<const Token>(tokens.data(), 1, std::ssize(tokens));
}

}  // namespace detail
}  // namespace laminate
