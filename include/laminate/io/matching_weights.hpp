#pragma once
/// Loads a model in part, perhaps from the names of another library.

#include <laminate/io/weights.hpp>

namespace laminate {

/// What load_matching_weights did, each in the order of the names.
struct LoadReport {
  std::vector<std::string> loaded;      ///< the model's weights that were overwritten
  std::vector<std::string> missing;     ///< those that the files lack
  std::vector<std::string> mismatched;  ///< those that the files have in another shape
  std::vector<std::string> unused;      ///< the files' tensors, by their names there, that the model lacks
};

/// Gives the model's name for a tensor of a file.
using Renamer = std::function<std::string(const std::string&)>;

namespace detail {

/// Without leading dimensions of 1, which PyTorch's modules often add for broadcasting.
inline std::vector<Index> squeezed(std::vector<Index> shape) {
  shape.erase(shape.begin(), std::ranges::find_if(shape, [](Index extent) { return extent != 1; }));
  return shape;
}

template <Device D, PrecisionPolicy P>
LoadReport load_matching_weights(ModelCore<D, P>& model, const WeightFiles& files, const Renamer& rename) {
  using Master = typename P::Master;
  require_no_pool(model.weights());
  const auto read = [&](const std::string& name) { return files.owners().at(name)->template read<Master>(name); };
  const auto owner_of = [](const WeightInfo& weight) { return weight.tied_to.empty() ? weight.name : weight.tied_to; };
  std::map<std::string, const WeightInfo*> own;
  for (const WeightInfo& weight : model.weights().infos()) own[weight.name] = &weight;

  LoadReport report;
  std::map<std::string, std::string> sources;  // for each weight that is not an alias, its name in the files
  std::set<std::string> misshapen;
  for (const auto& [name, file] : files.owners()) {
    const auto found = own.find(rename ? rename(name) : name);
    if (found == own.end()) {
      report.unused.push_back(name);
    } else if (const auto shape = squeezed(file->entry(name).shape);
               shape != squeezed(found->second->file_shape) && shape != squeezed(found->second->shape)) {
      misshapen.insert(owner_of(*found->second));
    } else {
      file->template expect_readable<float>(name);
      const auto [source, first] = sources.emplace(owner_of(*found->second), name);
      require(first || same_values(read(source->second), read(name)), files.name(), ": ", printable(name), " and ",
              printable(source->second), " differ, but both would go to ", source->first);
    }
  }
  require(!sources.empty(), files.name(), " has no tensor with the name and the shape of a weight of the model");
  for (const auto& [name, weight] : own) {
    const std::string owner = owner_of(*weight);
    (sources.contains(owner)     ? report.loaded
     : misshapen.contains(owner) ? report.mismatched
                                 : report.missing)
        .push_back(name);
  }
  for (const auto& [name, source] : sources) model.set(name, read(source));
  return report;
}

}  // namespace detail

/// Overwrites the weights that a file or a folder has in their shapes, and leaves the others, as for a pretrained body
/// under a new head. It is an error if there are none.
template <AnyModel M>
LoadReport load_matching_weights(M& model, const std::filesystem::path& path, const Renamer& rename = {}) {
  return detail::load_matching_weights(detail::engine_of(model), WeightFiles(path), rename);
}

}  // namespace laminate
