#pragma once

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// Full attention, and optional biases.
inline constexpr Family llama{.model_type = "llama", .architecture = "LlamaForCausalLM", .read = read_biases};

}  // namespace laminate::detail
