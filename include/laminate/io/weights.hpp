#pragma once
/// Any model's weights in safetensors files, under their names. The host holds one tensor at a time.

#include <fnmatch.h>

#include <laminate/io/weight_files.hpp>
#include <laminate/params/transfer.hpp>
#include <laminate/train/model.hpp>
#include <set>

namespace laminate {

namespace detail {

/// Throws unless the file has this tensor, in this shape.
LAMINATE_INLINE void expect_shape(const SafetensorsReader& file, const std::string& name,
                                  const std::vector<Index>& shape);

/// The same, and that it can be read as floating-point numbers.
LAMINATE_INLINE void expect_tensor(const SafetensorsReader& file, const std::string& name,
                                   const std::vector<Index>& shape);

/// `values`, if they are all finite. A file with NaN in it is no use, and would replace one that is.
template <Floating T>
std::vector<T> finite_values(std::vector<T> values, const std::string& name) {
  const bool finite = std::ranges::all_of(values, [](T value) { return std::isfinite(convert<RealOf<T>>(value)); });
  require(finite, name, " has values that are not finite, so nothing was saved");
  return values;
}

template <Floating T>
bool same_values(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(a, b, {}, convert<double, T>, convert<double, T>);
}

class ShardWriter;

template <class Writer, Device D, PrecisionPolicy P>
  requires std::same_as<Writer, SafetensorsWriter> || std::same_as<Writer, ShardWriter>
void add_weight(Writer& writer, const ModelCore<D, P>& model, const WeightInfo& weight) {
  writer.add(weight.name, weight.file_shape, [&] { return finite_values(model.get(weight.name), weight.name); });
}

/// Whether save_sharded_weights may have written a file of this name.
inline bool holds_weights(const std::string& name) {
  return name == WeightFiles::single_name || name == WeightFiles::index_name ||
         fnmatch("model-[0-9]*-of-*[0-9].safetensors", name.c_str(), 0) == 0;
}

template <PrecisionPolicy P>
void require_no_pool(const Weights<P>& weights) {
  for (int slot = 0; slot < weights.size(); ++slot) {
    require(!weights.handle(slot).residency, weights[slot].name,
            " is paged, and holds whichever experts are resident: save and load the ExpertPool instead");
  }
}

/// Adds `count` rows to a matrix, each the mean of those that it has.
template <Floating T>
void add_mean_rows(std::vector<T>& matrix, std::size_t cols, Index count) {
  std::vector<double> sums(cols);
  const std::size_t rows = matrix.size() / cols;
  for (std::size_t i = 0; i < matrix.size(); ++i) sums[i % cols] += convert<double>(matrix[i]);
  matrix.reserve(matrix.size() + cols * static_cast<std::size_t>(count));
  for (Index row = 0; row < count; ++row) {
    for (const double sum : sums) matrix.push_back(convert<T>(static_cast<RealOf<T>>(sum / static_cast<double>(rows))));
  }
}

/// `new_rows` says, by a matrix's name, how many of its last rows the files lack.
template <Device D, PrecisionPolicy P>
void load_weights(ModelCore<D, P>& model, const WeightFiles& files, std::string_view why_tied,
                  const std::map<std::string, Index>& new_rows = {}) {
  using Master = typename P::Master;
  require_no_pool(model.weights());
  const auto read = [&](const std::string& name) { return files.owners().at(name)->template read<Master>(name); };
  std::map<std::string, std::string> sources;  // for each weight that is not an alias, its name in the files
  std::set<std::string> known;
  for (const WeightInfo& weight : model.weights().infos()) {
    known.insert(weight.name);
    if (!files.contains(weight.name)) continue;
    std::vector<Index> shape = weight.file_shape;
    if (new_rows.contains(weight.name)) shape.front() -= new_rows.at(weight.name);
    expect_tensor(*files.owners().at(weight.name), weight.name, shape);
    const auto [source, first] = sources.emplace(weight.tied_to.empty() ? weight.name : weight.tied_to, weight.name);
    require(first || same_values(read(source->second), read(weight.name)), files.name(), ": ", weight.name,
            " differs from ", source->second, ", but ", why_tied, " ties them");
  }
  for (const WeightInfo& weight : model.weights().infos()) {
    require(!weight.tied_to.empty() || sources.contains(weight.name), files.name(), " has no tensor named ",
            weight.name);
  }
  for (const auto& [name, file] : files.owners()) {
    require(known.contains(name), file->name(), " has the tensor ", printable(name), ", which the model does not");
  }
  for (const auto& [name, source] : sources) {
    std::vector<Master> values = read(source);
    if (new_rows.contains(source)) {
      const Index cols = files.owners().at(source)->entry(source).shape.back();
      add_mean_rows(values, static_cast<std::size_t>(cols), new_rows.at(source));
    }
    model.set(name, values);
  }
}

inline constexpr std::size_t default_shard_bytes = 5'000'000'000;

/// Spreads tensors over files, as Hugging Face does.
class ShardWriter {
public:
  /// Tensors are rounded to `dtype`: "float32", "bfloat16" or "float16". If it is empty, they keep their types.
  explicit ShardWriter(std::size_t shard_bytes, std::string dtype = {})
      : shard_bytes_(shard_bytes), dtype_(std::move(dtype)) {}

  /// As SafetensorsWriter::add.
  template <std::invocable Values>
  void add(const std::string& name, const std::vector<Index>& shape, const Values& values) {
    using T = typename std::invoke_result_t<Values>::value_type;
    if (dtype_.empty() || dtype_ == ElementTraits<T>::name)
      return shard_for(name, shape, sizeof(T)).add(name, shape, values);
    add_rounded(name, shape, [values] { return converted<float>(values()); });
  }

  /// With just one shard there is no index.
  LAMINATE_INLINE void write(const fs::path& folder) const;

private:
  LAMINATE_INLINE SafetensorsWriter& shard_for(const std::string& name, const std::vector<Index>& shape,
                                               std::size_t element_bytes);
  LAMINATE_INLINE void add_rounded(const std::string& name, const std::vector<Index>& shape,
                                   const std::function<std::vector<float>()>& values);

  std::size_t shard_bytes_;
  std::string dtype_;
  std::vector<SafetensorsWriter> shards_{1};
  std::map<std::string, std::size_t> places_;
};

template <Device D, PrecisionPolicy P>
void save_sharded_weights(const ModelCore<D, P>& model, const fs::path& folder, ShardWriter shards) {
  for (const char* name : {WeightFiles::single_name, WeightFiles::index_name}) {
    require(!std::filesystem::exists(folder / name), (folder / name).string(), " already exists");
  }
  make_folder(folder);
  for (const WeightInfo& weight : model.weights().infos()) {
    if (weight.tied_to.empty()) add_weight(shards, model, weight);
  }
  shards.write(folder);
}

}  // namespace detail

/// Overwrites every weight. It checks all names and shapes first, so files that do not match change nothing.
/// A tied weight may be stored under any of its names. `why_tied` says in an error what ties them.
template <AnyModel M>
void load_weights(M& model, const WeightFiles& files, std::string_view why_tied = "the model") {
  detail::load_weights(detail::engine_of(model), files, why_tied);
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
    if (weight.tied_to.empty()) detail::add_weight(writer, detail::engine_of(model), weight);
  }
  writer.write(file);
}

/// Writes into a folder that is new or holds no weights yet: model.safetensors, or beyond `shard_bytes` shards and an
/// index.
template <AnyModel M>
void save_sharded_weights(const M& model, const std::filesystem::path& folder,
                          std::size_t shard_bytes = detail::default_shard_bytes) {
  detail::save_sharded_weights(detail::engine_of(model), folder, detail::ShardWriter(shard_bytes));
}

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/io/weights-inl.hpp>
#endif
