#pragma once

#include <laminate/io/json.hpp>
#include <laminate/io/weights.hpp>

namespace laminate::detail {

LAMINATE_INLINE void expect_shape(const SafetensorsReader& file, const std::string& name,
                                  const std::vector<Index>& shape) {
  const TensorEntry& entry = file.entry(name);
  require(entry.shape == shape, file.name(), ": ", name, " is ", shape_text(entry.shape),
          " in the file, but the model expects ", shape_text(shape));
}

LAMINATE_INLINE void expect_tensor(const SafetensorsReader& file, const std::string& name,
                                   const std::vector<Index>& shape) {
  expect_shape(file, name, shape);
  file.expect_readable<float>(name);
}

LAMINATE_INLINE SafetensorsWriter& ShardWriter::shard_for(const std::string& name, const std::vector<Index>& shape,
                                                          std::size_t element_bytes) {
  const std::size_t bytes = element_bytes * element_count(shape);
  if (shards_.back().bytes() > 0 && shards_.back().bytes() + bytes > shard_bytes_) shards_.emplace_back();
  places_[name] = shards_.size() - 1;
  return shards_.back();
}

LAMINATE_INLINE void ShardWriter::add_rounded(const std::string& name, const std::vector<Index>& shape,
                                              const std::function<std::vector<float>()>& values) {
  if (dtype_ == "float32") return shard_for(name, shape, sizeof(float)).add(name, shape, values);
  if (dtype_ == "bfloat16") {
    return shard_for(name, shape, sizeof(bf16)).add(name, shape, [name, values] {
      return finite_values(converted<bf16>(values()), name);
    });
  }
  require(dtype_ == "float16", "weights can be rounded to float32, bfloat16 or float16, but not to ",
          printable(dtype_));
  shard_for(name, shape, sizeof(Half)).add(name, shape, [name, values] {
    const std::vector<float> wide = values();
    std::vector<Half> halves(wide.size());
    std::ranges::transform(wide, halves.begin(), [&](float x) {
      require(std::abs(x) < half_overflow, name, " has the value ", x, ", which float16 cannot hold");
      return to_half(x);
    });
    return halves;
  });
}

LAMINATE_INLINE void ShardWriter::write(const fs::path& folder) const {
  if (shards_.size() == 1) return shards_[0].write(folder / WeightFiles::single_name);

  const auto name_of = [&](std::size_t shard) {
    return message("model-", std::setfill('0'), std::setw(5), shard + 1, "-of-", std::setw(5), shards_.size(),
                   ".safetensors");
  };
  std::size_t total = 0;
  for (std::size_t shard = 0; shard < shards_.size(); ++shard) {
    shards_[shard].write(folder / name_of(shard));
    total += shards_[shard].bytes();
  }
  Json index{{"metadata", {{"total_size", total}}}};
  for (const auto& [name, shard] : places_) index["weight_map"][name] = name_of(shard);
  write_text(folder / WeightFiles::index_name, index.dump(2) + '\n');
}

}  // namespace laminate::detail
