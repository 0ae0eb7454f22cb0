#pragma once
/// Reductions over the lanes of a warp, by shuffles.

#include <concepts>
#include <laminate/core/concepts.hpp>
#include <laminate/core/element.hpp>
#include <laminate/cuda/arch/sizes.cuh>

namespace laminate::detail::gpu {

/// Combines a value from each lane, and gives all lanes the result.
template <std::floating_point R, Callable<R, R> Combine>
__device__ R warp_reduce(R value, const Combine& combine) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  return value;
}

template <std::floating_point R>
__device__ R warp_sum(R value) {
  return warp_reduce(value, [](R a, R b) { return a + b; });
}

/// The sum of all lanes' counts, in each lane.
__device__ inline int warp_count(int own) {
  return static_cast<int>(__reduce_add_sync(whole_warp, static_cast<unsigned>(own)));
}

/// The sum of the values of the lanes before this one.
template <Scalar T>
__device__ T warp_sum_before(T value) {
  const auto lane = static_cast<int>(threadIdx.x % warp_size);
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const T other = __shfl_up_sync(whole_warp, value, distance);
    if (lane >= distance) value += other;
  }
  const T before = __shfl_up_sync(whole_warp, value, 1);
  return lane > 0 ? before : 0;
}

}  // namespace laminate::detail::gpu
