#pragma once

#include <laminate/models/families/all.hpp>
#include <laminate/models/hf/config.hpp>
#include <laminate/models/hf/rotary_keys.hpp>
#include <set>

namespace laminate {

namespace detail {

inline constexpr Index most_layers = 4096;

/// Settings that change the math, and that the decoder does not have.
inline void refuse_unsupported(const Fields& fields) {
  const auto activation = fields.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") refuse_setting(fields, "hidden_act", "only silu is");
  if (fields.get("attention_dropout", 0.0) != 0) refuse_setting(fields, "attention_dropout", "set it to 0");
  if (fields.get<std::string>("transformers_weights", "model.safetensors") != "model.safetensors")
    refuse_setting(fields, "transformers_weights", "remove it, and name the weights model.safetensors");
  if (!fields.get("is_causal", true)) refuse_setting(fields, "is_causal", "attention is always causal");
  for (const char* key : {"rope_interleaved", "use_mrope"}) {
    if (fields.get(key, false)) refuse_setting(fields, key, "only false is");
  }
  for (const char* key : {"dual_chunk_attention_config", "mrope_section", "attn_logit_softcapping",
                          "final_logit_softcapping", "attention_chunk_size"}) {
    if (fields.find(key) != nullptr) refuse_setting(fields, key, "it must be absent");
  }
}

/// Whether there is a "quantization_config", which must then be bitsandbytes' NF4.
inline bool read_quantised(const Fields& fields) {
  if (fields.find("quantization_config") == nullptr) return false;
  const Fields own = fields.object("quantization_config");
  if (own.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes")
    refuse_setting(own, "quant_method", "only bitsandbytes is");
  if (!own.get("load_in_4bit", own.get("_load_in_4bit", false)))
    refuse_setting(fields, "quantization_config", "only bitsandbytes with load_in_4bit is");
  require(own.get<std::string>("bnb_4bit_quant_type", "fp4") == "nf4", own.source(),
          ": \"bnb_4bit_quant_type\" must be nf4; FP4, which is its default, is not supported");
  return true;
}

/// "layer_types", where a config has it, says which layers use the family's window.
inline std::vector<Index> read_windows(const Fields& fields, const Family& family, const DecoderConfig& config) {
  const Index layers = config.shape.layers;
  const Index window = family.window(fields);
  std::vector<Index> windows(static_cast<std::size_t>(layers), window);
  if (const Json* kinds = fields.find("layer_types")) {
    require(kinds->is_array() && kinds->size() == windows.size(), fields.source(), ": \"layer_types\" must list ",
            layers, " layers");
    for (std::size_t i = 0; i < windows.size(); ++i) {
      const auto kind = fields.as<std::string>((*kinds)[i], "layer_types");
      require(kind == "full_attention" || kind == "sliding_attention", fields.source(), ": \"layer_types\" has ", kind,
              ", which is not supported; full_attention and sliding_attention are");
      require(kind == "full_attention" || window > 0, fields.source(),
              ": \"layer_types\" has sliding_attention, but this ", family.model_type,
              " config has no sliding_window in use");
      if (kind == "full_attention") windows[i] = 0;
    }
  } else {
    for (Index layer = 0; Index& own : windows) own = family.slides(fields, config, layer++) ? window : 0;
  }
  return windows;
}

inline std::vector<Token> read_end_tokens(const Fields& fields) {
  std::vector<Token> tokens;
  if (const Json* listed = fields.find("eos_token_id")) {
    for (const Json& token : listed->is_array() ? *listed : Json::array({*listed})) {
      tokens.push_back(convert<Token>(fields.as<Index>(token, "eos_token_id")));
    }
  }
  return tokens;
}

inline void read_rotaries(const Fields& fields, const Family& family, Index context_length, DecoderConfig& config) {
  const auto read = [&](const Json& keys) {
    return read_rotary({keys, fields.source()}, family, config.head_dim, context_length, refuse_unsupported);
  };
  const bool by_type = family.sliding_theta != nullptr;
  config.rotary = by_type ? read(rotary_keys_of(fields, family, "full_attention")) : read(fields.json());
  if (by_type) config.sliding_rotary = read(rotary_keys_of(fields, family, "sliding_attention"));
}

/// `config` with its defaults spelled out, and without what does not change the math.
inline DecoderConfig canonical(DecoderConfig config) {
  if (config.shape.kv_heads == dynamic) config.shape.kv_heads = config.shape.heads;
  config.head_dim = head_size(config.head_dim, config.shape.width, config.shape.heads);
  if (widest_window(config) == 0) config.windows.clear();
  if (std::ranges::count(config.rotates, false) == 0) config.rotates.clear();
  if (config.windows.empty() || config.sliding_rotary == config.rotary) config.sliding_rotary.reset();
  config.recomputed_layers = 0;
  return config;
}

inline DecoderConfig read_decoder(const Fields& fields, const Family& family, Index context_length) {
  DecoderConfig config;
  DecoderShape& shape = config.shape;
  shape = {.vocabulary = read_size(fields, "vocab_size"),
           .width = read_size(fields, "hidden_size"),
           .layers = read_size(fields, "num_hidden_layers", most_layers),
           .heads = read_size(fields, "num_attention_heads"),
           .hidden = read_size(fields, "intermediate_size")};
  shape.kv_heads =
      fields.find("num_key_value_heads") != nullptr ? read_size(fields, "num_key_value_heads") : shape.heads;
  require(shape.heads % shape.kv_heads == 0, fields.source(), ": \"num_key_value_heads\" (", shape.kv_heads,
          ") must divide \"num_attention_heads\" (", shape.heads, ")");
  if (fields.find("head_dim") != nullptr) config.head_dim = read_size(fields, "head_dim");
  config.head_dim = head_size(config.head_dim, shape.width, shape.heads);
  require(config.head_dim > 0, fields.source(), ": \"head_dim\" must be positive, but is ", config.head_dim);

  read_rotaries(fields, family, context_length, config);
  config.norm_eps = fields.get("rms_norm_eps", 1e-6);
  config.init_deviation = fields.get("initializer_range", 0.02);
  config.tied = fields.get("tie_word_embeddings", false);
  family.read(fields, config);
  require(config.head_dim % 2 == 0 || config.design.learned_positions > 0, fields.source(),
          ": \"head_dim\" must be even, but is ", config.head_dim);
  config.windows = read_windows(fields, family, config);
  if (fields.find("pad_token_id") != nullptr) {
    const auto id = fields.get<Index>("pad_token_id");
    require(id >= -shape.vocabulary && id < shape.vocabulary, fields.source(), ": \"pad_token_id\" is ", id,
            ", which is outside the vocabulary of ", shape.vocabulary,
            "; set it to null for none, since an absent key takes the default of ", family.model_type);
    config.padding = static_cast<Token>(id < 0 ? id + shape.vocabulary : id);
  }
  return canonical(config);
}

inline HubConfig parse_hub_config(const Json& json, const std::string& source) {
  const Family& family = family_of(Fields(json, source));
  Json complete = Json::parse(family.defaults);
  complete.update(json);
  Json translated = complete;
  family.translate({complete, source}, translated);
  const Fields fields(translated, source);
  refuse_unsupported(fields);
  HubConfig config{.dtype = fields.get("dtype", fields.get<std::string>("torch_dtype", "")), .json = json.dump()};
  if (fields.find("max_position_embeddings") != nullptr)
    config.context_length = read_size(fields, "max_position_embeddings", INT32_MAX);
  config.decoder = read_decoder(fields, family, config.context_length);
  config.end_tokens = read_end_tokens(fields);
  config.quantised = read_quantised(fields);
  return config;
}

}  // namespace detail

LAMINATE_INLINE HubConfig read_hub_config(const std::filesystem::path& path) {
  const bool is_folder = std::filesystem::is_directory(path);
  const auto file = is_folder ? path / "config.json" : path;
  HubConfig config = detail::parse_hub_config(detail::read_object(file), file.string());
  if (!is_folder) return config;
  config.folder = path;
  std::set<Token> known(config.end_tokens.begin(), config.end_tokens.end());
  for (const Token token : detail::generation_end_tokens(path)) {
    if (known.insert(token).second) config.end_tokens.push_back(token);
  }
  return config;
}

LAMINATE_INLINE void grow_vocabulary(HubConfig& config, Index tokens) {
  Index& vocabulary = config.decoder.shape.vocabulary;
  if (tokens <= vocabulary) return;
  detail::Json json = detail::parse_object(config.json, "the config's JSON");
  const bool nested = json.contains("model_type") &&  // which a preset lacks
                      detail::family_of({json, "the config's JSON"}).tensors.exports_passed_over;
  detail::Json& text = nested ? json["text_config"] : json;
  text["vocab_size"] = tokens;
  if (config.decoder.padding) text["pad_token_id"] = *config.decoder.padding;  // it may have counted from the end
  detail::read_size({text, "the grown config"}, "vocab_size");
  config.json = json.dump();
  config.new_tokens += tokens - std::exchange(vocabulary, tokens);
}

namespace detail {

LAMINATE_INLINE void untie(HubConfig& config) {
  Json json = parse_object(config.json, "the config's JSON");
  json["tie_word_embeddings"] = config.decoder.tied = false;
  if (json.value("text_config", Json()).is_object()) json["text_config"]["tie_word_embeddings"] = false;
  config.json = json.dump();
}

LAMINATE_INLINE std::vector<Token> generation_end_tokens(const fs::path& folder) {
  const fs::path path = folder / "generation_config.json";
  return fs::exists(path) ? read_end_tokens({read_object(path), path.string()}) : std::vector<Token>{};
}

LAMINATE_INLINE HubConfig hub_config_from(const std::string& text, const std::string& source) {
  return parse_hub_config(parse_object(text, source), source);
}

LAMINATE_INLINE HubConfig model_named(const std::string& name) {
  if (const auto preset = decoder_preset(name)) {
    require(!std::filesystem::exists(std::filesystem::path(name) / "config.json"), "--model ", name,
            " is both a preset and a folder; write ./", name, " for the folder, or rename it");
    return {.decoder = *preset, .context_length = name == "tiny" ? 128 : 2048};
  }
  require(std::filesystem::exists(name), "--model ", name,
          " is neither a path that exists nor a preset (tiny, 135m, 1b, 7b)");
  const fs::path path(name);
  require(path.extension() != ".safetensors", "--model ", name, " is a file of tensors, but must be a model's folder");
  require(fs::exists(path / "config.json") || !fs::exists(path / "model" / "config.json"), "--model ", name,
          " has no config.json; for the model that was trained there, give ", (path / "model").string());
  for (const fs::path& adapter : {path, path / "adapter"}) {
    require(fs::exists(path / "config.json") || !fs::exists(adapter / "adapter_config.json"), "--model ", name,
            " has only an adapter; give its base as --model, and --adapter ", adapter.string());
  }
  return read_hub_config(path);
}

}  // namespace detail
}  // namespace laminate
