#pragma once

#include <laminate/io/bitsandbytes.hpp>
#include <laminate/io/json.hpp>

namespace laminate::detail {

inline constexpr const char* nf4_state_suffix = ".quant_state.bitsandbytes__nf4";

LAMINATE_INLINE bool Nf4Tensor::is_in(const WeightFiles& files, const std::string& name) {
  require(!files.contains(name + ".quant_state.bitsandbytes__fp4"), files.name(), " holds ", name,
          " in FP4, but only NF4 is supported");
  return files.contains(name + nf4_state_suffix);
}

LAMINATE_INLINE Nf4Tensor::Nf4Tensor(const WeightFiles& files, std::string name, const std::vector<Index>& shape)
    : files_(files), name_(std::move(name)), shape_(shape) {
  const std::string source = message(files.name(), ": ", tensors_.emplace_back(name_ + nf4_state_suffix));
  require(owner(nf4_state_suffix).entry(tensors_.back()).bytes <= most_json_bytes, source, " is too large");
  const std::vector<std::uint8_t> text = bytes(nf4_state_suffix);
  const Json json = parse_object(std::string(text.begin(), text.end()), source);
  const Fields state(json, source);
  require(state.get<std::string>("quant_type") == "nf4", source, ": \"quant_type\" must be nf4");
  if (shape.empty()) {
    const auto is_extent = [](const Json& own) { return own.is_number_integer() && own > 0 && own <= INT32_MAX; };
    const Json& given = state.at("shape");
    require(given.is_array() && given.size() == 2 && is_extent(given[0]) && is_extent(given[1]), source,
            ": \"shape\" must be that of a matrix");
    given.get_to(shape_);
  }
  size_ = static_cast<Index>(element_count(shape_));
  require(state.at("shape") == Json(shape_), files.name(), ": ", name_, " is ", excerpt(state.at("shape")),
          " in the file, but the model expects ", shape_text(shape));
  block_ = state.get<Index>("blocksize");
  require(block_ > 0 && block_ <= INT32_MAX && block_ % nf4_block == 0, source, ": \"blocksize\" is ", block_,
          ", but must be a multiple of ", nf4_block);

  // The codes may be labelled with a wider type, and then end with its padding.
  const TensorEntry& codes = owner("").entry(name_);
  expect("", "", round_up(ceil_div<Index>(size_, 2), static_cast<Index>(dtype_bytes(codes.dtype))));
  expect(".quant_map", "F32", sizeof nf4_levels());
  require(std::ranges::equal(floats(".quant_map"), nf4_levels().values), files.name(), ": ", name_,
          ".quant_map does not have NF4's levels");
  const Index blocks = ceil_div(size_, block_);
  if (state.find("nested_blocksize") == nullptr) {
    expect(".absmax", "F32", blocks * Index{sizeof(float)});
    return;
  }
  nested_block_ = state.get<Index>("nested_blocksize");
  require(nested_block_ > 0 && nested_block_ <= INT32_MAX, source, ": \"nested_blocksize\" is ", nested_block_);
  const auto offset = state.get<double>("nested_offset");
  require(std::abs(offset) < 1e38, source, ": \"nested_offset\" is ", offset);
  nested_offset_ = static_cast<float>(offset);
  expect(".absmax", "U8", blocks);
  expect(".nested_absmax", "F32", ceil_div(blocks, nested_block_) * Index{sizeof(float)});
  expect(".nested_quant_map", "F32", 256 * sizeof(float));
}

LAMINATE_INLINE Nf4Matrix Nf4Tensor::read() const {
  std::vector<float> scales;
  if (nested_block_ == 0) {
    scales = floats(".absmax");
  } else {
    const std::vector<float> levels = floats(".nested_quant_map");
    const std::vector<float> outer = floats(".nested_absmax");
    for (const std::uint8_t code : bytes(".absmax"))
      scales.push_back(levels[code] * outer[scales.size() / static_cast<std::size_t>(nested_block_)]);
    for (float& scale : scales) scale += nested_offset_;  // apart, since bitsandbytes rounds twice
  }
  Nf4Matrix matrix{size_, bytes("")};
  matrix.codes.resize(static_cast<std::size_t>(ceil_div<Index>(size_, 2)));
  for (std::size_t i = 0; i < matrix.scales.size(); ++i)
    matrix.scales[i] = scales[i / static_cast<std::size_t>(block_ / nf4_block)];
  return matrix;
}

LAMINATE_INLINE void Nf4Tensor::expect(const std::string& suffix, std::string_view dtype, Index bytes) {
  const TensorEntry& entry = owner(suffix).entry(tensors_.emplace_back(name_ + suffix));
  require((dtype.empty() || entry.dtype == dtype) && std::cmp_equal(entry.bytes, bytes), files_.name(), ": ",
          tensors_.back(), " has ", entry.bytes, " bytes of ", entry.dtype, ", but must have ", bytes,
          dtype.empty() ? "" : " of ", dtype);
}

LAMINATE_INLINE const SafetensorsReader& Nf4Tensor::owner(const std::string& suffix) const {
  require(files_.contains(name_ + suffix), files_.name(), " has no tensor named ", name_, suffix);
  return *files_.owners().at(name_ + suffix);
}

LAMINATE_INLINE std::vector<std::uint8_t> Nf4Tensor::bytes(const std::string& suffix) const {
  const TensorEntry& entry = owner(suffix).entry(name_ + suffix);
  std::vector<std::uint8_t> all(entry.bytes);
  owner(suffix).file().read(entry.offset, all.data(), all.size());
  return all;
}

}  // namespace laminate::detail
