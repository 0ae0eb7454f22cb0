#pragma once
/// Decoders from and to Hugging Face folders.

#include <laminate/io/folder.hpp>
#include <laminate/io/weights.hpp>
#include <laminate/models/hf/export.hpp>

namespace laminate {

/// Fills a decoder from a folder, after checking that the config and the files agree. After grow_vocabulary, pass the
/// config's `new_tokens`.
template <AnyModel M>
void load_pretrained(M& model, const std::filesystem::path& folder, Index new_tokens = 0) {
  const detail::TensorLayout& layout = detail::loaded_layout(model.net().config());
  WeightFiles files(folder);
  // Older checkpoints store the rotary frequencies, which follow from the config.
  files.forget(
      [&](const std::string& name) { return name.ends_with("rotary_emb.inv_freq") || layout.passes_over(name); });
  const auto has = [&](const char* weight) { return files.contains(layout.stored(weight, files).name); };
  require(model.net().config().tied || has("lm_head.weight") || !has("model.embed_tokens.weight"), folder.string(),
          " has no tensor named lm_head.weight, but its config says that tie_word_embeddings is false");
  require(new_tokens >= 0, "load_pretrained: new_tokens is ", new_tokens);
  detail::load_weights(detail::engine_of(model), files, "the config's tie_word_embeddings",
                       [&](const std::string& name) {
                         detail::StoredWeight stored = layout.stored(name, files);
                         if (name == "model.embed_tokens.weight" || name == "lm_head.weight")
                           stored.new_rows = new_tokens;
                         return stored;
                       });
}

/// Writes a folder that transformers opens: the weights in `origin.export_dtype`, config.json, and the tokenizer
/// of the folder that `origin` was read from. `folder` appears only once it is whole, and must not exist
/// unless it is empty or `replace` is set. An earlier export's weights then go, and other files stay.
template <AnyModel M>
void save_pretrained(const M& model, const std::filesystem::path& folder, HubConfig origin = {}, bool replace = false) {
  using Master = typename M::Policy::Master;
  origin.decoder = model.net().config();
  origin.dtype = origin.export_dtype.empty() ? ElementTraits<Master>::name : origin.export_dtype;
  detail::HubWeights tensors(origin);
  detail::add_weights(tensors, detail::engine_of(model));
  detail::write_hub_folder(folder, origin, replace, [&](const std::filesystem::path& into) { tensors.write(into); });
}

}  // namespace laminate
