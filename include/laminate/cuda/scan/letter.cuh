#pragma once
/// How blocks that run at the same time pass one another a few floats. Memory is filled with `unposted` before the
/// kernel, so each word says by itself whether it has arrived: there is no flag, and no fence.

#include <laminate/core/math.hpp>
#include <laminate/core/pack.hpp>

namespace laminate::detail::gpu {

inline constexpr std::uint32_t unposted = 0xffffffffU;

template <int Words>
  requires(Words == 2 || Words == 4)
struct Letter {
  Pack<std::uint32_t, Words> words;

  /// A NaN that has the bits of `unposted` becomes another NaN.
  __device__ void post(const Pack<float, Words>& values) {
    const auto w = lanes<Words>([&](int i) { return math::min(bits_of(values[i]), unposted - 1); });
    if constexpr (Words == 2) {
      asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(this), "r"(w[0]), "r"(w[1]) : "memory");
    } else {
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(this), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                   "r"(w[3])
                   : "memory");
    }
  }

  __device__ Pack<std::uint32_t, Words> peek() const {
    Pack<std::uint32_t, Words> w;
    if constexpr (Words == 2) {
      asm volatile("ld.relaxed.gpu.global.v2.b32 {%0,%1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(this) : "memory");
    } else {
      asm volatile("ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(this)
                   : "memory");
    }
    return w;
  }
};

/// Waits for `count` letters, `stride` apart, and shows `read` their values in order. Several are asked for at once.
template <int Words, std::invocable<Pack<float, Words>> Read>
__device__ void collect(const Letter<Words>* letters, int count, int stride, const Read& read) {
  constexpr int batch = 4;
#pragma unroll 1
  for (; count > 0; count -= batch, letters += batch * stride) {
    Pack<std::uint32_t, Words> got[batch]{};
    for (std::uint32_t highest = unposted; highest == unposted;) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (i < count) got[i] = letters[i * stride].peek();
      }
      highest = 0;
#pragma unroll
      for (int i = 0; i < batch * Words; ++i) highest = math::max(highest, got[i / Words][i % Words]);
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (i < count) read(lanes<Words>([&](int word) { return float_of(got[i][word]); }));
    }
  }
}

}  // namespace laminate::detail::gpu
