/// `laminate generate`.

#include <iostream>

#include "prompts.hpp"

namespace laminate::cli {

int generate(const Options& options) {
  const SessionSettings settings = session_settings(options);
  Prompts prompts(options, settings.config, "--");
  const auto session = open_loaded_session(settings);

  // The first text is printed as it comes, and the others follow it.
  const bool as_bytes = !options.prompts.empty();
  std::vector<std::string> unprinted = as_bytes ? options.prompts : std::vector<std::string>(prompts.tokens.size());
  std::vector<Index> counts(prompts.tokens.size());
  prompts.settings.on_token = [&](Index prompt, Token token) {
    const auto own = static_cast<std::size_t>(prompt);
    unprinted[own] += as_bytes ? message(static_cast<char>(token)) : message(counts[own]++ > 0 ? "," : "", token);
    std::cout << std::exchange(unprinted.front(), "") << std::flush;
  };
  session->generate(prompts.tokens, prompts.settings);
  for (const std::string& rest : unprinted) std::cout << rest << '\n';
  return 0;
}

}  // namespace laminate::cli
