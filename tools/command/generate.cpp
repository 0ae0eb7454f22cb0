/// `laminate generate`.

#include <iostream>

#include "job.hpp"

namespace laminate::cli {
namespace {

std::vector<Token> checked_tokens(const char* option, const std::vector<Index>& ids, Index vocabulary) {
  for (const Index id : ids)
    require(id < vocabulary, option, ": token ", id, " is outside the vocabulary of ", vocabulary);
  return {ids.begin(), ids.end()};
}

Texts prompts_of(const Options& options, Index vocabulary) {
  Texts prompts;
  for (const std::string& text : options.prompts) {
    require(vocabulary == 256, "--prompt is read as bytes, but the model's vocabulary has ", vocabulary,
            " tokens; use the laminate that pip installs or tools/python/text.py generate, or give --ids");
    require(!text.empty(), "--prompt is empty, but there must be a token to continue from");
    const std::vector<unsigned char> bytes(text.begin(), text.end());
    prompts.emplace_back(bytes.begin(), bytes.end());
  }
  if (!prompts.empty()) return prompts;

  const std::vector<Token> ids = checked_tokens("--ids", options.ids, vocabulary);
  if (options.lengths.empty()) return {ids};
  const Index total = std::reduce(options.lengths.begin(), options.lengths.end());
  require(total == std::ssize(ids), "--lengths add up to ", total, ", but --ids has ", ids.size(), " tokens");
  for (auto first = ids.begin(); const Index length : options.lengths) {
    prompts.emplace_back(first, first + length);
    first += length;
  }
  return prompts;
}

}  // namespace

int generate(const Options& options) {
  const SessionSettings settings = session_settings(options);
  const Index vocabulary = settings.config.decoder.shape.vocabulary;
  const Texts prompts = prompts_of(options, vocabulary);
  std::vector<Token> end_tokens = checked_tokens("--stop", options.stop, vocabulary);
  end_tokens.insert(end_tokens.end(), settings.config.end_tokens.begin(), settings.config.end_tokens.end());
  const auto session = open_loaded_session(settings);

  // The first text is printed as it comes, and the others follow it.
  const bool as_bytes = !options.prompts.empty();
  std::vector<std::string> unprinted = as_bytes ? options.prompts : std::vector<std::string>(prompts.size());
  std::vector<Index> counts(prompts.size());
  const auto print = [&](Index prompt, Token token) {
    const auto own = static_cast<std::size_t>(prompt);
    unprinted[own] += as_bytes ? message(static_cast<char>(token)) : message(counts[own]++ > 0 ? "," : "", token);
    std::cout << std::exchange(unprinted.front(), "") << std::flush;
  };
  session->generate(prompts, {.tokens = options.tokens,
                              .temperature = options.temperature,
                              .seed = options.seed,
                              .context_length = settings.config.context_length,
                              .end_tokens = end_tokens,
                              .top_k = options.top_k,
                              .top_p = options.top_p,
                              .on_token = print});
  for (const std::string& rest : unprinted) std::cout << rest << '\n';
  return 0;
}

}  // namespace laminate::cli
