#pragma once
/// Counter-based random numbers: a value depends on its key alone, never on which thread asks or when.

#include <cmath>
#include <cstdint>
#include <laminate/core/math.hpp>

namespace laminate {

/// A position in a tree of random streams.
class RandomKey {
public:
  LAMINATE_HD constexpr explicit RandomKey(std::uint64_t seed = 0) : bits_(mix(seed)) {}

  /// The independent stream numbered `index` below this one.
  LAMINATE_HD constexpr RandomKey fork(std::int64_t index) const {
    return RandomKey(bits_ + static_cast<std::uint64_t>(index));
  }

  LAMINATE_HD constexpr std::uint64_t bits() const { return bits_; }

  /// Uniform on (0, 1).
  LAMINATE_HD constexpr double uniform() const { return (static_cast<double>(bits_ >> 12U) + 0.5) * 0x1p-52; }

  /// Standard normal, by the Box-Muller transform.
  LAMINATE_HD float normal() const {
    const auto radius = static_cast<float>(bits_ >> 40U) + 0.5F;
    const auto turn = static_cast<float>(bits_ & 0xffffffU);
    return std::sqrt(-2 * std::log(radius * 0x1p-24F)) * std::cos(turn * static_cast<float>(2 * math::pi * 0x1p-24));
  }

private:
  /// The output function of Vigna's SplitMix64.
  LAMINATE_HD static constexpr std::uint64_t mix(std::uint64_t x) {
    x += 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31U);
  }

  std::uint64_t bits_;
};

/// What ctx.random_key gives: a RandomKey that changes from step to step, even in a captured graph. Put it in a
/// functor, and call it there.
struct StepKey {
  RandomKey base;
  const std::int64_t* step = nullptr;  ///< in device memory

  LAMINATE_HD RandomKey operator()() const { return base.fork(*step); }
};

namespace detail {

/// The streams below a seed. Those from 0 up are the parameters' first values.
enum class RandomStream : std::int8_t {
  rounding = -1,
  shuffle = -2,
  depth = -3,
  absent_experts = -4,
  sums = -5,
  layers = -6,
  averaging = -7
};

constexpr RandomKey stream_of(std::uint64_t seed, RandomStream stream) {
  return RandomKey(seed).fork(static_cast<std::int64_t>(stream));
}

/// A hash that takes a GPU a quarter of RandomKey's time. The multipliers are those of Wellons's lowbias32.
LAMINATE_HD constexpr std::uint32_t hash32(std::uint32_t x) {
  x = (x ^ (x >> 16U)) * 0x7feb352dU;
  x = (x ^ (x >> 15U)) * 0x846ca68bU;
  return x ^ (x >> 16U);
}

/// The noise that stochastically rounds one row of a weight and its moments. One hash serves it all: a uniform
/// value plus anything is still uniform, which is all that unbiased rounding asks.
class RoundingNoise {
public:
  LAMINATE_HD RoundingNoise(std::uint32_t key, std::int64_t row) : hash_(hash32(from_row(key, row))) {}

  /// The key under which row 0 gets the noise of `row`.
  LAMINATE_HD static std::uint32_t from_row(std::uint32_t key, std::int64_t row) {
    return key + static_cast<std::uint32_t>(row) * 0x85ebca77U;
  }

  /// Sixteen uniform bits. Steps of the golden ratio spread them evenly along the row.
  LAMINATE_HD std::uint32_t operator()(std::int64_t col) const {
    return (hash_ + static_cast<std::uint32_t>(col) * 0x9e37U) & 0xffffU;
  }

private:
  std::uint32_t hash_;
};

}  // namespace detail
}  // namespace laminate
