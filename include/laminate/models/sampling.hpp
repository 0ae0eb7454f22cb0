#pragma once
/// Draws tokens from logits, on the host.

#include <algorithm>
#include <cmath>
#include <functional>
#include <laminate/core/buffer.hpp>
#include <laminate/core/random.hpp>
#include <laminate/models/logits.hpp>
#include <limits>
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

/// Draws from one row. Odds are against its likeliest token.
template <std::floating_point R>
class Sampler {
public:
  Sampler(const Logits<R>& logits, Index row, const GenerateOptions& options)
      : logits_(logits.row(row)), chunks_(logits.chunks(row)), options_(options) {
    require(std::ranges::all_of(chunks_, [](const LogitChunk<R>& own) { return std::isfinite(own.odds); }),
            "the model's logits are not finite");
    best_ = std::ranges::max(chunks_, {}, &LogitChunk<R>::largest).largest;
  }

  Token draw(RandomKey key) const {
    if (options_.temperature == 0) return at_least(best_).front().token;
    double share = key.uniform();
    if (options_.top_k > 0 || options_.top_p < 1) return pick(narrowed(), share);
    const auto chunk = static_cast<std::size_t>(pick(chunk_odds(), share));
    std::vector<Choice> within;
    add_choices(within, chunk, std::numeric_limits<R>::lowest());
    return pick(within, share);
  }

private:
  struct Choice {
    Token token;  // or the number of a chunk
    double odds;
  };

  double odds_of(R logit) const { return odds_against<double>(logit, best_, options_.temperature); }

  static double total(const std::vector<Choice>& choices) {
    return std::transform_reduce(choices.begin(), choices.end(), 0.0, std::plus{}, std::mem_fn(&Choice::odds));
  }

  /// The choice at this `share` of the total odds. `share` becomes how far into that choice it lies.
  static Token pick(const std::vector<Choice>& choices, double& share) {
    double left = share * total(choices);
    Token last = choices.front().token;
    for (const auto& [token, odds] : choices) {
      if (odds == 0) continue;
      last = token;
      share = left / odds;
      if (share <= 1) break;
      left -= odds;
    }
    return last;
  }

  std::vector<Choice> chunk_odds() const {
    std::vector<Choice> all;
    all.reserve(chunks_.size());
    for (const auto& [largest, odds] : chunks_)
      all.push_back({static_cast<Token>(all.size()), odds * odds_of(largest)});
    return all;
  }

  void add_choices(std::vector<Choice>& choices, std::size_t chunk, R least) const {
    for (std::size_t i = chunk * logit_chunk; i < std::min((chunk + 1) * logit_chunk, logits_.size()); ++i) {
      if (logits_[i] >= least) choices.push_back({static_cast<Token>(i), odds_of(logits_[i])});
    }
  }

  std::vector<Choice> at_least(R least) const {
    std::vector<Choice> choices;
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      if (chunks_[chunk].largest >= least) add_choices(choices, chunk, least);
    }
    return choices;
  }

  /// No token that top_k and top_p keep has a lower logit.
  R lower_bound(bool has_top_k) const {
    if (!has_top_k) {  // the tokens below this add up to less than 1 − top_p
      const double odds = (1 - options_.top_p) * total(chunk_odds()) / static_cast<double>(logits_.size());
      return static_cast<R>(
          std::max<double>(best_ + options_.temperature * std::log(odds / 2), std::numeric_limits<R>::lowest()));
    }
    if (options_.top_k > std::ssize(chunks_)) return std::numeric_limits<R>::lowest();
    std::vector<LogitChunk<R>> chunks(chunks_.begin(), chunks_.end());
    std::ranges::nth_element(chunks, chunks.begin() + options_.top_k - 1, std::greater{}, &LogitChunk<R>::largest);
    return chunks[static_cast<std::size_t>(options_.top_k - 1)].largest;
  }

  /// What top_k and then top_p keep. Tokens that tie with the last one stay too.
  std::vector<Choice> narrowed() const {
    const bool has_top_k = options_.top_k > 0 && options_.top_k < std::ssize(logits_);
    std::vector<Choice> choices = at_least(lower_bound(has_top_k));
    std::vector<double> odds(choices.size());
    std::ranges::transform(choices, odds.begin(), &Choice::odds);
    std::ranges::sort(odds, std::greater{});
    const auto keep_to = [&](double least) {
      std::erase_if(choices, [&](const Choice& own) { return own.odds < least; });
    };
    if (has_top_k) keep_to(odds[static_cast<std::size_t>(options_.top_k - 1)]);
    double left = options_.top_p * total(has_top_k ? choices : chunk_odds());
    const auto last = std::ranges::find_if(odds, [&](double own) { return (left -= own) <= 0; });
    if (options_.top_p < 1 && last != odds.end()) keep_to(*last);
    return choices;
  }

  std::span<const R> logits_;
  std::span<const LogitChunk<R>> chunks_;
  const GenerateOptions& options_;
  R best_;
};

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

/// The tokens that are added to each text. `next_logits` returns Logits with a row for each context.
template <Callable<const Contexts&> NextLogits>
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
      const Token token = Sampler(logits, row, options).draw(row == 0 ? key : key.fork(row));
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
