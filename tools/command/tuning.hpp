#pragma once

#include <laminate/models/hf/peft.hpp>
#include <laminate/models/hf/pretrained.hpp>

namespace laminate::cli {

/// How a model's weights are held, and which of them train.
struct Tuning {
  bool nf4 = false;
  std::filesystem::path adapter{};    ///< a folder to take adapters from
  std::optional<LoraOptions> lora{};  ///< or the settings of new ones
  std::vector<Selector> targets{};    ///< the weights that get those
  std::vector<Selector> unadapted{};  ///< but for these: as in peft, a module that is saved whole gets none
  std::vector<Selector> trained{};    ///< the weights that train beside them
  std::vector<Selector> frozen{};

  /// Its values are still to be loaded.
  template <PrecisionName T, Device D, Layer Net>
  Model<Net, T, D> model(D& device, const Net& net, const HubConfig& config, std::uint64_t seed) const {
    const auto stored = quantised_weights(net, config);
    Model<Net, T, D> made(device, net, {.seed = seed}, nf4 && !stored ? Nf4Weights(detail::all_projections) : stored);
    if (!adapter.empty())
      detail::adapt_for(detail::engine_of(made), detail::PeftFolder(adapter), detail::layout_of(made));
    if (lora) {
      require_modules("--lora-targets", targets, 2, made.weights(), config);
      require_modules("--modules-to-save", unadapted, 1, made.weights(), config);
      const auto is_target = [this](const WeightInfo& own) { return picks(targets, own) && !picks(unadapted, own); };
      made.adapt({"--lora-targets, without --modules-to-save", is_target}, *lora);
    }
    for (const Selector& selector : trained) made.unfreeze(selector);
    for (const Selector& selector : frozen) made.freeze(selector);
    return made;
  }

private:
  static bool picks(const std::vector<Selector>& selectors, const WeightInfo& weight) {
    return std::ranges::any_of(selectors, [&](const Selector& own) { return own.matches(weight); });
  }

  /// Each selector must pick a weight of at least so many dimensions.
  static void require_modules(const char* option, const std::vector<Selector>& selectors, std::size_t dimensions,
                              std::vector<WeightInfo> weights, const HubConfig& config) {
    std::erase_if(weights, [&](const WeightInfo& own) { return own.shape.size() < dimensions; });
    for (const Selector& selector : selectors) {
      if (std::ranges::any_of(weights, [&](const WeightInfo& own) { return selector.matches(own); })) continue;
      const detail::TensorLayout& layout = detail::exported_layout(config);
      std::set<std::string> names;
      for (const WeightInfo& weight : weights) {
        const std::string path = detail::module_of(layout.in_transformers(weight.name).name);
        names.insert(path.substr(path.rfind('.') + 1));
      }
      std::string list;
      for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
      throw Error(message(option, ": ", detail::printable(selector.description()), " names no module",
                          dimensions > 1 ? " with a matrix" : "", "; this model has ", list));
    }
  }
};

}  // namespace laminate::cli
