#pragma once
/// Any model's weights in safetensors files, under their names. The host holds one tensor at a time.

#include <fnmatch.h>

#include <laminate/io/weight_files.hpp>
#include <laminate/train/model.hpp>
#include <set>

namespace laminate {

namespace detail {

/// Throws unless the file has this tensor, in this shape and in a type that can be read.
inline void expect_tensor(const SafetensorsReader& file, const std::string& name, const std::vector<Index>& shape) {
  const TensorEntry& entry = file.entry(name);
  require(entry.shape == shape, file.name(), ": ", name, " is ", shape_text(entry.shape),
          " in the file, but the model expects ", shape_text(shape));
  file.expect_readable<float>(name);
}

/// `values`, if they are all finite. A file with NaN in it is no use, and would replace one that is.
template <Floating T>
std::vector<T> finite_values(std::vector<T> values, const std::string& name) {
  const bool finite = std::ranges::all_of(values, [](T value) { return std::isfinite(convert<RealOf<T>>(value)); });
  require(finite, name, " has values that are not finite, so nothing was saved");
  return values;
}

template <AnyModel M>
void add_weight(SafetensorsWriter& writer, const M& model, const WeightInfo& weight, const std::string& prefix = "") {
  writer.add(prefix + weight.name, weight.shape,
             [&] { return finite_values(model.template get<typename M::Policy::Master>(weight.name), weight.name); });
}

/// Whether save_sharded_weights may have written a file of this name.
inline bool holds_weights(const std::string& name) {
  return name == WeightFiles::single_name || name == WeightFiles::index_name ||
         fnmatch("model-[0-9]*-of-*[0-9].safetensors", name.c_str(), 0) == 0;
}

template <AnyModel M>
void require_no_pool(const M& model) {
  const auto& weights = engine_of(model).weights();
  for (int slot = 0; slot < weights.size(); ++slot) {
    require(!weights[slot].residency, weights[slot].name,
            " is paged, and holds whichever experts are resident: save and load the ExpertPool instead");
  }
}

}  // namespace detail

/// Overwrites every weight. It checks all names and shapes first, so files that do not match change nothing.
/// A tied weight may be stored under any of its names. `why_tied` says in an error what ties them.
template <AnyModel M>
void load_weights(M& model, const WeightFiles& files, std::string_view why_tied = "the model") {
  using Master = typename M::Policy::Master;
  detail::require_no_pool(model);
  const auto read = [&](const std::string& name) { return files.owners().at(name)->template read<Master>(name); };
  std::map<std::string, std::string> sources;  // for each weight that is not an alias, its name in the files
  std::set<std::string> known;
  for (const WeightInfo& weight : model.weights()) {
    known.insert(weight.name);
    if (!files.contains(weight.name)) continue;
    detail::expect_tensor(*files.owners().at(weight.name), weight.name, weight.shape);
    const auto [source, first] = sources.emplace(weight.tied_to.empty() ? weight.name : weight.tied_to, weight.name);
    const auto same = [](Master a, Master b) { return convert<double>(a) == convert<double>(b); };
    require(first || std::ranges::equal(read(source->second), read(weight.name), same), files.name(), ": ", weight.name,
            " differs from ", source->second, ", but ", why_tied, " ties them");
  }
  for (const WeightInfo& weight : model.weights()) {
    require(!weight.tied_to.empty() || sources.contains(weight.name), files.name(), " has no tensor named ",
            weight.name);
  }
  for (const auto& [name, file] : files.owners()) {
    require(known.contains(name), file->name(), " has the tensor ", name, ", which the model does not");
  }
  for (const auto& [name, source] : sources) model.set(name, read(source));
}

/// From a safetensors file, or from a folder as Hugging Face lays it out.
template <AnyModel M>
void load_weights(M& model, const std::filesystem::path& path) {
  load_weights(model, WeightFiles(path));
}

/// Writes one safetensors file in the parameter type. A tied weight is stored once, under its first name.
template <AnyModel M>
void save_weights(const M& model, const std::filesystem::path& file) {
  SafetensorsWriter writer;
  for (const WeightInfo& weight : model.weights()) {
    if (weight.tied_to.empty()) detail::add_weight(writer, model, weight);
  }
  writer.write(file);
}

/// Writes into a folder that is new or holds no weights yet: model.safetensors, or beyond `shard_bytes` shards and an
/// index.
template <AnyModel M>
void save_sharded_weights(const M& model, const std::filesystem::path& folder,
                          std::size_t shard_bytes = 5'000'000'000) {
  for (const char* name : {WeightFiles::single_name, WeightFiles::index_name}) {
    require(!std::filesystem::exists(folder / name), (folder / name).string(), " already exists");
  }
  detail::make_folder(folder);
  std::vector<SafetensorsWriter> shards(1);
  std::map<std::string, std::size_t> places;
  for (const WeightInfo& weight : model.weights()) {
    if (!weight.tied_to.empty()) continue;
    const std::size_t bytes = static_cast<std::size_t>(weight.size()) * sizeof(typename M::Policy::Master);
    if (shards.back().bytes() > 0 && shards.back().bytes() + bytes > shard_bytes) shards.emplace_back();
    detail::add_weight(shards.back(), model, weight);
    places[weight.name] = shards.size() - 1;
  }
  if (shards.size() == 1) return shards[0].write(folder / WeightFiles::single_name);

  const auto name_of = [&](std::size_t shard) {
    return message("model-", std::setfill('0'), std::setw(5), shard + 1, "-of-", std::setw(5), shards.size(),
                   ".safetensors");
  };
  std::size_t total = 0;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    shards[shard].write(folder / name_of(shard));
    total += shards[shard].bytes();
  }
  detail::Json index{{"metadata", {{"total_size", total}}}};
  for (const auto& [name, shard] : places) index["weight_map"][name] = name_of(shard);
  detail::write_text(folder / WeightFiles::index_name, index.dump(2) + '\n');
}

}  // namespace laminate
