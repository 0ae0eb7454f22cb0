#pragma once
/// The files of an adapter, as the package peft has them. docs/adapters.md describes them.

#include <laminate/models/hf/export.hpp>
#include <laminate/params/adapter.hpp>

namespace laminate {

/// Makes a decoder's config fit an adapter's folder, which may bring a larger vocabulary, further end tokens, or an
/// embedding or a head that is no longer tied.
LAMINATE_INLINE void fit_to_adapter(HubConfig& config, const std::filesystem::path& folder);

/// Picks the weights within the modules that peft would for an entry of `target_modules` or `modules_to_save`: those
/// whose path in transformers is `name`, or ends with a dot and `name`.
LAMINATE_INLINE Selector hub_module(const HubConfig& config, const std::string& name);

/// The projections of a decoder's blocks, but not those of its experts.
LAMINATE_INLINE Selector block_projections();

namespace detail {

/// With the experts' too.
inline constexpr const char* all_projections = "*_proj*.weight";

/// What an adapter_config.json says, as far as it matters.
struct PeftConfig {
  LoraOptions options{};
  std::set<std::string> target_modules{};   ///< only written: the tensors' names say the same
  std::set<std::string> modules_to_save{};  ///< whole modules that train beside the adapters
  bool keeps_tied = false;                  ///< ensure_weight_tying
  bool fan_in_fan_out = false;              ///< only written

  /// Whether this tensor belongs to one of the `modules_to_save`.
  LAMINATE_INLINE bool trains(const std::string& tensor) const;
};

/// A folder, opened to be read. It refuses by name each setting that the library lacks.
class PeftFolder {
public:
  static constexpr const char* config_name = "adapter_config.json";
  static constexpr const char* tensors_name = "adapter_model.safetensors";
  static constexpr std::string_view prefix = "base_model.model.";

  LAMINATE_INLINE explicit PeftFolder(const fs::path& folder);

  const PeftConfig& config() const { return config_; }
  const SafetensorsReader& file() const { return file_; }

  /// Where the file has one of a model's weights, perhaps as the base layer of an adapter.
  LAMINATE_INLINE std::optional<StoredWeight> find(const TensorLayout& layout, const std::string& weight) const;

private:
  PeftConfig config_;
  SafetensorsReader file_;
};

/// What a folder has for a model.
struct PeftContents {
  std::set<std::string> adapted;                ///< the weights that get an adapter
  std::set<std::string> trained;                ///< those that train beside them
  std::map<std::string, StoredWeight> tensors;  ///< by the name of the weight, or of the A or the B, that each goes to

  /// Throws unless every tensor has its place and its shape.
  LAMINATE_INLINE PeftContents(const PeftFolder& folder, const ParameterTable& weights, const TensorLayout& layout);
};

/// The folder to write for a model.
struct PeftExport {
  PeftConfig config;
  std::vector<std::pair<const WeightInfo*, StoredWeight>> tensors;

  LAMINATE_INLINE PeftExport(const ParameterTable& weights, const TensorLayout& layout);

  /// Like write_hub_folder. `origin` is null for a net that is no decoder.
  LAMINATE_INLINE void write(const fs::path& folder, const HubConfig* origin, bool replace,
                             const SafetensorsWriter& values) const;

private:
  LAMINATE_INLINE void save_modules_whole(const ParameterTable& weights, const TensorLayout& layout);
};

}  // namespace detail
}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/models/hf/peft_folder-inl.hpp>
#endif
