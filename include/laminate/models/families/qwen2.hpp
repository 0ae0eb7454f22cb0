#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Llama with biases on the queries, keys and values alone, and an optional sliding window in its later layers.
inline constexpr Family qwen2{
    .model_type = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768})",
    .window = read_switched_window,
    .slides = [](const Fields& fields, const DecoderConfig& /*config*/,
                 Index layer) { return layer >= fields.get<Index>("max_window_layers", 28); },
    .read = [](const Fields& /*fields*/, DecoderConfig& config) { config.qkv_bias = true; },
    .is_needed = [](const DecoderConfig& config) { return config.qkv_bias && !config.out_bias; },
    .write = write_switched_window,
};

}  // namespace laminate::detail
