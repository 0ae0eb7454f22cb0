#pragma once
/// Writes a checkpoint from a device's memory, with each rank writing its own rows of every tensor.

#include <atomic>
#include <future>
#include <laminate/io/checkpoint_file.hpp>
#include <laminate/io/shared_file.hpp>
#include <laminate/memory/ledger.hpp>
#include <laminate/params/visitor.hpp>

namespace laminate {

/// Where a trainer keeps all that a checkpoint holds. `trainer_state` makes it, and the trainer's next step outdates
/// it.
struct TrainerState {
  /// A tensor of the file, under its name there.
  struct Field : WeightInfo {
    std::string dtype;
    std::size_t offset = 0;  ///< where its values start in a row of the piece
  };

  /// This rank's rows of a parameter, or of one of its moments.
  struct Piece {
    std::vector<Field> tensors;  ///< one for each of the parameter's weights, or two for a moment in 8 bits
    const std::byte* data;       ///< on the device
    Index first_row;
    Index rows;
    std::size_t row_bytes;  ///< with padding

    std::size_t bytes() const { return static_cast<std::size_t>(rows) * row_bytes; }
  };

  CheckpointInfo info;
  std::vector<Piece> pieces{};
  std::vector<Piece> coming{};  ///< moments that the next step will make; they have no data
  Ranks* ranks = nullptr;
  std::function<void(void* to, const void* from, std::size_t bytes)> copy_to_host{};
  std::function<Allocation(std::size_t bytes)> allocate_on_host{};  ///< where `copy_to_host` is fastest

  /// What this rank writes into a checkpoint from the next step on.
  LAMINATE_INLINE std::size_t own_bytes() const;
};

namespace detail {

/// Throws what would stop a checkpoint at `path` after the next step: a limit of the format, a weight that is not
/// finite, or a disk that lacks room even with `freed` bytes more. Returns the file's size. All ranks must call it.
LAMINATE_INLINE std::size_t rehearse_checkpoint(TrainerState state, const fs::path& path, std::size_t freed);

/// One checkpoint on its way to the disk. All ranks make the same calls, and all throw if one fails.
class CheckpointWriter {
public:
  /// Returns once it has no more need of the trainer. As much of the state as fits is by then only in `staging`, from
  /// where a thread writes it. The rest has been written.
  LAMINATE_INLINE CheckpointWriter(TrainerState state, const fs::path& path, std::span<std::byte> staging = {});
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  /// Without `finish`, it leaves no file.
  ~CheckpointWriter() { abandoned_ = true; }

  std::int64_t steps() const { return state_.info.steps; }
  Ranks* ranks() const { return state_.ranks; }

  /// Whether `finish` would not have to wait.
  LAMINATE_INLINE bool written() const;

  /// Adds the header and renames the file. The first rank calls `before_rename` once the file is whole.
  LAMINATE_INLINE void finish(FunctionRef<void()> before_rename);

private:
  LAMINATE_INLINE void write(const TrainerState::Piece& piece, const std::byte* values);

  TrainerState state_;
  fs::path path_;
  std::map<std::string, TensorEntry> entries_;  // with offsets from the first tensor
  Checksums checksums_;                         // of this rank's rows
  std::size_t header_bytes_;
  SharedFile file_;
  std::atomic<bool> abandoned_ = false;
  std::future<void> writing_;  // the last member, so that the thread ends before the others do
};

}  // namespace detail
}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/io/checkpoint_writer-inl.hpp>
#endif
