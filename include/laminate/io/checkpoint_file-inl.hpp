#pragma once

#include <laminate/io/checkpoint_file.hpp>
#include <laminate/io/checksum.hpp>

namespace laminate {

namespace detail {

inline constexpr const char* checkpoint_version_key = "laminate_checkpoint_version";
inline constexpr std::string_view note_prefix = "note/";
inline constexpr std::string_view updates_prefix = "updates/";
inline constexpr std::string_view checksum_prefix = "checksum/";
inline constexpr const char* header_checksum_key = "checksum";

inline std::string checksum_text(std::uint64_t checksum) {
  return message(std::hex, std::setfill('0'), std::setw(16), checksum);
}

inline std::string header_checksum(const CheckpointInfo& info, const std::map<std::string, TensorEntry>& entries) {
  std::uint64_t hash = 0;
  const auto add = [&](const auto&... texts) { ((hash = hash_bytes(hash, std::as_bytes(std::span(texts)))), ...); };
  add(std::to_string(info.steps), std::to_string(info.updates), std::to_string(info.seed));
  if (info.passes > 0) add(std::to_string(info.passes));
  if (info.base) add(std::to_string(*info.base));
  for (const auto& [key, value] : info.notes) add(key, value);
  for (const auto& [name, count] : info.weight_updates) add(name, std::to_string(count));
  for (const auto& [name, entry] : entries) {
    add(name, entry.dtype);
    for (const Index extent : entry.shape) add(std::to_string(extent));
  }
  return checksum_text(hash);
}

inline std::uint64_t tensor_checksum(const File& file, const TensorEntry& entry) {
  if (entry.bytes == 0) return 0;
  const auto rows = static_cast<std::size_t>(entry.shape.size() > 1 ? entry.shape[0] : 1);
  const std::size_t row_bytes = entry.bytes / rows;
  const std::size_t at_once = std::clamp<std::size_t>((std::size_t{1} << 20U) / row_bytes, 1, rows);
  std::vector<std::byte> some(at_once * row_bytes);
  std::uint64_t sum = 0;
  for (std::size_t row = 0; row < rows; ++row) {
    if (row % at_once == 0)
      file.read(entry.offset + row * row_bytes, some.data(), std::min(at_once, rows - row) * row_bytes);
    sum += hash_bytes(row, std::span(some).subspan(row % at_once * row_bytes, row_bytes));
  }
  return sum;
}

LAMINATE_INLINE CheckpointInfo checkpoint_info(const SafetensorsReader& file) {
  require_version(file, checkpoint_version_key, checkpoint_version);
  CheckpointInfo info{saved_number(file, "steps"), saved_number(file, "updates"),
                      saved_number(file, "seed", UINT64_MAX)};
  if (file.metadata().contains("passes")) info.passes = saved_number(file, "passes");
  if (file.metadata().contains("base")) info.base = saved_number(file, "base", UINT64_MAX);
  for (const auto& [key, value] : file.metadata()) {
    if (key.starts_with(note_prefix)) info.notes[key.substr(note_prefix.size())] = value;
    if (key.starts_with(updates_prefix))
      info.weight_updates[key.substr(updates_prefix.size())] = saved_number(file, key);
  }
  return info;
}

LAMINATE_INLINE std::string checkpoint_header(const fs::path& path, const CheckpointInfo& info,
                                              const std::map<std::string, TensorEntry>& entries,
                                              const Checksums& checksums) {
  SafetensorsWriter header;
  const bool fits_first_format = info.weight_updates.empty() && info.passes == 0;
  header.set_metadata(checkpoint_version_key, info.base ? "3" : fits_first_format ? "1" : "2");
  if (info.base) header.set_metadata("base", std::to_string(*info.base));
  if (info.passes > 0) header.set_metadata("passes", std::to_string(info.passes));
  header.set_metadata("steps", std::to_string(info.steps));
  header.set_metadata("updates", std::to_string(info.updates));
  header.set_metadata("seed", std::to_string(info.seed));
  header.set_metadata(header_checksum_key, header_checksum(info, entries));
  for (const auto& [key, value] : info.notes) header.set_metadata(message(note_prefix, key), value);
  for (const auto& [name, count] : info.weight_updates)
    header.set_metadata(message(updates_prefix, name), std::to_string(count));
  for (const auto& [name, sum] : checksums) header.set_metadata(message(checksum_prefix, name), checksum_text(sum));
  return safetensors_header(path, header.metadata(), entries);
}

}  // namespace detail

LAMINATE_INLINE CheckpointInfo read_checkpoint_info(const std::filesystem::path& path) {
  return detail::checkpoint_info(SafetensorsReader(path));
}

LAMINATE_INLINE CheckpointInfo verify_checkpoint(const SafetensorsReader& file) {
  CheckpointInfo info = detail::checkpoint_info(file);
  const auto& metadata = file.metadata();
  bool has_checksums = metadata.contains(detail::header_checksum_key);
  for (const auto& [key, value] : metadata) {
    if (!key.starts_with(detail::checksum_prefix)) continue;
    const std::string name = key.substr(detail::checksum_prefix.size());
    require(file.entries().contains(name), file.name(), " is incomplete: it has lost the tensor ",
            detail::printable(name));
    has_checksums = true;
  }
  if (!has_checksums) return info;
  const auto expect = [&](const std::string& key, const std::string& checksum, const std::string& what) {
    require(metadata.contains(key) && metadata.at(key) == checksum, file.name(), " is damaged: the checksum of ", what,
            " does not match");
  };
  expect(detail::header_checksum_key, detail::header_checksum(info, file.entries()), "its header");
  for (const auto& [name, entry] : file.entries()) {
    expect(message(detail::checksum_prefix, name), detail::checksum_text(detail::tensor_checksum(file.file(), entry)),
           detail::printable(name));
  }
  return info;
}

}  // namespace laminate
