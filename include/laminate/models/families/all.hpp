#pragma once

#include <laminate/models/families/gemma3.hpp>
#include <laminate/models/families/gpt2.hpp>
#include <laminate/models/families/granite.hpp>
#include <laminate/models/families/llama.hpp>
#include <laminate/models/families/mistral.hpp>
#include <laminate/models/families/olmo.hpp>
#include <laminate/models/families/phi3.hpp>
#include <laminate/models/families/qwen2.hpp>
#include <laminate/models/families/qwen3.hpp>
#include <laminate/models/families/qwen3_5.hpp>
#include <laminate/models/families/smollm3.hpp>
#include <ranges>

namespace laminate::detail {

/// From the plainest on.
inline constexpr Family families[] = {llama,   mistral, ministral, qwen2,       smollm3, phi3, qwen3,        qwen3_moe,
                                      granite, olmo2,   olmo3,     gemma3_text, gemma3,  gpt2, qwen3_5_text, qwen3_5};

/// The plainest family that might express a decoder.
inline const Family& family_of(const DecoderConfig& config) {
  const auto latest_first = std::views::reverse(families);
  return *std::ranges::find_if(latest_first, [&](const Family& own) { return own.is_needed(config); });
}

/// For a message: "a, b and c", with this last word.
inline std::string family_names(const char* conjunction) {
  std::string names(families[0].model_type);
  for (std::size_t i = 1; i < std::size(families); ++i)
    names += message(i + 1 < std::size(families) ? ", " : message(' ', conjunction, ' '), families[i].model_type);
  return names;
}

/// The family that a config.json names.
inline const Family& family_of(const Fields& fields) {
  const auto* family = std::ranges::find(families, fields.get<std::string>("model_type"), &Family::model_type);
  if (family == std::end(families)) refuse_setting(fields, "model_type", family_names("and") + " are");
  return *family;
}

}  // namespace laminate::detail
