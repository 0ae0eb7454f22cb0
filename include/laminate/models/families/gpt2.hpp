#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

inline constexpr TensorLayout::Rename gpt2_renames[] = {{"model.embed_tokens", "transformer.wte"},
                                                        {"model.embed_positions", "transformer.wpe"},
                                                        {"model.layers", "transformer.h"},
                                                        {"model.norm", "transformer.ln_f"},
                                                        {"input_layernorm", "ln_1"},
                                                        {"post_attention_layernorm", "ln_2"},
                                                        {"self_attn.qkv_proj", "attn.c_attn"},
                                                        {"self_attn.o_proj", "attn.c_proj"},
                                                        {"up_proj", "c_fc"},
                                                        {"down_proj", "c_proj"}};
inline constexpr TensorLayout::Rename gpt2_spellings[] = {{"transformer.", ""}};
inline constexpr const char* gpt2_masks[] = {"*.attn.bias", "*.attn.masked_bias"};

/// Llama's keys, and GPT-2's for the same sizes. transformers takes either, and prefers Llama's.
inline constexpr std::pair<const char*, const char*> gpt2_sizes[] = {{"hidden_size", "n_embd"},
                                                                     {"num_hidden_layers", "n_layer"},
                                                                     {"num_attention_heads", "n_head"},
                                                                     {"max_position_embeddings", "n_positions"}};

/// Llama's keys that mean nothing to GPT-2.
inline constexpr const char* gpt2_unused[] = {
    "num_key_value_heads", "head_dim",        "intermediate_size", "hidden_act",
    "rms_norm_eps",        "attention_bias",  "mlp_bias",          "rope_theta",
    "rope_scaling",        "rope_parameters", "layer_types",       "pad_token_id"};

inline double read_rate(const Fields& fields, const std::string& key) {
  const auto rate = fields.get<double>(key);
  if (rate < 0 || rate >= 1) refuse_setting(fields, key, "it must be at least 0 and below 1");
  return rate;
}

/// LayerNorm, biases everywhere, an MLP without a gate, learned positions and dropout.
inline constexpr Family gpt2{
    .model_type = "gpt2",
    .architecture = "GPT2LMHeadModel",
    .defaults = R"({"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
                    "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": true})",
    .translate =
        [](const Fields& fields, Json& json) {
          for (const char* key : gpt2_unused) json.erase(key);
          for (const auto& [key, own] : gpt2_sizes) json[key] = read_size(fields, fields.find(key) ? key : own);
          const Index width = json["hidden_size"];
          json["intermediate_size"] = fields.find("n_inner") != nullptr ? read_size(fields, "n_inner") : 4 * width;
          require(width % json["num_attention_heads"].get<Index>() == 0, fields.source(),
                  R"(: "n_head" must divide "n_embd")");
        },
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          require_tanh_gelu(fields, "activation_function");
          for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
            if (fields.get(key, false)) refuse_setting(fields, key, "only false is");
          }
          if (!fields.get("scale_attn_weights", true)) refuse_setting(fields, "scale_attn_weights", "only true is");
          config.norm_eps = fields.get("layer_norm_epsilon", 1e-5);
          config.qkv_bias = config.out_bias = config.mlp_bias = config.fused_names = true;
          config.rotates.assign(static_cast<std::size_t>(config.shape.layers), false);
          config.attention_dropout = read_rate(fields, "attn_pdrop");
          config.out_init_by_depth = true;
          config.design = {.norm = DecoderDesign::Norm::layer,
                           .mlp = DecoderDesign::Mlp::gelu,
                           .learned_positions = fields.get<Index>("max_position_embeddings"),
                           .embedding_dropout = read_rate(fields, "embd_pdrop"),
                           .residual_dropout = read_rate(fields, "resid_pdrop")};
        },
    .is_needed = [](const DecoderConfig& config) { return config.design.learned_positions > 0; },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json["max_position_embeddings"] = config.design.learned_positions;
          for (const auto& [key, own] : gpt2_sizes) json[own] = json[key];
          for (const char* key : gpt2_unused) json.erase(key);
          json.update({{"n_inner", config.shape.hidden},
                       {"layer_norm_epsilon", config.norm_eps},
                       {"attn_pdrop", config.attention_dropout},
                       {"embd_pdrop", config.design.embedding_dropout},
                       {"resid_pdrop", config.design.residual_dropout}});
        },
    .tensors = {gpt2_renames, gpt2_spellings, "*_proj.weight", gpt2_masks},
};

}  // namespace laminate::detail
