#pragma once

#include <laminate/io/checkpoint_writer.hpp>
#include <laminate/io/checksum.hpp>

namespace laminate {

LAMINATE_INLINE std::size_t TrainerState::own_bytes() const {
  std::size_t total = 0;
  for (const auto* some : {&pieces, &coming}) {
    for (const Piece& piece : *some) total += piece.bytes();
  }
  return total;
}

namespace detail {

inline std::map<std::string, TensorEntry> lay_out(const std::vector<TrainerState::Piece>& pieces) {
  std::map<std::string, TensorEntry> entries;
  std::size_t end = 0;
  for (const TrainerState::Piece& piece : pieces) {
    for (const TrainerState::Field& tensor : piece.tensors) {
      const std::size_t bytes = static_cast<std::size_t>(tensor.size()) * dtype_bytes(tensor.dtype);
      entries[tensor.name] = {tensor.dtype, tensor.shape, std::exchange(end, end + bytes), bytes};
    }
  }
  return entries;
}

inline std::size_t bytes_of(const std::map<std::string, TensorEntry>& entries) {
  std::size_t total = 0;
  for (const auto& entry : entries) total += entry.second.bytes;
  return total;
}

inline Checksums zero_checksums(const std::map<std::string, TensorEntry>& entries) {
  Checksums zeros;
  for (const auto& entry : entries) zeros[entry.first] = 0;
  return zeros;
}

/// The first rank's, whose notes are the ones that are saved.
inline std::size_t header_size(const TrainerState& state, const fs::path& path,
                               const std::map<std::string, TensorEntry>& entries) {
  std::size_t bytes = 0;
  on_every_rank(state.ranks,
                [&] { bytes = checkpoint_header(path, state.info, entries, zero_checksums(entries)).size(); });
  return gather_all(state.ranks, std::vector{bytes}).front();
}

/// A number is not finite if its exponent is all ones.
template <std::unsigned_integral Bits>
bool all_finite(std::span<const std::byte> values, Bits exponent) {
  Bits any = 0;
  for (std::size_t at = 0; at < values.size(); at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, &values[at], sizeof bits);
    any |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return any == 0;
}

/// Calls `visit(index, row)` for each row of a named tensor that lies in the piece, whose `values` are on the host. A
/// vector is one row. Throws at a row that is not finite, with `consequence` in the message.
inline void for_each_row(const TrainerState::Piece& piece, const std::byte* values, const TrainerState::Field& tensor,
                         const char* consequence, FunctionRef<void(std::size_t, std::span<const std::byte>)> visit) {
  const std::size_t unit = dtype_bytes(tensor.dtype);
  const auto stored = [&](Index own) { return tensor.place ? tensor.place(own) : own; };
  const auto checked = [&](Index index, std::span<const std::byte> row) {
    const bool finite = unit == 1   ? true  // a code
                        : unit == 2 ? all_finite<std::uint16_t>(row, 0x7f80U)
                        : unit == 4 ? all_finite<std::uint32_t>(row, 0x7f800000U)
                                    : all_finite<std::uint64_t>(row, 0x7ff0000000000000U);
    require(finite, tensor.name, " has values that are not finite, so ", consequence);
    visit(static_cast<std::size_t>(index), row);
  };
  if (piece.rows == 0) return;
  if (tensor.shape.size() == 1) {
    std::vector<std::byte> row(static_cast<std::size_t>(tensor.size()) * unit);
    for (Index i = 0; i < tensor.size(); ++i) std::memcpy(&row[i * unit], values + stored(i) * unit, unit);
    return checked(0, row);
  }
  for (Index row = 0; row < tensor.shape[0]; ++row) {
    const std::size_t bytes = tensor.shape[1] * unit;
    if (const Index at = stored(row) / tensor.fold - piece.first_row; at >= 0 && at < piece.rows)
      checked(row, {values + at * piece.row_bytes + tensor.offset + row % tensor.fold * bytes, bytes});
  }
}

/// Copies a piece to `staging` if it fits there, and else to `spare`.
inline const std::byte* fetch(const TrainerState& state, const TrainerState::Piece& piece, std::span<std::byte> staging,
                              std::vector<std::byte>& spare) {
  if (piece.bytes() > staging.size()) spare.resize(std::max(spare.size(), piece.bytes()));
  std::byte* to = piece.bytes() > staging.size() ? spare.data() : staging.data();
  if (piece.rows > 0) state.copy_to_host(to, piece.data, piece.bytes());
  return to;
}

LAMINATE_INLINE std::size_t rehearse_checkpoint(TrainerState state, const fs::path& path, std::size_t freed) {
  std::vector<TrainerState::Piece> all = state.pieces;
  all.insert(all.end(), state.coming.begin(), state.coming.end());
  const auto entries = lay_out(all);
  state.info.steps = state.info.updates = most_steps;
  const std::size_t bytes = header_size(state, path, entries) + bytes_of(entries);
  const SharedFile trial(path, bytes, state.ranks, freed);
  on_every_rank(state.ranks, [&] {
    std::vector<std::byte> spare;
    for (const TrainerState::Piece& piece : state.pieces) {
      if (!piece.tensors.front().name.starts_with(weight_prefix)) continue;
      const std::byte* values = fetch(state, piece, {}, spare);
      for (const TrainerState::Field& tensor : piece.tensors)
        for_each_row(piece, values, tensor, "no checkpoint could be saved", [](std::size_t, auto) {});
    }
  });
  return bytes;
}

LAMINATE_INLINE CheckpointWriter::CheckpointWriter(TrainerState state, const fs::path& path,
                                                   std::span<std::byte> staging)
    : state_(std::move(state)),
      path_(path),
      entries_(lay_out(state_.pieces)),
      checksums_(zero_checksums(entries_)),
      header_bytes_(header_size(state_, path, entries_)),
      file_(path, header_bytes_ + bytes_of(entries_), state_.ranks) {
  on_every_rank(state_.ranks, [&] {
    std::span<const TrainerState::Piece> left = state_.pieces;
    std::size_t left_bytes = 0;
    for (const TrainerState::Piece& piece : left) left_bytes += piece.bytes();
    std::vector<std::byte> spare;
    for (; left_bytes > staging.size(); left = left.subspan(1)) {
      write(left.front(), fetch(state_, left.front(), staging, spare));
      left_bytes -= left.front().bytes();
    }
    for (std::size_t at = 0; const TrainerState::Piece& piece : left)
      fetch(state_, piece, staging.subspan(std::exchange(at, at + piece.bytes())), spare);
    writing_ = std::async(staging.empty() ? std::launch::deferred : std::launch::async, [this, left, staging] {
      for (std::size_t at = 0; const TrainerState::Piece& piece : left) {
        if (abandoned_) return;
        write(piece, staging.data() + std::exchange(at, at + piece.bytes()));
      }
      file_.file().sync();
    });
  });
}

LAMINATE_INLINE bool CheckpointWriter::written() const {
  const char own = writing_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout ? 0 : 1;
  return std::ranges::min(gather_all(state_.ranks, std::vector{own})) == 1;
}

LAMINATE_INLINE void CheckpointWriter::finish(FunctionRef<void()> before_rename) {
  on_every_rank(state_.ranks, [&] { writing_.get(); });
  std::vector<std::uint64_t> own;
  for (auto& entry : checksums_) own.push_back(std::exchange(entry.second, 0));
  const std::vector<std::uint64_t> all = gather_all(state_.ranks, own);
  on_every_rank(state_.ranks, [&] {
    if (state_.ranks != nullptr && state_.ranks->rank() != 0) return;
    for (auto next = all.begin(); next != all.end();) {
      for (auto& entry : checksums_) entry.second += *next++;
    }
    const std::string header = checkpoint_header(path_, state_.info, entries_, checksums_);
    file_.file().write_at(0, header.data(), header.size());
    file_.file().sync();
    before_rename();
    file_.commit();
  });
}

LAMINATE_INLINE void CheckpointWriter::write(const TrainerState::Piece& piece, const std::byte* values) {
  constexpr std::size_t most_run_bytes = std::size_t{4} << 20U;
  std::vector<std::byte> run;  // rows that are neighbours in the file
  std::size_t run_start = 0;
  const auto flush = [&] {
    file_.file().write_at(run_start, run.data(), run.size());
    run.clear();
  };
  for (const TrainerState::Field& tensor : piece.tensors) {
    const std::size_t start = header_bytes_ + entries_.at(tensor.name).offset;
    std::uint64_t& checksum = checksums_.at(tensor.name);
    for_each_row(piece, values, tensor, "nothing was saved", [&](std::size_t index, std::span<const std::byte> row) {
      if (const std::size_t at = start + index * row.size();
          at != run_start + run.size() || run.size() > most_run_bytes) {
        flush();
        run_start = at;
      }
      run.insert(run.end(), row.begin(), row.end());
      checksum += hash_bytes(index, row);
    });
  }
  flush();
  if (piece.bytes() > most_run_bytes) file_.file().start_sync();
}

}  // namespace detail
}  // namespace laminate
