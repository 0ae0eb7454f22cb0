#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Llama with factors on the embedding, the scores, the branches and the logits.
inline constexpr Family granite{
    .model_type = "granite",
    .architecture = "GraniteForCausalLM",
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          read_biases(fields, config);
          config.attention_scale = read_factor(fields, "attention_multiplier");
          config.design.embedding_scale = read_factor(fields, "embedding_multiplier");
          config.design.residual_scale = read_factor(fields, "residual_multiplier");
          config.design.logit_divisor = read_factor(fields, "logits_scaling");
        },
    .is_needed = [](const DecoderConfig& config) { return config.attention_scale > 0; },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json.update({{"attention_multiplier", config.attention_scale},
                       {"embedding_multiplier", config.design.embedding_scale},
                       {"residual_multiplier", config.design.residual_scale},
                       {"logits_scaling", config.design.logit_divisor}});
        },
};

}  // namespace laminate::detail
