#pragma once
/// Reads a checkpoint's moments, whether they were saved in 8 bits or not, into either form.

#include <laminate/io/saved_state.hpp>
#include <laminate/io/weights.hpp>
#include <laminate/optim/moment_codec.hpp>
#include <laminate/params/transfer.hpp>
#include <optional>

namespace laminate::detail {

inline const char* code_dtype(MomentKind kind) { return kind == MomentKind::square ? "U8" : "I8"; }

inline std::vector<Index> scales_shape(const WeightInfo& weight) {
  return {weight.shape[0], ceil_div<Index>(weight.shape[1], group_size)};
}

/// One moment of a named weight, in a file.
class SavedMoment {
public:
  /// Throws unless the file has its tensors, in the weight's shape.
  SavedMoment(const SafetensorsReader& file, const WeightInfo& weight, std::size_t index)
      : file_(file), weight_(weight), name_(moment_name(index, weight.name)), scales_(scales_name(index, weight.name)) {
    const TensorEntry& entry = file.entry(name_);
    for (const MomentKind kind : {MomentKind::mean, MomentKind::square}) {
      if (entry.dtype == code_dtype(kind) && weight.shape.size() == 2) kind_ = kind;
    }
    if (!kind_) {
      expect_tensor(file, name_, weight.shape);
      return;
    }
    expect_shape(file, name_, weight.shape);
    expect_shape(file, scales_, scales_shape(weight));
    require(file.entry(scales_).dtype == dtype_name<bf16>(), file.name(), ": tensor ", scales_, " must be BF16");
  }

  std::vector<std::string> tensors() const { return kind_ ? std::vector{name_, scales_} : std::vector{name_}; }

  template <Floating T>
  std::vector<T> values() const {
    if (!kind_) return file_.read<T>(name_);
    const Index cols = weight_.shape[1];
    std::vector<std::uint8_t> bytes(static_cast<std::size_t>(weight_.shape[0] * CodedView::least_stride(cols)));
    const CodedView coded{bytes.data(), cols, CodedView::least_stride(cols)};
    copy_codes(coded, {});
    std::vector<T> result;
    result.reserve(static_cast<std::size_t>(weight_.size()));
    for (Index row = 0; row < weight_.shape[0]; ++row) {
      for (Cell<row_padding> at{row, 0}; at.col < cols; at.col += row_padding) {
        const auto cell = decode(*kind_, load_coded(coded, at));
        for (int i = 0; i < row_padding && at.col + i < cols; ++i) result.push_back(convert<T>(cell[i]));
      }
    }
    return result;
  }

  /// Writes the weight's rows of its parameter's moment. Codes of this kind are kept, and all else is rounded to the
  /// nearest code.
  void insert(MomentKind kind, CodedView parameter) const {
    if (kind_ == kind) return copy_codes(parameter, weight_.place);
    const Index cols = weight_.shape[1];
    const std::vector<float> all = values<float>();
    for (Index row = 0; row < weight_.shape[0]; ++row) {
      for (Index left = 0; left < cols; left += group_size) {
        const Index count = std::min<Index>(group_size, cols - left);
        Levels<1, group_size> levels{};
        for (int i = 0; i < count; ++i) levels.of[0][i] = level_of(kind, all[row * cols + left + i]);
        const auto group = encode(kind, levels.of[0], levels.peaks().bits[0], ToNearest{});
        const Index to = weight_.place ? weight_.place(row) : row;
        std::memcpy(parameter.code(to, left), &group.codes, count);
        std::memcpy(parameter.scale(to, left), &group.scale, sizeof(bf16));
      }
    }
  }

private:
  /// In place of the noise of stochastic rounding.
  struct ToNearest {
    LAMINATE_HD std::uint32_t operator()(int /*lane*/) const { return 0x8000U; }
  };

  /// `place` is as in WeightInfo.
  void copy_codes(CodedView to, const std::function<Index(Index)>& place) const {
    for (const std::string& name : {name_, scales_}) {
      const TensorEntry& entry = file_.entry(name);
      std::vector<std::uint8_t> bytes(entry.bytes);
      file_.file().read(entry.offset, bytes.data(), bytes.size());
      const std::size_t row_bytes = entry.bytes / static_cast<std::size_t>(entry.shape[0]);
      for (Index row = 0; row < entry.shape[0]; ++row) {
        const Index own = place ? place(row) : row;
        std::memcpy(name == name_ ? to.code(own, 0) : to.scale(own, 0), &bytes[row * row_bytes], row_bytes);
      }
    }
  }

  const SafetensorsReader& file_;
  const WeightInfo& weight_;
  std::string name_;
  std::string scales_;
  std::optional<MomentKind> kind_;  // if it is in 8 bits
};

}  // namespace laminate::detail
