#pragma once

/// Hugging Face's config.json, for the model types in models/families. A key means what it means to transformers for
/// that type, and an absent one takes transformers' default.

#include <filesystem>
#include <laminate/models/decoder.hpp>
#include <set>
#include <string>
#include <vector>

namespace laminate {

/// A config.json: the decoder that it describes, and what else it says.
struct HubConfig {
  DecoderConfig decoder{};
  std::string dtype{};                  ///< "float32", "bfloat16", …; empty if it does not say
  Index context_length = 2048;          ///< max_position_embeddings
  std::vector<Token> end_tokens{};      ///< where generation stops
  std::filesystem::path folder{};       ///< where the weights and the tokenizer are; empty for a bare config
  std::string json = "{}";              ///< the whole file, so that an export keeps the keys that are not read here
  std::filesystem::path tokenizer{};    ///< the folder whose tokenizer an export takes, if that is not `folder`
  std::set<Token> taught_end_tokens{};  ///< where an export's generation stops too; see Dataset::end_tokens
  Index new_tokens = 0;                 ///< how many of the decoder's last tokens the weights in `folder` lack
  std::string export_dtype{};           ///< "float32", "bfloat16" or "float16"; by default the parameter type
  bool quantised = false;               ///< bitsandbytes has quantised some of the weights in `folder` to NF4
};

/// Reads a Hugging Face folder's config, or a bare config.json.
LAMINATE_INLINE HubConfig read_hub_config(const std::filesystem::path& path);

/// Gives the decoder at least this many tokens. load_pretrained starts each new row of the embedding and of the head at
/// the mean of the old ones, so that new tokens hardly change what the model predicts.
LAMINATE_INLINE void grow_vocabulary(HubConfig& config, Index tokens);

namespace detail {

/// Gives the head a matrix of its own, which load_pretrained starts as a copy of the embedding.
LAMINATE_INLINE void untie(HubConfig& config);

/// Those that a folder's generation_config.json names, if it has one.
LAMINATE_INLINE std::vector<Token> generation_end_tokens(const std::filesystem::path& folder);

/// Reads the text of a config.json. `source` names it in errors.
LAMINATE_INLINE HubConfig hub_config_from(const std::string& text, const std::string& source);

/// What a program's --model means: a preset, a folder or a config.json.
LAMINATE_INLINE HubConfig model_named(const std::string& name);

}  // namespace detail

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/models/hf/config-inl.hpp>
#endif
