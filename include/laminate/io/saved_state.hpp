#pragma once
/// What the files of a trainer's and a pool's checkpoints have in common.

#include <charconv>
#include <laminate/io/safetensors.hpp>

namespace laminate::detail {

inline constexpr const char* weight_prefix = "weight/";

inline std::string moment_name(std::size_t moment, const std::string& weight) {
  return message("moment", moment, '/', weight);
}

/// Of a moment in 8 bits.
inline std::string scales_name(std::size_t moment, const std::string& weight) {
  return message("scales", moment, '/', weight);
}

/// Counting on from a saved number of steps must not overflow.
inline constexpr Index most_steps = Index{1} << 60;

template <std::integral I>
I parse_integer(const std::string& text, const std::string& what, I most = std::numeric_limits<I>::max()) {
  I value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(status == std::errc{} && end == text.data() + text.size() && !text.starts_with('-') && value <= most, what,
          " must be a whole number from 0 to ", most, ", but is \"", text.substr(0, 40), '"');
  return value;
}

template <std::integral I = Index>
I saved_number(const SafetensorsReader& file, const std::string& key, I most = most_steps) {
  require(file.metadata().contains(key), file.name(), " is not a Laminate checkpoint: it has no ", key);
  return parse_integer<I>(file.metadata().at(key), file.name() + ": " + key, most);
}

/// A file in a format that this release does not know.
struct UnknownVersion : Error {
  using Error::Error;
};

inline void require_version(const SafetensorsReader& file, const std::string& key, Index newest) {
  const Index version = saved_number(file, key);
  if (version >= 1 && version <= newest) return;
  throw UnknownVersion(
      message(file.name(), " has format version ", version, ", but this release reads up to version ", newest));
}

}  // namespace laminate::detail
