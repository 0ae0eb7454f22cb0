#pragma once
/// Any model's weights in safetensors files, under their names. The host holds one tensor at a time.

#include <fnmatch.h>

#include <laminate/io/bitsandbytes.hpp>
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

/// It lists tensors as a SafetensorsWriter does.
template <class W>
concept TensorWriter = requires(W& writer, std::vector<float> (*values)()) { writer.add("", {}, values); };

/// A tied weight is added once, under its first name.
template <TensorWriter Writer, Device D, PrecisionPolicy P>
void add_weights(Writer& writer, const ModelCore<D, P>& model) {
  for (const WeightInfo& weight : model.weights().infos()) {
    if (weight.tied_to.empty())
      writer.add(weight.name, weight.file_shape, [&] { return finite_values(model.get(weight.name), weight.name); });
  }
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

/// How files hold one of a model's weights.
struct StoredWeight {
  std::string name;
  bool transposed = false;
  Index new_rows = 0;  ///< how many of its last rows they lack
};

template <Floating T>
std::vector<T> read_stored(const SafetensorsReader& file, const StoredWeight& stored) {
  std::vector<T> values = file.read<T>(stored.name);
  const Index cols = file.entry(stored.name).shape.back();
  if (stored.transposed) values = transposed_values(values, cols);
  if (stored.new_rows > 0) add_mean_rows(values, static_cast<std::size_t>(cols), stored.new_rows);
  return values;
}

/// The reverse. `shape` and `values` are the weight's own.
template <TensorWriter Writer, Callable Values>
void add_stored(Writer& writer, const StoredWeight& stored, const std::vector<Index>& shape, const Values& values) {
  if (!stored.transposed) return writer.add(stored.name, shape, values);
  writer.add(stored.name, {shape[1], shape[0]}, [=] { return transposed_values(values(), shape[1]); });
}

/// `stored_as` is given each weight's name.
template <Device D, PrecisionPolicy P>
void load_weights(ModelCore<D, P>& model, const WeightFiles& files, std::string_view why_tied,
                  FunctionRef<StoredWeight(const std::string&)> stored_as) {
  using Master = typename P::Master;
  require_no_pool(model.weights());
  const auto read = [&](const StoredWeight& own) { return read_stored<Master>(*files.owners().at(own.name), own); };
  std::map<std::string, Nf4Tensor> quantised;
  bool has_adapters = false;
  std::map<std::string, StoredWeight> sources;  // for each weight that is not an alias
  std::set<std::string> known;
  for (const WeightInfo& weight : model.weights().infos()) {
    const StoredWeight stored = stored_as(weight.name);
    known.insert(stored.name);
    if (!files.contains(stored.name)) continue;
    has_adapters = has_adapters || model.weights()[weight.slot].is_adapter;
    if (Nf4Tensor::is_in(files, stored.name)) {
      require(weight.tied_to.empty() && stored.new_rows == 0, files.name(), " holds ", stored.name,
              " in NF4, so it can be neither tied nor given new rows");
      const Nf4Tensor& own = quantised.try_emplace(weight.name, files, stored.name, weight.shape).first->second;
      known.insert(own.tensors().begin(), own.tensors().end());
      continue;
    }
    std::vector<Index> shape = weight.file_shape;
    shape.front() -= stored.new_rows;
    if (stored.transposed) std::ranges::reverse(shape);
    expect_tensor(*files.owners().at(stored.name), stored.name, shape);
    const auto [source, first] = sources.emplace(weight.tied_to.empty() ? weight.name : weight.tied_to, stored);
    require(first || same_values(read(source->second), read(stored)), files.name(), ": ", stored.name, " differs from ",
            source->second.name, ", but ", why_tied, " ties them");
  }
  for (const WeightInfo& weight : model.weights().infos()) {
    const bool needed = weight.tied_to.empty() && (has_adapters || !model.weights()[weight.slot].is_adapter);
    require(!needed || sources.contains(weight.name) || quantised.contains(weight.name), files.name(),
            " has no tensor named ", stored_as(weight.name).name);
  }
  for (const auto& [name, file] : files.owners()) {
    require(known.contains(name), file->name(), " has the tensor ", printable(name), ", which the model does not");
  }
  for (const auto& [name, source] : sources) model.set(name, read(source));
  for (const auto& [name, tensor] : quantised) model.set(name, tensor.read());
}

inline constexpr std::size_t default_shard_bytes = 5'000'000'000;

/// Spreads tensors over files, as Hugging Face does.
class ShardWriter {
public:
  /// Tensors are rounded to `dtype`: "float32", "bfloat16" or "float16". If it is empty, they keep their types.
  explicit ShardWriter(std::size_t shard_bytes, std::string dtype = {})
      : shard_bytes_(shard_bytes), dtype_(std::move(dtype)) {}

  /// As SafetensorsWriter::add.
  template <Callable Values>
  void add(const std::string& name, const std::vector<Index>& shape, const Values& values) {
    using T = typename std::invoke_result_t<Values>::value_type;
    if (dtype_.empty() || dtype_ == ElementTraits<T>::name)
      return shard_for(name, shape, sizeof(T)).add(name, shape, values);
    add_rounded(name, shape, [values] { return converted<float>(values()); });
  }

  /// If `shard_bytes` has no limit.
  const SafetensorsWriter& only_shard() const { return shards_.front(); }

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

}  // namespace detail

/// Overwrites every weight. It checks all names and shapes first, so files that do not match change nothing.
/// Adapters stay as they are if the files have none. A tied weight may be stored under any of its names. `why_tied`
/// says in an error what ties them.
template <AnyModel M>
void load_weights(M& model, const WeightFiles& files, std::string_view why_tied = "the model") {
  detail::load_weights(detail::engine_of(model), files, why_tied,
                       [](const std::string& name) { return detail::StoredWeight{name}; });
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
  detail::add_weights(writer, detail::engine_of(model));
  writer.write(file);
}

/// Writes into a folder that is new or holds no weights yet: model.safetensors, or beyond `shard_bytes` shards and an
/// index.
template <AnyModel M>
void save_sharded_weights(const M& model, const std::filesystem::path& folder,
                          std::size_t shard_bytes = detail::default_shard_bytes) {
  for (const char* name : {WeightFiles::single_name, WeightFiles::index_name}) {
    require(!std::filesystem::exists(folder / name), (folder / name).string(), " already exists");
  }
  detail::make_folder(folder);
  detail::ShardWriter shards(shard_bytes);
  detail::add_weights(shards, detail::engine_of(model));
  shards.write(folder);
}

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/io/weights-inl.hpp>
#endif
