#pragma once
/// The gated delta rule in chunks of 64 tokens, as GEMMs. With a chunk's tokens as the rows of Q, K and V, its entering
/// state S, the running sum G of g, and Γᵢⱼ = exp(Gᵢ − Gⱼ) for i ≥ j and otherwise 0:
///
///   T = (I + strictly lower part of diag(β) K Kᵀ ⊙ Γ)⁻¹ diag(β)     A = Q Kᵀ ⊙ Γ         prepare.cuh, all chunks at
///   once U = T (V − diag(exp G) K S)                                     O = diag(exp G) Q S + A U       walk.cuh, in
///   turn S′ = exp(G_last) S + (diag(exp(G_last − G)) K)ᵀ U
///
/// Q and K stay as they are in memory: what normalises them goes into the scales of the rows and columns. A block is
/// one warpgroup, which multiplies by wgmma on Hopper and by mma.sync elsewhere. Heads are filled up to 128 with zeros.

#include <laminate/core/math.hpp>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/gemm/core_tile.cuh>
#include <laminate/ops/delta_rule.hpp>

namespace laminate::detail::gpu::delta {

inline constexpr int chunk = 64;
inline constexpr int head_size = 128;
inline constexpr int threads = 128;

/// No g is lower. That leaves less of the state than fp32 can show, and so serves for a reset too.
inline constexpr float least_log_decay = -30;

using HeadTile = CoreTile<bf16, head_size>;
using ChunkTile = CoreTile<bf16, chunk>;
inline constexpr int head_tile_bytes = chunk * head_size * sizeof(bf16);
inline constexpr int chunk_tile_bytes = chunk * chunk * sizeof(bf16);

/// A warp's 16 rows of 64 columns, and of 128.
using Square = Pack<float, chunk / 2>;
using Oblong = Pack<float, head_size / 2>;

/// What a walk needs of a chunk, beside Q, K and V. The matrices are ChunkTiles.
struct alignas(16) Prepared {
  std::uint32_t t_transposed[chunk * chunk / 2];
  std::uint32_t a[chunk * chunk / 2];
  float query[chunk], key[chunk];  ///< exp G, times what normalises each
  float leaving[chunk];            ///< exp(G_last − G), times what normalises the key
  float decay;                     ///< exp(G_last)
};

struct TokenScales {
  float sums[chunk];               ///< G
  float query[chunk], key[chunk];  ///< what normalises each
};

struct Record {
  Prepared prepared;
  TokenScales tokens;
};

/// The kernels' arguments. Each of the arrays has an item for each chunk of each value head.
struct Chunks {
  DeltaProblem<bf16> problem;
  int in_sequence;
  Record* records;
  std::uint32_t* updates;  ///< Uᵀ, as a ChunkTile of 128 rows
  std::uint32_t* states;   ///< Sᵀ, as two of those side by side

  static constexpr int update_words = head_tile_bytes / 4;
  static constexpr int state_words = 2 * update_words;
};

/// One value head of one chunk. Chunks are numbered through all sequences.
struct Task {
  Index item, top;
  int head, rows;

  __device__ Task(const Chunks& all, int number, int own_head)
      : item(Index{number} * all.problem.heads.value_heads + own_head),
        top(number / all.in_sequence * all.problem.length + number % all.in_sequence * chunk),
        head(own_head),
        rows(min(chunk, static_cast<int>(all.problem.length) - number % all.in_sequence * chunk)) {}

  /// Starts to copy the chunk's part of `cols` columns.
  __device__ void start_filling(HeadTile tile, View<const bf16> from, int first, int cols) const {
    tile.start_filling<chunk>(&from(top, first), rows, cols, static_cast<int>(from.stride),
                              static_cast<int>(threadIdx.x), threads);
  }

  __device__ void start_queries_and_keys(const Chunks& all, std::uint32_t to) const {
    const DeltaHeads& heads = all.problem.heads;
    start_filling({to}, all.problem.qkv, heads.query_col(head), heads.key_dim);
    start_filling({to + head_tile_bytes}, all.problem.qkv, heads.key_col(head), heads.key_dim);
  }
};

template <int Bytes>
__device__ void start_copying(std::uint32_t to, const void* from) {
#pragma unroll
  for (int first = 0; first < Bytes; first += 16 * threads) {
    const int offset = first + 16 * static_cast<int>(threadIdx.x);
    if (offset < Bytes) copy_async(to + offset, static_cast<const std::byte*>(from) + offset);
  }
}

/// The row and the column, in the block's result, of a lane's value number `i`.
__device__ inline int row_of(int i) {
  return static_cast<int>(threadIdx.x / warp_size) * 16 + fragment_row(half_of(i));
}
__device__ inline int col_of(int i) { return fragment_col() + fragment_col_offset(i); }

/// Where in a tile of `Cols` columns a lane's pair number `pair` lies, in words.
template <int Cols>
__device__ int word_of(int pair) {
  return (static_cast<int>(threadIdx.x / warp_size) * 2 + pair % 2) * (4 * Cols) + pair / 2 * 32 + lane_id();
}

/// Writes the block's result as 64 rows of a ChunkTile.
__device__ inline void store_tile(std::uint32_t* to, const std::uint32_t* pairs) {
#pragma unroll
  for (int pair = 0; pair < chunk / 4; ++pair) to[word_of<chunk>(pair)] = pairs[pair];
}

/// A lane's values number 2 × `pair` and the next of a tile.
__device__ inline Pack<float, 2> load_pair(HeadTile tile, int pair) {
  return widen(shared_pointer<Stored<bf16, 2>>(tile.address)[word_of<head_size>(pair)]);
}

/// For each of a lane's two rows, the sum of `values` times the tile's, from column `first` on.
template <int Count>
__device__ Pack<float, 2> row_dots(const Pack<float, Count>& values, HeadTile tile, int first = 0) {
  Pack<float, 2> sums{};
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const auto other = load_pair(tile, first / 4 + i / 2);
    sums[half_of(i)] += values[i] * other[0] + values[i + 1] * other[1];
  }
  for (int half = 0; half < 2; ++half) sums[half] = quad_reduce(sums[half], [](float a, float b) { return a + b; });
  return sums;
}

/// The inclusive running sums of a warp's 64 values, two to a lane.
__device__ inline Pack<float, 2> running_sums(Pack<float, 2> values) {
  float sum = values[0] + values[1];
#pragma unroll
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const float other = __shfl_up_sync(whole_warp, sum, distance);
    if (lane_id() >= distance) sum += other;
  }
  const float before = __shfl_up_sync(whole_warp, sum, 1);
  return {lane_id() > 0 ? before + values[0] : values[0], sum};
}

/// What differs between the two paths.
template <bool Hopper>
struct Mma {
  static constexpr bool can_run = !Hopper || sm90::built_for_hopper;

  /// Waits for the block, and makes what it has written to shared memory visible to the tensor cores.
  __device__ static void publish() {
    if constexpr (Hopper) sm90::fence_async_shared();
    __syncthreads();
  }

  __device__ static void finish_copies() {
    commit_copies();
    wait_for_copies<0>();
    publish();
  }

  /// acc += A Bᵀ, for an A of 64 rows in shared memory or in registers.
  template <int K, int Count, std::copyable A, sm90::SharedOperand B>
  __device__ static void add(Pack<float, Count>& acc, const A& a, B b) {
    if constexpr (Hopper) {
      warpgroup_gemm<K>(acc, a, b);
    } else if constexpr (sm90::SharedOperand<A>) {
      warp_gemm(reinterpret_cast<Pack<float, Count>(&)[1]>(acc),
                a.from(static_cast<int>(threadIdx.x / warp_size) * 16, 0), b, K, lane_id(), false);
    } else {
      warp_gemm_from_registers(acc, a, b, lane_id());
    }
  }

  template <int K, std::copyable A, sm90::SharedOperand B>
  __device__ static Square product(const A& a, B b) {
    Square acc{};
    add<K>(acc, a, b);
    return acc;
  }
};

template <int Cols>
__device__ auto by_rows(CoreTile<bf16, Cols> tile) {
  return as_operand<Major::k>(tile);
}

template <int Cols>
__device__ auto by_cols(CoreTile<bf16, Cols> tile) {
  return as_operand<Major::mn>(tile);
}

}  // namespace laminate::detail::gpu::delta
