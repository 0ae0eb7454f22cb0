#pragma once
/// The tile states of decoupled look-back: how blocks that run at the same time pass a few floats to one another.
///
/// The memory is filled with `unpublished` before the kernel starts. Each word therefore shows by itself whether it has
/// been written, and neither a status flag nor a fence is needed.

#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/pack.hpp>

namespace laminate::detail::gpu {

inline constexpr std::uint32_t unpublished = 0xffffffffU;

template <int Words>
  requires(Words == 2 || Words == 4)
/// A few floats that one thread publishes, such as a tile's aggregate. It is not the recurrence's state h.
struct TileState {
  Pack<std::uint32_t, Words> words;

  /// A NaN that has the bits of `unpublished` is written as another NaN.
  __device__ void publish(const Pack<float, Words>& values) {
    const auto w = lanes<Words>([&](int i) { return math::min(bits_of(values[i]), unpublished - 1); });
    if constexpr (Words == 2) {
      asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1,%2};" ::"l"(this), "r"(w[0]), "r"(w[1]) : "memory");
    } else {
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(this), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                   "r"(w[3])
                   : "memory");
    }
  }

  __device__ Pack<std::uint32_t, Words> load() const {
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

/// Waits for and reads one lane's `count` tile states, which lie `stride` apart. It polls them in batches of four.
template <int Words>
class TileStateReader {
public:
  __device__ TileStateReader(const TileState<Words>* states, int count, int stride)
      : states_(states), count_(count), stride_(stride) {}

  /// Starts loading the current batch. Calling it ahead of `read_all` is optional, and lets other work hide the
  /// latency.
  __device__ void poll() {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (i < count_) loaded_[i] = states_[i * stride_].load();
    }
  }

  /// Waits until the states are published, and calls `read` on the values of each, in order.
  template <Callable<Pack<float, Words>> Read>
  __device__ void read_all(const Read& read) {
#pragma unroll 1
    for (; count_ > 0; count_ -= batch, states_ += batch * stride_, loaded_[0][0] = unpublished) {
#pragma unroll 1
      while (!arrived()) poll();
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (i < count_) read(lanes<Words>([&](int word) { return float_of(loaded_[i][word]); }));
      }
    }
  }

private:
  static constexpr int batch = 4;

  __device__ bool arrived() const {
    std::uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < batch * Words; ++i) highest = math::max(highest, loaded_[i / Words][i % Words]);
    return highest != unpublished;
  }

  const TileState<Words>* states_;
  int count_;
  int stride_;
  Pack<std::uint32_t, Words> loaded_[batch]{{unpublished}};
};

}  // namespace laminate::detail::gpu
