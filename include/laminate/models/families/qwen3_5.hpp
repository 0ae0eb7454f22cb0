#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

inline constexpr TensorLayout::Rename qwen3_5_renames[] = {{"model.", "model.language_model."}};
inline constexpr const char* qwen3_5_others[] = {"model.visual.*", "mtp.*"};

/// Whether each layer has the gated delta rule.
inline std::vector<bool> read_linear_layers(const Fields& fields, Index layers) {
  std::vector<bool> linear;
  const Json* kinds = fields.find("linear_layer_types");
  require(kinds == nullptr || (kinds->is_array() && std::ssize(*kinds) == layers), fields.source(),
          ": \"layer_types\" must list ", layers, " layers");
  for (std::size_t i = 0; kinds != nullptr && i < kinds->size(); ++i) {
    const auto kind = fields.as<std::string>((*kinds)[i], "layer_types");
    require(kind == "linear_attention" || kind == "full_attention", fields.source(), ": \"layer_types\" has ", kind,
            ", which is not supported; linear_attention and full_attention are");
    linear.push_back(kind == "linear_attention");
  }
  for (Index i = std::ssize(linear); i < layers; ++i)
    linear.push_back((i + 1) % read_size(fields, "full_attention_interval") != 0);
  return linear;
}

/// Three layers of four have a GatedDeltaNet. The others gate their attention, and rotate a quarter of each head. Norms
/// multiply by 1 + weight.
inline constexpr Family qwen3_5_text{
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
                    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
                    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4})",
    .translate =
        [](const Fields& /*fields*/, Json& json) {
          json["linear_layer_types"] = json.value("layer_types", Json());
          json.erase("layer_types");
          // It tells an image's axes apart, and changes nothing for text.
          for (const char* key : {"rope_parameters", "rope_scaling"}) {
            if (json.value(key, Json()).is_object()) json[key].erase("mrope_section");
          }
        },
    .rotates_in_part = true,
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          read_attention_bias(fields, config);
          config.qk_norm = DecoderConfig::QkNorm::each_head;
          config.gated_attention = true;
          config.design.norm = DecoderDesign::Norm::offset_rms;
          config.design.delta = {
              read_linear_layers(fields, config.shape.layers),   read_size(fields, "linear_num_key_heads", 1024),
              read_size(fields, "linear_num_value_heads", 1024), read_size(fields, "linear_key_head_dim", 1024),
              read_size(fields, "linear_value_head_dim", 1024),  read_size(fields, "linear_conv_kernel_dim", 4)};
        },
    .is_needed = [](const DecoderConfig& config) { return config.design.delta.has_value(); },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json["partial_rotary_factor"] = config.rotary.fraction;
          if (!config.design.delta) return;
          const DecoderDesign::Delta& delta = *config.design.delta;
          for (const bool linear : delta.linear)
            json["layer_types"].push_back(linear ? "linear_attention" : "full_attention");
          json.update({{"linear_num_key_heads", delta.key_heads},
                       {"linear_num_value_heads", delta.value_heads},
                       {"linear_key_head_dim", delta.key_dim},
                       {"linear_value_head_dim", delta.value_dim},
                       {"linear_conv_kernel_dim", delta.taps}});
        },
    .tensors = {.spellings = qwen3_5_renames, .passed_over = qwen3_5_others},
};

/// The same beside a vision tower and a head that predicts several tokens. Neither is loaded, but both go into an
/// export.
inline constexpr Family qwen3_5 = [] {
  Family family = qwen3_5_text;
  family.model_type = "qwen3_5";
  family.architecture = "Qwen3_5ForConditionalGeneration";
  family.defaults = R"({"text_config": {}})";
  family.translate = [](const Fields& fields, Json& json) {
    json = text_config_of(fields, qwen3_5_text);
    qwen3_5_text.translate(fields, json);
  };
  family.is_needed = [](const DecoderConfig& /*config*/) { return false; };
  family.tensors = {.renames = qwen3_5_renames, .passed_over = qwen3_5_others, .exports_passed_over = true};
  return family;
}();

}  // namespace laminate::detail
