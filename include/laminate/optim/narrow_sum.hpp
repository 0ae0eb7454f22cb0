#pragma once
/// Sums of gradients in bf16, which take half the memory and half the traffic of those in fp32.

#include <laminate/core/functor.hpp>
#include <laminate/core/random.hpp>

namespace laminate::detail {

/// What seeds the rounding of one addition to a sum. It differs for each step, weight and contribution.
struct SumNoise {
  RandomKey key{};
  const std::int64_t* steps = nullptr;  ///< in device memory, so that a replayed graph draws new noise
};

/// Epilogue: sum = values, or with `add` sum += values, rounded stochastically so that small terms are not lost. It
/// returns the squares of the results before their rounding. With an empty `sum`, that is all it does.
///
/// Its Element makes every path use cells of eight, also for fp32 operands.
template <std::floating_point R>
struct NarrowSum {
  using Element = std::conditional_t<std::same_as<R, double>, double, bf16>;
  using At = Cell<row_padding>;

  Index cols;
  View<Element> sum{};
  bool add = false;
  SumNoise noise{};
  std::uint32_t noise_key = 0;

  LAMINATE_HD bool begin() {
    if (sum) noise_key = static_cast<std::uint32_t>(noise.key.fork(*noise.steps).bits());
    return true;
  }

  LAMINATE_HD Stored<Element, row_padding> fetch(At at) const {
    return add ? load_stored(sum, at) : Stored<Element, row_padding>{};
  }

  LAMINATE_HD R finish(At at, Pack<R, row_padding> values, const Stored<Element, row_padding>& earlier) const {
    if (add) values = plus(values, widen(earlier));
    if (sum) {
      const RoundingNoise row_noise(noise_key, at.row);
      store_stored(sum, at, narrow_stochastically<Element>(values, [&](int lane) { return row_noise(at.col + lane); }));
    }
    values = without_padding(values, at, cols);
    return sum_of_lanes(times(values, values));
  }
};

template <>
inline constexpr int rounded_cost<NarrowSum<float>> = 20;

}  // namespace laminate::detail
