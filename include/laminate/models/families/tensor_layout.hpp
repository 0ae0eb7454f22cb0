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

  std::span<const Rename> module_renames{};  ///< in place of `renames`, where transformers' modules have other paths

  StoredWeight stored(const std::string& weight) const { return renamed(weight, renames); }

  /// The same in a model that transformers has loaded, which is what an adapter's files go by.
  StoredWeight in_transformers(const std::string& weight) const {
    return renamed(weight, module_renames.empty() ? renames : module_renames);
  }

  /// The same, in a spelling that some file `has` if there is one.
  StoredWeight stored(const std::string& weight, FunctionRef<bool(const std::string&)> has) const {
    StoredWeight own = stored(weight);
    for (const auto& [from, to] : spellings) {
      if (has(own.name) || !own.name.starts_with(from)) continue;
      if (std::string other = std::string(to) + own.name.substr(from.size()); has(other)) own.name = std::move(other);
    }
    return own;
  }

  bool passes_over(const std::string& tensor) const {
    return std::ranges::any_of(passed_over, [&](const char* own) { return fnmatch(own, tensor.c_str(), 0) == 0; });
  }

private:
  StoredWeight renamed(const std::string& weight, std::span<const Rename> changes) const {
    std::string name = weight;
    for (const auto& [from, to] : changes) {
      if (const std::size_t at = name.find(from); at != std::string::npos) name.replace(at, from.size(), to);
    }
    return {name, fnmatch(transposed, weight.c_str(), 0) == 0};
  }
};

}  // namespace laminate::detail
