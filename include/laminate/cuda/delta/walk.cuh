#pragma once
/// The two kernels that go through a sequence chunk by chunk: forwards with the state S, and backwards with its
/// gradient Λ. A block takes 64 of a head's value columns, which never mix with the others. Everything is transposed,
/// so that those columns are the rows of each result, and each result goes on to the next GEMM in registers. The next
/// chunk is copied meanwhile. Backwards:
///
///   dU = Aᵀ dO + diag(exp(G_last − G)) K Λ     dV = Tᵀ dU     Λ = exp(G_last) Λ + Qᵀ diag(exp G) dO − Kᵀ diag(exp G)
///   dV

#include <laminate/cuda/delta/chunk.cuh>

namespace laminate::detail::gpu::delta {

inline constexpr int stage_bytes = 2 * head_tile_bytes + sizeof(Prepared);

/// A chunk in shared memory.
struct Stage {
  std::uint32_t address;

  __device__ HeadTile q() const { return {address}; }
  __device__ HeadTile k() const { return {address + head_tile_bytes}; }
  __device__ ChunkTile t_transposed() const { return {address + 2 * head_tile_bytes}; }
  __device__ ChunkTile a() const { return {address + 2 * head_tile_bytes + chunk_tile_bytes}; }
  __device__ const Prepared& prepared() const { return *shared_pointer<Prepared>(t_transposed().address); }
};

using Pairs = Stored<bf16, chunk / 2>;

template <bool Hopper>
class Walker {
public:
  __device__ explicit Walker(const Chunks& all)
      : all_(all),
        heads_(all.problem.heads),
        first_col_(static_cast<int>(blockIdx.x % 2) * 64),
        head_(static_cast<int>(blockIdx.x / 2) % heads_.value_heads),
        sequence_(static_cast<int>(blockIdx.x / 2) / heads_.value_heads) {}

  /// Calls `step(task, stage, pairs)` on each chunk, with the transpose of this block's columns of `values`, in which
  /// its head starts at `first`.
  template <std::invocable<const Task&, Stage, const Pairs&> Step>
  __device__ void run(bool backwards, View<const bf16> values, int first, const Step& step) const {
    const auto task = [&](int turn) {
      return Task(all_, sequence_ * all_.in_sequence + (backwards ? all_.in_sequence - 1 - turn : turn), head_);
    };
    const auto stage = [](int turn) { return Stage{shared_address(block_memory()) + turn % 2 * stage_bytes}; };
    Pairs next{};
#pragma unroll 1
    for (int turn = -1; turn < all_.in_sequence; ++turn) {
      Mma<Hopper>::finish_copies();
      Pairs own;
#pragma unroll
      for (int i = 0; i < chunk / 4; ++i) own[i] = movmatrix(next[i]);
      if (turn + 1 < all_.in_sequence) {
        const Task coming = task(turn + 1);
        each_pair(coming, [&](int i, Index row, int col, bool inside) {
          next[i] = inside ? read_aligned<std::uint32_t>(&values(row, first + col)) : 0;
        });
        coming.start_queries_and_keys(all_, stage(turn + 1).address);
        start_copying<sizeof(Prepared)>(stage(turn + 1).t_transposed().address, &all_.records[coming.item]);
      }
      if (turn >= 0) step(task(turn), stage(turn), own);
    }
  }

  /// The reverse of that transpose.
  __device__ void write(const Task& task, View<bf16> to, int first, const Pairs& pairs) const {
    each_pair(task, [&](int i, Index row, int col, bool inside) {
      const std::uint32_t pair = movmatrix(pairs[i]);
      if (inside) *reinterpret_cast<std::uint32_t*>(&to(row, first + col)) = pair;
    });
  }

  /// Writes this block's rows of a ChunkTile of 128.
  __device__ void keep(std::uint32_t* tile, const std::uint32_t* pairs) const {
    store_tile(tile + first_col_ * chunk / 2, pairs);
  }

  __device__ void keep_state(std::uint32_t* states, const Task& task, const Stored<bf16, head_size / 2>& pairs) const {
    for (int half = 0; half < 2; ++half)
      keep(states + task.item * Chunks::state_words + half * Chunks::update_words, &pairs[half * chunk / 4]);
  }

  /// Calls `visit(i, element)` on the lane's elements of a carried state.
  template <class Carried, std::invocable<int, Carried&> Visit>
    requires std::same_as<const Carried, const float>
  __device__ void each_carried(View<Carried> states, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < head_size / 2; ++i) {
      if (const int col = first_col_ + row_of(i); col < heads_.value_dim && col_of(i) < heads_.key_dim)
        visit(i, states(sequence_, heads_.state_col(head_, col_of(i)) + col));
    }
  }

  __device__ int value_col() const { return heads_.value_col(head_); }
  __device__ int out_col() const { return head_ * heads_.value_dim; }

private:
  template <std::invocable<int, Index, int, bool> Visit>
  __device__ void each_pair(const Task& task, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < chunk / 4; ++i) {
      const int token = i / 2 * 8 + lane_id() / 4;
      const int col = first_col_ + static_cast<int>(threadIdx.x / warp_size) * 16 + i % 2 * 8 + fragment_col();
      visit(i, task.top + token, col, token < task.rows && col < heads_.value_dim);
    }
  }

  const Chunks& all_;
  const DeltaHeads& heads_;
  int first_col_, head_, sequence_;
};

/// Each column times its token's scale.
__device__ inline Square by_token(Square values, const float* scales, float sign = 1) {
#pragma unroll
  for (int i = 0; i < chunk / 2; ++i) values[i] *= sign * read_aligned<Pack<float, 2>>(scales + col_of(i & ~1))[i % 2];
  return values;
}

/// It keeps the updates and states unless those are null.
template <bool Hopper>
__global__ void __launch_bounds__(threads, 2)
    forward_kernel([[maybe_unused]] const __grid_constant__ Chunks all, [[maybe_unused]] View<bf16> out,
                   [[maybe_unused]] View<float> final) {
  using M = Mma<Hopper>;
  if constexpr (M::can_run) {
    const Walker<Hopper> walker(all);
    Oblong state{};
    if (all.problem.initial)
      walker.each_carried(all.problem.initial, [&](int i, const float& value) { state[i] = value; });
    walker.run(false, all.problem.qkv, walker.value_col(), [&](const Task& task, Stage stage, const Pairs& v) {
      const Prepared& own = stage.prepared();
      const auto entering = narrow<bf16>(state);
      if (all.states != nullptr) walker.keep_state(all.states, task, entering);
      const Square errors =
          plus(widen(v), by_token(M::template product<head_size>(entering, by_rows(stage.k())), own.key, -1));
      Square o = by_token(M::template product<head_size>(entering, by_rows(stage.q())), own.query);
      const Square u = M::template product<chunk>(narrow<bf16>(errors), by_cols(stage.t_transposed()));
      const Pairs updates = narrow<bf16>(u);
      if (all.updates != nullptr) walker.keep(all.updates + task.item * Chunks::update_words, updates.values);
      state = scaled(state, own.decay);
      M::template add<chunk>(state, narrow<bf16>(by_token(u, own.leaving)), by_cols(stage.k()));
      M::template add<chunk>(o, updates, by_rows(stage.a()));
      walker.write(task, out, walker.out_col(), narrow<bf16>(o));
    });
    if (final) walker.each_carried(final, [&](int i, float& value) { value = state[i]; });
  } else {
    __trap();
  }
}

/// Writes dV, and to `adjoints` the Λ of each chunk's end, laid out as the states are.
template <bool Hopper>
__global__ void __launch_bounds__(threads, 2)
    backward_kernel([[maybe_unused]] const __grid_constant__ Chunks all, [[maybe_unused]] DeltaGradient<bf16> gradient,
                    [[maybe_unused]] std::uint32_t* adjoints) {
  using M = Mma<Hopper>;
  if constexpr (M::can_run) {
    const Walker<Hopper> walker(all);
    Oblong adjoint{};
    walker.run(true, gradient.d_out, walker.out_col(), [&](const Task& task, Stage stage, const Pairs& d_out) {
      const Prepared& own = stage.prepared();
      const auto leaving = narrow<bf16>(adjoint);
      walker.keep_state(adjoints, task, leaving);
      Square du = by_token(M::template product<head_size>(leaving, by_rows(stage.k())), own.leaving);
      M::template add<chunk>(du, d_out, by_cols(stage.a()));
      const Square dv = M::template product<chunk>(narrow<bf16>(du), by_rows(stage.t_transposed()));
      walker.write(task, gradient.d_qkv, walker.value_col(), narrow<bf16>(dv));
      adjoint = scaled(adjoint, own.decay);
      M::template add<chunk>(adjoint, narrow<bf16>(by_token(widen(d_out), own.query)), by_cols(stage.q()));
      M::template add<chunk>(adjoint, narrow<bf16>(by_token(dv, own.key, -1)), by_cols(stage.k()));
    });
  } else {
    __trap();
  }
}

}  // namespace laminate::detail::gpu::delta
