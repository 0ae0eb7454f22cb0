#pragma once

#include <algorithm>
#include <laminate/io/json.hpp>
#include <laminate/models/decoder_config.hpp>
#include <laminate/models/families/tensor_layout.hpp>
#include <span>
#include <string_view>

namespace laminate::detail {

/// What sets one Hugging Face model type apart from the others. models/hf reads and writes the keys that all share.
struct Family {
  std::string_view model_type;
  std::string_view architecture;  ///< transformers' class

  /// In JSON, the values of absent keys, where they are not Llama's. A key that is null is not absent.
  std::string_view defaults = "{}";

  /// Rewrites `json`, a copy of `fields`, into the keys that Llama has for the same things.
  void (*translate)(const Fields& fields, Json& json) = [](const Fields&, Json&) {};

  /// Null unless "rope_parameters" has an object for each layer type. It gives the sliding layers' default theta.
  double (*sliding_theta)(const Fields& fields) = nullptr;

  bool rotates_in_part = false;                          ///< it honours "partial_rotary_factor"
  std::span<const std::string_view> longrope_aliases{};  ///< rope types that mean longrope to it

  /// The size of the sliding window, or 0 for none, and without "layer_types" whether a layer has it. `read` comes
  /// first.
  Index (*window)(const Fields& fields) = [](const Fields&) { return Index{0}; };
  bool (*slides)(const Fields& fields, const DecoderConfig& config,
                 Index layer) = [](const Fields&, const DecoderConfig&, Index) { return true; };

  /// Sets what else of a decoder depends on the family.
  void (*read)(const Fields& fields, DecoderConfig& config) = [](const Fields&, DecoderConfig&) {};

  /// For an export: whether the decoder has what this family adds to the earlier ones, and the keys that say so.
  bool (*is_needed)(const DecoderConfig& config) = [](const DecoderConfig&) { return true; };
  void (*write)(const DecoderConfig& config, Json& json) = [](const DecoderConfig&, Json&) {};

  TensorLayout tensors{};
};

/// For a model with other parts beside its decoder: the keys of its "text_config", with those that only count outside
/// it.
inline Json text_config_of(const Fields& fields, const Family& text) {
  Json json = Json::parse(text.defaults);
  json.update(fields.object("text_config").json());
  json.erase("tie_word_embeddings");
  for (const char* outer :
       {"tie_word_embeddings", "dtype", "torch_dtype", "eos_token_id", "quantization_config", "transformers_weights"}) {
    if (const Json* value = fields.find(outer)) json[outer] = *value;
  }
  return json;
}

inline constexpr Index most_width = Index{1} << 24;

inline Index read_size(const Fields& fields, const std::string& key, Index most = most_width) {
  const auto value = fields.get<Index>(key);
  require(value > 0 && value <= most, fields.source(), ": \"", key, "\" must be from 1 to ", most, ", but is ", value);
  return value;
}

[[noreturn]] inline void refuse_setting(const Fields& fields, const std::string& key, std::string_view supported) {
  throw Error(message(fields.source(), ": \"", key, "\" is ", excerpt(fields.at(key)), ", which is not supported; ",
                      supported));
}

inline Index read_sliding_window(const Fields& fields) {
  return fields.find("sliding_window") != nullptr ? read_size(fields, "sliding_window", INT32_MAX) : 0;
}

/// For the families whose window has a switch.
inline Index read_switched_window(const Fields& fields) {
  return fields.get("use_sliding_window", false) ? read_sliding_window(fields) : 0;
}

/// A positive number, which is 1 by default.
inline double read_factor(const Fields& fields, const std::string& key) {
  const double factor = fields.get(key, 1.0);
  if (factor <= 0) refuse_setting(fields, key, "it must be positive");
  return factor;
}

inline void require_tanh_gelu(const Fields& fields, const std::string& key) {
  const auto name = fields.get<std::string>(key, "gelu_new");
  if (name != "gelu_new" && name != "gelu_pytorch_tanh")
    refuse_setting(fields, key, "gelu_new and gelu_pytorch_tanh are");
}

/// Optional biases on all of attention's projections.
inline void read_attention_bias(const Fields& fields, DecoderConfig& config) {
  config.qkv_bias = config.out_bias = fields.get("attention_bias", false);
}

/// Those, and optional biases on all of the feed-forward layer's.
inline void read_biases(const Fields& fields, DecoderConfig& config) {
  read_attention_bias(fields, config);
  config.mlp_bias = fields.get("mlp_bias", false);
}

inline Index widest_window(const DecoderConfig& config) {
  return config.windows.empty() ? 0 : std::ranges::max(config.windows);
}

inline Json layer_types(const DecoderConfig& config) {
  Json kinds = Json::array();
  for (std::size_t i = 0; std::cmp_less(i, config.shape.layers); ++i)
    kinds.push_back(i < config.windows.size() && config.windows[i] > 0 ? "sliding_attention" : "full_attention");
  return kinds;
}

inline void write_layer_types(const DecoderConfig& config, Json& json) {
  if (widest_window(config) > 0) json["sliding_window"] = widest_window(config);
  json["layer_types"] = layer_types(config);
}

inline void write_switched_window(const DecoderConfig& config, Json& json) {
  json["use_sliding_window"] = widest_window(config) > 0;
  if (widest_window(config) > 0) write_layer_types(config, json);
}

}  // namespace laminate::detail
