#pragma once
/// How tensor-core kernels lay out shared memory. A matrix is stored as boxes that are 128 bytes wide, with TMA's
/// 128-byte swizzle against bank conflicts.

#include <cstddef>
#include <cstdint>
#include <laminate/core/element.hpp>

namespace laminate::detail::gpu {

inline constexpr int box_row_bytes = 128;

/// The rows of a box, unless a kernel chooses another number.
inline constexpr int box_rows = 64;
inline constexpr int box_bytes = box_rows * box_row_bytes;

template <Floating T>
inline constexpr int box_cols = box_row_bytes / sizeof(T);

/// The byte offset in a box of a row's `unit`-th 16 bytes. The box must start at a multiple of 1024 bytes.
__device__ inline int swizzled(int row, int unit) { return row * box_row_bytes + (unit ^ (row & 7)) * 16; }

/// The same offset in a wider matrix of `Rows` rows, whose boxes follow one another.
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

/// The inverse of shared_address. The compiler cancels this conversion against those in loads, stores and cuda::ptx.
/// Do not pass a member of an object that may stay in memory with no offset added: nvcc 13.0 then loads it as a
/// pointer, and can loop for ever as it works out which memory that points to.
template <class T = void>
__device__ T* shared_pointer(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace laminate::detail::gpu
