#pragma once
/// mma.sync on bf16, from sm_80 on.

#include <cstdint>

namespace laminate::detail::gpu {

/// acc += A B, for a warp's 16 × 16 of A and 16 × 8 of B. `acc` is a fragment of four values.
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to them
__device__ inline void mma_bf16(float* acc, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace laminate::detail::gpu
