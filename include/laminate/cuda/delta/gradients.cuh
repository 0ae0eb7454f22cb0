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
///
/// All that involves dO, dV, U, S and Λ sums over the value columns, so those pass through a ring of stages, 32 columns
/// at a time. Each of two warpgroups takes half of the key columns. The first also forms X, and the second Y.

#include <laminate/cuda/delta/chunk.cuh>
#include <laminate/cuda/reduce/warp.cuh>

namespace laminate::detail::gpu::delta {

inline constexpr int gradient_threads = 2 * threads;

/// A stage of the ring.
struct Slice {
  static constexpr int cols = 32;
  static constexpr int in_head = head_size / cols;
  static constexpr int part_bytes = chunk * cols * sizeof(bf16);
  static constexpr int scales_bytes = sizeof(StateScales) + sizeof(TokenScales);
  static constexpr int bytes = round_up(7 * part_bytes + scales_bytes, core_bytes);

  std::uint32_t address;

  /// dO for half 0, and dV for half 1.
  __device__ CoreTile<bf16, cols> d_values(int half) const { return {address + half * part_bytes}; }
  __device__ ChunkTile updates() const { return {address + 2 * part_bytes}; }
  __device__ ChunkTile state(int half) const { return {address + (3 + 2 * half) * part_bytes}; }
  __device__ ChunkTile adjoint(int half) const { return {address + (4 + 2 * half) * part_bytes}; }

  /// A head's last slice has its scales, and then takes X and Y in place of the states.
  __device__ std::uint32_t scales() const { return address + 7 * part_bytes; }
  __device__ const StateScales& states() const { return *shared_pointer<StateScales>(scales()); }
  __device__ const TokenScales& tokens() const { return *shared_pointer<TokenScales>(scales() + sizeof(StateScales)); }
  __device__ ChunkTile pairs(int half) const { return state(half); }
};

/// The terms of dg, by the token at which their decay ends or starts. Each is in parts, by warpgroup or by warp.
struct DecayTerms {
  float ending[2][chunk];
  float leaving[2][chunk];
  float starting[8][chunk];  ///< within the chunk
  float passing[8];          ///< through the whole chunk
};

template <bool Hopper>
class ChunkGradient {
  using M = Mma<Hopper>;
  static constexpr int stages = Hopper ? 6 : 2;

public:
  static constexpr int shared_bytes = 2 * head_tile_bytes + stages * Slice::bytes + sizeof(DecayTerms);

  __device__ ChunkGradient(const Chunks& all, const DeltaGradient<bf16>& gradient, const std::uint32_t* adjoints)
      : all_(all),
        heads_(all.problem.heads),
        gradient_(gradient),
        adjoints_(adjoints),
        group_(heads_.group()),
        task_(all, static_cast<int>(blockIdx.x) / heads_.key_heads,
              static_cast<int>(blockIdx.x) % heads_.key_heads * group_),
        shared_(shared_address(block_memory())),
        half_(sm90::uniform(static_cast<int>(threadIdx.x / threads))) {}

  __device__ __forceinline__ void run() {
    const int query_col = heads_.query_col(task_.head);
    task_.start_queries_and_keys<gradient_threads>(all_, query_col, shared_);
#pragma unroll 1
    for (int number = 0; number < stages - 1; ++number) start_slice(number);
#pragma unroll 1
    for (int index = 0; index < group_; ++index) add_head(index);

    // So far, what normalises a row has counted as a constant. Its gradient takes out the part along that row.
    const Pack<float, 2> along[] = {row_dots(dq_, own_cols(q())), row_dots(dk_, own_cols(k()))};
    __syncthreads();
    keep_rows(terms().ending, along[0]);
    keep_rows(terms().leaving, along[1]);
    __syncthreads();
    const TokenScales& scales = slice(group_ * Slice::in_head - 1).tokens();
    replace(q(), dq_, terms().ending, scales.query, static_cast<float>(heads_.key_dim));
    replace(k(), dk_, terms().leaving, scales.key, 1);
    __syncthreads();
    write(q(), query_col);
    write(k(), heads_.key_col(0) + query_col);
  }

private:
  using ByHalf = float[2][chunk];

  __device__ HeadTile q() const { return {shared_}; }
  __device__ HeadTile k() const { return {shared_ + head_tile_bytes}; }
  __device__ HeadTile own_cols(HeadTile tile) const { return tile.from(0, half_ * head_size / 2); }

  __device__ Slice slice(unsigned number) const {
    return {shared_ + 2 * head_tile_bytes + number % stages * Slice::bytes};
  }

  __device__ DecayTerms& terms() const {
    return *shared_pointer<DecayTerms>(shared_ + shared_bytes - sizeof(DecayTerms));
  }

  /// Slices are numbered through the block's value heads.
  __device__ __forceinline__ void start_slice(int number) const {
    if (const int index = number / Slice::in_head; index < group_) {
      const Slice own = slice(number);
      const int first = number % Slice::in_head * Slice::cols;
      const int col = (task_.head + index) * heads_.value_dim + first;
      const Index item = task_.item + index;
      const auto start = [&](ChunkTile to, const std::uint32_t* from) {
        start_copying<gradient_threads, Slice::part_bytes>(to.address, from + first * chunk / 2);
      };
      task_.start_filling<gradient_threads, Slice::cols>(own.d_values(0), gradient_.d_out, col,
                                                         heads_.value_dim - first);
      task_.start_filling<gradient_threads, Slice::cols>(own.d_values(1), gradient_.d_qkv, heads_.value_col(0) + col,
                                                         heads_.value_dim - first);
      start(own.updates(), all_.updates + item * Chunks::update_words);
      for (int half = 0; half < 2; ++half) {
        start(own.state(half), all_.states + item * Chunks::state_words + half * Chunks::update_words);
        start(own.adjoint(half), adjoints_ + item * Chunks::state_words + half * Chunks::update_words);
      }
      if (first + Slice::cols == head_size)
        start_copying<gradient_threads, Slice::scales_bytes>(own.scales(), &all_.records[item].states);
    }
    commit_copies();
  }

  __device__ __forceinline__ void add_head(int index) {
    Square queried{};
    Square recalled{};
    Square left{};
    Square pairs{};
    float passing = 0;
#pragma unroll 1
    for (int number = index * Slice::in_head; number < (index + 1) * Slice::in_head; ++number) {
      const Slice own = slice(number);
      M::template finish_copies<stages - 2>();
      M::template start<Slice::cols>(queried, by_rows(own.d_values(0)), by_cols(own.state(half_)));
      M::template start<Slice::cols>(recalled, by_rows(own.d_values(1)), by_cols(own.state(half_)));
      M::template start<Slice::cols>(left, by_cols(own.updates()), by_cols(own.adjoint(half_)));
      M::template start<Slice::cols>(pairs, by_rows(own.d_values(half_)), by_cols(own.updates()));
      start_slice(number + stages - 1);
      passing += dot(own.state(half_), own.adjoint(half_));
      M::finish(queried, recalled, left, pairs);
    }

    const Slice last = slice((index + 1) * Slice::in_head - 1);
    const StateScales& scales = last.states();
    terms().passing[threadIdx.x / warp_size] = scales.decay * warp_sum(passing);
    Pack<float, 2> ending = add_scaled(dq_, queried, q(), scales.query, 1);
    ending = plus(ending, add_scaled(dk_, recalled, k(), scales.key, -1));
    keep_rows(terms().leaving, add_scaled(dk_, left, k(), scales.leaving, 1));
    keep_rows(terms().ending, plus(ending, scale_pairs(pairs, last.tokens(), task_.head + index)));
    __syncthreads();
    store_tile(shared_pointer<std::uint32_t>(last.pairs(half_).address), narrow<bf16>(pairs).values);
    M::publish();
    M::template start<chunk>(dq_, by_rows(last.pairs(0)), by_cols(own_cols(k())));
    M::template start<chunk>(dk_, by_cols(last.pairs(0)), by_cols(own_cols(q())));
    M::template start<chunk>(dk_, by_rows(last.pairs(1)), by_cols(own_cols(k())));
    M::template start<chunk>(dk_, by_cols(last.pairs(1)), by_cols(own_cols(k())));
    M::finish(dq_, dk_);
    if (threadIdx.x < warp_size) write_decay_gradient(last.tokens(), task_.head + index);
  }

  /// This thread's part of a slice's S · Λ.
  __device__ __forceinline__ static float dot(ChunkTile state, ChunkTile adjoint) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < Slice::part_bytes; first += 16 * threads) {
      const auto cell = [&](ChunkTile tile) {
        return widen(
            read_aligned<Stored<bf16, 8>>(shared_pointer<bf16>(tile.address + first + threadIdx.x % threads * 16)));
      };
      sum += sum_of_lanes(times(cell(state), cell(adjoint)));
    }
    return sum;
  }

  /// Adds `term`, with each row scaled, to `sums`. Returns that term's row_dots.
  __device__ __forceinline__ Pack<float, 2> add_scaled(Square& sums, const Square& term, HeadTile other,
                                                       const float* scales, float sign) const {
    const Pack<float, 2> own{sign * scales[row_of(0)], sign * scales[row_of(2)]};
#pragma unroll
    for (int i = 0; i < chunk / 2; ++i) sums[i] += own[half_of(i)] * term[i];
    return times(own, row_dots(term, own_cols(other)));
  }

  __device__ __forceinline__ void keep_rows(ByHalf& to, Pack<float, 2> values) const {
    if (lane_id() % 4 != 0) return;
    for (int lower = 0; lower < 2; ++lower) to[half_][row_of(2 * lower)] = values[lower];
  }

  /// Turns dO Uᵀ or dV Uᵀ into X or Y, with what normalises its rows and columns. Keeps the starting terms of dg, and
  /// returns the ending ones.
  __device__ __forceinline__ Pack<float, 2> scale_pairs(Square& values, const TokenScales& scales, int head) const {
    const Square scores = M::template product<head_size>(by_rows(half_ == 0 ? q() : k()), by_rows(k()));
    const auto of_rows = lanes<2>(
        [&](int lower) { return half_ == 0 ? scales.query[row_of(2 * lower)] : -scales.key[row_of(2 * lower)]; });
    Pack<float, chunk / 4> starting{};
    Pack<float, 2> ending{};
    Pack<float, 2> diagonal{};
#pragma unroll
    for (int i = 0; i < chunk / 2; ++i) {
      const int row = row_of(i);
      const int col = col_of(i);
      const float scale =
          of_rows[half_of(i)] * of_col(scales.key, i) * math::exp(scales.sums[row] - of_col(scales.sums, i));
      if (col == row) diagonal[half_of(i)] = values[i];
      values[i] = col + half_ <= row ? values[i] * scale : 0;
      const float term = col < row ? values[i] * scores[i] : 0;
      ending[half_of(i)] += term;
      starting[i / 4 * 2 + i % 2] += term;
    }
    keep_columns(starting);
    for (int lower = 0; lower < 2; ++lower) {
      ending[lower] = quad_reduce(ending[lower], [](float a, float b) { return a + b; });
      if (const int row = row_of(2 * lower); half_ == 1 && row < task_.rows && holds_diagonal())
        gradient_.through_beta(task_.top + row, head, scales.beta[row],
                               scales.beta[row] > 1e-18F ? diagonal[lower] / scales.beta[row] : 0);
    }
    return ending;
  }

  /// Sums a lane's 16 columns over the warp's rows. In each round, a lane hands half of what it holds to another.
  __device__ __forceinline__ void keep_columns(Pack<float, chunk / 4> sums) const {
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      const int count = 8 >> round;
      const bool upper = (lane_id() & 2 * count) != 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= count) continue;
        sums[i] = (upper ? sums[count + i] : sums[i]) +
                  __shfl_xor_sync(whole_warp, upper ? sums[i] : sums[count + i], 2 * count);
      }
    }
    write_aligned(&terms().starting[threadIdx.x / warp_size][2 * lane_id()], Pack<float, 2>{sums[0], sums[1]});
  }

  /// For warp 0.
  __device__ __forceinline__ void write_decay_gradient(const TokenScales& scales, int head) const {
    const DecayTerms& own = terms();
    const auto of_warps = [](const float* first, int stride) {
      return sum_of_lanes(lanes<8>([&](int warp) { return first[warp * stride]; }));
    };
    Pack<float, 2> from_last;
    Pack<float, 2> earlier;
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_id() + i;
      const int mirrored = chunk - 1 - token;
      from_last[i] = own.ending[0][mirrored] + own.ending[1][mirrored] - of_warps(&own.starting[0][mirrored], chunk);
      earlier[i] = token > 0 ? own.leaving[0][token - 1] + own.leaving[1][token - 1] : of_warps(own.passing, 1);
    }
    from_last = running_sums(from_last);
    earlier = running_sums(earlier);
    for (int i = 0; i < 2; ++i) {
      const float later = __shfl_xor_sync(whole_warp, from_last[1 - i], warp_size - 1);
      if (const int token = 2 * lane_id() + i; token < task_.rows)
        gradient_.through_decay(task_.top + token, head, scales.log_decay[token], scales.slope[token],
                                later + earlier[i]);
    }
  }

  /// Puts the rows' gradient in their place. A row's scale squared, times `weight`, is 1 / (‖row‖² + eps).
  __device__ __forceinline__ void replace(HeadTile rows, const Square& sums, const ByHalf& along, const float* scales,
                                          float weight) const {
    const auto shares = lanes<2>([&](int lower) {
      const int row = row_of(2 * lower);
      return -(along[0][row] + along[1][row]) * weight * scales[row] * scales[row];
    });
#pragma unroll
    for (int i = 0; i < chunk / 2; i += 2) {
      Stored<bf16, 2>& pair = pair_in(own_cols(rows), i);
      pair = narrow<bf16>(plus(Pack<float, 2>{sums[i], sums[i + 1]}, scaled(widen(pair), shares[half_of(i)])));
    }
  }

  __device__ __forceinline__ void write(HeadTile rows, int first) const {
    task_.each_run<gradient_threads, head_size>(rows, gradient_.d_qkv, first, heads_.key_dim,
                                                [](std::uint32_t from, bf16* to, bool inside) {
                                                  if (inside)
                                                    *reinterpret_cast<uint4*>(to) = *shared_pointer<uint4>(from);
                                                });
  }

  const Chunks& all_;
  const DeltaHeads& heads_;
  const DeltaGradient<bf16>& gradient_;
  const std::uint32_t* adjoints_;
  int group_;
  Task task_;  ///< of the first value head
  std::uint32_t shared_;
  int half_;
  Square dq_{}, dk_{};
};

template <bool Hopper>
__global__ void __launch_bounds__(gradient_threads, 1)
    gradients_kernel([[maybe_unused]] const __grid_constant__ Chunks all,
                     [[maybe_unused]] const __grid_constant__ DeltaGradient<bf16> gradient,
                     [[maybe_unused]] const std::uint32_t* adjoints) {
  if constexpr (Mma<Hopper>::can_run) {
    ChunkGradient<Hopper>(all, gradient, adjoints).run();
  } else {
    __trap();
  }
}

}  // namespace laminate::detail::gpu::delta
