#pragma once

#include <laminate/models/families/llama.hpp>
#include <laminate/models/families/mistral.hpp>
#include <laminate/models/families/phi3.hpp>
#include <laminate/models/families/qwen2.hpp>
#include <laminate/models/families/smollm3.hpp>

namespace laminate::detail {

/// From the plainest on.
inline constexpr Family families[] = {llama, mistral, ministral, qwen2, smollm3, phi3};

/// For a message: "a, b and c", with this last word.
inline std::string family_names(const char* conjunction) {
  std::string names(families[0].model_type);
  for (std::size_t i = 1; i < std::size(families); ++i)
    names += message(i + 1 < std::size(families) ? ", " : message(' ', conjunction, ' '), families[i].model_type);
  return names;
}

}  // namespace laminate::detail
