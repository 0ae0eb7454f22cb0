#pragma once

#include <laminate/models/families/qwen2.hpp>

namespace laminate::detail {

/// Llama with a norm on each query and key head, and Qwen2's windows.
inline constexpr Family qwen3{
    .model_type = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
                    "max_position_embeddings": 32768})",
    .window = read_switched_window,
    .slides = qwen2.slides,
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          read_attention_bias(fields, config);
          config.qk_norm = DecoderConfig::QkNorm::each_head;
        },
    .is_needed = [](const DecoderConfig& config) { return config.qk_norm == DecoderConfig::QkNorm::each_head; },
    .write = write_switched_window,
};

inline constexpr Index most_experts = 4096;

inline DecoderDesign::Mixture read_mixture(const Fields& fields, Index layers) {
  const char* count = fields.find("num_local_experts") != nullptr ? "num_local_experts" : "num_experts";
  DecoderDesign::Mixture mixture{.sparse = {},
                                 .experts = read_size(fields, count, most_experts),
                                 .top = 0,
                                 .hidden = read_size(fields, "moe_intermediate_size"),
                                 .normalises = fields.get("norm_topk_prob", false)};
  mixture.top = read_size(fields, "num_experts_per_tok", mixture.experts);
  if (fields.get("output_router_logits", false)) mixture.balance = fields.get("router_aux_loss_coef", 0.001);
  for (Index layer = 0; layer < layers; ++layer)
    mixture.sparse.push_back((layer + 1) % read_size(fields, "decoder_sparse_step") == 0);
  if (const Json* dense = fields.find("mlp_only_layers")) {
    if (!dense->is_array()) refuse_setting(fields, "mlp_only_layers", "it must be a list");
    for (const Json& own : *dense) {
      const auto layer = fields.as<Index>(own, "mlp_only_layers");
      if (layer >= 0 && layer < layers) mixture.sparse[static_cast<std::size_t>(layer)] = false;
    }
  }
  return mixture;
}

inline void write_mixture(const DecoderDesign::Mixture& mixture, Json& json) {
  Json dense = Json::array();
  for (std::size_t layer = 0; layer < mixture.sparse.size(); ++layer) {
    if (!mixture.sparse[layer]) dense.push_back(layer);
  }
  json.update({{"num_experts", mixture.experts},
               {"num_local_experts", mixture.experts},
               {"num_experts_per_tok", mixture.top},
               {"moe_intermediate_size", mixture.hidden},
               {"norm_topk_prob", mixture.normalises},
               {"output_router_logits", mixture.balance > 0},
               {"router_aux_loss_coef", mixture.balance},
               {"decoder_sparse_step", 1},
               {"mlp_only_layers", dense}});
}

/// The same attention, with a window for all layers or none, and experts in place of some MLPs or all.
inline constexpr Family qwen3_moe{
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "sliding_window": 4096, "max_position_embeddings": 32768,
                    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
                    "decoder_sparse_step": 1})",
    .translate = [](const Fields& /*fields*/, Json& json) { json.erase("layer_types"); },
    .window = read_switched_window,
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          qwen3.read(fields, config);
          config.design.mixture = read_mixture(fields, config.shape.layers);
        },
    .is_needed = [](const DecoderConfig& config) { return config.design.mixture.has_value(); },
    .write =
        [](const DecoderConfig& config, Json& json) {
          write_switched_window(config, json);
          if (config.design.mixture) write_mixture(*config.design.mixture, json);
        },
};

}  // namespace laminate::detail
