#pragma once
/// The first step of flash attention's backward pass: two values for each query and head.

#include <laminate/cuda/attention/softmax.cuh>

namespace laminate::detail::gpu {

/// Backward works on whole tiles, so its scratch has the batch's rows rounded up to this.
inline constexpr Index attention_tile = 128;

/// [2 × heads, rows rounded up], with zeros beyond the batch.
struct QueryStatistics {
  View<float> table;

  /// In base 2.
  __device__ float* log_sums(int head) const { return &table(2 * head, 0); }

  /// d_out · out: the mean, over keys, of the probabilities' gradient.
  __device__ float* expectations(int head) const { return &table(2 * head + 1, 0); }
};

template <int HeadDim>
__global__ void __launch_bounds__(block_size) statistics_kernel(AttentionShape shape, AttentionGradient<bf16> io,
                                                                QueryStatistics statistics, View<float> cleared) {
  constexpr int width = pack_width<bf16>;
  constexpr int team = HeadDim / width;
  constexpr int each = 4;  // rows for each thread
  const int head = static_cast<int>(blockIdx.x % shape.heads);
  const Index top = Index{blockIdx.x / shape.heads} * (each * block_size / team) + threadIdx.x / team * each;
  Pack<float, each> sums{};
#pragma unroll
  for (int i = 0; i < each; ++i) {
    const Cell<width> at{math::min(top + i, shape.rows - 1), shape.query_col(head) + threadIdx.x % team * width};
    const auto a = load(io.d_out, at);
    const auto b = load(io.out, at);
    sums[i] = sum_of_lanes(lanes<width>([&](int j) { return a[j] * b[j]; }));
  }
  for (Index at = (Index{blockIdx.x} * block_size + threadIdx.x) * 4; at < cleared.rows * cleared.stride;
       at += Index{gridDim.x} * block_size * 4) {
    *reinterpret_cast<float4*>(cleared.data + at) = {};
  }
#pragma unroll
  for (int distance = team / 2; distance > 0; distance /= 2) {
    sums = lanes<each>([&](int i) { return sums[i] + __shfl_xor_sync(whole_warp, sums[i], distance); });
  }
  if (threadIdx.x % team != 0) return;
  const auto inside = [&](int i) { return top + i < shape.rows; };
  store(statistics.table, Cell<each>{2 * head, top},
        lanes<each>([&](int i) { return inside(i) ? io.log_sums(head, top + i) * log2_e : 0; }));
  store(statistics.table, Cell<each>{2 * head + 1, top}, lanes<each>([&](int i) { return inside(i) ? sums[i] : 0; }));
}

/// While the card is at it, this also zeroes `cleared`.
template <int HeadDim>
void query_statistics(cudaStream_t stream, const AttentionShape& shape, const AttentionGradient<bf16>& io,
                      QueryStatistics statistics, View<float> cleared = {}) {
  const Index rows_per_block = 4 * block_size / (HeadDim / pack_width<bf16>);
  const auto blocks = static_cast<unsigned>(statistics.table.cols / rows_per_block * shape.heads);
  statistics_kernel<HeadDim><<<blocks, block_size, 0, stream>>>(shape, io, statistics, cleared);
}

}  // namespace laminate::detail::gpu
