#pragma once
/// The two kernels that go through a sequence chunk by chunk: forwards with the state S, and backwards with its
/// gradient Λ. A block takes 64 of a head's value columns, which never mix with the others. Everything is transposed,
/// so that those columns are the rows of each result, and each result goes on to the next GEMM in registers. A block
/// may be alone on its multiprocessor, so it starts the next chunk's copies, and stores, while its GEMMs run.
/// Backwards:
///
///   dU = Aᵀ dO + diag(exp(G_last − G)) K Λ
///   dV = Tᵀ dU
///   Λ = exp(G_last) Λ + Qᵀ diag(exp G) dO − Kᵀ diag(exp G) dV

#include <laminate/cuda/delta/chunk.cuh>

namespace laminate::detail::gpu::delta {

inline constexpr int walked_record_bytes = offsetof(Record, tokens);
inline constexpr int stage_bytes = round_up(2 * head_tile_bytes + walked_record_bytes, 1024);

/// A chunk in shared memory.
struct Stage {
  std::uint32_t address;

  __device__ HeadTile q() const { return {address}; }
  __device__ HeadTile k() const { return {address + head_tile_bytes}; }
  __device__ ChunkTile t_transposed() const { return {address + 2 * head_tile_bytes}; }
  __device__ ChunkTile a() const { return {address + 2 * head_tile_bytes + chunk_tile_bytes}; }
  __device__ const StateScales& scales() const { return shared_pointer<Record>(t_transposed().address)->states; }
};

using Pairs = Stored<bf16, chunk / 2>;

/// A warp's 16 value columns are its rows in another order, in which a lane moves four adjacent ones at once.
template <bool Hopper>
class Walker {
public:
  /// Its head starts at column `first` of `values`, which are V or dO.
  __device__ Walker(const Chunks& all, bool backwards, View<const bf16> values, int first)
      : all_(all),
        heads_(all.problem.heads),
        values_(values),
        backwards_(backwards),
        head_(static_cast<int>(blockIdx.x / 2) % heads_.value_heads),
        sequence_(static_cast<int>(blockIdx.x / 2) / heads_.value_heads),
        query_col_(heads_.query_col(head_)),
        warp_col_(static_cast<int>(blockIdx.x % 2) * 64 + warp_in_group() * 16),
        first_(first + head_ * heads_.value_dim) {}

  /// Calls `step(task, stage, pairs, load_next)` on each chunk, with the transpose of this block's columns of `values`.
  /// The step calls `load_next()` once.
  template <Movable Step>
  __device__ void run(const Step& step) const {
    Pairs next;
    load(0, next);
#pragma unroll 1
    for (int turn = 0; turn < all_.in_sequence; ++turn) {
      Mma<Hopper>::finish_copies();
      const Pairs own = lanes<chunk / 4>([&](int i) { return movmatrix(next[i]); });
      step(task(turn), stage(turn), own, [&] {
        if (turn + 1 < all_.in_sequence) load(turn + 1, next);
      });
    }
  }

  /// The reverse of that transpose. The first head starts at column `first`.
  __device__ void write(const Task& task, View<bf16> to, int first, const Pairs& pairs) const {
    each_four(task, to, first + head_ * heads_.value_dim, [&](int i, bf16* at, bool inside) {
      const uint2 four{movmatrix(pairs[i]), movmatrix(pairs[i + 1])};
      if (inside) __stwb(reinterpret_cast<uint2*>(at), four);
    });
  }

  /// Writes this block's rows of a ChunkTile of 128.
  __device__ void keep(std::uint32_t* tile, const std::uint32_t* pairs) const {
    std::uint32_t* own = tile + ChunkTile{0}.at(value_col(0), fragment_col()) / 4;
#pragma unroll
    for (int pair = 0; pair < chunk / 4; ++pair) own[ChunkTile{0}.at(pair % 2 * 2, pair / 2 * 8) / 4] = pairs[pair];
  }

  __device__ void keep_state(std::uint32_t* states, const Task& task, const Stored<bf16, head_size / 2>& pairs) const {
    for (int half = 0; half < 2; ++half)
      keep(states + task.item * Chunks::state_words + half * Chunks::update_words, &pairs[half * chunk / 4]);
  }

  /// Calls `visit(i, element)` on the lane's elements of a carried state.
  template <class Carried, Callable<int, Carried&> Visit>
    requires std::same_as<const Carried, const float>
  __device__ void each_carried(View<Carried> states, const Visit& visit) const {
    Carried* first = &states(sequence_, heads_.state_col(head_, fragment_col()) + value_col(0));
    const int rows = value_col(0) < heads_.value_dim ? heads_.key_dim : 0;
#pragma unroll
    for (int i = 0; i < head_size / 2; ++i) {
      if (i / 4 * 8 < rows) visit(i, first[fragment_col_offset(i) * heads_.value_dim + 2 * half_of(i)]);
    }
  }

private:
  __device__ Task task(int turn) const {
    return {all_, sequence_, backwards_ ? all_.in_sequence - 1 - turn : turn, head_};
  }

  __device__ static Stage stage(int turn) { return {shared_address(block_memory()) + turn % 2 * stage_bytes}; }

  /// The head's column that a lane's upper (`half` 0) or lower values belong to.
  __device__ int value_col(int half) const { return warp_col_ + lane_id() / 8 * 4 + 2 * half + lane_id() / 4 % 2; }

  /// Calls `visit(i, at, inside)` on each four columns that are a lane's pairs `i` and `i` + 1, before the transpose.
  template <Bf16 Element, Callable<int, Element*, bool> Visit>
  __device__ void each_four(const Task& task, View<Element> matrix, int first, const Visit& visit) const {
    const int col = warp_col_ + lane_id() % 4 * 4;
    const int below = col < heads_.value_dim ? task.rows - lane_id() / 4 : 0;
    Element* at = &matrix(task.top + lane_id() / 4, first + col);
#pragma unroll
    for (int i = 0; i < chunk / 4; i += 2, at += 8 * matrix.stride) visit(i, at, 4 * i < below);
  }

  __device__ void load(int turn, Pairs& pairs) const {
    const Task own = task(turn);
    own.start_queries_and_keys<threads>(all_, query_col_, stage(turn).address);
    start_copying<threads, walked_record_bytes>(stage(turn).t_transposed().address, &all_.records[own.item]);
    commit_copies();
    each_four(own, values_, first_, [&](int i, const bf16* at, bool inside) {
      const auto four = inside ? read_aligned<Pack<std::uint32_t, 2>>(at) : Pack<std::uint32_t, 2>{};
      pairs[i] = four[0];
      pairs[i + 1] = four[1];
    });
  }

  const Chunks& all_;
  const DeltaHeads& heads_;
  View<const bf16> values_;
  bool backwards_;
  int head_, sequence_, query_col_, warp_col_, first_;
};

/// Each column times its token's scale.
__device__ inline Square by_token(Square values, const float* scales, float sign = 1) {
#pragma unroll
  for (int i = 0; i < chunk / 2; ++i) values[i] *= sign * of_col(scales, i);
  return values;
}

/// It keeps the updates and states unless those are null.
template <bool Hopper>
__global__ void __launch_bounds__(threads, 2)
    forward_kernel([[maybe_unused]] const __grid_constant__ Chunks all, [[maybe_unused]] View<bf16> out,
                   [[maybe_unused]] View<float> final) {
  using M = Mma<Hopper>;
  if constexpr (M::can_run) {
    const Walker<Hopper> walker(all, false, all.problem.qkv, all.problem.heads.value_col(0));
    Oblong state{};
    if (all.problem.initial)
      walker.each_carried(all.problem.initial, [&](int i, const float& value) { state[i] = value; });
    walker.run([&](const Task& task, Stage stage, const Pairs& v, const auto& load_next) {
      const StateScales& scales = stage.scales();
      const auto entering = narrow<bf16>(state);
      Square recalled;
      Square o;
      M::template start_product<head_size>(recalled, entering, by_rows(stage.k()));
      M::template start_product<head_size>(o, entering, by_rows(stage.q()));
      load_next();
      if (all.states != nullptr) walker.keep_state(all.states, task, entering);
      M::finish(recalled, o);

      Square u;
      M::template start_product<chunk>(u, narrow<bf16>(plus(widen(v), by_token(recalled, scales.key, -1))),
                                       by_cols(stage.t_transposed()));
      o = by_token(o, scales.query);
      state = scaled(state, scales.decay);
      M::finish(u);

      const Pairs updates = narrow<bf16>(u);
      const Pairs leaving = narrow<bf16>(by_token(u, scales.leaving));
      M::template start<chunk>(o, updates, by_rows(stage.a()));
      M::template start<chunk>(state, leaving, by_cols(stage.k()));
      if (all.updates != nullptr) walker.keep(all.updates + task.item * Chunks::update_words, updates.values);
      M::template finish<1>(o);
      walker.write(task, out, 0, narrow<bf16>(o));
      M::finish(state);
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
    const Walker<Hopper> walker(all, true, gradient.d_out, 0);
    Oblong adjoint{};
    walker.run([&](const Task& task, Stage stage, const Pairs& d_out, const auto& load_next) {
      const StateScales& scales = stage.scales();
      const auto leaving = narrow<bf16>(adjoint);
      Square later;
      Square du;
      M::template start_product<head_size>(later, leaving, by_rows(stage.k()));
      M::template start_product<chunk>(du, d_out, by_cols(stage.a()));
      load_next();
      walker.keep_state(adjoints, task, leaving);
      M::finish(later, du);
      adjoint = scaled(adjoint, scales.decay);

      Square dv;
      const Pairs queried = narrow<bf16>(by_token(widen(d_out), scales.query));
      M::template start_product<chunk>(dv, narrow<bf16>(plus(du, by_token(later, scales.leaving))),
                                       by_rows(stage.t_transposed()));
      M::template start<chunk>(adjoint, queried, by_cols(stage.q()));
      M::template finish<1>(dv);
      M::template start<chunk>(adjoint, narrow<bf16>(by_token(dv, scales.key, -1)), by_cols(stage.k()));
      walker.write(task, gradient.d_qkv, all.problem.heads.value_col(0), narrow<bf16>(dv));
      M::finish(adjoint);
    });
  } else {
    __trap();
  }
}

}  // namespace laminate::detail::gpu::delta
