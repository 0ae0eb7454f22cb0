#pragma once

#include <laminate/io/checkpoint_file.hpp>
#include <laminate/io/folder.hpp>
#include <laminate/io/weights.hpp>
#include <laminate/models/hf/config-inl.hpp>
#include <laminate/models/hf/export.hpp>

namespace laminate::detail {

/// The keys that describe `config`, as the plainest family that might express it.
inline Json decoder_json(const DecoderConfig& config) {
  const Family& family = family_of(config);
  Json json{{"model_type", family.model_type},
            {"architectures", Json::array({family.architecture})},
            {"vocab_size", config.shape.vocabulary},
            {"hidden_size", config.shape.width},
            {"num_hidden_layers", config.shape.layers},
            {"num_attention_heads", config.shape.heads},
            {"num_key_value_heads", config.shape.kv_heads},
            {"intermediate_size", config.shape.hidden},
            {"head_dim", config.head_dim},
            {"hidden_act", "silu"},
            {"rms_norm_eps", config.norm_eps},
            {"initializer_range", config.init_deviation},
            {"tie_word_embeddings", config.tied},
            {"attention_bias", config.out_bias},
            {"mlp_bias", config.mlp_bias},
            {"pad_token_id", config.padding ? Json(*config.padding) : Json()}};
  write_rotary(config, family, json);
  family.write(config, json);
  return json;
}

LAMINATE_INLINE std::string fingerprint(const DecoderConfig& config) { return decoder_json(canonical(config)).dump(); }

LAMINATE_INLINE std::string exported_config(const HubConfig& config) {
  const DecoderConfig decoder = canonical(config.decoder);
  const auto describes = [&](const Json& json) {
    if (!json.contains("model_type")) return false;
    const std::string source = "the exported config.json";
    // Without a folder to take them from, an export has only the decoder's tensors.
    if (config.folder.empty() && family_of(Fields(json, source)).tensors.exports_passed_over) return false;
    return parse_hub_config(json, source).decoder == decoder;
  };
  Json json = parse_object(config.json, "the config's JSON");
  if (!describes(json)) {
    if (json.value("text_config", Json()).is_object())
      json = {{"bos_token_id", json.value("bos_token_id", json["text_config"].value("bos_token_id", Json()))}};
    for (const char* stale :
         {"rope_parameters", "rope_scaling", "original_max_position_embeddings", "sliding_window", "use_sliding_window",
          "layer_types", "no_rope_layers", "partial_rotary_factor", "final_logit_softcapping"})
      json.erase(stale);
    json["max_position_embeddings"] = config.context_length;
    json.update(decoder_json(decoder));
    json["eos_token_id"] = config.end_tokens.empty() ? Json() : Json(config.end_tokens);
    json.emplace("bos_token_id", nullptr);
    require(describes(json), "no ", family_names("or"),
            " config.json has this decoder's mix of layers, biases, names, windows and rotary settings");
  }
  json.erase("quantization_config");   // weights are exported dequantised
  json.erase("transformers_weights");  // the export may be in shards
  json.erase("auto_map");              // it names code that is not copied
  // transformers' Ministral has no default for it.
  if (json["model_type"] == "ministral" || (json["model_type"] == "mistral" && json.contains("layer_types")))
    json["head_dim"] = decoder.head_dim;
  if (json.contains("torch_dtype") || !json.contains("dtype")) json["torch_dtype"] = config.dtype;
  json["dtype"] = config.dtype;
  for (const char* part : {"text_config", "vision_config"}) {
    if (!json.value(part, Json()).is_object()) continue;
    for (const char* stale : {"torch_dtype", "quantization_config"}) json[part].erase(stale);
    json[part]["dtype"] = config.dtype;
  }
  return json.dump(2) + '\n';
}

LAMINATE_INLINE const TensorLayout& loaded_layout(const DecoderConfig& config) { return family_of(config).tensors; }

LAMINATE_INLINE const TensorLayout& exported_layout(const HubConfig& config) {
  const Json json = Json::parse(exported_config(config));
  return family_of(Fields(json, "the exported config.json")).tensors;
}

/// Copies a file's contents, so that an export does not depend on a link into a hub's cache.
inline void copy_contents(const fs::path& file, const fs::path& folder) {
  const File source = File::open(file);
  write_text(folder / file.filename(), source.read(0, source.size()));
}

inline void copy_tokenizer(const fs::path& from, const fs::path& to) {
  const fs::path settings = from / "tokenizer_config.json";
  const auto names_own_class = [&] {
    const File file = File::open(settings);
    return file.read(0, file.size()).find("\"auto_map\"") != std::string::npos;
  };
  const bool has_code = fs::is_regular_file(settings) && names_own_class();
  for (const auto& entry : fs::directory_iterator(from)) {
    const std::string name = entry.path().filename().string();
    const auto starts = [&](const char* prefix) { return name.starts_with(prefix); };
    if (name == "additional_chat_templates") fs::copy(entry.path(), to / name, fs::copy_options::recursive);
    constexpr const char* prefixes[] = {"tokenizer",     "vocab.",         "merges.", "special_tokens_map.",
                                        "added_tokens.", "chat_template.", "tekken.", "spiece."};
    const bool belongs =
        std::ranges::any_of(prefixes, starts) || name.ends_with(".tiktoken") || (has_code && name.ends_with(".py"));
    if (belongs && entry.is_regular_file()) copy_contents(entry.path(), to);
  }
}

/// Makes transformers' `generate` stop at the taught end tokens too. That reads generation_config.json or, if there is
/// none, the special tokens of config.json.
inline void add_end_tokens(const fs::path& folder, const HubConfig& origin) {
  std::set<Token> taught = origin.taught_end_tokens;
  if (taught.empty()) return;
  const fs::path path = folder / "generation_config.json";
  Json json = Json::object();
  if (fs::exists(path)) {
    json = read_object(path);
  } else {
    const Json config = Json::parse(exported_config(origin));
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) json[key] = config.value(key, Json());
  }
  std::vector<Token> tokens = read_end_tokens({json, path.string()});
  for (const Token token : tokens) taught.erase(token);
  if (taught.empty()) return;
  tokens.insert(tokens.end(), taught.begin(), taught.end());
  json["eos_token_id"] = tokens;
  json.erase("_from_model_config");  // it no longer is
  write_text(path, json.dump(2) + '\n');
}

/// The tokenizer, and the settings of generation and of any processor.
inline void copy_companions(const HubConfig& origin, const fs::path& to) {
  if (const fs::path& from = origin.tokenizer.empty() ? origin.folder : origin.tokenizer; !from.empty())
    copy_tokenizer(from, to);
  for (const char* name : {"generation_config.json", "preprocessor_config.json", "processor_config.json"}) {
    if (!origin.folder.empty() && fs::exists(origin.folder / name)) copy_contents(origin.folder / name, to);
  }
  add_end_tokens(to, origin);
}

LAMINATE_INLINE void write_hub_folder(const fs::path& folder, const HubConfig& origin, bool replace,
                                      FunctionRef<void(const fs::path&)> add_weights) {
  const std::string config = exported_config(origin);
  require(!fs::exists(folder / "adapter_config.json"), folder.string(),
          " holds an adapter, which transformers would apply to a model written there; choose another folder");
  write_folder_atomically(folder, replace, holds_weights, [&](const fs::path& partial) {
    write_text(partial / "config.json", config);
    copy_companions(origin, partial);
    add_weights(partial);
  });
}

}  // namespace laminate::detail

namespace laminate {

LAMINATE_INLINE void export_checkpoint(const std::filesystem::path& checkpoint, const std::filesystem::path& folder,
                                       HubConfig origin, bool replace) {
  const SafetensorsReader file(checkpoint);
  require(!verify_checkpoint(file).base, file.name(),
          " lacks the frozen base of its model: use load_checkpoint_weights, and then save_pretrained or save_adapter");
  std::map<std::size_t, std::string> weights;  // in the file's order, which is the model's
  for (const auto& [name, entry] : file.entries()) {
    if (name.starts_with(detail::weight_prefix)) weights[entry.offset] = name;
  }
  require(!weights.empty(), file.name(), " has no weights");
  const auto write = [&]<Floating T>(T /*type*/) {
    origin.dtype = origin.export_dtype.empty() ? ElementTraits<T>::name : origin.export_dtype;
    detail::HubWeights tensors(origin);
    for (const auto& weight : weights) {
      const TensorEntry& entry = file.entry(weight.second);
      const std::string name = weight.second.substr(std::strlen(detail::weight_prefix));
      tensors.add(name, entry.shape, [&] { return file.read<T>(weight.second); });
    }
    detail::write_hub_folder(folder, origin, replace, [&](const std::filesystem::path& into) { tensors.write(into); });
  };
  const std::string& dtype = file.entry(weights.begin()->second).dtype;
  dtype == "BF16" ? write(bf16{}) : dtype == "F64" ? write(double{}) : write(float{});
}

}  // namespace laminate
