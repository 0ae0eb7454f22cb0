#pragma once
/// What `generate` and the samples of `train` take from the options.

#include <laminate/io/json.hpp>

#include "job.hpp"

namespace laminate::cli {

struct Prompts {
  Texts tokens;
  GenerateOptions settings;

  /// The names of the options start with `prefix`. There are no `tokens` if they give no prompt.
  Prompts(const Options& options, const HubConfig& config, const std::string& prefix)
      : settings{.tokens = options.tokens,
                 .temperature = options.temperature,
                 .seed = options.seed,
                 .context_length = config.context_length,
                 .end_tokens = config.end_tokens,
                 .top_k = options.top_k,
                 .top_p = options.top_p,
                 .cache = !options.no_cache} {
    const Index vocabulary = config.decoder.shape.vocabulary;
    for (const auto& [name, ids] : {std::pair{"ids", options.ids}, {"stop", options.stop}}) {
      for (const Index id : ids)
        require(id < vocabulary, prefix, name, ": token ", id, " is outside the vocabulary of ", vocabulary);
    }
    settings.end_tokens.insert(settings.end_tokens.end(), options.stop.begin(), options.stop.end());
    settings.end_tokens.insert(settings.end_tokens.end(), config.taught_end_tokens.begin(),
                               config.taught_end_tokens.end());

    for (const std::string& text : options.prompts) {
      require(vocabulary == 256, prefix, "prompt is read as bytes, but the model's vocabulary has ", vocabulary,
              " tokens; use the laminate that pip installs or tools/python/text.py generate, or give ", prefix, "ids");
      require(!text.empty(), prefix, "prompt is empty, but there must be a token to continue from");
      const std::vector<unsigned char> bytes(text.begin(), text.end());
      tokens.emplace_back(bytes.begin(), bytes.end());
    }
    if (options.ids.empty()) return;
    const auto lengths = options.lengths.empty() ? std::vector<Index>{std::ssize(options.ids)} : options.lengths;
    const Index total = std::reduce(lengths.begin(), lengths.end());
    require(total == std::ssize(options.ids), prefix, "lengths add up to ", total, ", but ", prefix, "ids has ",
            options.ids.size(), " tokens");
    for (auto first = options.ids.begin(); const Index length : lengths) {
      tokens.emplace_back(first, first + length);
      first += length;
    }
  }
};

/// A byte model's text, with what would upset a terminal replaced.
inline std::string printable_text(const std::vector<Token>& bytes) {
  std::string text(bytes.begin(), bytes.end());
  std::ranges::replace_if(text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c == 127; }, '?');
  return detail::Json::parse(detail::Json(text).dump(-1, ' ', false, detail::Json::error_handler_t::replace));
}

}  // namespace laminate::cli
