#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

inline constexpr TensorLayout::Rename gemma3_renames[] = {{"model.", "language_model.model."},
                                                          {"lm_head.", "language_model.lm_head."}};
inline constexpr TensorLayout::Rename gemma3_spellings[] = {
    gemma3_renames[0], gemma3_renames[1], {"model.", "model.language_model."}};
inline constexpr const char* gemma3_vision[] = {"*vision_tower.*", "*multi_modal_projector.*"};

/// Norms that multiply by 1 + weight stand on both sides of each branch, and on each query and key head. The gate is
/// GELU, and five layers of six have a sliding window.
inline constexpr Family gemma3_text{
    .model_type = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
                    "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                    "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6})",
    .translate =
        [](const Fields& fields, Json& json) {
          json["logit_cap"] =
              fields.find("final_logit_softcapping") != nullptr ? read_factor(fields, "final_logit_softcapping") : 0;
          for (const char* key : {"hidden_act", "final_logit_softcapping"}) json.erase(key);
        },
    .sliding_theta = [](const Fields& fields) { return fields.get("rope_local_base_freq", 1e4); },
    .window = read_sliding_window,
    .slides = [](const Fields& fields, const DecoderConfig& /*config*/,
                 Index layer) { return (layer + 1) % read_size(fields, "sliding_window_pattern") != 0; },
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          require_tanh_gelu(fields, "hidden_activation");
          if (fields.get("use_bidirectional_attention", false))
            refuse_setting(fields, "use_bidirectional_attention", "only false is");
          read_attention_bias(fields, config);
          config.qk_norm = DecoderConfig::QkNorm::each_head;
          config.attention_scale = 1 / std::sqrt(static_cast<double>(read_size(fields, "query_pre_attn_scalar")));
          config.design = {.norm = DecoderDesign::Norm::offset_rms,
                           .norms = DecoderDesign::Norms::around,
                           .mlp = DecoderDesign::Mlp::geglu,
                           .embedding_scale = std::sqrt(static_cast<double>(config.shape.width)),
                           .logit_cap = fields.get("logit_cap", 0.0)};
        },
    .is_needed = [](const DecoderConfig& config) { return config.design.norm == DecoderDesign::Norm::offset_rms; },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json.erase("hidden_act");
          json["query_pre_attn_scalar"] = std::llround(1 / (config.attention_scale * config.attention_scale));
          if (config.design.logit_cap > 0) json["final_logit_softcapping"] = config.design.logit_cap;
          write_layer_types(config, json);
        },
    .tensors = {.spellings = gemma3_spellings, .passed_over = gemma3_vision},
};

/// The same beside a vision tower, which is not loaded but goes into an export.
inline constexpr Family gemma3 = [] {
  Family family = gemma3_text;
  family.model_type = "gemma3";
  family.architecture = "Gemma3ForConditionalGeneration";
  family.defaults = R"({"tie_word_embeddings": true, "text_config": {}})";
  family.translate = [](const Fields& fields, Json& json) {
    json = text_config_of(fields, gemma3_text);
    for (const char* unused : {"hidden_act", "final_logit_softcapping", "logit_cap"}) json.erase(unused);
  };
  family.is_needed = [](const DecoderConfig& /*config*/) { return false; };
  family.tensors = {.renames = gemma3_renames,
                    .passed_over = gemma3_vision,
                    .exports_passed_over = true,
                    .module_renames = std::span(gemma3_spellings).last(1)};
  return family;
}();

}  // namespace laminate::detail
