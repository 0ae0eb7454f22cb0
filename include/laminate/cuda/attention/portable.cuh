#pragma once
/// Flash attention for sm_80 and later, on mma.sync. A block keeps a tile of rows of one head, 16 for each warp. Tiles
/// of the other operands stream past it through cp.async stages. All warps both load and compute.
///
///   kernel            keeps     streams   writes
///   flash_kernel      Q         K, V      O, and the log-sum-exp of each query
///   flash_dq_kernel   Q, dO     K, V      dQ
///   flash_dkv_kernel  K, V      Q, dO     dK, dV
///
/// The backward pass computes the scores twice, so that each gradient has one writer and a fixed order of summation.

#include <algorithm>
#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/view.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/attention/head_tile.cuh>
#include <laminate/cuda/attention/statistics.cuh>
#include <laminate/cuda/runtime/launch.cuh>

namespace laminate::detail::gpu {

/// The largest tiles that fit every card's shared memory, for a kernel that keeps `KeptTiles` of them. That memory
/// holds the kept tiles, then two streamed tiles for each stage, and then each stage's statistics.
template <Floating T, int HeadDim, int KeptTiles>
struct FlashTiles {
  static constexpr int room = (96 << 10) / (HeadDim * sizeof(T));  ///< in rows
  static constexpr int kept_rows = room >= 192 ? 64 : 32;
  static constexpr int streamed_rows = std::clamp((room - KeptTiles * kept_rows) / 4, 16, 64);
  static constexpr int stages = KeptTiles * kept_rows + 4 * streamed_rows <= room ? 2 : 1;
  static constexpr int threads = kept_rows / 16 * warp_size;

  /// How many blocks a multiprocessor should have registers for.
  static constexpr int blocks = room >= 768 ? 5 - KeptTiles : 1;

  using Kept = HeadTile<T, HeadDim, kept_rows, threads>;
  using Streamed = HeadTile<T, HeadDim, streamed_rows, threads>;
  using Scores = float[streamed_rows / 2];

  static constexpr int statistics_at = KeptTiles * Kept::bytes + stages * 2 * Streamed::bytes;
  static constexpr int shared_bytes = statistics_at + stages * 2 * streamed_rows * sizeof(float);
  static_assert(shared_bytes <= portable_shared_bytes);

  __device__ static Kept kept(int index) { return Kept(index * Kept::bytes); }
  __device__ static Streamed streamed(int stage, int index) {
    return Streamed(KeptTiles * Kept::bytes + (2 * stage + index) * Streamed::bytes);
  }

  /// The log-sum-exp of a stage's queries, and then their delta.
  __device__ static float* statistics(int stage) {
    return reinterpret_cast<float*>(block_memory() + statistics_at) + stage * 2 * streamed_rows;
  }

  static LaunchShape launch(cudaStream_t stream, const AttentionShape& shape, int heads, int parts = 1) {
    return {stream, dim3(ceil_div<Index>(shape.rows, kept_rows) * heads, parts), dim3(threads), shared_bytes};
  }
};

/// Streams the keys and values that a block's queries attend to. The first kept tile holds Q.
template <Floating T, int HeadDim, int KeptTiles, bool Drops>
struct KeyStream {
  using Tiles = FlashTiles<T, HeadDim, KeptTiles>;
  using Streamed = typename Tiles::Streamed;
  const AttentionShape& shape;
  int head = static_cast<int>(blockIdx.x % shape.heads);
  /// The block's first query. The last queries have the most keys, so their blocks start first.
  int top = static_cast<int>((gridDim.x - 1 - blockIdx.x) / shape.heads) * Tiles::kept_rows;

  /// Calls `use(masked scores, their place, keys, values)` on each tile of keys, from the last backwards.
  template <Callable<typename Tiles::Scores&, FragmentPlace<Drops>, Streamed, Streamed> Use>
  __device__ void each(View<const T> qkv, const Use& use) const {
    const auto queries = Tiles::kept(0);
    queries.fetch(qkv, top, head, shape.head_dim);
    const Mask mask = Mask::of_queries(shape, top + warp_top());
    const TileRange tiles = key_tiles<Streamed::rows>(shape, top, top + Tiles::kept_rows);
    const auto first_key = [&](int step) { return tiles.first - step * Streamed::rows; };
    const auto fetch = [&](int step, int stage) {
      Tiles::streamed(stage, 0).fetch(qkv, first_key(step), shape.key_head(head), shape.head_dim);
      Tiles::streamed(stage, 1).fetch(qkv, first_key(step), shape.value_head(head), shape.head_dim);
    };
    pipelined<Tiles::stages>(tiles.count, fetch, [&](int step, int stage) {
      typename Tiles::Scores scores;
      queries.multiply_transposed(Tiles::streamed(stage, 0), scores);
      mask.apply(scores, first_key(step));
      use(scores, FragmentPlace<Drops>{shape, head, top + warp_top(), first_key(step)}, Tiles::streamed(stage, 0),
          Tiles::streamed(stage, 1));
    });
  }
};

template <Floating T, int HeadDim, bool Drops>
__global__ void __launch_bounds__(FlashTiles<T, HeadDim, 1>::threads, FlashTiles<T, HeadDim, 1>::blocks)
    flash_kernel(AttentionShape shape, View<const T> qkv, View<T> out, View<float> log_sums) {
  using Tiles = FlashTiles<T, HeadDim, 1>;
  using Streamed = typename Tiles::Streamed;
  const KeyStream<T, HeadDim, 1, Drops> stream{shape};
  OnlineSoftmax softmax(shape);
  float acc_o[HeadDim / 2] = {};
  stream.each(qkv, [&](typename Tiles::Scores& scores, FragmentPlace<Drops> place, Streamed /*keys*/, Streamed values) {
    softmax.update(scores);
    place.drop(scores);
    softmax.rescale(acc_o);
    values.left_multiply_add(scores, acc_o);
  });
  softmax.finish(acc_o, log_sums, stream.head, stream.top + warp_top());
  Tiles::Kept::write(acc_o, 1, out, stream.top, stream.head, shape.head_dim);
}

template <Floating T, int HeadDim, bool Drops>
__global__ void __launch_bounds__(FlashTiles<T, HeadDim, 2>::threads, FlashTiles<T, HeadDim, 2>::blocks)
    flash_dq_kernel(AttentionShape shape, AttentionGradient<T> io, QueryStatistics all) {
  using Tiles = FlashTiles<T, HeadDim, 2>;
  using Streamed = typename Tiles::Streamed;
  const KeyStream<T, HeadDim, 2, Drops> stream{shape};
  const auto d_out = Tiles::kept(1);
  d_out.fetch(io.d_out, stream.top, stream.head, shape.head_dim);
  const RowStatistics statistics(all, stream.head, stream.top + warp_top());
  const auto scale = shape.scale<float>();
  float dq[HeadDim / 2] = {};
  stream.each(io.qkv, [&](typename Tiles::Scores& scores, FragmentPlace<Drops> place, Streamed keys, Streamed values) {
    typename Tiles::Scores gradient;
    d_out.multiply_transposed(values, gradient);
    place.drop(gradient);
    statistics.to_score_gradient(gradient, scores, scale * log2_e);
    keys.left_multiply_add(gradient, dq);
  });
  Tiles::Kept::write(dq, scale, io.d_qkv, stream.top, stream.head, shape.head_dim);
}

/// Registers hold only one gradient of the widest heads. Blocks with a blockIdx.y of 0 then form dK, and the others dV.
template <int HeadDim>
inline constexpr int dkv_parts = HeadDim > 128 ? 2 : 1;

template <Floating T, int HeadDim, bool Drops>
__global__ void __launch_bounds__(FlashTiles<T, HeadDim, 2>::threads)
    flash_dkv_kernel(AttentionShape shape, AttentionGradient<T> io, QueryStatistics statistics) {
  using Tiles = FlashTiles<T, HeadDim, 2>;
  constexpr int rows = Tiles::streamed_rows;
  constexpr bool both = dkv_parts<HeadDim> == 1;
  const bool forms_dk = both || blockIdx.y == 0;
  const bool forms_dv = both || blockIdx.y == 1;
  const int first_head = static_cast<int>(blockIdx.x % shape.kv_heads) * shape.group();
  const int top = static_cast<int>(blockIdx.x / shape.kv_heads) * Tiles::kept_rows;
  const auto keys = Tiles::kept(0);
  const auto values = Tiles::kept(1);
  keys.fetch(io.qkv, top, shape.key_head(first_head), shape.head_dim);
  values.fetch(io.qkv, top, shape.value_head(first_head), shape.head_dim);
  const Mask mask = Mask::of_keys(shape, top + warp_top());
  const TileRange tiles = query_tiles<rows>(shape, top, top + Tiles::kept_rows);
  const auto first_query = [&](int step) { return tiles.first + step / shape.group() * rows; };
  const auto fetch = [&](int step, int stage) {
    const int head = first_head + step % shape.group();
    Tiles::streamed(stage, 0).fetch(io.qkv, first_query(step), head, shape.head_dim);
    Tiles::streamed(stage, 1).fetch(io.d_out, first_query(step), head, shape.head_dim);
    if (const int i = 4 * static_cast<int>(threadIdx.x); i < 2 * rows) {
      const float* all = i < rows ? statistics.log_sums(head) : statistics.deltas(head);
      copy_async(shared_address(Tiles::statistics(stage) + i), all + first_query(step) + i % rows);
    }
  };
  const auto scale = shape.scale<float>();
  float acc[both ? 2 : 1][HeadDim / 2] = {};
  auto& dk = acc[0];
  auto& dv = acc[both ? 1 : 0];
  pipelined<Tiles::stages>(tiles.count * shape.group(), fetch, [&](int step, int stage) {
    const auto queries = Tiles::streamed(stage, 0);
    const auto d_out = Tiles::streamed(stage, 1);
    typename Tiles::Scores scores;
    keys.multiply_transposed(queries, scores);
    mask.apply(scores, first_query(step));
    to_probabilities(scores, Tiles::statistics(stage), scale * log2_e);
    const FragmentPlace<Drops> place{shape, first_head + step % shape.group(), top + warp_top(), first_query(step)};
    if (forms_dk) {
      typename Tiles::Scores gradient;
      values.multiply_transposed(d_out, gradient);
      to_score_gradient(gradient, scores, Tiles::statistics(stage) + rows, place);
      queries.left_multiply_add(gradient, dk);
    } else {
      place.template drop<true>(scores);
    }
    if (forms_dv) d_out.left_multiply_add(scores, dv);
  });
  if (forms_dk) Tiles::Kept::write(dk, scale, io.d_qkv, top, shape.key_head(first_head), shape.head_dim);
  if (forms_dv) Tiles::Kept::write(dv, 1, io.d_qkv, top, shape.value_head(first_head), shape.head_dim);
}

template <int HeadDim, bool Drops, Floating T>
void flash_attention(cudaStream_t stream, const AttentionShape& shape, View<const T> qkv, View<T> out,
                     View<float> log_sums) {
  launch_kernel(flash_kernel<T, HeadDim, Drops>, FlashTiles<T, HeadDim, 1>::launch(stream, shape, shape.heads), shape,
                qkv, out, log_sums);
}

template <int HeadDim, bool Drops, Floating T>
void flash_attention_backward(cudaStream_t stream, const AttentionShape& shape, const AttentionGradient<T>& io,
                              QueryStatistics statistics) {
  using Tiles = FlashTiles<T, HeadDim, 2>;
  query_statistics<HeadDim>(stream, shape, io, statistics);
  launch_kernel(flash_dkv_kernel<T, HeadDim, Drops>, Tiles::launch(stream, shape, shape.kv_heads, dkv_parts<HeadDim>),
                shape, io, statistics);
  launch_kernel(flash_dq_kernel<T, HeadDim, Drops>, Tiles::launch(stream, shape, shape.heads), shape, io, statistics);
}

}  // namespace laminate::detail::gpu
