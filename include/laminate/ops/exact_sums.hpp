#pragma once
/// Sums that many threads add to at once. They are kept as integers, so the order does not change a bit of them.

#include <atomic>
#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

using AtomicWord = unsigned long long;  // as CUDA's atomics have it

/// A view of `count` sums in device memory, followed by a bound on the sum of all their terms' magnitudes. Their unit
/// is 2⁻⁶² of that bound. If it is not finite, nor is any sum.
template <std::floating_point R>
struct ExactSums {
  AtomicWord* sums;
  Index count;

  LAMINATE_HD double* bound() const { return reinterpret_cast<double*>(sums + count); }
  LAMINATE_HD double unit() const { return *bound() * 0x1p-62; }

  /// `units` is the term over `unit()`.
  LAMINATE_HD void add(Index index, double units) const {
    if (!(math::abs(units) < 0x1p63)) return;
    const auto term = static_cast<AtomicWord>(std::llrint(units));
#ifdef __CUDA_ARCH__
    atomicAdd(sums + index, term);
#else
    std::atomic_ref(sums[index]).fetch_add(term, std::memory_order_relaxed);
#endif
  }

  LAMINATE_HD R operator[](Index index) const {
    return static_cast<R>(static_cast<double>(static_cast<std::int64_t>(sums[index])) * unit());
  }
};

/// For `each` over one row of `count + 1`: clears the sums and their bound.
template <std::floating_point R>
struct ClearExactSums {
  ExactSums<R> all;

  LAMINATE_HD void operator()(Index /*row*/, Index index) const {
    if (index < all.count) {
      all.sums[index] = 0;
    } else {
      *all.bound() = 0;
    }
  }
};

/// Source: |x|.
template <Floating T>
struct Magnitudes {
  using Element = T;
  View<const T> x;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = load(x, at);
    return lanes<W>([&](int i) { return math::abs(values[i]); });
  }
};

}  // namespace laminate::detail
