#pragma once
/// The preprocessing kernel of flash attention's backward pass. For each query and head it writes the log-sum-exp in
/// base 2, and delta = dO · O. HeadDim / 8 neighbouring threads share four rows of one head, which is no wider
/// than HeadDim, and sum by shuffles.

#include <laminate/core/math.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/attention/softmax.cuh>

namespace laminate::detail::gpu {

/// The backward pass works on whole tiles, so its scratch has the batch's rows rounded up to a multiple of this.
inline constexpr Index attention_tile = 128;

/// A table of [2 × heads, rows rounded up to attention_tile], with zeros beyond the batch.
struct QueryStatistics {
  View<float> table;

  /// Each query's log-sum-exp, in base 2.
  __device__ float* log_sums(int head) const { return &table(2 * head, 0); }

  /// Each query's delta = dO · O, which equals the sum over keys of P × dP.
  __device__ float* deltas(int head) const { return &table(2 * head + 1, 0); }
};

/// The statistics of a lane's two rows, in a warp's fragment whose rows are the queries from `top` on.
class RowStatistics {
public:
  __device__ RowStatistics(QueryStatistics all, int head, int top)
      : log_sums_{all.log_sums(head)[top + fragment_row(0)], all.log_sums(head)[top + fragment_row(1)]},
        deltas_{all.deltas(head)[top + fragment_row(0)], all.deltas(head)[top + fragment_row(1)]} {}

  /// Turns dP into dS = P × (dP − delta), where P comes from the masked `scores`.
  template <int Count>
  __device__ void to_score_gradient(float (&gradient)[Count], const float (&scores)[Count], float log2_scale) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float p = math::exp2(fmaf(scores[i], log2_scale, -log_sums_[half_of(i)]));
      gradient[i] = p * (gradient[i] - deltas_[half_of(i)]);
    }
  }

private:
  // NOLINTBEGIN(modernize-use-default-member-init): their values depend on the constructor's arguments
  float log_sums_[2];
  float deltas_[2];
  // NOLINTEND(modernize-use-default-member-init)
};

template <int HeadDim, Floating T>
__global__ void __launch_bounds__(block_size)
    statistics_kernel(AttentionShape shape, AttentionGradient<T> io, QueryStatistics statistics, View<float> cleared) {
  constexpr int width = row_padding;
  constexpr int threads_per_row = HeadDim / width;
  constexpr int rows_per_thread = 4;
  const int head = static_cast<int>(blockIdx.x % shape.heads);
  const Index top = Index{blockIdx.x / shape.heads} * (rows_per_thread * block_size / threads_per_row) +
                    threadIdx.x / threads_per_row * rows_per_thread;
  const int col = static_cast<int>(threadIdx.x % threads_per_row) * width;
  const bool in_head = col < shape.head_dim;
  Pack<float, rows_per_thread> sums{};
#pragma unroll
  for (int i = 0; i < rows_per_thread; ++i) {
    const Cell<width> at{math::min(top + i, shape.rows - 1), shape.query_col(head) + (in_head ? col : 0)};
    const auto a = load(io.d_out, at);
    const auto b = load(io.out, at);
    sums[i] = in_head ? sum_of_lanes(times(a, b)) : 0;
  }
  for (Index at = (Index{blockIdx.x} * block_size + threadIdx.x) * 4; at < cleared.rows * cleared.stride;
       at += Index{gridDim.x} * block_size * 4) {
    *reinterpret_cast<float4*>(cleared.data + at) = {};
  }
#pragma unroll
  for (int distance = threads_per_row / 2; distance > 0; distance /= 2) {
    sums = lanes<rows_per_thread>([&](int i) { return sums[i] + __shfl_xor_sync(whole_warp, sums[i], distance); });
  }
  if (threadIdx.x % threads_per_row != 0) return;
  const auto inside = [&](int i) { return top + i < shape.rows; };
  store(statistics.table, Cell<rows_per_thread>{2 * head, top},
        lanes<rows_per_thread>([&](int i) { return inside(i) ? io.log_sums(head, top + i) * log2_e : 0; }));
  store(statistics.table, Cell<rows_per_thread>{2 * head + 1, top},
        lanes<rows_per_thread>([&](int i) { return inside(i) ? sums[i] : 0; }));
}

/// Fills in `statistics`. The same launch zeroes `cleared`, which saves the caller a memset.
template <int HeadDim, Floating T>
void query_statistics(cudaStream_t stream, const AttentionShape& shape, const AttentionGradient<T>& io,
                      QueryStatistics statistics, View<float> cleared = {}) {
  const Index rows_per_block = 4 * block_size / (HeadDim / row_padding);
  const auto blocks = static_cast<unsigned>(statistics.table.cols / rows_per_block * shape.heads);
  statistics_kernel<HeadDim, T><<<blocks, block_size, 0, stream>>>(shape, io, statistics, cleared);
}

}  // namespace laminate::detail::gpu
