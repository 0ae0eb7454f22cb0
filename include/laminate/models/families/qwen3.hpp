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

}  // namespace laminate::detail
