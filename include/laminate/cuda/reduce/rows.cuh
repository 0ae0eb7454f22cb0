#pragma once
/// Kernels that run a row functor, such as a norm or a softmax. A team of threads shares each row: one warp if the row
/// is short, with four teams to a block, and otherwise a whole block. Teams reduce by shuffles and through shared
/// memory. They use no atomics, so every run gives the same bits.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <laminate/core/pack.hpp>
#include <laminate/core/team.hpp>
#include <laminate/cuda/arch/dependent_launch.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/reduce/warp.cuh>
#include <laminate/cuda/runtime/launch.cuh>

namespace laminate::detail::gpu {

/// The threads of a team, which lie along x of a block: one warp among several, or the whole block.
template <int Width, int Held = 1>
struct RowThreads {
  static constexpr int width = Width;
  static constexpr int held = Held;
  int thread;
  int count;

  LAMINATE_HD Index rank() const { return thread; }
  LAMINATE_HD Index size() const { return count; }

  template <std::floating_point R, Callable<R, R> Combine>
  LAMINATE_HD R reduce(R value, [[maybe_unused]] const Combine& combine) const {
#ifdef __CUDA_ARCH__
    value = warp_reduce(value, combine);
    if (count == warp_size) return value;
    __shared__ R partial[warp_size];
    __syncthreads();  // the previous reduction may still be reading `partial`
    if (thread % warp_size == 0) partial[thread / warp_size] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < count / warp_size; ++warp) value = combine(value, partial[warp]);
#endif
    return value;
  }
};

inline constexpr int widest_team = 1024;

/// Enough threads to keep a large card busy. It is a constant, so that sums are added in the same order on every card.
inline constexpr Index card_threads = Index{132} * 1024;

/// This thread's team for a row.
template <RowFunctor F>
__device__ auto team_for(Index row, Index cols) {
  using Group = RowThreads<pack_width<typename F::Element>, 2>;
  return Team<Group, float>({static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)}, row, cols);
}

template <RowFunctor F>
__global__ void __launch_bounds__(widest_team) rows_kernel(Index rows, Index cols, F functor) {
  let_next_kernel_start();
  const Index row = Index{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row < rows) functor(team_for<F>(row, cols));
}

/// The block for rows of `cols` elements. The threads along x share a row, and each takes about two cells of it,
/// or `most_for_a_warp` where that lets one warp take the row.
template <Floating T>
dim3 team_block(Index cols, Index most_for_a_warp = 4) {
  const auto packs = ceil_div<Index>(cols, pack_width<T>);
  if (packs <= most_for_a_warp * warp_size) return {warp_size, 4};
  return {static_cast<unsigned>(std::min<Index>(round_up<Index>(ceil_div<Index>(packs, 2), warp_size), widest_team))};
}

template <RowFunctor F>
void rows(cudaStream_t stream, Index rows, Index cols, const F& functor) {
  const dim3 block = team_block<typename F::Element>(cols);
  rows_kernel<<<static_cast<unsigned>(ceil_div<Index>(rows, block.y)), block, 0, stream>>>(rows, cols, functor);
}

/// Runs `functor` on rows below `end`: team y takes row `first` + y, and every `step`-th row after it. Each team
/// accumulates its column sums in its own row of `tallies`, if there is such a row. Unless `sums` is empty, the block
/// then writes the total of `tallies` to row blockIdx.x of `sums`.
template <RowFunctor F>
__device__ void tally_rows(const F& functor, unsigned first, unsigned end, unsigned step, View<float> tallies,
                           View<float> sums) {
  constexpr int width = pack_width<typename F::Element>;
  const Tally<float> tally{tallies.slice_rows(threadIdx.y, threadIdx.y < tallies.rows ? 1 : 0)};
  if (tally.sums)
    team_for<F>(0, tallies.cols).each([&](Cell<width> at) { store(tally.sums, at, Pack<float, width>{}); });
#pragma unroll 1
  for (unsigned row = first + threadIdx.y; row < end; row += step) functor(team_for<F>(row, tallies.cols), tally);
  __syncthreads();
  if (!sums || threadIdx.y != 0) return;
  team_for<F>(blockIdx.x, sums.cols).each([&](Cell<width> at) {
    auto sum = load_vector(tallies, at);
    for (int other = 1; other < static_cast<int>(tallies.rows); ++other)
      sum = plus(sum, load(tallies, Cell<width>{other, at.col}));
    store(sums, at, sum);
  });
}

/// If `staged`, the teams accumulate their column sums in shared memory. Otherwise the block is a single team, which
/// accumulates directly in its row of `sums`.
template <RowFunctor F>
__global__ void __launch_bounds__(widest_team)
    tallied_rows_kernel(Index rows, F functor, View<float> sums, bool staged) {
  const View<float> tallies{staged ? reinterpret_cast<float*>(block_memory()) : &sums(blockIdx.x, 0), blockDim.y,
                            sums.cols, sums.stride};
  tally_rows(functor, blockIdx.x * blockDim.y, static_cast<unsigned>(rows), gridDim.x * blockDim.y, tallies,
             staged ? sums : View<float>{});
}

/// As many blocks as the card holds at once, but so few that each team has about two rows or more.
template <Floating T>
Index tally_blocks(Index rows, Index cols) {
  const dim3 block = team_block<T>(cols, 2);
  const Index resident = card_threads / widest_team * (widest_team / (block.x * block.y));
  return std::min<Index>(ceil_div<Index>(rows, 2 * block.y), resident);
}

template <RowFunctor F>
void tallied_rows(cudaStream_t stream, Index rows, const F& functor, View<float> sums) {
  const dim3 block = team_block<typename F::Element>(sums.cols, 2);
  const std::size_t bytes = block.y * sums.stride * sizeof(float);
  const bool staged = bytes + warp_size * sizeof(float) <= portable_shared_bytes / 2;
  launch_kernel(tallied_rows_kernel<F>, {stream, dim3(sums.rows), block, staged ? static_cast<int>(bytes) : 0}, rows,
                functor, sums, staged);
}

}  // namespace laminate::detail::gpu
