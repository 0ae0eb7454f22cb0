#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <laminate/io/weights.hpp>
#include <span>
#include <string_view>

namespace laminate::detail {

/// How a family's files hold a decoder's weights, where that is not under the decoder's own names.
struct TensorLayout {
  struct Rename {
    std::string_view from, to;
  };

  std::span<const Rename> renames{};    ///< each replaces the first such piece of a name, in turn
  std::span<const Rename> spellings{};  ///< other starts that the renamed names may have in a file that is read
  const char* transposed = "";          ///< a pattern of the decoder's names, for matrices that are [in, out]

  std::span<const char* const> passed_over{};  ///< patterns of tensors that are no part of the decoder
  bool exports_passed_over = false;

  StoredWeight stored(const std::string& weight) const {
    std::string name = weight;
    for (const auto& [from, to] : renames) {
      if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
    }
    return {name, fnmatch(transposed, weight.c_str(), 0) == 0};
  }

  /// The same, in the spelling of these files if they have the weight.
  StoredWeight stored(const std::string& weight, const WeightFiles& files) const {
    StoredWeight own = stored(weight);
    for (const auto& [from, to] : spellings) {
      if (files.contains(own.name) || !own.name.starts_with(from)) continue;
      if (std::string other = std::string(to) + own.name.substr(from.size()); files.contains(other))
        own.name = std::move(other);
    }
    return own;
  }

  bool passes_over(const std::string& tensor) const {
    return std::ranges::any_of(passed_over, [&](const char* own) { return fnmatch(own, tensor.c_str(), 0) == 0; });
  }
};

}  // namespace laminate::detail
