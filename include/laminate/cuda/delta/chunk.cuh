#pragma once
/// The gated delta rule in chunks of 64 tokens, as GEMMs. With a chunk's tokens as the rows of Q, K and V, its entering
/// state S, the running sum G of g, and Γᵢⱼ = exp(Gᵢ − Gⱼ) for i ≥ j and otherwise 0:
///
///   prepare.cuh, for all chunks at once
///     T = (I + strictly lower part of diag(β) K Kᵀ ⊙ Γ)⁻¹ diag(β)
///     A = Q Kᵀ ⊙ Γ
///   walk.cuh, for one chunk after another
///     U = T (V − diag(exp G) K S)
///     O = diag(exp G) Q S + A U
///     S′ = exp(G_last) S + (diag(exp(G_last − G)) K)ᵀ U
///
/// Q and K stay as they are in memory: what normalises them goes into the scales of the rows and columns. A warpgroup
/// multiplies by wgmma on Hopper and by mma.sync elsewhere. Heads are filled up to 128 with zeros.

#include <laminate/core/math.hpp>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/gemm/core_tile.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/ops/delta_rule.hpp>

namespace laminate::detail::gpu::delta {

inline constexpr int chunk = 64;
inline constexpr int head_size = 128;
inline constexpr int threads = sm90::warpgroup_size;

/// No g is lower. That leaves less of the state than fp32 can show, and so serves for a reset too.
inline constexpr float least_log_decay = -30;

using HeadTile = SwizzledTile;
using ChunkTile = CoreTile<bf16, chunk>;
inline constexpr int head_tile_bytes = chunk * head_size * sizeof(bf16);
inline constexpr int chunk_tile_bytes = chunk * chunk * sizeof(bf16);

/// A warp's 16 rows of 64 columns, and of 128.
using Square = Pack<float, chunk / 2>;
using Oblong = Pack<float, head_size / 2>;

/// How each token meets the states before and after its chunk.
struct alignas(16) StateScales {
  float query[chunk], key[chunk];  ///< exp G, times what normalises each
  float leaving[chunk];            ///< exp(G_last − G), times what normalises the key
  float decay;                     ///< exp(G_last)
};

/// How the tokens of a chunk meet each other.
struct TokenScales {
  float sums[chunk];                                  ///< G
  float query[chunk], key[chunk];                     ///< what normalises each
  float beta[chunk], log_decay[chunk], slope[chunk];  ///< as in a DeltaGate
};

/// All of a chunk that needs no state. The matrices are ChunkTiles. A walk takes all but `tokens`.
struct alignas(128) Record {
  std::uint32_t t_transposed[chunk * chunk / 2];
  std::uint32_t a[chunk * chunk / 2];
  StateScales states;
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

template <class Element>
concept Bf16 = std::same_as<const Element, const bf16>;

/// One value head of one chunk.
struct Task {
  Index item, top;
  int head, rows;

  __device__ Task(const Chunks& all, int sequence, int number, int own_head)
      : item((Index{sequence} * all.in_sequence + number) * all.problem.heads.value_heads + own_head),
        top(sequence * all.problem.length + Index{number} * chunk),
        head(own_head),
        rows(min(chunk, static_cast<int>(all.problem.length) - number * chunk)) {}

  /// For chunks that are numbered through all sequences.
  __device__ Task(const Chunks& all, int number, int own_head)
      : Task(all, number / all.in_sequence, number % all.in_sequence, own_head) {}

  /// Shares out the chunk's part of `cols` columns from `first` on, of at most `Cols`, among a block's threads. Calls
  /// `visit(address in the tile, pointer, inside)` on this one's runs of 16 bytes.
  template <int Threads, int Cols, OperandTile Tile, Bf16 Element, Callable<std::uint32_t, Element*, bool> Visit>
  __device__ void each_run(Tile tile, View<Element> matrix, int first, int cols, const Visit& visit) const {
    constexpr int across = Cols / 8;
    constexpr int down = Threads / across;
    const auto row = static_cast<int>(threadIdx.x / across);
    const auto col = static_cast<int>(threadIdx.x % across * 8);
    const int below = col < cols ? rows - row : 0;
    Element* own = &matrix(top + row, first + col);
#pragma unroll
    for (int i = 0; i < chunk; i += down, own += down * matrix.stride)
      visit(tile.at(row, col) + Tile{0}.from(i, 0).address, own, i < below);
  }

  template <int Threads, int Cols = head_size, OperandTile Tile>
  __device__ void start_filling(Tile tile, View<const bf16> from, int first, int cols) const {
    each_run<Threads, Cols>(tile, from, first, cols,
                            [](std::uint32_t to, const bf16* own, bool inside) { copy_async(to, own, inside); });
  }

  /// Q goes to `to`, and K after it.
  template <int Threads>
  __device__ void start_queries_and_keys(const Chunks& all, int query_col, std::uint32_t to) const {
    const DeltaHeads& heads = all.problem.heads;
    start_filling<Threads>(HeadTile{to}, all.problem.qkv, query_col, heads.key_dim);
    start_filling<Threads>(HeadTile{to + head_tile_bytes}, all.problem.qkv, heads.key_col(0) + query_col,
                           heads.key_dim);
  }
};

template <int Threads, int Bytes>
__device__ void start_copying(std::uint32_t to, const void* from) {
  const unsigned own = 16 * threadIdx.x;
#pragma unroll
  for (int first = 0; first < Bytes; first += 16 * Threads) {
    if (first + 16 * Threads <= Bytes || first + own < Bytes)
      copy_async(to + own + first, static_cast<const std::byte*>(from) + own + first);
  }
}

__device__ inline int warp_in_group() { return static_cast<int>(threadIdx.x % threads / warp_size); }

/// The row and the column, in a warpgroup's result, of a lane's value number `i`.
__device__ inline int row_of(int i) { return warp_in_group() * 16 + fragment_row(half_of(i)); }
__device__ inline int col_of(int i) { return fragment_col() + fragment_col_offset(i); }

/// Whether a lane's two rows meet the diagonal in its columns.
__device__ inline bool holds_diagonal() { return lane_id() / 8 == lane_id() % 4; }

/// Of an array with a float for each column, the one for a lane's value number `i`.
__device__ inline float of_col(const float* all, int i) {
  return read_aligned<Pack<float, 2>>(all + col_of(i & ~1))[i % 2];
}

/// Writes a warpgroup's result as a ChunkTile.
__device__ inline void store_tile(std::uint32_t* to, const std::uint32_t* pairs) {
#pragma unroll
  for (int pair = 0; pair < chunk / 4; ++pair)
    to[ChunkTile{0}.from(warp_in_group() * 16, 0).from(pair % 2 * 8, pair / 2 * 8).address / 4 + lane_id()] =
        pairs[pair];
}

/// A lane's values number `i` and the next of a tile.
__device__ inline Stored<bf16, 2>& pair_in(HeadTile tile, int i) {
  const std::uint32_t first = tile.at(row_of(0), fragment_col());
  return *shared_pointer<Stored<bf16, 2>>((first ^ i / 4 * 16) + half_of(i) * 8 * box_row_bytes);
}

/// For each of a lane's two rows, the sum of `values` times the tile's.
__device__ inline Pack<float, 2> row_dots(const Square& values, HeadTile tile) {
  Pack<float, 2> sums{};
#pragma unroll
  for (int i = 0; i < chunk / 2; i += 2) {
    const auto other = widen(pair_in(tile, i));
    sums[half_of(i)] += values[i] * other[0] + values[i + 1] * other[1];
  }
  for (int half = 0; half < 2; ++half) sums[half] = quad_reduce(sums[half], [](float a, float b) { return a + b; });
  return sums;
}

/// The inclusive running sums of a warp's 64 values, two to a lane.
__device__ inline Pack<float, 2> running_sums(Pack<float, 2> values) {
  const float first = warp_sum_before(values[0] + values[1]) + values[0];
  return {first, first + values[1]};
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

  /// Waits for all but the latest `Pending` groups of copies.
  template <int Pending = 0>
  __device__ static void finish_copies() {
    wait_for_copies<Pending>();
    publish();
  }

  /// Starts acc += A Bᵀ, for an A of 64 rows in shared memory or in registers.
  template <int K, int Count, std::copyable A, sm90::SharedOperand B>
  __device__ static void start(Pack<float, Count>& acc, const A& a, B b) {
    if constexpr (Hopper) {
      start_warpgroup_gemm<K>(acc, a, b, true);
    } else if constexpr (sm90::SharedOperand<A>) {
      warp_gemm(reinterpret_cast<Pack<float, Count>(&)[1]>(acc), a.from(warp_in_group() * 16, 0), b, K, lane_id(),
                false);
    } else {
      warp_gemm_from_registers(acc, a, b, lane_id());
    }
  }

  /// Starts acc = A Bᵀ.
  template <int K, std::copyable A, sm90::SharedOperand B>
  __device__ static void start_product(Square& acc, const A& a, B b) {
    if constexpr (Hopper) {
      start_warpgroup_gemm<K>(acc, a, b, false);
    } else {
      start<K>(acc = {}, a, b);
    }
  }

  /// Waits for `accs`, and leaves the latest `Pending` GEMMs running.
  template <int Pending = 0, int... Counts>
  __device__ static void finish([[maybe_unused]] Pack<float, Counts>&... accs) {
    if constexpr (Hopper) finish_warpgroup_gemms<Pending>(accs...);
  }

  template <int K, std::copyable A, sm90::SharedOperand B>
  __device__ static Square product(const A& a, B b) {
    Square acc;
    start_product<K>(acc, a, b);
    finish(acc);
    return acc;
  }
};

template <OperandTile Tile>
__device__ auto by_rows(Tile tile) {
  return as_operand<Major::k>(tile);
}

template <OperandTile Tile>
__device__ auto by_cols(Tile tile) {
  return as_operand<Major::mn>(tile);
}

}  // namespace laminate::detail::gpu::delta
