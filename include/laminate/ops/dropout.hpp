#pragma once

#include <laminate/core/functor.hpp>
#include <laminate/core/random.hpp>

namespace laminate::detail {

/// Which elements dropout zeroes. It is never stored: each element's fate follows from the key and its place, by 16
/// random bits. A default-made mask keeps everything.
class DropMask {
public:
  DropMask() = default;

  DropMask(double rate, StepKey key)
      : step_key_(key),
        threshold_(static_cast<std::uint32_t>(std::ceil(rate * 0x1p16))),
        scale_(rate < 1 ? 1 / (1 - rate) : 0) {}

  LAMINATE_HD explicit operator bool() const { return threshold_ != 0; }

  /// Reads the step's key. Call it on the device, ahead of what follows.
  LAMINATE_HD void begin() {
    if (*this) key_ = step_key_();
  }

  /// Zeroes the elements that are dropped, and scales the others by 1 / (1 − rate). One hash decides four neighbours.
  template <std::floating_point R, int W>
  LAMINATE_HD Pack<R, W> apply(Cell<W> at, Pack<R, W> values) const {
    std::uint64_t bits = 0;
    LAMINATE_UNROLL
    for (int i = 0; i < W; ++i) {
      if (i % 4 == 0) bits = hash(at.row, at.col + i);
      values[i] *= factor_from<R>(bits, at.col + i);
    }
    return values;
  }

  /// A second form of mask, for attention, whose kernels hold a matrix now by rows and now by columns. Each row and
  /// each column has a random odd number, and the top bits of their product decide. Two neighbours share a hash: these
  /// are the numbers of row or column 2 × `pair` + `odd`.
  LAMINATE_HD std::uint32_t row_number(std::uint32_t pair, bool odd) const { return number(key_.bits(), pair, odd); }
  LAMINATE_HD std::uint32_t col_number(std::uint32_t pair, bool odd) const {
    return number(key_.bits() >> 32U, pair, odd);
  }

  /// 0 for an element that is dropped, and otherwise 1 / (1 − rate).
  template <std::floating_point R>
  LAMINATE_HD R factor(std::uint32_t product) const {
    return product >> 16U < threshold_ ? 0 : static_cast<R>(scale_);
  }

private:
  LAMINATE_HD static std::uint32_t number(std::uint64_t seed, std::uint32_t pair, bool odd) {
    const std::uint32_t bits = hash32(static_cast<std::uint32_t>(seed) + pair);
    return (odd ? bits << 16U | bits >> 16U : bits) | 1U;  // NOLINT(modernize-use-std-bit): also device code
  }

  /// The odd multiplier spreads the rows' streams far apart.
  LAMINATE_HD std::uint64_t hash(Index row, Index col) const {
    const auto place = static_cast<std::uint64_t>(row) * 0xd1342543de82ef95ULL + static_cast<std::uint64_t>(col) / 4;
    return key_.fork(static_cast<std::int64_t>(place)).bits();
  }

  template <std::floating_point R>
  LAMINATE_HD R factor_from(std::uint64_t bits, Index col) const {
    return ((bits >> (static_cast<unsigned>(col) % 4 * 16)) & 0xffffU) < threshold_ ? 0 : static_cast<R>(scale_);
  }

  StepKey step_key_;
  RandomKey key_;
  std::uint32_t threshold_ = 0;
  double scale_ = 1;
};

inline double checked_dropout(double rate) {
  require(rate >= 0 && rate <= 1, "a dropout rate must be from 0 to 1, but is ", rate);
  return rate;
}

/// Source: another one, with a mask applied.
template <Source S>
struct Dropped {
  using Element = typename S::Element;
  DropMask mask;
  S source;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    DropMask own = mask;
    own.begin();
    return own.apply(at, source(at));
  }
};

/// Epilogue: applies a mask, and passes the result on.
template <Epilogue Next>
struct Drop {
  using Element = typename Next::Element;
  DropMask mask;
  Next next;

  LAMINATE_HD bool begin() {
    mask.begin();
    return next.begin();
  }

  template <int W>
  LAMINATE_HD auto fetch(Cell<W> at) const {
    return next.fetch(at);
  }

  template <int W, Functor Fetched>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<Element>, W>& values, const Fetched& fetched) const {
    next.finish(at, mask.apply(at, values), fetched);
  }
};

template <Epilogue Next>
inline constexpr int rounded_cost<Drop<Next>> = rounded_cost_before<Next>(12);

}  // namespace laminate::detail
