#pragma once

#include <laminate/io/matching_weights.hpp>
#include <regex>
#include <utility>
#include <vector>

/// Turns a published tensor's name into ours, by applying each pattern and its replacement in turn.
inline laminate::Renamer renaming(const std::vector<std::pair<const char*, const char*>>& rules) {
  return [rules](std::string name) {
    for (const auto& [pattern, replacement] : rules) name = std::regex_replace(name, std::regex(pattern), replacement);
    return name;
  };
}
