#pragma once
/// Writes a Record. The block forms K Kᵀ and Q Kᵀ, and then each of 64 threads finds one column of the triangular
/// inverse, by substitution in its registers.

#include <laminate/cuda/delta/chunk.cuh>

namespace laminate::detail::gpu::delta {

/// For a thread of each token.
__device__ inline void find_gate(const DeltaProblem<bf16>& problem, const Task& task, int token, TokenScales& to) {
  const DeltaGate<float> gate = token < task.rows ? problem.gate(task.top + token, task.head) : DeltaGate<float>{};
  to.beta[token] = gate.beta;
  to.log_decay[token] = gate.log_decay;
  to.slope[token] = gate.slope;
}

/// For one warp.
__device__ inline void sum_decays(TokenScales& scales) {
  const int first = 2 * lane_id();
  Pack<float, 2> decays;
  for (int i = 0; i < 2; ++i) decays[i] = math::max(scales.log_decay[first + i], least_log_decay);
  write_aligned(scales.sums + first, running_sums(decays));
}

/// From the diagonal of the rows' products with each other.
__device__ inline void find_inverse_lengths(const Square& products, float gain, float* to) {
  Pack<float, 2> squares{};
#pragma unroll
  for (int i = 0; i < chunk / 2; ++i) {
    if (col_of(i) == row_of(i)) squares[half_of(i)] = products[i];
  }
  for (int half = 0; half < 2; ++half) {
    if (holds_diagonal()) to[row_of(2 * half)] = gain * math::rsqrt(squares[half] + float{DeltaHeads::eps});
  }
}

/// The strictly lower matrix L is held transposed, with this many floats in a row.
inline constexpr int lower_stride = chunk + 8;

/// Writes row `own` of Tᵀ, which is zero before column `First`.
template <int First>
__device__ void solve(const float* lower, int own, float beta, std::uint32_t* to) {
  Pack<float, chunk> column;
#pragma unroll
  for (int i = 0; i < chunk; ++i) column[i] = i >= First && i < First + warp_size && i == own ? beta : 0;
#pragma unroll
  for (int k = First; k < chunk - 1; ++k) {
#pragma unroll
    for (int first = (k + 1) / 4 * 4; first < chunk; first += 4) {
      const auto factors = read_aligned<Pack<float, 4>>(lower + k * lower_stride + first);
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        if (i > k) column[i] -= factors[i - first] * column[k];
      }
    }
  }
  const auto pairs = narrow<bf16>(column);
#pragma unroll
  for (int i = 0; i < chunk / 2; i += 4)
    write_aligned(to + ChunkTile{0}.at(own, 2 * i) / 4,
                  Pack<std::uint32_t, 4>{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]});
}

template <bool Hopper>
__global__ void __launch_bounds__(threads, 4) prepare_kernel([[maybe_unused]] const __grid_constant__ Chunks all) {
  using M = Mma<Hopper>;
  if constexpr (M::can_run) {
    __shared__ __align__(1024) float tiles[2 * head_tile_bytes / 4];  // Q and K, and then L
    __shared__ __align__(16) TokenScales scales;
    const DeltaHeads& heads = all.problem.heads;
    const Task task(all, static_cast<int>(blockIdx.x) / heads.value_heads,
                    static_cast<int>(blockIdx.x) % heads.value_heads);
    Record& record = all.records[task.item];
    const HeadTile q{shared_address(tiles)};
    const HeadTile k{q.address + head_tile_bytes};
    task.start_queries_and_keys<threads>(all, heads.query_col(task.head), q.address);
    commit_copies();
    if (threadIdx.x < chunk) find_gate(all.problem, task, static_cast<int>(threadIdx.x), scales);
    M::finish_copies();
    find_inverse_lengths(M::template product<head_size>(by_rows(q), by_rows(q)),
                         math::rsqrt(static_cast<float>(heads.key_dim)), scales.query);
    Square a;
    Square keys;
    M::template start_product<head_size>(keys, by_rows(k), by_rows(k));
    M::template start_product<head_size>(a, by_rows(q), by_rows(k));
    M::finish(keys, a);
    find_inverse_lengths(keys, 1, scales.key);
    if (threadIdx.x < warp_size) sum_decays(scales);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < chunk / 2; ++i) {
      const int row = row_of(i);
      const float decay = math::exp(-math::abs(scales.sums[row] - of_col(scales.sums, i))) * of_col(scales.key, i);
      a[i] = col_of(i) <= row ? a[i] * decay * scales.query[row] : 0;
      keys[i] *= decay * scales.key[row] * of_col(scales.beta, i);
    }
#pragma unroll
    for (int i = 0; i < chunk / 2; i += 2)
      write_aligned(tiles + row_of(i) * lower_stride + col_of(i), Pack<float, 2>{keys[i], keys[i + 1]});
    store_tile(record.a, narrow<bf16>(a).values);
    __syncthreads();

    // Blocks give the solving to different warps, so that it falls on all of a multiprocessor's schedulers.
    const auto role = static_cast<int>((threadIdx.x + warp_size * blockIdx.x) % threads);
    const int own = role % chunk;
    if (role < warp_size) return solve<0>(tiles, own, scales.beta[own], record.t_transposed);
    if (role < chunk) return solve<warp_size>(tiles, own, scales.beta[own], record.t_transposed);
    const float entering = math::exp(record.tokens.sums[own] = scales.sums[own]);
    record.tokens.beta[own] = scales.beta[own];
    record.tokens.log_decay[own] = scales.log_decay[own];
    record.tokens.slope[own] = scales.slope[own];
    record.states.query[own] = entering * (record.tokens.query[own] = scales.query[own]);
    record.states.key[own] = entering * (record.tokens.key[own] = scales.key[own]);
    record.states.leaving[own] = math::exp(scales.sums[chunk - 1] - scales.sums[own]) * scales.key[own];
    if (own == chunk - 1) record.states.decay = entering;
  } else {
    __trap();
  }
}

}  // namespace laminate::detail::gpu::delta
