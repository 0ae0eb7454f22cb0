#pragma once
/// Sums an array in one block, in a fixed order: each thread adds every 1024th value, and the block reduces their sums.

#include <concepts>
#include <laminate/core/extent.hpp>
#include <laminate/cuda/reduce/rows.cuh>

namespace laminate::detail::gpu {

/// Row functor: the first half of a sum over a matrix.
template <Source S>
struct SumEachRow {
  using Element = typename S::Element;
  S source;
  float* sums;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, float>& team) const {
    const float sum = team.sum(source);
    if (team.leads()) sums[team.row()] = sum;
  }
};

template <std::floating_point Total>
__global__ void __launch_bounds__(widest_team) add_up_kernel(const float* values, Index count, Total* total) {
  Total sum = 0;
#pragma unroll 4
  for (Index i = threadIdx.x; i < count; i += widest_team) sum += values[i];
  sum = RowThreads<1>{static_cast<int>(threadIdx.x), widest_team}.reduce(sum, [](Total a, Total b) { return a + b; });
  if (threadIdx.x == 0) *total += sum;
}

/// Adds `count` values to `*total`.
template <std::floating_point Total>
void add_up(cudaStream_t stream, const float* values, Index count, Total* total) {
  add_up_kernel<<<1, widest_team, 0, stream>>>(values, count, total);
}

}  // namespace laminate::detail::gpu
