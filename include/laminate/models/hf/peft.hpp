#pragma once
/// Any model's adapters, from and to the folders of the package peft.

#include <laminate/models/hf/peft_folder.hpp>

namespace laminate {

namespace detail {

template <class M>
concept DecoderModel = AnyModel<M> && requires(const M& model) {
  { model.net().config() } -> std::convertible_to<DecoderConfig>;
};

/// For a net whose weights keep their own names in files.
inline constexpr TensorLayout own_layout{};

template <AnyModel M>
const TensorLayout& layout_of([[maybe_unused]] const M& model) {
  if constexpr (DecoderModel<M>) return loaded_layout(model.net().config());
  return own_layout;
}

inline Selector any_of_names(const std::string& description, const std::set<std::string>& names) {
  return {description, [names](const WeightInfo& weight) { return names.contains(weight.name); }};
}

/// Gives a model the adapters that a folder describes, and unfreezes what trains beside them. It reads no values.
template <Device D, PrecisionPolicy P>
void adapt_for(ModelCore<D, P>& model, const PeftFolder& folder, const TensorLayout& layout) {
  Weights<P>& weights = model.weights();
  const PeftContents contents(folder, weights, layout);
  const Selector trained = any_of_names("modules_to_save", contents.trained);
  if (!contents.trained.empty()) trained.slots(weights.infos());  // it throws before anything has changed
  std::vector<int> replaced;
  for (const WeightInfo& weight : weights.infos()) {
    if (!contents.tensors.contains(weight.name) || weights[weight.slot].is_adapter) continue;
    require(!weights.handle(weight.slot).nf4, folder.file().name(), " replaces ", weight.name, ", which is in NF4");
    replaced.push_back(weight.slot);
  }
  if (weights.adapters().empty()) {
    adapt(model, any_of_names(folder.file().name(), contents.adapted), folder.config().options);
  }
  for (const WeightInfo& weight : weights.infos()) {
    const Adapter* own = weights.adapter_of(weight);
    require((own != nullptr) == contents.adapted.contains(weight.name) &&
                (own == nullptr || own->options.acts_like(folder.config().options)),
            "the model already has adapters, and differs from ", folder.file().name(), " in that of ", weight.name);
  }
  for (const int slot : replaced) weights[slot].in_base = false;
  if (!contents.trained.empty()) model.set_frozen(trained, false);
}

/// After `adapt_for`.
template <Device D, PrecisionPolicy P>
void load_adapter_values(ModelCore<D, P>& model, const PeftFolder& folder, const TensorLayout& layout) {
  for (const auto& [name, stored] : PeftContents(folder, model.weights(), layout).tensors)
    model.set(name, read_stored<typename P::Master>(folder.file(), stored));
}

template <Device D, PrecisionPolicy P>
void save_adapter(const ModelCore<D, P>& model, const fs::path& folder, const HubConfig* origin, bool replace) {
  const PeftExport contents(model.weights(), origin != nullptr ? exported_layout(*origin) : own_layout);
  ShardWriter writer(SIZE_MAX, origin != nullptr ? origin->export_dtype : "");
  for (const auto& [weight, stored] : contents.tensors) {
    add_stored(writer, stored, weight->file_shape,
               [&model, &name = weight->name] { return finite_values(model.get(name), name); });
  }
  contents.write(folder, origin, replace, writer.only_shard());
}

}  // namespace detail

/// Gives a model the adapters of a PEFT folder, and the whole modules that it has saved, so load the base first. They
/// can then train on. A model that already has the same adapters takes just the values, and a folder that does not
/// match changes nothing.
template <AnyModel M>
void load_adapter(M& model, const std::filesystem::path& folder) {
  const detail::PeftFolder opened(folder);
  detail::adapt_for(detail::engine_of(model), opened, detail::layout_of(model));
  detail::load_adapter_values(detail::engine_of(model), opened, detail::layout_of(model));
}

/// Writes a folder that peft opens: the adapters, and every other weight that has been unfrozen. `folder` appears only
/// once it is whole, and must not exist unless it is empty or `replace` is set.
template <AnyModel M>
  requires(!detail::DecoderModel<M>)
void save_adapter(const M& model, const std::filesystem::path& folder, bool replace = false) {
  detail::save_adapter(detail::engine_of(model), folder, nullptr, replace);
}

/// For a decoder. As in save_pretrained, `origin` gives the base's name, the tokenizer and the type.
template <detail::DecoderModel M>
void save_adapter(const M& model, const std::filesystem::path& folder, HubConfig origin = {}, bool replace = false) {
  origin.decoder = model.net().config();
  detail::save_adapter(detail::engine_of(model), folder, &origin, replace);
}

}  // namespace laminate
