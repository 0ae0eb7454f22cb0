#pragma once
/// The fallback attention kernels, for any head size and element type. They compute in fp32 and in a fixed order, and
/// use neither tensor cores nor shared memory.
///
/// A warp owns one row of one head, and takes the rows that it attends to 32 at a time. Each lane computes the score of
/// one of those rows. The lanes then divide the head's columns among them, to accumulate the rows' weighted sum. The
/// backward pass has one such kernel for dQ, and one for dK and dV.

#include <laminate/core/math.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/ops/attention.hpp>

namespace laminate::detail::gpu {

/// A warp's accumulators for up to 128 columns of one head of one row. A wider head takes several warps, along
/// blockIdx.z.
class HeadSlice {
public:
  static constexpr int per_lane = 4;
  static constexpr int width = per_lane * warp_size;

  __device__ explicit HeadSlice(int head_dim) : head_dim_(head_dim) {}

  __device__ void scale(float factor) {
#pragma unroll
    for (float& sum : acc_) sum *= factor;
  }

  /// Adds `count` rows of `tensor`, from `row` on. Row number i of them is weighted by lane i's `weight`.
  template <Floating T>
  __device__ void accumulate(float weight, View<const T> tensor, Index row, int count, int col) {
    for (int other = 0; other < count; ++other) {
      const float lane_weight = __shfl_sync(whole_warp, weight, other);
#pragma unroll
      for (int i = 0; i < per_lane; ++i) {
        if (dim(i) < head_dim_) acc_[i] += lane_weight * convert<float>(tensor(row + other, col + dim(i)));
      }
    }
  }

  template <Floating T>
  __device__ void write(View<T> tensor, Index row, int col) const {
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      if (dim(i) < head_dim_) tensor(row, col + dim(i)) = convert<T>(acc_[i]);
    }
  }

private:
  __device__ static int dim(int i) { return static_cast<int>(blockIdx.z * width + i * warp_size + threadIdx.x); }

  int head_dim_;
  float acc_[per_lane] = {};
};

template <Floating T>
__device__ float head_dot(int head_dim, View<const T> a, Index a_row, int a_col, View<const T> b, Index b_row,
                          int b_col) {
  constexpr int width = pack_width<T>;
  float sum = 0;
  if (head_dim % width == 0) {
    for (int d = 0; d < head_dim; d += width) {
      const auto x = load(a, Cell<width>{a_row, a_col + d});
      const auto y = load(b, Cell<width>{b_row, b_col + d});
      sum += sum_of_lanes(times(x, y));
    }
  } else {
    for (int d = 0; d < head_dim; ++d) sum += convert<float>(a(a_row, a_col + d)) * convert<float>(b(b_row, b_col + d));
  }
  return sum;
}

template <Floating T>
__device__ float score(const AttentionShape& shape, View<const T> qkv, int head, Index query, Index key) {
  return shape.scale<float>() *
         head_dot(shape.head_dim, qkv, query, shape.query_col(head), qkv, key, shape.key_col(head / shape.group()));
}

inline constexpr int rows_per_block = 4;

__device__ inline Index warp_row() { return Index{blockIdx.x} * rows_per_block + threadIdx.y; }

/// How many of the 32 rows from `start` lie before `end`.
__device__ inline int rows_before(Index start, Index end) {
  return static_cast<int>(math::min<Index>(warp_size, end - start));
}

template <Floating T>
__global__ void attention_kernel(AttentionShape shape, View<const T> qkv, View<T> out, View<float> log_sums) {
  const Index query = warp_row();
  const auto head = static_cast<int>(blockIdx.y);
  if (query >= shape.rows) return;
  HeadSlice acc_o(shape.head_dim);
  float row_max = math::lowest;
  float row_sum = 0;
  shape.dropout.begin();
  const Index end = shape.key_end(query);
  for (Index start = shape.first_key(query); start < end; start += warp_size) {
    const Index key = start + threadIdx.x;
    const float own = key < end ? score(shape, qkv, head, query, key) : -INFINITY;
    const float new_max = math::max(row_max, warp_reduce(own, [](float a, float b) { return math::max(a, b); }));
    const float rescale = math::exp(row_max - new_max);
    const float weight = math::exp(own - new_max);
    row_max = new_max;
    row_sum = row_sum * rescale + warp_sum(weight);
    acc_o.scale(rescale);
    acc_o.accumulate(weight * shape.kept<float>(head, query, key), qkv, start, rows_before(start, end),
                     shape.value_col(head / shape.group()));
  }
  acc_o.scale(1 / row_sum);
  acc_o.write(out, query, shape.query_col(head));
  if (threadIdx.x == 0 && blockIdx.z == 0) log_sums(head, query) = row_max + math::log(row_sum);
}

/// The probability of one query and key after dropout, and the gradient of their unscaled score.
struct ScoreGradient {
  float probability = 0;
  float gradient = 0;
};

/// `delta` is dO · O for the query and head, which equals the sum over keys of P × dP.
template <Floating T>
__device__ ScoreGradient score_gradient(const AttentionShape& shape, const AttentionGradient<T>& io, int head,
                                        Index query, Index key, float delta) {
  const float p = math::exp(score(shape, io.qkv, head, query, key) - io.log_sums(head, query));
  const float dp = head_dot(shape.head_dim, io.d_out, query, shape.query_col(head), io.qkv, key,
                            shape.value_col(head / shape.group()));
  const auto kept = shape.kept<float>(head, query, key);
  return {kept * p, p * (kept * dp - delta) * shape.scale<float>()};
}

template <Floating T>
__global__ void attention_dq_kernel(AttentionShape shape, AttentionGradient<T> io, View<float> deltas) {
  const Index query = warp_row();
  const auto head = static_cast<int>(blockIdx.y);
  if (query >= shape.rows) return;
  const int col = shape.query_col(head);
  const float delta = head_dot(shape.head_dim, io.d_out, query, col, io.out, query, col);
  if (threadIdx.x == 0 && blockIdx.z == 0) deltas(head, query) = delta;
  HeadSlice dq(shape.head_dim);
  shape.dropout.begin();
  const Index end = shape.key_end(query);
  for (Index start = shape.first_key(query); start < end; start += warp_size) {
    const Index key = start + threadIdx.x;
    const float own = key < end ? score_gradient(shape, io, head, query, key, delta).gradient : 0;
    dq.accumulate(own, io.qkv, start, rows_before(start, end), shape.key_col(head / shape.group()));
  }
  dq.write(io.d_qkv, query, col);
}

template <Floating T>
__global__ void attention_dkv_kernel(AttentionShape shape, AttentionGradient<T> io, View<const float> deltas) {
  const Index key = warp_row();
  const auto kv_head = static_cast<int>(blockIdx.y);
  if (key >= shape.rows) return;
  HeadSlice dk(shape.head_dim);
  HeadSlice dv(shape.head_dim);
  shape.dropout.begin();
  const Index first = shape.causal ? key : shape.first_key(key);
  for (Index start = first; start < shape.rows && shape.first_key(start) <= key; start += warp_size) {
    const Index query = start + threadIdx.x;
    const bool reaches = query < shape.rows && shape.first_key(query) <= key;
    const int count = __popc(__ballot_sync(whole_warp, reaches));
    const bool sees = reaches && key < shape.key_end(query);
    for (int head = kv_head * shape.group(); head < (kv_head + 1) * shape.group(); ++head) {
      const auto own = sees ? score_gradient(shape, io, head, query, key, deltas(head, query)) : ScoreGradient{};
      dk.accumulate(own.gradient, io.qkv, start, count, shape.query_col(head));
      dv.accumulate(own.probability, io.d_out, start, count, shape.query_col(head));
    }
  }
  dk.write(io.d_qkv, key, shape.key_col(kv_head));
  dv.write(io.d_qkv, key, shape.value_col(kv_head));
}

inline dim3 attention_grid(const AttentionShape& shape, int heads) {
  return {static_cast<unsigned>(ceil_div<Index>(shape.rows, rows_per_block)), static_cast<unsigned>(heads),
          static_cast<unsigned>(ceil_div(shape.head_dim, HeadSlice::width))};
}

template <Floating T>
void attention(cudaStream_t stream, const AttentionShape& shape, View<const T> qkv, View<T> out, View<float> log_sums) {
  attention_kernel<<<attention_grid(shape, shape.heads), dim3(warp_size, rows_per_block), 0, stream>>>(shape, qkv, out,
                                                                                                       log_sums);
}

/// `deltas` is scratch of [heads, rows].
template <Floating T>
void attention_backward(cudaStream_t stream, const AttentionShape& shape, const AttentionGradient<T>& io,
                        View<float> deltas) {
  const dim3 block(warp_size, rows_per_block);
  attention_dq_kernel<<<attention_grid(shape, shape.heads), block, 0, stream>>>(shape, io, deltas);
  attention_dkv_kernel<T><<<attention_grid(shape, shape.kv_heads), block, 0, stream>>>(shape, io, deltas);
}

}  // namespace laminate::detail::gpu
