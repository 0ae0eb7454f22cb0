#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>

namespace explorer {

using Json = nlohmann::ordered_json;

struct Settings {
  std::uint64_t seed = 0;
  bool graphs = false;
  std::filesystem::path reference;
};

/// Both are defined in on_gpu.cu.
bool has_gpu();
Json explore_on_gpu(const Settings& settings);

}  // namespace explorer
