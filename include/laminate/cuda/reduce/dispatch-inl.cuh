#pragma once
/// A counting sort, with a block of 1024 threads for each group and no pipeline. A block counts the choices of all
/// earlier groups in shared memory, which gives its first row. It then numbers its own choices in their order, by a
/// prefix sum over 4096 of them at a time.

#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/reduce/dispatch.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/cuda/runtime/launch.cuh>

namespace laminate::detail::gpu {

/// A prefix sum over a block's threads. It is not CUB's, whose headers would cost each program seconds to compile.
struct BlockCounts {
  int before, total;

  /// `of_warps` is shared memory. The block must synchronise before it uses that again.
  template <int Warps>
  __device__ BlockCounts(int own, int (&of_warps)[Warps]) : before(warp_sum_before(own)) {
    const unsigned warp = threadIdx.x / warp_size;
    const unsigned lane = threadIdx.x % warp_size;
    if (lane == warp_size - 1) of_warps[warp] = before + own;
    __syncthreads();
    const int other = lane < Warps ? of_warps[lane] : 0;
    before += warp_count(lane < warp ? other : 0);
    total = warp_count(other);
  }
};

template <int Threads = 1024, int Items = 4>
__global__ void __launch_bounds__(Threads) dispatch_kernel(GroupLayout layout, DispatchTables tables) {
  __shared__ int scratch[Threads / warp_size];
  static_assert(sizeof scratch + most_dispatched_groups * sizeof(Token) <= portable_shared_bytes);
  auto* offered = reinterpret_cast<Token*>(block_memory());
  const auto group = static_cast<Token>(blockIdx.x);
  const auto thread = static_cast<Token>(threadIdx.x);
  const Token* choices = tables.choices.data;
  const Index count = tables.choices.rows * tables.choices.cols;

  for (Token other = thread; other < group; other += Threads) offered[other] = 0;
  __syncthreads();
#pragma unroll 4
  for (Index choice = thread; choice < count; choice += Threads) {
    if (const Token other = choices[choice]; other < group) atomicAdd(&offered[other], 1);
  }
  __syncthreads();
  Token before = 0;
  for (Token other = thread; other < group; other += Threads) before += layout.extent(offered[other]);
  const Token first = BlockCounts(before, scratch).total;

  Token seen = 0;
  for (Index start = 0; start < count; start += Threads * Items) {
    const Index own = start + thread * Items;
    const auto mine = lanes<Items>([&](int i) { return own + i < count && choices[own + i] == group ? 1 : 0; });
    int own_count = 0;
#pragma unroll
    for (int i = 0; i < Items; ++i) own_count += mine[i];
    __syncthreads();
    const BlockCounts counts(own_count, scratch);
    Token rank = seen + counts.before;
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      if (mine[i] == 0) continue;
      const Token place = rank < layout.capacity ? first + rank : -1;
      ++rank;
      tables.places.data[own + i] = place;
      if (place >= 0) tables.sources(place, 0) = static_cast<Token>(own + i);
    }
    seen += counts.total;
  }

  const Token end = first + layout.extent(seen);
  for (Token row = first + layout.size(seen) + thread; row < end; row += Threads) tables.sources(row, 0) = -1;
  if (thread != 0) return;
  tables.spans(group, 0) = first;
  tables.spans(group, 1) = layout.size(seen);
  if (group + 1 == layout.count) tables.spans(layout.count, 0) = end;
}

template <int Threads>
void dispatch(cudaStream_t stream, const GroupLayout& layout, const DispatchTables& tables) {
  launch_kernel(dispatch_kernel<Threads>,
                {stream, dim3(layout.count), dim3(Threads), static_cast<int>(layout.count * sizeof(Token))}, layout,
                tables);
}

}  // namespace laminate::detail::gpu
