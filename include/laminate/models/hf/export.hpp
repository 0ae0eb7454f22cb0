#pragma once

#include <laminate/core/function_ref.hpp>
#include <laminate/models/families/tensor_layout.hpp>
#include <laminate/models/hf/config.hpp>

namespace laminate {

/// save_pretrained, from the checkpoint of a trainer of the decoder that `origin` describes. It verifies the checkpoint
/// first, needs no device, and holds one tensor at a time.
LAMINATE_INLINE void export_checkpoint(const std::filesystem::path& checkpoint, const std::filesystem::path& folder,
                                       HubConfig origin, bool replace = false);

namespace detail {

/// The text of the config.json to export: the original where that still describes the decoder, else one made from it.
LAMINATE_INLINE std::string exported_config(const HubConfig& config);

/// One line of JSON, which is the same for two configs just if they describe the same model.
LAMINATE_INLINE std::string fingerprint(const DecoderConfig& config);

/// How the files of such a decoder may hold its weights, and how those of an export do.
LAMINATE_INLINE const TensorLayout& loaded_layout(const DecoderConfig& config);
LAMINATE_INLINE const TensorLayout& exported_layout(const HubConfig& config);

/// The tensors of an export: a decoder's weights as its family's files hold them, and what was passed over in loading.
class HubWeights {
public:
  /// They are rounded to `origin.dtype`.
  explicit HubWeights(const HubConfig& origin)
      : layout_(exported_layout(origin)), shards_(default_shard_bytes, origin.dtype) {
    if (!layout_.exports_passed_over) return;
    const WeightFiles& source = source_.emplace(open_source(origin.folder));
    std::set<std::string> quantised;  // a matrix's name sorts before those of its scales
    for (const auto& [name, file] : source.owners()) {
      if (!layout_.passes_over(name) || quantised.contains(name)) continue;
      if (Nf4Tensor::is_in(source, name)) {
        const Nf4Tensor matrix(source, name, {});
        quantised.insert(matrix.tensors().begin(), matrix.tensors().end());
        shards_.add(name, matrix.shape(), [matrix] { return matrix.read().values<float>(); });
      } else {
        shards_.add(name, file->entry(name).shape, [name = name, file = file] { return file->read<float>(name); });
      }
    }
  }

  /// As SafetensorsWriter::add, with the decoder's name and shape.
  template <Callable Values>
  void add(const std::string& weight, const std::vector<Index>& shape, const Values& values) {
    add_stored(shards_, layout_.stored(weight), shape, values);
  }

  void write(const fs::path& folder) const { shards_.write(folder); }

private:
  static WeightFiles open_source(const fs::path& folder) {
    try {
      return WeightFiles(folder);
    } catch (const Error& error) {
      throw Error(message(error.what(),
                          "; an export takes the vision tower from there, or from an earlier export that "
                          "is given as the model"));
    }
  }

  const TensorLayout& layout_;
  ShardWriter shards_;
  std::optional<WeightFiles> source_;
};

/// Writes an export, all but the weights, which `add_weights` writes into the folder that it is given.
LAMINATE_INLINE void write_hub_folder(const std::filesystem::path& folder, const HubConfig& origin, bool replace,
                                      FunctionRef<void(const std::filesystem::path&)> add_weights);

}  // namespace detail
}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/models/hf/export-inl.hpp>
#endif
