#pragma once
/// Decoders from and to Hugging Face folders.

#include <laminate/io/folder.hpp>
#include <laminate/io/weights.hpp>
#include <laminate/models/hf/export.hpp>

namespace laminate {

/// Fills a decoder from a folder, after checking that the config and the files agree. After grow_vocabulary, pass the
/// config's `new_tokens`. Weights that bitsandbytes has quantised keep their codes where the model is in NF4, and are
/// otherwise dequantised.
template <AnyModel M>
void load_pretrained(M& model, const std::filesystem::path& folder, Index new_tokens = 0) {
  const detail::TensorLayout& layout = detail::loaded_layout(model.net().config());
  WeightFiles files(folder);
  // Older checkpoints store the rotary frequencies, which follow from the config.
  files.forget(
      [&](const std::string& name) { return name.ends_with("rotary_emb.inv_freq") || layout.passes_over(name); });
  const auto in_files = [&](const std::string& name) { return files.contains(name); };
  const auto has = [&](const char* weight) { return in_files(layout.stored(weight, in_files).name); };
  const bool lacks_head = !model.net().config().tied && !has("lm_head.weight") && has("model.embed_tokens.weight");
  require(!lacks_head || (exists(folder / "config.json") && read_hub_config(folder).decoder.tied), folder.string(),
          " has no tensor named lm_head.weight, but its config says that tie_word_embeddings is false");
  require(new_tokens >= 0, "load_pretrained: new_tokens is ", new_tokens);
  detail::load_weights(detail::engine_of(model), files, "the config's tie_word_embeddings",
                       [&](const std::string& name) {
                         const bool copies = lacks_head && name == "lm_head.weight";
                         auto stored = layout.stored(copies ? "model.embed_tokens.weight" : name, in_files);
                         if (name == "model.embed_tokens.weight" || name == "lm_head.weight")
                           stored.new_rows = new_tokens;
                         return stored;
                       });
}

/// For make_model: the weights of a decoder that its folder holds in NF4, if there are any. Those that are stored fused
/// count only if all of them are.
template <Layer Net>
std::optional<Nf4Weights> quantised_weights(Net net, const HubConfig& config) {
  if (!config.quantised || config.folder.empty()) return std::nullopt;
  const WeightFiles files(config.folder);
  const auto in_files = [&](const std::string& name) { return files.contains(name); };
  const detail::TensorLayout& layout = detail::loaded_layout(net.config());
  ParameterVisitor declared;
  net.parameters(declared);
  std::set<int> dense;
  for (const WeightInfo& weight : declared.weights()) {
    if (!detail::Nf4Tensor::is_in(files, layout.stored(weight.name, in_files).name)) dense.insert(weight.slot);
  }
  if (dense.size() == declared.parameters().size()) return std::nullopt;
  return Nf4Weights(
      {"the folder's weights in NF4", [dense](const WeightInfo& own) { return !dense.contains(own.slot); }});
}

/// Writes a folder that transformers opens: the weights in `origin.export_dtype`, with any adapters merged in,
/// config.json, and the tokenizer of the folder that `origin` was read from. `folder` appears only once it is whole,
/// and must not exist unless it is empty or `replace` is set. An earlier export's weights then go, and other files
/// stay.
template <AnyModel M>
void save_pretrained(const M& model, const std::filesystem::path& folder, HubConfig origin = {}, bool replace = false) {
  using Master = typename M::Policy::Master;
  origin.decoder = model.net().config();
  origin.dtype = origin.export_dtype.empty() ? ElementTraits<Master>::name : origin.export_dtype;
  const auto& core = detail::engine_of(model);
  const auto unties = [&](const WeightInfo& weight) { return core.weights().adapters_untie(weight); };
  if (std::ranges::any_of(model.weights(), unties)) detail::untie(origin);
  detail::HubWeights tensors(origin);
  for (const WeightInfo& weight : model.weights()) {
    if (core.weights()[weight.slot].is_adapter || !(weight.tied_to.empty() || unties(weight))) continue;
    tensors.add(weight.name, weight.file_shape,
                [&] { return detail::finite_values(detail::merged_values(core, weight), weight.name); });
  }
  detail::write_hub_folder(folder, origin, replace, [&](const std::filesystem::path& into) { tensors.write(into); });
}

}  // namespace laminate
