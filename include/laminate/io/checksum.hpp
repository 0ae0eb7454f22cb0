#pragma once
/// The hash by which stored values are known again. It finds accidents, not forgeries. docs/formats.md defines it.

#include <cstdint>
#include <cstring>
#include <laminate/core/portability.hpp>
#include <span>

namespace laminate::detail {

/// One step, which takes in a 64-bit word.
LAMINATE_HD inline std::uint64_t hash_on(std::uint64_t hash, std::uint64_t value) {
  hash ^= value;
  return (hash << 5U | hash >> 59U) * 0x9e3779b97f4a7c15ULL + 1;  // NOLINT(modernize-use-std-bit): also device code
}

inline std::uint64_t hash_bytes(std::uint64_t hash, std::span<const std::byte> bytes) {
  std::uint64_t word = 0;
  hash = hash_on(hash, bytes.size());
  for (; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    hash = hash_on(hash, word);
  }
  word = 0;
  if (!bytes.empty()) std::memcpy(&word, bytes.data(), bytes.size());
  hash = hash_on(hash, word);
  return hash_on(hash, hash >> 32U);
}

}  // namespace laminate::detail
