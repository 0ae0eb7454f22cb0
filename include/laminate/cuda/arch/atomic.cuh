#pragma once

#include <laminate/core/pack.hpp>

namespace laminate::detail::gpu {

/// Adds to adjacent floats in global memory, and does not wait. From sm_90 on, they go as one request.
template <int Count>
__device__ void atomic_add(float* to, const Pack<float, Count>& values) {
#if __CUDA_ARCH__ >= 900
  constexpr int together = Count;
#else
  constexpr int together = 1;
#endif
  [[maybe_unused]] const std::size_t address = __cvta_generic_to_global(to);
  if constexpr (together == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3]));
  } else if constexpr (together == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(address), "f"(values[0]), "f"(values[1]));
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) atomicAdd(to + i, values[i]);
  }
}

}  // namespace laminate::detail::gpu
