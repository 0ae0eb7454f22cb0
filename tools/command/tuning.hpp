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
  std::vector<Selector> trained{};    ///< and those that train beside them
  std::vector<Selector> frozen{};

  /// Its values are still to be loaded.
  template <PrecisionName T, Device D, Layer Net>
  Model<Net, T, D> model(D& device, const Net& net, const HubConfig& config, std::uint64_t seed) const {
    const auto stored = quantised_weights(net, config);
    Model<Net, T, D> made(device, net, {.seed = seed}, nf4 && !stored ? Nf4Weights("*_proj.weight") : stored);
    if (!adapter.empty())
      detail::adapt_for(detail::engine_of(made), detail::PeftFolder(adapter), detail::layout_of(made));
    if (lora) made.adapt(all_targets(made.weights()), *lora);
    for (const Selector& selector : trained) made.unfreeze(selector);
    for (const Selector& selector : frozen) made.freeze(selector);
    return made;
  }

private:
  /// Each of them must pick a matrix.
  Selector all_targets(const std::vector<WeightInfo>& weights) const {
    for (const Selector& target : targets) {
      const auto is_picked = [&](const WeightInfo& own) { return own.shape.size() == 2 && target.matches(own); };
      require(std::ranges::any_of(weights, is_picked), "--lora-targets: ", detail::printable(target.description()),
              " names no module with a matrix");
    }
    return {"--lora-targets", [this](const WeightInfo& weight) {
              return std::ranges::any_of(targets, [&](const Selector& target) { return target.matches(weight); });
            }};
  }
};

}  // namespace laminate::cli
