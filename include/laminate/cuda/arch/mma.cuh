#pragma once
/// mma.sync, from sm_80 on.

#include <cstdint>

namespace laminate::detail::gpu {

/// acc += A B, for a warp's 16 × 16 of A and 16 × 8 of B. `acc` is a fragment of four values.
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to them
__device__ inline void mma_bf16(float* acc, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// The same for a K of 8 in TF32. It drops the low 13 bits of each operand, so pass them through `to_tf32`.
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to them
__device__ inline void mma_tf32(float* acc, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Adds half of what will be dropped from an fp32 value. The maximum keeps a NaN's bits from wrapping around.
__device__ inline std::uint32_t to_tf32(std::uint32_t bits) {
  return __viaddmax_s32(static_cast<int>(bits), 0x1000, static_cast<int>(bits));
}

}  // namespace laminate::detail::gpu
