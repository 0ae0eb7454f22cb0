#pragma once
/// The files that hold training text, memory-mapped. docs/formats.md describes them.

#include <array>
#include <charconv>
#include <laminate/io/safetensors.hpp>
#include <optional>

namespace laminate {

namespace detail {

/// Integers of any width, somewhere in a mapped file.
struct IntegerArray {
  const std::byte* data = nullptr;
  Index count = 0;
  std::size_t width = 1;
  bool is_signed = false;

  explicit operator bool() const { return data != nullptr; }

  Index operator[](Index index) const {
    const std::byte* at = data + static_cast<std::size_t>(index) * width;
    if (width == 1) return read<std::uint8_t>(at);
    if (width == 2) return read<std::uint16_t>(at);
    return width == 4 ? read<std::uint32_t>(at) : read<std::uint64_t>(at);
  }

  template <std::unsigned_integral U>
  Index read(const std::byte* at) const {
    U value = 0;
    std::memcpy(&value, at, sizeof value);
    return is_signed ? Index{static_cast<std::make_signed_t<U>>(value)} : static_cast<Index>(value);
  }
};

}  // namespace detail

/// Tokens, and where the format has them, labels and positions. The extension decides the format.
class TokenFile {
public:
  explicit TokenFile(const std::filesystem::path& path) : name_(path.string()) {
    const detail::File file = detail::File::open(path);
    bytes_ = file.size();
    require(bytes_ > 0, name_, " is empty");
    mapping_ = file.map();
    std::string extension = path.extension().string();
    std::ranges::transform(extension, extension.begin(),
                           [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    if (extension == ".safetensors") {
      open_safetensors(SafetensorsReader(path));
    } else if (extension == ".npy") {
      open_npy();
    } else if (extension == ".bin") {
      open_bin();
    } else {
      raw_bytes_ = true;
      ids_ = rest_from(0, 1, false);
    }
  }

  const std::string& name() const { return name_; }
  bool raw_bytes() const { return raw_bytes_; }

  /// How many tokens each sample has, or nothing for a stream.
  std::optional<Index> sample_length() const { return sample_length_; }

  const detail::IntegerArray& ids() const { return ids_; }
  const detail::IntegerArray& labels() const { return labels_; }
  const detail::IntegerArray& positions() const { return positions_; }

  /// Lets go of the pages read so far, so that the process does not seem to grow with the file.
  void release_pages() const { ::madvise(const_cast<std::byte*>(mapping_.get()), bytes_, MADV_DONTNEED); }

private:
  std::string_view text(std::size_t offset, std::size_t length) const {
    require(offset + length <= bytes_, name_, " is truncated: it ends inside its header");
    return {reinterpret_cast<const char*>(mapping_.get()) + offset, length};
  }

  detail::IntegerArray rest_from(std::size_t offset, std::size_t width, bool is_signed,
                                 std::optional<Index> stated = {}) const {
    const auto count = static_cast<Index>((bytes_ - offset) / width);
    require((bytes_ - offset) % width == 0, name_, " is truncated: it ends inside a token of ", width, " bytes");
    require(stated.value_or(count) == count, name_, " has ", count, " tokens, but its header says ",
            stated.value_or(0));
    return {mapping_.get() + offset, count, width, is_signed};
  }

  void open_safetensors(const SafetensorsReader& file) {
    const std::vector<Index>& shape = file.entry("input_ids").shape;
    require(shape.size() == 1 || shape.size() == 2, name_, ": input_ids is ", detail::shape_text(shape),
            ", but must be [N] or [rows, T]");
    if (shape.size() == 2) sample_length_ = shape[1];
    for (const auto& [tensor, entry] : file.entries()) {
      auto* array = tensor == "input_ids"      ? &ids_
                    : tensor == "labels"       ? &labels_
                    : tensor == "position_ids" ? &positions_
                                               : nullptr;
      require(array != nullptr, name_, " has the tensor ", tensor,
              ", but only input_ids, labels and position_ids are used",
              tensor == "attention_mask" ? "; pad on the right, and label the padding -100" : "");
      file.expect_readable<Token>(tensor);
      require(entry.shape == shape, name_, ": ", tensor, " is ", detail::shape_text(entry.shape), ", but input_ids is ",
              detail::shape_text(shape));
      *array = {mapping_.get() + entry.offset, shape[0] * sample_length_.value_or(1), detail::dtype_bytes(entry.dtype),
                true};
    }
  }

  /// NumPy's format: a magic string, a version, a length, and a Python dictionary that describes the array.
  void open_npy() {
    require(text(0, 6) == "\x93NUMPY", name_, " is not a NumPy file");
    const std::size_t length_bytes = text(6, 1)[0] == 1 ? 2 : 4;
    std::uint32_t length = 0;
    std::memcpy(&length, text(8, length_bytes).data(), length_bytes);
    require(length <= 1U << 16U, name_, " has a header of ", length, " bytes, but the limit is 65536");
    const std::string_view header = text(8 + length_bytes, length);
    const auto value = [&](std::string_view key, char open, char close) {
      const std::size_t colon = header.find(':', header.find(key));
      const std::size_t begin = header.find(open, colon);
      const std::size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
      require(end != std::string_view::npos, name_, " has no ", key, " in its header");
      return header.substr(begin + 1, end - begin - 1);
    };
    const std::string_view type = value("descr", '\'', '\'');
    const auto one_of = [&](std::size_t at, std::string_view choices) {
      return choices.find(type[at]) != std::string_view::npos;
    };
    require(type.size() == 3 && one_of(0, "<|") && one_of(1, "iu") && one_of(2, "1248"), name_, " holds ", type,
            ", but tokens must be little-endian integers");
    const std::string_view shape = value("shape", '(', ')');
    Index count = -1;
    const char* end = std::from_chars(shape.data(), shape.data() + shape.size(), count).ptr;
    require(count >= 0 && std::string_view(end, shape.data() + shape.size()) == ",", name_, " has the shape (", shape,
            "), but a token stream has one dimension; put rows of samples in a .safetensors file");
    ids_ = rest_from(8 + length_bytes + length, static_cast<std::size_t>(type[2] - '0'), type[1] == 'i', count);
  }

  /// Whether every second value at the start is as small as the upper half of a token, and the others are not.
  bool looks_32_bits_wide() const {
    constexpr Index most_upper_half = 3;
    std::array<Index, 2> largest{};
    for (Index i = 0; i < std::min<Index>(ids_.count, 4096); ++i) largest[i % 2] = std::max(largest[i % 2], ids_[i]);
    return ids_.count >= 64 && largest[0] > most_upper_half && largest[1] <= (largest[0] > 255 ? most_upper_half : 0);
  }

  /// nanoGPT writes bare 16-bit tokens. llm.c puts 256 int32 in front: a magic number, a version, the count.
  void open_bin() {
    constexpr std::size_t header_bytes = 1024;
    std::array<std::int32_t, 3> header{};
    if (bytes_ >= sizeof header) std::memcpy(header.data(), mapping_.get(), sizeof header);
    const auto [magic, version, count] = header;
    const bool narrow = magic == 20240520;
    if (!narrow && magic != 20240801) {
      ids_ = rest_from(0, 2, false);
      require(!looks_32_bits_wide(), name_,
              " seems to hold 32-bit tokens, but a .bin without a header has 16-bit ones; ", "save them as .npy");
      return;
    }
    require(version == (narrow ? 1 : 7), name_, " has llm.c's header, in the unknown version ", version);
    text(0, header_bytes);
    ids_ = rest_from(header_bytes, narrow ? 2 : 4, false, count);
  }

  std::string name_;
  std::size_t bytes_ = 0;
  std::shared_ptr<const std::byte> mapping_;
  bool raw_bytes_ = false;
  std::optional<Index> sample_length_;
  detail::IntegerArray ids_;
  detail::IntegerArray labels_;
  detail::IntegerArray positions_;
};

}  // namespace laminate
