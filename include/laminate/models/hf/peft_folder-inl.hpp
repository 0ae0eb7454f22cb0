#pragma once

#include <laminate/models/hf/export-inl.hpp>
#include <laminate/models/hf/peft_folder.hpp>

namespace laminate {

namespace detail {

/// Keys that `read_peft_config` reads, or that do not change what the tensors mean.
inline constexpr std::string_view known_peft_keys[] = {"peft_type",
                                                       "task_type",
                                                       "r",
                                                       "lora_alpha",
                                                       "lora_dropout",
                                                       "use_rslora",
                                                       "modules_to_save",
                                                       "ensure_weight_tying",
                                                       "bias",
                                                       "init_lora_weights",
                                                       "target_modules",
                                                       "exclude_modules",
                                                       "layers_to_transform",
                                                       "layers_pattern",
                                                       "fan_in_fan_out",
                                                       "base_model_name_or_path",
                                                       "revision",
                                                       "inference_mode",
                                                       "peft_version",
                                                       "auto_mapping",
                                                       "megatron_core",
                                                       "qalora_group_size",
                                                       "eva_config"};

inline PeftConfig read_peft_config(const fs::path& folder) {
  const fs::path path = folder / PeftFolder::config_name;
  require(fs::exists(path) || !fs::exists(folder / "adapter" / PeftFolder::config_name), folder.string(), " has no ",
          PeftFolder::config_name, "; for the adapter that was trained there, give ", (folder / "adapter").string());
  const Json json = read_object(path);
  const Fields fields(json, path.string());
  if (fields.get<std::string>("peft_type") != "LORA") refuse_setting(fields, "peft_type", "only LORA is");
  if (fields.get<std::string>("task_type", "CAUSAL_LM") != "CAUSAL_LM")
    refuse_setting(fields, "task_type", "only CAUSAL_LM is");
  if (fields.get<std::string>("bias", "none") != "none") refuse_setting(fields, "bias", "only none is");
  if (const Json* init = fields.find("init_lora_weights");
      init != nullptr && !init->is_boolean() && *init != "gaussian" && *init != "eva" && *init != "orthogonal")
    refuse_setting(fields, "init_lora_weights", "such an adapter belongs to a base that was altered");
  if (const Json* experts = fields.find("target_parameters"); experts != nullptr && !experts->empty())
    refuse_setting(fields, "target_parameters", "experts take no adapter, so name the attention's projections");
  for (const auto& [key, value] : json.items()) {
    const bool is_off = value.is_null() || value == false || (value.is_structured() && value.empty());
    if (!is_off && std::ranges::count(known_peft_keys, key) == 0) refuse_setting(fields, key, "only plain LoRA is");
  }
  PeftConfig config{.options = {.rank = fields.get<Index>("r", 8),
                                .alpha = fields.get("lora_alpha", 8.0),
                                .dropout = fields.get("lora_dropout", 0.0),
                                .rank_stabilised = fields.get("use_rslora", false)},
                    .keeps_tied = fields.get("ensure_weight_tying", false)};
  try {
    config.options.check();
  } catch (const Error& error) {
    throw Error(message(path.string(), ": ", error.what()));
  }
  if (const Json* modules = fields.find("modules_to_save")) {
    require(modules->is_array(), path.string(), ": \"modules_to_save\" must be a list");
    for (const Json& module : *modules)
      config.modules_to_save.insert(fields.as<std::string>(module, "modules_to_save"));
  }
  return config;
}

inline fs::path peft_tensors(const fs::path& folder) {
  const fs::path path = folder / PeftFolder::tensors_name;
  require(fs::exists(path) || !fs::exists(folder / "adapter_model.bin"), folder.string(),
          " has only a pickled adapter_model.bin, which is not read; save it again with peft, as safetensors");
  return path;
}

/// "q_proj.weight" becomes "q_proj.base_layer.weight".
inline std::string as_base_layer(std::string name) { return name.insert(name.rfind('.') + 1, "base_layer."); }

inline bool is_zero(const std::vector<double>& values) {
  return std::ranges::all_of(values, [](double value) { return value == 0; });
}

LAMINATE_INLINE bool PeftConfig::trains(const std::string& tensor) const {
  return tensor.find(".base_layer.") == std::string::npos && std::ranges::any_of(modules_to_save, [&](const auto& own) {
           return tensor.find(own + '.', PeftFolder::prefix.size()) != std::string::npos;
         });
}

LAMINATE_INLINE PeftFolder::PeftFolder(const fs::path& folder)
    : config_(read_peft_config(folder)), file_(peft_tensors(folder)) {}

LAMINATE_INLINE std::optional<StoredWeight> PeftFolder::find(const TensorLayout& layout,
                                                             const std::string& weight) const {
  const auto has = [&](const std::string& name) { return file_.entries().contains(message(prefix, name)); };
  StoredWeight own =
      layout.stored(weight, [&](const std::string& name) { return has(name) || has(as_base_layer(name)); });
  if (!has(own.name)) own.name = as_base_layer(own.name);
  if (!has(own.name)) return std::nullopt;
  own.name.insert(0, prefix);
  return own;
}

LAMINATE_INLINE PeftContents::PeftContents(const PeftFolder& folder, const ParameterTable& weights,
                                           const TensorLayout& layout) {
  const SafetensorsReader& file = folder.file();
  std::set<std::string> known;
  const auto take = [&](const std::string& name, std::vector<Index> shape) {
    const auto stored = folder.find(layout, name);
    if (!stored) return false;
    if (stored->transposed) std::ranges::reverse(shape);
    expect_tensor(file, *known.insert(stored->name).first, shape);
    tensors[name] = *stored;
    return true;
  };
  const Index rank = folder.config().options.rank;
  for (const WeightInfo& weight : weights.infos()) {
    if (weights[weight.slot].is_adapter) continue;
    if (take(weight.name, weight.file_shape) && folder.config().trains(tensors[weight.name].name))
      trained.insert(weight.name);
    if (weight.shape.size() == 1) continue;
    const bool is_table = weights.declared().declaration(weight.declaration).is_table();
    const bool has_a = take(factor_name(weight.name, 'A', is_table), {rank, weight.shape[is_table ? 0 : 1]});
    const bool has_b = take(factor_name(weight.name, 'B', is_table), {weight.shape[is_table ? 1 : 0], rank});
    require(has_a == has_b, file.name(), " has only the ", has_a ? 'A' : 'B', " of the adapter of ", weight.name);
    if (has_a) adapted.insert(weight.name);
  }
  for (const auto& entry : file.entries()) {
    const std::string& name = entry.first;
    if (known.contains(name)) continue;
    require(layout.passes_over(name.substr(std::min(name.size(), PeftFolder::prefix.size()))), file.name(),
            " has the tensor ", printable(name), ", which belongs to no weight of the model");
    // Training on text leaves a vision tower's adapters as they began, with a B of zeros.
    require(name.ends_with(".lora_A.weight") || (name.ends_with(".lora_B.weight") && is_zero(file.read<double>(name))),
            file.name(), " has trained ", printable(name),
            ", but only the text model is loaded, so that would be lost");
  }
  require(!adapted.empty(), file.name(), " has no adapter");

  for (const WeightInfo& weight : weights.infos()) {
    if (weight.tied_to.empty()) continue;
    const auto either = [&](const auto& names) {
      return names.contains(weight.name) || names.contains(weight.tied_to);
    };
    const std::string tie = message(file.name(), ": the model ties ", weight.name, " to ", weight.tied_to);
    require(folder.config().keeps_tied || !either(trained), tie,
            ", but modules_to_save unties them; see fit_to_adapter");
    require(!folder.config().keeps_tied || !either(adapted), tie,
            ", and tied adapters, which ensure_weight_tying asks for, are not supported");
    require(!tensors.contains(weight.name) || !tensors.contains(weight.tied_to) ||
                file.read<double>(tensors[weight.name].name) == file.read<double>(tensors[weight.tied_to].name),
            tie, ", but they differ here");
  }
}

LAMINATE_INLINE PeftExport::PeftExport(const ParameterTable& weights, const TensorLayout& layout) {
  require(!weights.adapters().empty(), "the model has no adapter to save");
  config.options = weights.adapters().begin()->second->options;
  std::set<std::string> adapted;  // these two have the paths of modules
  std::set<std::string> others;
  std::set<int> adapted_slots;
  for (const WeightInfo& weight : weights.infos()) {
    if (weights[weight.slot].is_adapter) continue;
    const StoredWeight own = layout.in_transformers(weight.name);
    const Adapter* adapter = weights.adapter_of(weight);
    (adapter != nullptr ? adapted : others).insert(module_of(own.name));
    if (adapter == nullptr) continue;
    require(adapter->options.acts_like(config.options) && adapter->options.dropout == config.options.dropout,
            "a PEFT folder has one rank, alpha and dropout, but the adapter of ", weight.name, " differs from others");
    if (!weight.place) adapted_slots.insert(weight.slot);
    config.fan_in_fan_out = config.fan_in_fan_out || own.transposed;
  }
  for (const WeightInfo& weight : weights.infos()) {
    if (weights[weight.slot].in_base) continue;
    StoredWeight own = layout.in_transformers(weight.name);
    if (adapted.contains(module_of(own.name)) && !weights[weight.slot].is_adapter) {
      own.name = as_base_layer(own.name);
    } else if (adapted_slots.contains(weight.slot)) {
      continue;  // it is tied to a base layer
    } else if (!weights[weight.slot].is_adapter) {
      config.modules_to_save.insert(module_of(own.name));
      config.keeps_tied = config.keeps_tied || !weight.tied_to.empty();
    }
    own.name.insert(0, PeftFolder::prefix);
    tensors.emplace_back(&weight, std::move(own));
  }
  save_modules_whole(weights, layout);

  // Servers expect short names, such as q_proj. Those serve if they pick nothing else, not even in a vision tower.
  std::set<std::string> last_names;
  for (const std::string& path : adapted) last_names.insert(path.substr(path.rfind('.') + 1));
  const auto is_picked = [&](const std::string& path) {
    return !adapted.contains(path) && last_names.contains(path.substr(path.rfind('.') + 1));
  };
  config.target_modules = layout.exports_passed_over || std::ranges::any_of(others, is_picked) ? adapted : last_names;
}

/// peft copies a module that it saves with all the modules in it, and wants all their weights.
LAMINATE_INLINE void PeftExport::save_modules_whole(const ParameterTable& weights, const TensorLayout& layout) {
  const std::set<std::string> modules = config.modules_to_save;
  const auto saved_around = [&](const std::string& path) {
    return std::ranges::find_if(modules, [&](const std::string& module) { return path.starts_with(module + '.'); });
  };
  std::erase_if(config.modules_to_save, [&](const std::string& path) { return saved_around(path) != modules.end(); });
  for (const WeightInfo& weight : weights.infos()) {
    StoredWeight own = layout.in_transformers(weight.name);
    const auto module = saved_around(own.name);
    if (module == modules.end()) continue;
    require(!weights[weight.slot].is_adapter, "a PEFT folder cannot hold both ", *module,
            ", whose own weights train, and an adapter inside it");
    if (!weights[weight.slot].in_base) continue;
    own.name.insert(0, PeftFolder::prefix);
    tensors.emplace_back(&weight, std::move(own));
  }
}

/// OWNER/NAME for a folder in the Hugging Face hub's cache, and otherwise its path.
inline Json base_model_name(const fs::path& folder) {
  if (folder.empty()) return {};
  const fs::path path = plain_folder(folder);
  if (!is_utf8(path.string())) return {};
  constexpr std::string_view start = "models--";
  std::string name = path.parent_path().parent_path().filename().string();  // models--OWNER--NAME/snapshots/COMMIT
  const std::size_t middle = name.find("--", start.size());
  if (!name.starts_with(start) || middle == std::string::npos) return path.string();
  return name.replace(middle, 2, "/").substr(start.size());
}

LAMINATE_INLINE void PeftExport::write(const fs::path& folder, const HubConfig* origin, bool replace,
                                       const SafetensorsWriter& values) const {
  require(!fs::exists(folder / "config.json"), folder.string(),
          " holds a model, to which transformers would apply an adapter written there; choose another folder");
  const double alpha = config.options.alpha_or_rank();
  Json json{{"peft_type", "LORA"},
            {"task_type", origin != nullptr ? Json("CAUSAL_LM") : Json()},
            {"base_model_name_or_path", origin != nullptr ? base_model_name(origin->folder) : Json()},
            {"inference_mode", true},
            {"r", config.options.rank},
            {"lora_alpha", alpha == std::floor(alpha) && alpha < 1e9 ? Json(std::llround(alpha)) : Json(alpha)},
            {"lora_dropout", config.options.dropout},
            {"use_rslora", config.options.rank_stabilised},
            {"bias", "none"},
            {"fan_in_fan_out", config.fan_in_fan_out},
            {"target_modules", config.target_modules},
            {"modules_to_save", config.modules_to_save.empty() ? Json() : Json(config.modules_to_save)}};
  if (config.keeps_tied) json["ensure_weight_tying"] = true;
  const auto outdated = [](const std::string& name) { return name == "adapter_model.bin"; };
  write_folder_atomically(folder, replace, outdated, [&](const fs::path& partial) {
    write_text(partial / PeftFolder::config_name, json.dump(2) + '\n');
    if (origin != nullptr) copy_companions(*origin, partial);
    values.write(partial / PeftFolder::tensors_name);
  });
}

}  // namespace detail

LAMINATE_INLINE void fit_to_adapter(HubConfig& config, const std::filesystem::path& folder) {
  const detail::PeftFolder adapter(folder);
  const detail::TensorLayout& layout = detail::loaded_layout(config.decoder);
  std::vector<Index> vocabularies;
  for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) {
    const auto stored = adapter.find(layout, name);
    if (!stored) continue;
    const std::vector<Index>& shape = adapter.file().entry(stored->name).shape;
    if (shape.size() == 2) vocabularies.push_back(shape[0]);
    if (adapter.config().trains(stored->name) && !adapter.config().keeps_tied) detail::untie(config);
  }
  if (vocabularies.size() >= (config.decoder.tied ? 1U : 2U)) grow_vocabulary(config, std::ranges::min(vocabularies));
  for (const Token token : detail::generation_end_tokens(folder)) {
    if (std::ranges::count(config.end_tokens, token) > 0) continue;
    config.end_tokens.push_back(token);
    config.taught_end_tokens.insert(token);
  }
}

LAMINATE_INLINE Selector hub_module(const HubConfig& config, const std::string& name) {
  return {name, [name, &layout = detail::exported_layout(config)](const WeightInfo& weight) {
            return ('.' + layout.in_transformers(weight.name).name).find('.' + name + '.') != std::string::npos;
          }};
}

LAMINATE_INLINE Selector block_projections() {
  return {"the blocks' projections", [](const WeightInfo& weight) {
            return Selector(detail::all_projections).matches(weight) &&
                   weight.name.find(".experts.") == std::string::npos;
          }};
}

}  // namespace laminate
