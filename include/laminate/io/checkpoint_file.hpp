#pragma once
/// What can be done with a checkpoint without a trainer. docs/formats.md describes the file.

#include <laminate/io/saved_state.hpp>
#include <optional>

namespace laminate {

/// The newest format. A checkpoint is written in the oldest that can hold it.
inline constexpr Index checkpoint_version = 3;

/// What a checkpoint holds beside its tensors.
struct CheckpointInfo {
  std::int64_t steps = 0;
  std::int64_t updates = 0;
  std::uint64_t seed = 0;                      ///< with `steps`, the whole state of the rounding noise
  std::map<std::string, std::string> notes{};  ///< the application's own, such as its place in the data

  /// By name, how often a weight has been updated, for those that got no gradient in some of the steps.
  std::map<std::string, std::int64_t> weight_updates{};

  std::int64_t passes = 0;  ///< those that Gradients has run on the model; with `seed`, they decide its dropout

  /// For an adapted or quantised model: the checksum of its frozen base, which the checkpoint leaves out.
  std::optional<std::uint64_t> base{};
};

/// Reads a checkpoint's header alone.
LAMINATE_INLINE CheckpointInfo read_checkpoint_info(const std::filesystem::path& path);

/// Reads the whole checkpoint, and throws an Error that names any damage. One without checksums is checked for its
/// layout alone.
LAMINATE_INLINE CheckpointInfo verify_checkpoint(const SafetensorsReader& file);

namespace detail {

/// By tensor name. A tensor's is the sum of hash_bytes(index, row) over its rows, so that ranks can add theirs up.
using Checksums = std::map<std::string, std::uint64_t>;

LAMINATE_INLINE CheckpointInfo checkpoint_info(const SafetensorsReader& file);

/// All that comes before the first tensor. Its size does not depend on the checksums' values.
LAMINATE_INLINE std::string checkpoint_header(const fs::path& path, const CheckpointInfo& info,
                                              const std::map<std::string, TensorEntry>& entries,
                                              const Checksums& checksums);

}  // namespace detail
}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/io/checkpoint_file-inl.hpp>
#endif
