#pragma once
/// The safetensors format: eight bytes of header length, a JSON header, then the tensors end to end.

#include <algorithm>
#include <bit>
#include <functional>
#include <laminate/core/element.hpp>
#include <laminate/io/json.hpp>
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

/// 0 for a type that is not known.
inline std::size_t dtype_bytes(const std::string& dtype) {
  static const std::map<std::string, std::size_t> sizes{
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2}, {"I16", 2}, {"F16", 2},
      {"BF16", 2}, {"U32", 4}, {"I32", 4}, {"F32", 4},     {"U64", 8},     {"I64", 8}, {"F64", 8}};
  const auto found = sizes.find(dtype);
  return found == sizes.end() ? 0 : found->second;
}

template <Scalar T>
std::string dtype_name() {
  if constexpr (std::same_as<T, bf16>) return "BF16";
  return message(Floating<T> ? 'F' : std::is_signed_v<T> ? 'I' : 'U', 8 * sizeof(T));
}

inline std::string shape_text(const std::vector<Index>& shape) {
  std::string text;
  for (const Index extent : shape) text += message(text.empty() ? "" : ", ", extent);
  return '[' + text + ']';
}

/// IEEE half precision, which is only ever read.
inline float from_half(std::uint16_t half) {
  const std::uint32_t magnitude = (half & 0x7fffU) << 13U;
  const float value = magnitude >= 0x0f800000U ? float_of(magnitude | 0x7f800000U) : float_of(magnitude) * 0x1p112F;
  return (half & 0x8000U) != 0 ? -value : value;
}

}  // namespace detail

/// Checks a file's header when opened, and then reads one tensor at a time.
class SafetensorsReader {
public:
  explicit SafetensorsReader(const std::filesystem::path& path) : file_(detail::File::open(path)) {
    const std::size_t size = file_.size();
    std::uint64_t header_bytes = 0;
    file_.read(0, &header_bytes, sizeof header_bytes);
    if (header_bytes > detail::most_json_bytes) {
      const bool pointer = file_.read(0, sizeof header_bytes) == "version ";
      throw Error(message(name(), " is not a safetensors file: ",
                          pointer ? "it is a Git LFS pointer, so run git lfs pull"
                                  : message("its header would take ", header_bytes, " bytes, and the limit is ",
                                            detail::most_json_bytes)));
    }
    const std::size_t data = sizeof header_bytes + header_bytes;
    require(data <= size, name(), " is truncated: it ends inside its header");
    const detail::Json header =
        detail::parse_object(file_.read(sizeof header_bytes, header_bytes), "the header of " + name());
    require(header.size() <= detail::most_tensors, name(), " has more than ", detail::most_tensors, " tensors");
    for (const auto& [key, value] : header.items()) {
      if (key != "__metadata__") {
        entries_.emplace(key, parse_entry(detail::Fields(value, name() + ": tensor " + key), data));
      } else if (!value.is_null()) {
        const detail::Fields fields(value, name() + ": its metadata");
        for (const auto& [label, text] : value.items()) metadata_[label] = fields.as<std::string>(text, label);
      }
    }
    check_layout(data, size);
  }

  std::string name() const { return file_.path().string(); }
  const std::map<std::string, TensorEntry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  const TensorEntry& entry(const std::string& tensor) const {
    const auto found = entries_.find(tensor);
    require(found != entries_.end(), name(), " has no tensor named ", tensor);
    return found->second;
  }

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
  static TensorEntry parse_entry(const detail::Fields& fields, std::size_t data) {
    TensorEntry entry{fields.get<std::string>("dtype"), {}};
    entry.bytes = detail::dtype_bytes(entry.dtype);
    require(entry.bytes != 0, fields.source(), " has the unknown dtype ", entry.dtype);
    const detail::Json& shape = fields.at("shape");
    require(shape.is_array() && shape.size() <= detail::most_dimensions, fields.source(),
            " must have a shape of at most ", detail::most_dimensions, " dimensions");
    for (const auto& item : shape) {
      const Index extent = entry.shape.emplace_back(fields.as<Index>(item, "shape"));
      require(extent >= 0 && !__builtin_mul_overflow(entry.bytes, extent, &entry.bytes), fields.source(),
              " has the impossible shape ", detail::excerpt(shape));
    }
    const detail::Json& offsets = fields.at("data_offsets");
    require(offsets.is_array() && offsets.size() == 2, fields.source(), " must have two data_offsets");
    const auto begin = fields.as<Index>(offsets[0], "data_offsets");
    const auto end = fields.as<Index>(offsets[1], "data_offsets");
    require(begin >= 0 && end >= begin && static_cast<std::size_t>(end - begin) == entry.bytes, fields.source(),
            " needs ", entry.bytes, " bytes, but its data_offsets are ", detail::excerpt(offsets));
    entry.offset = data + static_cast<std::size_t>(begin);
    return entry;
  }

  /// The tensors must fill the rest of the file, with neither gaps nor overlaps.
  void check_layout(std::size_t next, std::size_t size) const {
    std::vector<std::tuple<std::size_t, std::size_t, const std::string*>> spans;
    spans.reserve(entries_.size());
    for (const auto& [tensor, entry] : entries_) spans.emplace_back(entry.offset, entry.bytes, &tensor);
    std::ranges::sort(spans);
    for (const auto& [offset, bytes, tensor] : spans) {
      require(offset == next, name(), ": tensor ", *tensor, offset < next ? " overlaps" : " leaves a gap after",
              " the one before it");
      next += bytes;
      require(next <= size, name(), " is truncated: tensor ", *tensor, " ends at byte ", next, ", but the file has ",
              size);
    }
    require(next == size, name(), " has ", size - next, " bytes after its last tensor");
  }

  template <Scalar T, Scalar Raw, std::invocable<Raw> Decode>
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
  template <std::invocable Values>
  void add(const std::string& name, const std::vector<Index>& shape, Values values) {
    using T = typename std::invoke_result_t<Values>::value_type;
    std::size_t bytes = sizeof(T);
    for (const Index extent : shape) bytes *= static_cast<std::size_t>(extent);
    require(name != "__metadata__" && !header_.contains(name), "a safetensors file cannot have another entry named ",
            name);
    header_[name] = {{"dtype", detail::dtype_name<T>()}, {"shape", shape}, {"data_offsets", {bytes_, bytes_ + bytes}}};
    bytes_ += bytes;
    writers_.emplace_back([name, bytes, values = std::move(values)](const detail::File& file) {
      const std::vector<T> elements = values();
      require(elements.size() * sizeof(T) == bytes, "tensor ", name, " has ", elements.size(),
              " elements, which its shape does not");
      file.write(elements.data(), bytes);
    });
  }

  void set_metadata(const std::string& key, const std::string& value) {
    require(detail::is_utf8(key) && detail::is_utf8(value), "the metadata ", key, " is not valid UTF-8");
    header_["__metadata__"][key] = value;
  }

  /// The bytes of all tensors so far.
  std::size_t bytes() const { return bytes_; }

  /// Replaces `path` only once the whole file is on the disk.
  void write(const std::filesystem::path& path) const {
    std::string header = header_.dump();
    header.resize(round_up<std::size_t>(header.size(), 8), ' ');
    const std::uint64_t header_bytes = header.size();
    require(header_bytes <= detail::most_json_bytes && header_.size() <= detail::most_tensors, path.string(),
            " could not be read again: its names and metadata may take ", detail::most_json_bytes,
            " bytes, and it may have ", detail::most_tensors, " tensors");
    detail::write_atomically(path, [&](const detail::File& file) {
      file.write(&header_bytes, sizeof header_bytes);
      file.write(header);
      for (const auto& writer : writers_) writer(file);
    });
  }

private:
  detail::Json header_ = {{"__metadata__", {{"format", "pt"}}}};  // transformers asks for it
  std::size_t bytes_ = 0;
  std::vector<std::function<void(const detail::File&)>> writers_;
};

}  // namespace laminate
