#pragma once
/// ldmatrix and stmatrix, which move 16 × 16 bf16 values between swizzled shared memory and a warp's registers.

#include <cstdint>
#include <laminate/cuda/arch/shared.cuh>

namespace laminate::detail::gpu {

/// The byte offset that this lane gives to ldmatrix or stmatrix, for columns 16 × `index` onwards of a warp's 16 rows.
/// The matrix in shared memory has `Rows` rows.
template <int Rows>
__device__ int ldmatrix_offset(int index) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  return swizzled_in<Rows>(lane % 16, 2 * index + lane / 16);
}

/// Reads 16 × 16 values as four 8 × 8 matrices, first down and then across, into `pairs`[0 … 3]. That is the order of a
/// fragment. With `Transposed`, each 8 × 8 matrix is transposed.
template <bool Transposed = false>
__device__ void ldmatrix(std::uint32_t from, std::uint32_t* pairs) {  // NOLINT(readability-non-const-parameter)
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(from)
                 : "memory");
  }
}

/// Transposes an 8 × 8 matrix of which each lane has a pair.
__device__ inline std::uint32_t movmatrix(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// The reverse of ldmatrix, from sm_90 on.
template <bool Transposed = false>
__device__ void stmatrix(std::uint32_t to, const std::uint32_t* pairs) {
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

}  // namespace laminate::detail::gpu
