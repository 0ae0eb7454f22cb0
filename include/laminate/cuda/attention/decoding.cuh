#pragma once
/// Attention for one query of each sequence, over a key/value cache. As in flash-decoding, the slots are split among
/// blocks, and a second kernel joins their softmaxes.
///
/// A team of lanes takes one slot at a time, with eight elements of the head in each lane. The new token's key and
/// value come from `qkv`, and the first head of each group also writes them to the cache.

#include <bit>
#include <laminate/cuda/arch/dependent_launch.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/cached_heads.hpp>

namespace laminate::detail::gpu {

/// A softmax over some keys, not yet divided by its total. Scores are in base 2.
struct PartialSoftmax {
  Pack<float, row_padding> mixed{};  ///< eight elements of Σ 2^(score − largest) × value
  float largest = math::lowest;
  float total = 0;

  __device__ void join(const PartialSoftmax& other) {
    const float most = fmaxf(largest, other.largest);
    const float own = math::exp2(largest - most);
    const float theirs = math::exp2(other.largest - most);
#pragma unroll
    for (int i = 0; i < row_padding; ++i) mixed[i] = own * mixed[i] + theirs * other.mixed[i];
    total = own * total + theirs * other.total;
    largest = most;
  }
};

template <Floating T>
struct Decoding {
  static constexpr int threads = 256;
  static constexpr int at_once = 4;  ///< slots whose reads a team has in flight

  CachedHeads<T> heads;
  View<const T> qkv;
  View<T> out;
  PartialSoftmax* partials;  ///< [sequences, heads, splits, team]
  int team;                  ///< lanes for each slot: a power of two
  int splits;
  int split_slots;
};

/// The grid is [sequences × heads, splits].
template <Floating T>
__global__ void __launch_bounds__(Decoding<T>::threads) decoding_kernel(Decoding<T> work) {
  using At = Cell<row_padding>;
  __shared__ Few<float, sizeof(PartialSoftmax) / sizeof(float)> shared[Decoding<T>::threads];
  await_previous_kernel();
  let_next_kernel_start();
  const CachedHeads<T>& heads = work.heads;
  const AttentionShape& shape = heads.shape;
  const auto thread = static_cast<int>(threadIdx.x);
  const int sequence = static_cast<int>(blockIdx.x) / shape.heads;
  const int head = static_cast<int>(blockIdx.x) % shape.heads;
  const int teams = Decoding<T>::threads / work.team;
  const int col = thread % work.team * row_padding;
  const bool in_head = col < shape.head_dim;
  const int key_col = head / shape.group() * shape.head_dim + (in_head ? col : 0);
  const int value_col = key_col + shape.kv_heads * shape.head_dim;
  const auto newest = heads.positions(sequence, 0) % static_cast<int>(heads.slots);
  const int first = static_cast<int>(blockIdx.y) * work.split_slots;
  const int end = min(first + work.split_slots, static_cast<int>(heads.filled(sequence)));
  const auto query = load(work.qkv, At{sequence, shape.query_col(head) + (in_head ? col : 0)});
  const float scale = in_head ? math::log2_e * shape.template scale<float>() : 0;

  PartialSoftmax own;
  for (int start = first; start < end; start += Decoding<T>::at_once * teams) {
    Stored<T, row_padding> cells[Decoding<T>::at_once][2];
    const auto slot_of = [&](int i) { return start + i * teams + thread / work.team; };
#pragma unroll
    for (int i = 0; i < 2 * Decoding<T>::at_once; ++i) {
      const int slot = min(slot_of(i / 2), end - 1);
      const int from = i % 2 == 0 ? key_col : value_col;
      cells[i / 2][i % 2] =
          read_aligned<Stored<T, row_padding>>(slot == newest ? &work.qkv(sequence, shape.key_col(0) + from)
                                                              : &heads.cache(sequence * heads.slots + slot, from));
    }
#pragma unroll
    for (int i = 0; i < Decoding<T>::at_once; ++i) {
      float score = scale * sum_of_lanes(times(query, widen(cells[i][0])));
      for (int apart = work.team / 2; apart > 0; apart /= 2) score += __shfl_xor_sync(whole_warp, score, apart);
      if (slot_of(i) >= end) continue;
      own.join({widen(cells[i][1]), score, 1});
      if (slot_of(i) != newest || head % shape.group() != 0 || !in_head) continue;
      store_stored(heads.cache, At{sequence * heads.slots + newest, key_col}, cells[i][0]);
      store_stored(heads.cache, At{sequence * heads.slots + newest, value_col}, cells[i][1]);
    }
  }
  for (int half = Decoding<T>::threads / 2; half >= work.team; half /= 2) {
    if (thread >= half && thread < 2 * half) memcpy(&shared[thread], &own, sizeof own);
    __syncthreads();
    if (thread >= half) continue;
    PartialSoftmax other;
    memcpy(&other, &shared[thread + half], sizeof other);
    own.join(other);
  }
  if (thread < work.team) work.partials[(Index{blockIdx.x} * work.splits + blockIdx.y) * work.team + thread] = own;
}

/// A warp joins the splits for eight elements of a head.
template <Floating T>
__global__ void __launch_bounds__(Decoding<T>::threads) join_splits_kernel(Decoding<T> work) {
  await_previous_kernel();
  let_next_kernel_start();
  const AttentionShape& shape = work.heads.shape;
  const int cell = static_cast<int>(blockIdx.y * blockDim.y + threadIdx.y);
  if (cell * row_padding >= shape.head_dim) return;
  PartialSoftmax own;
  for (int split = lane_id(); split < work.splits; split += warp_size)
    own.join(work.partials[(Index{blockIdx.x} * work.splits + split) * work.team + cell]);
  const float largest = warp_reduce(own.largest, [](float a, float b) { return fmaxf(a, b); });
  const float factor = math::exp2(own.largest - largest);
  const float total = warp_sum(own.total * factor);
  Pack<float, row_padding> mixed;
#pragma unroll
  for (int i = 0; i < row_padding; ++i) mixed[i] = warp_sum(own.mixed[i] * factor) / total;
  const int head = static_cast<int>(blockIdx.x) % shape.heads;
  if (lane_id() == 0)
    store(work.out, Cell<row_padding>{blockIdx.x / shape.heads, shape.query_col(head) + cell * row_padding}, mixed);
}

inline bool suits_decoding_kernel(const AttentionShape& shape) {
  return shape.head_dim % row_padding == 0 && shape.head_dim <= warp_size * row_padding;
}

template <Floating T>
void run_decoding(CudaQueue& queue, const CachedHeads<T>& heads, View<const T> qkv, View<T> out) {
  constexpr int threads = Decoding<T>::threads;
  const auto team = static_cast<int>(std::bit_ceil(static_cast<unsigned>(heads.shape.head_dim / row_padding)));
  const Index tasks = qkv.rows * heads.shape.heads;
  // Each block takes whole rounds of its loop, and there are up to four blocks for each multiprocessor.
  const Index round = Decoding<T>::at_once * threads / team;
  const auto most_splits = ceil_div<Index>(4 * queue.multiprocessors(), tasks);
  const Index split_slots = round_up(ceil_div(heads.slots, most_splits), round);
  const Index splits = ceil_div(heads.slots, split_slots);
  const Allocation partials =
      queue.allocate_bytes(static_cast<std::size_t>(tasks * splits * team) * sizeof(PartialSoftmax));
  const Decoding<T> work{heads,
                         qkv,
                         out,
                         reinterpret_cast<PartialSoftmax*>(partials.get()),
                         team,
                         static_cast<int>(splits),
                         static_cast<int>(split_slots)};
  const bool early = queue.device().traits().dependent_launch;
  constexpr int warps = threads / warp_size;
  queue.launch(
      "flash decoding",
      [&](cudaStream_t stream) {
        launch_kernel(decoding_kernel<T>,
                      {.stream = stream, .grid = dim3(tasks, splits), .block = threads, .early = early}, work);
        launch_kernel(join_splits_kernel<T>,
                      {.stream = stream,
                       .grid = dim3(tasks, ceil_div(team, warps)),
                       .block = dim3(warp_size, warps),
                       .early = early},
                      work);
      },
      2);
}

}  // namespace laminate::detail::gpu
