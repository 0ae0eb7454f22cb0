#pragma once
/// The safetensors format: eight bytes of header length, a JSON header, then the tensors end to end.

#include <algorithm>
#include <bit>
#include <functional>
#include <laminate/core/concepts.hpp>
#include <laminate/core/element.hpp>
#include <laminate/core/extent.hpp>
#include <laminate/io/file.hpp>
#include <map>
#include <span>
#include <vector>

namespace laminate {

static_assert(std::endian::native == std::endian::little, "Laminate's files are little-endian");

/// A tensor as a file's header describes it.
struct TensorEntry {
  std::string dtype;  ///< "F32", "BF16", "I64", …
  std::vector<Index> shape;
  std::size_t offset = 0;  ///< from the start of the file
  std::size_t bytes = 0;
};

namespace detail {

inline constexpr std::size_t most_tensors = 100'000;
inline constexpr std::size_t most_dimensions = 16;

/// The bits of an IEEE half-precision number, a type that only files have.
enum class Half : std::uint16_t {};

template <class T>
  requires Scalar<T> || std::same_as<T, Half>
std::string dtype_name() {
  if constexpr (std::same_as<T, Half>) return "F16";
  if constexpr (std::same_as<T, bf16>) return "BF16";
  return message(Floating<T> ? 'F' : std::is_signed_v<T> ? 'I' : 'U', 8 * sizeof(T));
}

/// 0 for a type that is not known.
LAMINATE_INLINE std::size_t dtype_bytes(const std::string& dtype);

inline std::size_t element_count(const std::vector<Index>& shape) {
  std::size_t count = 1;
  for (const Index extent : shape) count *= static_cast<std::size_t>(extent);
  return count;
}

inline std::string shape_text(const std::vector<Index>& shape) {
  std::string text;
  for (const Index extent : shape) text += message(text.empty() ? "" : ", ", extent);
  return '[' + text + ']';
}

/// All that comes before the first tensor, from which the `entries`' offsets count. Throws if it would be past a limit
/// of the reader's.
LAMINATE_INLINE std::string safetensors_header(const fs::path& path, const std::map<std::string, std::string>& metadata,
                                               const std::map<std::string, TensorEntry>& entries);

inline float from_half(std::uint16_t half) {
  const std::uint32_t magnitude = (half & 0x7fffU) << 13U;
  const float value = magnitude >= 0x0f800000U ? float_of(magnitude | 0x7f800000U) : float_of(magnitude) * 0x1p112F;
  return (half & 0x8000U) != 0 ? -value : value;
}

inline constexpr float half_overflow = 65520;  // the least magnitude that rounds to infinity

/// Rounds to the nearest, and ties to even. The magnitude must be below `half_overflow`.
inline Half to_half(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // A subnormal half counts units of 2⁻²⁴, which is a float's last place between 0.5 and 1.
  const std::uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - 0x3f000000U;
  const std::uint32_t normal = (magnitude - (112U << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
  return static_cast<Half>((bits >> 16U & 0x8000U) | (magnitude < 113U << 23U ? subnormal : normal));
}

}  // namespace detail

/// Checks a file's header when opened, and then reads one tensor at a time.
class SafetensorsReader {
public:
  LAMINATE_INLINE explicit SafetensorsReader(const std::filesystem::path& path);

  const detail::File& file() const { return file_; }
  std::string name() const { return file_.path().string(); }
  const std::map<std::string, TensorEntry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  LAMINATE_INLINE const TensorEntry& entry(const std::string& tensor) const;

  /// Throws unless `read<T>` takes this tensor's dtype.
  template <Scalar T>
  void expect_readable(const std::string& tensor) const {
    const std::string& dtype = entry(tensor).dtype;
    const bool floating = dtype == "F64" || dtype == "F32" || dtype == "F16" || dtype == "BF16";
    require(Floating<T> ? floating : dtype == "I32" || dtype == "I64", name(), ": tensor ", tensor, " is ", dtype,
            ", but must be ", Floating<T> ? "F32, F16, BF16 or F64" : "I32 or I64");
  }

  /// A tensor's elements, converted to T.
  template <Scalar T>
  std::vector<T> read(const std::string& tensor) const {
    expect_readable<T>(tensor);
    const TensorEntry& from = entry(tensor);
    if constexpr (Floating<T>) {
      if (from.dtype == "F64") return read_as<T, double>(from, std::identity{});
      if (from.dtype == "F32") return read_as<T, float>(from, std::identity{});
      if (from.dtype == "BF16") return read_as<T, bf16>(from, std::identity{});
      return read_as<T, std::uint16_t>(from, detail::from_half);
    } else {
      if (from.dtype == "I64") return read_as<T, std::int64_t>(from, std::identity{});
      return read_as<T, std::int32_t>(from, std::identity{});
    }
  }

private:
  /// The tensors must fill the rest of the file, with neither gaps nor overlaps.
  LAMINATE_INLINE void check_layout(std::size_t next, std::size_t size) const;

  template <Scalar T, Scalar Raw, detail::Callable<Raw> Decode>
  std::vector<T> read_as(const TensorEntry& from, const Decode& decode) const {
    std::vector<T> values(from.bytes / sizeof(Raw));
    std::vector<Raw> piece(std::min<std::size_t>(values.size(), 1U << 18U));
    for (std::size_t first = 0; first < values.size(); first += piece.size()) {
      const std::size_t count = std::min(piece.size(), values.size() - first);
      file_.read(from.offset + first * sizeof(Raw), piece.data(), count * sizeof(Raw));
      for (std::size_t i = 0; i < count; ++i) values[first + i] = convert<T>(decode(piece[i]));
    }
    return values;
  }

  detail::File file_;
  std::map<std::string, TensorEntry> entries_;
  std::map<std::string, std::string> metadata_;
};

/// Lists tensors, then asks for their values one at a time as it writes them.
class SafetensorsWriter {
public:
  /// `values()` returns the tensor's elements as a std::vector.
  template <detail::Callable Values>
  void add(const std::string& name, const std::vector<Index>& shape, Values values) {
    using T = typename std::invoke_result_t<Values>::value_type;
    const std::size_t bytes = sizeof(T) * detail::element_count(shape);
    list(name, detail::dtype_name<T>(), shape, bytes,
         [name, bytes, values = std::move(values)](const detail::File& file) {
           const std::vector<T> elements = values();
           require(elements.size() * sizeof(T) == bytes, "tensor ", name, " has ", elements.size(),
                   " elements, which its shape does not");
           file.write(elements.data(), bytes);
         });
  }

  LAMINATE_INLINE void set_metadata(const std::string& key, const std::string& value);
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// The bytes of all tensors so far.
  std::size_t bytes() const { return bytes_; }

  /// Replaces `path` only once the whole file is on the disk.
  LAMINATE_INLINE void write(const std::filesystem::path& path) const;

private:
  using Writer = std::function<void(const detail::File&)>;

  LAMINATE_INLINE void list(const std::string& name, std::string dtype, const std::vector<Index>& shape,
                            std::size_t bytes, Writer writer);

  std::map<std::string, std::string> metadata_{{"format", "pt"}};  // transformers asks for it
  std::map<std::string, TensorEntry> entries_;                     // with offsets from the first tensor
  std::size_t bytes_ = 0;
  std::vector<Writer> writers_;
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/io/safetensors-inl.hpp>
#endif
