#pragma once
/// The accumulator fragment: a warp's 16 rows × N columns of an MMA result, in N / 2 floats for each lane. mma.sync and
/// wgmma have the same layout. In each group j of eight columns, lane l holds columns 2(l % 4) and the next:
///
///   values 4j and 4j + 1      in row l / 4
///   values 4j + 2 and 4j + 3  in row l / 4 + 8

#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/sizes.cuh>

namespace laminate::detail::gpu {

__device__ inline int lane_id() { return static_cast<int>(threadIdx.x % warp_size); }

/// Whether a lane's value number `i` lies in its upper row (0) or its lower row (1).
__device__ constexpr int half_of(int i) { return i / 2 % 2; }

/// The lane's upper row if `half` is 0, and its lower row if it is 1.
__device__ inline int fragment_row(int half) { return lane_id() / 4 + 8 * half; }

/// The lane's first column. Value number `i` lies fragment_col_offset(i) columns further.
__device__ inline int fragment_col() { return lane_id() % 4 * 2; }
__device__ constexpr int fragment_col_offset(int i) { return i / 4 * 8 + i % 2; }

/// Rounds a fragment to pairs of bf16, in the register layout of the A operand of another MMA.
template <int Count>
__device__ void to_operand(const float (&values)[Count], std::uint32_t (&pairs)[Count / 2]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) pairs[i] = narrow<bf16>(Pack<float, 2>{values[2 * i], values[2 * i + 1]})[0];
}

/// Reduces a value over a quad: the four lanes that share a row.
template <Callable<float, float> Combine>
__device__ float quad_reduce(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(whole_warp, value, 1));
  return combine(value, __shfl_xor_sync(whole_warp, value, 2));
}

}  // namespace laminate::detail::gpu
