#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

inline constexpr std::string_view phi3_longrope_aliases[] = {"su", "yarn"};

/// Llama without biases, with fused projections, and with an optional window in all layers. It may rotate only a part
/// of each head.
inline constexpr Family phi3{
    .model_type = "phi3",
    .architecture = "Phi3ForCausalLM",
    .defaults = R"({"rms_norm_eps": 1e-5, "pad_token_id": 32000, "max_position_embeddings": 4096,
                    "original_max_position_embeddings": 4096})",
    .rotates_in_part = true,
    .longrope_aliases = phi3_longrope_aliases,
    .window = read_sliding_window,
    .read =
        [](const Fields& fields, DecoderConfig& config) {
          if (fields.get("resid_pdrop", 0.0) != 0) refuse_setting(fields, "resid_pdrop", "set it to 0");
          if (fields.find("layer_types") != nullptr)
            refuse_setting(fields, "layer_types", "phi3's window is for all layers");
          const Rotary::Scaling scaling = config.rotary.scaling;
          require(scaling == Rotary::Scaling::none || scaling == Rotary::Scaling::longrope, fields.source(),
                  ": the \"rope_type\" of phi3 must be default or longrope");
          require(scaling == Rotary::Scaling::none || config.head_dim == config.shape.width / config.shape.heads,
                  fields.source(),
                  ": with longrope, transformers needs the \"head_dim\" of phi3 to be the width over the heads");
          config.fused_names = true;
        },
    .is_needed = [](const DecoderConfig& config) { return config.fused_names; },
    .write =
        [](const DecoderConfig& config, Json& json) {
          json["partial_rotary_factor"] = config.rotary.fraction;
          if (config.rotary.scaling != Rotary::Scaling::none)
            json["original_max_position_embeddings"] = static_cast<Index>(config.rotary.original_length);
          if (widest_window(config) > 0) json["sliding_window"] = widest_window(config);
        },
};

}  // namespace laminate::detail
