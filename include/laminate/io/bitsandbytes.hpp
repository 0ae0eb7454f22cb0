#pragma once
/// Reads a matrix that bitsandbytes has quantised to NF4. docs/adapters.md lists its tensors.

#include <laminate/core/nf4.hpp>
#include <laminate/io/weight_files.hpp>

namespace laminate::detail {

class Nf4Tensor {
public:
  /// Whether the files hold this weight in NF4. It throws if they hold it in FP4.
  LAMINATE_INLINE static bool is_in(const WeightFiles& files, const std::string& name);

  /// Throws unless all its tensors are there, and fit a matrix of this shape, or if it is empty of any.
  LAMINATE_INLINE Nf4Tensor(const WeightFiles& files, std::string name, const std::vector<Index>& shape);

  const std::vector<std::string>& tensors() const { return tensors_; }
  const std::vector<Index>& shape() const { return shape_; }

  /// With a scale in fp32 for each 64 elements, whatever the file's blocks and scales are.
  LAMINATE_INLINE Nf4Matrix read() const;

private:
  /// Notes one of its tensors, which must have so many bytes, and this dtype unless that is empty.
  LAMINATE_INLINE void expect(const std::string& suffix, std::string_view dtype, Index bytes);

  LAMINATE_INLINE const SafetensorsReader& owner(const std::string& suffix) const;
  LAMINATE_INLINE std::vector<std::uint8_t> bytes(const std::string& suffix) const;
  std::vector<float> floats(const std::string& suffix) const { return owner(suffix).read<float>(name_ + suffix); }

  const WeightFiles& files_;
  std::string name_;
  std::vector<std::string> tensors_;
  std::vector<Index> shape_;
  Index size_ = 0;
  Index block_ = 0;
  Index nested_block_ = 0;  // 0 unless the scales are quantised too
  float nested_offset_ = 0;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/io/bitsandbytes-inl.hpp>
#endif
