#pragma once
/// How tensor-core kernels lay out shared memory: in boxes 128 bytes wide, swizzled against bank conflicts.

#include <cstddef>
#include <cstdint>

namespace laminate::detail::gpu {

inline constexpr int box_row_bytes = 128;

/// Where in a box the 16-byte unit `unit` of a row lies. The box must start at a multiple of 1024 bytes.
__device__ inline int swizzled(int row, int unit) { return row * box_row_bytes + (unit ^ (row & 7)) * 16; }

/// The same in a matrix of `Rows` rows, whose boxes follow one another.
template <int Rows>
__device__ int swizzled_in(int row, int unit) {
  return (unit >> 3) * Rows * box_row_bytes + swizzled(row, unit & 7);
}

/// The block's dynamic shared memory.
__device__ inline std::byte* block_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return dynamic_shared;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace laminate::detail::gpu
