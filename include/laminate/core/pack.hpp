#pragma once
/// The unit in which kernels touch memory: a few adjacent elements of one row.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <laminate/core/concepts.hpp>
#include <laminate/core/view.hpp>

namespace laminate {

/// Names the W elements of a row that start at `col`, a multiple of W. The last may lie in the padding.
template <int W>
struct Cell {
  Index row;
  Index col;
};

/// W values in registers.
template <Scalar T, int W>
struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Pack {
  T values[W];

  LAMINATE_HD T& operator[](int lane) { return values[lane]; }
  LAMINATE_HD const T& operator[](int lane) const { return values[lane]; }
};

/// The pack whose lane i is `make(i)`.
template <int W, detail::Callable<int> Make>
LAMINATE_HD auto lanes(const Make& make) {
  Pack<decltype(make(0)), W> pack;
  LAMINATE_UNROLL
  for (int i = 0; i < W; ++i) pack[i] = make(i);
  return pack;
}

/// W elements as they lie in memory. bf16 stays two to a register, and unpacking it is left to `widen`, so
/// that a thread need not wait for a load until it uses the values.
template <Floating T, int W>
using Stored = Pack<typename ElementTraits<T>::Word, W / ElementTraits<T>::per_word>;

namespace detail {

/// Reads memory that is aligned for a P.
template <TriviallyCopyable P, Scalar T>
LAMINATE_HD P read_aligned(const T* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const P*>(from);
#else
  P pack;
  std::memcpy(&pack, from, sizeof pack);
  return pack;
#endif
}

template <Scalar T, Scalar Word, int W>
LAMINATE_HD void write_aligned(T* to, const Pack<Word, W>& pack) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Pack<Word, W>*>(to) = pack;
#else
  std::memcpy(static_cast<void*>(to), &pack, sizeof pack);
#endif
}

}  // namespace detail

// The loads take their views by reference. When one struct goes by value to two calls of a pure function, g++ 12 may
// drop its second copy to the stack, though a call between the two has overwritten the first.

template <Floating T, int W>
LAMINATE_HD Stored<T, W> load_stored(const View<T>& view, Cell<W> at) {
  return detail::read_aligned<Stored<T, W>>(&view(at.row, at.col));
}

template <Floating T, int W>
LAMINATE_HD void store_stored(View<T> view, Cell<W> at, const Stored<T, W>& stored) {
  detail::write_aligned(&view(at.row, at.col), stored);
}

template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> widen(const Pack<R, W>& stored) {
  return stored;
}

template <int Pairs>
LAMINATE_HD Pack<float, 2 * Pairs> widen(const Pack<std::uint32_t, Pairs>& stored) {
  return lanes<2 * Pairs>(
      [&](int i) { return detail::float_of(i % 2 == 0 ? stored[i / 2] << 16U : stored[i / 2] & 0xffff0000U); });
}

/// Rounds to the nearest T.
template <Floating T, int W>
LAMINATE_HD Stored<T, W> narrow(const Pack<RealOf<T>, W>& pack) {
  if constexpr (ElementTraits<T>::is_narrow) {
    return lanes<W / 2>([&](int i) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
      std::uint32_t pair = 0;
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(pack[2 * i + 1]), "f"(pack[2 * i]));
      return pair;
#else
      return std::uint32_t{bf16(pack[2 * i]).bits} | (std::uint32_t{bf16(pack[2 * i + 1]).bits} << 16U);
#endif
    });
  } else {
    return pack;
  }
}

namespace detail {

/// Rounds to T, up or down with the odds that keep the mean. `noise(lane)` gives 16 uniform bits.
template <Floating T, int W, Callable<int> Noise>
LAMINATE_HD Stored<T, W> narrow_stochastically(const Pack<RealOf<T>, W>& pack, const Noise& noise) {
  if constexpr (ElementTraits<T>::is_narrow) {
    return lanes<W / 2>([&](int i) {
#ifdef __CUDA_ARCH__
      // A GPU's arithmetic makes just one NaN, 0x7fffffff, which is also the only value that noise wraps around.
      const auto nudged = [&](int lane) {
        const auto bits = static_cast<int>(detail::bits_of(pack[lane]));
        return __viaddmax_s32(bits, static_cast<int>(noise(lane)), bits);
      };
      return __byte_perm(nudged(2 * i), nudged(2 * i + 1), 0x7632);
#else
      const auto nudged = [&](int lane) { return detail::nudged(pack[lane], noise(lane)); };
      return (nudged(2 * i) >> 16U) | (nudged(2 * i + 1) & 0xffff0000U);
#endif
    });
  } else {
    return pack;
  }
}

}  // namespace detail

template <Floating T, int W>
LAMINATE_HD Pack<RealOf<T>, W> load(const View<T>& view, Cell<W> at) {
  return widen(load_stored(view, at));
}

/// The elements of a one-row tensor that lie above `at`.
template <Floating T, int W>
LAMINATE_HD Pack<RealOf<T>, W> load_vector(const View<T>& vector, Cell<W> at) {
  return load(vector, Cell<W>{0, at.col});
}

template <Floating T, int W>
LAMINATE_HD void store(View<T> view, Cell<W> at, const Pack<RealOf<T>, W>& pack) {
  store_stored(view, at, narrow<T>(pack));
}

/// `pack` with `filler` in the lanes that lie beyond column `cols`.
template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> without_padding(const Pack<R, W>& pack, Cell<W> at, Index cols, R filler = 0) {
  const auto inside = static_cast<int>(cols - at.col);
  if (inside >= W) return pack;
  return lanes<W>([&](int i) { return i < inside ? pack[i] : filler; });
}

template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> plus(const Pack<R, W>& a, const Pack<R, W>& b) {
  return lanes<W>([&](int i) { return a[i] + b[i]; });
}

template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> times(const Pack<R, W>& a, const Pack<R, W>& b) {
  return lanes<W>([&](int i) { return a[i] * b[i]; });
}

namespace detail {

template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> scaled(const Pack<R, W>& pack, R factor) {
  return lanes<W>([&](int i) { return pack[i] * factor; });
}

}  // namespace detail

template <std::floating_point R, int W>
LAMINATE_HD R sum_of_lanes(const Pack<R, W>& pack) {
  R sum = 0;
  LAMINATE_UNROLL
  for (int i = 0; i < W; ++i) sum += pack[i];
  return sum;
}

/// It passes over NaN.
template <std::floating_point R, int W>
LAMINATE_HD R largest_lane(const Pack<R, W>& pack) {
  R largest = pack[0];
  LAMINATE_UNROLL
  for (int i = 1; i < W; ++i) largest = std::fmax(largest, pack[i]);
  return largest;
}

}  // namespace laminate
