#pragma once
/// The gradients of a chunk's queries, keys and gates, once both walks are done. A block takes one key head, and adds
/// up over its value heads. With X = dO Uᵀ ⊙ Γ, and Y = −(strictly lower part of dV Uᵀ ⊙ Γ):
///
///   dQ = diag(exp G) dO Sᵀ + X K
///   dK = diag(exp(G_last − G)) U Λᵀ − diag(exp G) dV Sᵀ + Xᵀ Q + (Y + Yᵀ) K
///   d ln β = dV · U / β
///
/// A token's dg is the sum of all terms whose decay passes it. Those are summed directly: as a difference of larger
/// sums, it would be lost where the decay is strong.

#include <laminate/cuda/delta/chunk.cuh>
#include <laminate/cuda/reduce/warp.cuh>

namespace laminate::detail::gpu::delta {

/// The terms of dg, by the token at which their decay ends or starts.
struct DecayTerms {
  float ending[chunk];
  float starting[4][chunk];  ///< within the chunk, for each warp's rows
  float leaving[chunk];
  float passing[4];  ///< through the whole chunk
};

inline constexpr int gradient_shared_bytes = 6 * head_tile_bytes + sizeof(DecayTerms);

template <bool Hopper>
class ChunkGradient {
  using M = Mma<Hopper>;

public:
  __device__ ChunkGradient(const Chunks& all, const DeltaGradient<bf16>& gradient, const std::uint32_t* adjoints)
      : all_(all),
        heads_(all.problem.heads),
        gradient_(gradient),
        adjoints_(adjoints),
        shared_(shared_address(block_memory())) {}

  __device__ __forceinline__ void run(int number, int key_head) {
    const Task first(all_, number, key_head * heads_.group());
    first.start_queries_and_keys(all_, q().address);
#pragma unroll 1
    for (int index = 0; index < heads_.group(); ++index) add_head(Task(all_, number, first.head + index));
    const TokenScales& scales = all_.records[first.item].tokens;
    write(first, dq_, q(), scales.query, static_cast<float>(heads_.key_dim), heads_.query_col(first.head));
    write(first, dk_, k(), scales.key, 1, heads_.key_col(first.head));
  }

private:
  __device__ HeadTile q() const { return {shared_}; }
  __device__ HeadTile k() const { return {shared_ + head_tile_bytes}; }
  __device__ HeadTile d_out() const { return {shared_ + 2 * head_tile_bytes}; }
  __device__ HeadTile dv() const { return {shared_ + 3 * head_tile_bytes}; }
  __device__ ChunkTile updates() const { return {shared_ + 4 * head_tile_bytes}; }

  /// It holds half of S or of Λ at a time, and at last X and Y.
  __device__ ChunkTile spare(int half = 0) const { return {shared_ + 5 * head_tile_bytes + half * chunk_tile_bytes}; }
  __device__ DecayTerms& terms() const { return *shared_pointer<DecayTerms>(shared_ + 6 * head_tile_bytes); }

  __device__ __forceinline__ void add_head(const Task& task) {
    const Record& record = all_.records[task.item];
    const std::uint32_t* state = all_.states + task.item * Chunks::state_words;
    const std::uint32_t* adjoint = adjoints_ + task.item * Chunks::state_words;
    __syncthreads();
    task.start_filling(d_out(), gradient_.d_out, task.head * heads_.value_dim, heads_.value_dim);
    task.start_filling(dv(), gradient_.d_qkv, heads_.value_col(task.head), heads_.value_dim);
    start_copying<head_tile_bytes>(updates().address, all_.updates + task.item * Chunks::update_words);
    terms().passing[threadIdx.x / warp_size] = record.prepared.decay * warp_sum(dot(state, adjoint));

    Pack<float, 2> ending{};
    Pack<float, 2> leaving{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_spare(state + half * Chunks::update_words);
      ending = plus(ending, add_scaled(dq_, half, by_rows(d_out()), q(), record.prepared.query, 1));
      ending = plus(ending, add_scaled(dk_, half, by_rows(dv()), k(), record.prepared.key, -1));
      load_spare(adjoint + half * Chunks::update_words);
      leaving = plus(leaving, add_scaled(dk_, half, by_cols(updates()), k(), record.prepared.leaving, 1));
    }

    __syncthreads();
    Pack<float, chunk / 4> starting{};
    ending = plus(ending, form_pairs<true>(task, starting));
    ending = plus(ending, form_pairs<false>(task, starting));
    keep_terms(ending, starting, leaving);
    M::publish();
    M::template add<chunk>(dq_, by_rows(spare(0)), by_cols(k()));
    M::template add<chunk>(dk_, by_cols(spare(0)), by_cols(q()));
    M::template add<chunk>(dk_, by_rows(spare(1)), by_cols(k()));
    M::template add<chunk>(dk_, by_cols(spare(1)), by_cols(k()));
    if (threadIdx.x < warp_size) write_decay_gradient(task);
  }

  /// This thread's part of S · Λ. Reading them also brings both into L2.
  __device__ __forceinline__ static float dot(const std::uint32_t* state, const std::uint32_t* adjoint) {
    Pack<float, 8> sums{};
#pragma unroll 8
    for (int first = 0; first < Chunks::state_words; first += 4 * threads) {
      const auto cell = [&](const std::uint32_t* from) {
        return widen(read_aligned<Stored<bf16, 8>>(from + first + 4 * threadIdx.x));
      };
      sums = plus(sums, times(cell(state), cell(adjoint)));
    }
    return sum_of_lanes(sums);
  }

  __device__ __forceinline__ void load_spare(const std::uint32_t* from) const {
    __syncthreads();
    start_copying<head_tile_bytes>(spare().address, from);
    M::finish_copies();
  }

  /// Adds `a` times the spare tile, with each row scaled, to one half of `sums`. Returns that term's row_dots.
  template <sm90::SharedOperand A>
  __device__ __forceinline__ Pack<float, 2> add_scaled(Oblong& sums, int half, A a, HeadTile other, const float* scales,
                                                       float sign) const {
    const Pack<float, 2> own{sign * scales[row_of(0)], sign * scales[row_of(2)]};
    const Square term = M::template product<head_size>(a, by_cols(spare()));
#pragma unroll
    for (int i = 0; i < chunk / 2; ++i) sums[half * chunk / 2 + i] += own[half_of(i)] * term[i];
    return times(own, row_dots(term, other, half * chunk));
  }

  /// Stores X or Y, with what normalises its rows and columns. Adds to the `starting` terms, and returns the ending
  /// ones.
  template <bool OfQueries>
  __device__ __forceinline__ Pack<float, 2> form_pairs(const Task& task, Pack<float, chunk / 4>& starting) const {
    const TokenScales& scales = all_.records[task.item].tokens;
    Square values = M::template product<head_size>(by_rows(OfQueries ? d_out() : dv()), by_cols(updates()));
    const Square scores = M::template product<head_size>(by_rows(OfQueries ? q() : k()), by_rows(k()));
    Pack<float, 2> ending{};
    Pack<float, 2> diagonal{};
#pragma unroll
    for (int i = 0; i < chunk / 2; ++i) {
      const int row = row_of(i);
      const int col = col_of(i);
      const auto of_col = [&](const float* all) { return read_aligned<Pack<float, 2>>(all + col_of(i & ~1))[i % 2]; };
      const float scale = (OfQueries ? scales.query[row] : -scales.key[row]) * of_col(scales.key);
      if (col == row) diagonal[half_of(i)] = values[i];
      values[i] =
          col < row + (OfQueries ? 1 : 0) ? values[i] * scale * math::exp(scales.sums[row] - of_col(scales.sums)) : 0;
      const float term = col < row ? values[i] * scores[i] : 0;
      ending[half_of(i)] += term;
      starting[i / 4 * 2 + i % 2] += term;
    }
    store_tile(shared_pointer<std::uint32_t>(spare(OfQueries ? 0 : 1).address), narrow<bf16>(values).values);
    for (int half = 0; half < 2; ++half) {
      ending[half] = quad_reduce(ending[half], [](float a, float b) { return a + b; });
      if (const int row = row_of(2 * half); !OfQueries && row < task.rows && row % 8 / 2 == lane_id() % 4) {
        const float beta = all_.problem.beta(task.top + row, task.head);
        gradient_.d_gates(task.top + row, task.head) = beta > 1e-18F ? diagonal[half] / beta : 0;
      }
    }
    return ending;
  }

  __device__ __forceinline__ void keep_terms(Pack<float, 2> ending, Pack<float, chunk / 4> starting,
                                             Pack<float, 2> leaving) const {
    for (int half = 0; half < 2; ++half) {
      terms().ending[row_of(2 * half)] = ending[half];
      terms().leaving[row_of(2 * half)] = leaving[half];
    }
#pragma unroll
    for (int i = 0; i < chunk / 4; ++i) {
      for (int distance = 4; distance < warp_size; distance *= 2)
        starting[i] += __shfl_xor_sync(whole_warp, starting[i], distance);
      if (lane_id() < 4) terms().starting[threadIdx.x / warp_size][col_of(i / 2 * 4 + i % 2)] = starting[i];
    }
  }

  /// For warp 0.
  __device__ __forceinline__ void write_decay_gradient(const Task& task) const {
    const DecayTerms& own = terms();
    const auto of_warps = [](const float* first, int stride) {
      return first[0] + first[stride] + first[2 * stride] + first[3 * stride];
    };
    Pack<float, 2> from_last;
    Pack<float, 2> earlier;
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      from_last[i] = own.ending[chunk - 1 - token] - of_warps(&own.starting[0][chunk - 1 - token], chunk);
      earlier[i] = token > 0 ? own.leaving[token - 1] : of_warps(own.passing, 1);
    }
    from_last = running_sums(from_last);
    earlier = running_sums(earlier);
    for (int i = 0; i < 2; ++i) {
      const float later = __shfl_xor_sync(whole_warp, from_last[1 - i], warp_size - 1);
      if (const int token = 2 * lane_id() + i; token < task.rows)
        gradient_.d_gates(task.top + token, heads_.value_heads + task.head) = later + earlier[i];
    }
  }

  /// So far, each row's scale has counted as a constant. Its square times `weight` is 1 / (‖row‖² + eps).
  __device__ __forceinline__ void write(const Task& task, const Oblong& sums, HeadTile rows, const float* scales,
                                        float weight, int first) const {
    Pack<float, 2> along = row_dots(sums, rows);
    for (int half = 0; half < 2; ++half) along[half] *= weight * scales[row_of(2 * half)] * scales[row_of(2 * half)];
#pragma unroll
    for (int i = 0; i < head_size / 2; i += 2) {
      if (row_of(i) >= task.rows || col_of(i) >= heads_.key_dim) continue;
      store(gradient_.d_qkv, Cell<2>{task.top + row_of(i), first + col_of(i)},
            plus(Pack<float, 2>{sums[i], sums[i + 1]}, scaled(load_pair(rows, i / 2), -along[half_of(i)])));
    }
  }

  const Chunks& all_;
  const DeltaHeads& heads_;
  const DeltaGradient<bf16>& gradient_;
  const std::uint32_t* adjoints_;
  std::uint32_t shared_;
  Oblong dq_{}, dk_{};
};

template <bool Hopper>
__global__ void __launch_bounds__(threads, 2)
    gradients_kernel([[maybe_unused]] const __grid_constant__ Chunks all,
                     [[maybe_unused]] const __grid_constant__ DeltaGradient<bf16> gradient,
                     [[maybe_unused]] const std::uint32_t* adjoints) {
  if constexpr (Mma<Hopper>::can_run) {
    const int key_heads = all.problem.heads.key_heads;
    ChunkGradient<Hopper>(all, gradient, adjoints)
        .run(static_cast<int>(blockIdx.x) / key_heads, static_cast<int>(blockIdx.x) % key_heads);
  } else {
    __trap();
  }
}

}  // namespace laminate::detail::gpu::delta
