#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Despite its name, "no_rope_layers" has a 1 for each layer that does rotate. It may be longer than the decoder.
inline std::vector<bool> read_rotating_layers(const Fields& fields, Index layers) {
  const Json* listed = fields.find("no_rope_layers");
  require(listed == nullptr || (listed->is_array() && std::ssize(*listed) >= layers), fields.source(),
          ": \"no_rope_layers\" must list ", layers, " layers");
  std::vector<bool> rotates;
  rotates.reserve(static_cast<std::size_t>(layers));
  for (Index layer = 0; layer < layers; ++layer) {
    rotates.push_back(listed != nullptr ? fields.as<Index>((*listed)[layer], "no_rope_layers") != 0
                                        : (layer + 1) % read_size(fields, "no_rope_layer_interval") != 0);
  }
  return rotates;
}

/// Llama, with no rotary embedding in some layers. Those may have a sliding window.
inline constexpr Family smollm3{
    .model_type = "smollm3",
    .architecture = "SmolLM3ForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
                    "tie_word_embeddings": true, "pad_token_id": 128004, "no_rope_layer_interval": 4})",
    .window = read_switched_window,
    .slides = [](const Fields& /*fields*/, const DecoderConfig& config,
                 Index layer) { return !config.rotates[static_cast<std::size_t>(layer)]; },
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          read_biases(fields, config);
          config.rotates = read_rotating_layers(fields, config.shape.layers);
        },
    .is_needed = [](const DecoderConfig& config) { return !config.rotates.empty(); },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json["no_rope_layers"] = std::vector<int>(config.rotates.begin(), config.rotates.end());
          write_switched_window(config, json);
        },
};

}  // namespace laminate::detail
