#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Llama with its norms after the branches, and with a norm over all query heads and another over all key heads.
inline constexpr Family olmo2{
    .model_type = "olmo2",
    .architecture = "Olmo2ForCausalLM",
    .defaults = R"({"rms_norm_eps": 1e-5, "pad_token_id": 1})",
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          read_attention_bias(fields, config);
          config.qk_norm = DecoderConfig::QkNorm::all_heads;
          config.design.norms = DecoderDesign::Norms::after;
        },
    .is_needed = [](const DecoderConfig& config) { return config.design.norms == DecoderDesign::Norms::after; },
};

/// The same, with a sliding window in three layers of four.
inline constexpr Family olmo3{
    .model_type = "olmo3",
    .architecture = "Olmo3ForCausalLM",
    .defaults = R"({"rms_norm_eps": 1e-5, "pad_token_id": 1, "sliding_window": 4096, "rope_theta": 5e5})",
    .sliding_theta = [](const Fields& /*fields*/) { return 5e5; },
    .window = read_sliding_window,
    .slides = [](const Fields& /*fields*/, const DecoderConfig& /*config*/, Index layer) { return layer % 4 != 3; },
    .read = olmo2.read,
    .is_needed = [](const DecoderConfig& config) { return olmo2.is_needed(config) && widest_window(config) > 0; },
    .write = write_layer_types,
};

}  // namespace laminate::detail
