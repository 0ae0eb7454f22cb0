#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Llama without biases, and with a sliding window.
inline constexpr Family mistral{
    .model_type = "mistral",
    .architecture = "MistralForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072})",
    .window = read_sliding_window,
    .is_needed = [](const DecoderConfig& config) { return widest_window(config) > 0; },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json["sliding_window"] = widest_window(config);
          if (std::ranges::min(config.windows) == 0) json["layer_types"] = layer_types(config);
        },
};

/// The same under another name. transformers opens a mistral config that has "layer_types" as this, so no export needs
/// it.
inline constexpr Family ministral{
    .model_type = "ministral",
    .architecture = "MinistralForCausalLM",
    .defaults = mistral.defaults,
    .window = read_sliding_window,
    .is_needed = [](const DecoderConfig& /*config*/) { return false; },
};

}  // namespace laminate::detail
