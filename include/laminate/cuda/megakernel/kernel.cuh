#pragma once
/// The megakernel: a small net's forward pass, loss and backward pass in one persistent kernel. A block takes tiles of
/// up to 128 rows in turn.
///
///   registers       the values of the running layer, 16 rows for each warp
///   shared memory   the weights, what backward needs, and the gradients' sums over the block's tiles
///   L2              whatever of those three does not fit
///
/// At the end, each block leaves its sums and its share of the loss for update.cuh. A prediction is the forward pass
/// alone.

#include <laminate/cuda/arch/dependent_launch.cuh>
#include <laminate/cuda/megakernel/losses.cuh>
#include <laminate/cuda/megakernel/steps.cuh>
#include <laminate/cuda/reduce/warp.cuh>

namespace laminate::detail::gpu {

template <NetStep Net, Functor End>
struct MegakernelProblem {
  MegakernelArguments arguments;
  End end;
  BlockScore* scores;
  const std::int64_t* state;
  std::int64_t* state_copy;
  int state_size;
  Net net;
};

/// It is rounded to the compute type, as a copy of it would be.
template <int Width, KernelPolicy P>
__device__ RowValues<P, Width> read_input(const RowWarp<P>& warp) {
  using T = typename P::Element;
  if constexpr (ElementTraits<T>::is_narrow && !P::embedded) {
    if (warp.arguments.input.narrow) return warp.template read<Width, T>(warp.arguments.input);
  }
  return {widen(warp.template read<Width, float>(warp.arguments.input).rounded())};
}

/// Brings the warp's 16 rows of input from `first` on into L2.
template <int Width, KernelPolicy P>
__device__ void prefetch_input(const RowWarp<P>& warp, Index first) {
  const BatchRows& input = warp.arguments.input;
  const int bytes = input.narrow ? 2 : 4;
  const Index row = first + warp.lane % 16;
  for (int offset = warp.lane / 16 * 128; offset < Width * bytes && row < warp.arguments.rows; offset += 256)
    prefetch(static_cast<const std::byte*>(input.data) + row * input.stride * bytes + offset);
}

/// Calls `visit` on each four of the sums in shared memory, with their index.
template <KernelPolicy P, Callable<Pack<float, 4>&, int> Visit>
__device__ void each_shared_sum(const RowWarp<P>& warp, const Visit& visit) {
  for (int i = warp.thread; i < warp.layout().shared_sums_count / 4; i += warp.threads)
    visit(reinterpret_cast<Pack<float, 4>*>(warp.shared_sums())[i], i);
}

template <KernelPolicy P>
__device__ void write_score(const RowWarp<P>& warp, BlockScore own, BlockScore* to) {
  auto* all = reinterpret_cast<BlockScore*>(block_memory());
  own = {warp_sum(own.loss), warp_count(own.targets), warp_count(own.faults)};
  if (warp.lane == 0) all[warp.index] = own;
  __syncthreads();
  if (warp.thread != 0) return;
  for (int other = 1; other < warp.warps(); ++other)
    own = {own.loss + all[other].loss, own.targets + all[other].targets, own.faults + all[other].faults};
  *to = own;
}

template <int In, KernelPolicy P, NetStep Net, Functor End>
__device__ void train_tile(const RowWarp<P>& warp, const Net& net, const End& loss, float share, BlockScore& own) {
  constexpr int out = decltype(forward(warp, net, RowValues<P, In>{}))::width;
  constexpr bool early = P::count(out) <= 8;  // few targets can wait in registers
  decltype(read_targets<out>(warp, loss)) targets;
  if constexpr (early) targets = read_targets<out>(warp, loss);
  const auto y = forward(warp, net, read_input<In>(warp));
  if constexpr (!early) targets = read_targets<out>(warp, loss);
  backward<false>(warp, net, score(warp, loss, y, targets, share, own));
  __syncthreads();
}

template <KernelPolicy P, int In, NetStep Net, Functor End>
__global__ void __launch_bounds__(most_megakernel_threads, P::most_blocks)
    megakernel([[maybe_unused]] const __grid_constant__ MegakernelProblem<Net, End> problem) {
  if constexpr (P::hopper && !sm90::built_for_hopper) {
    __trap();
  } else {
    const MegakernelLayout& layout = problem.arguments.layout;
    RowWarp<P> warp(problem.arguments, block_memory(), threadIdx.x, layout.threads);
    const Index rows = problem.arguments.rows;
    Index top = Index{blockIdx.x} * layout.tile_rows;
    each_shared_sum(warp, [](Pack<float, 4>& sums, int /*index*/) { sums = {}; });
    prefetch_input<In>(warp, top + warp.row_in_tile());
    await_previous_kernel();
    let_next_kernel_start();
    start_weights(warp, problem.net);
    for (int i = warp.thread; i < problem.state_size && blockIdx.x == 0; i += warp.threads)
      problem.state_copy[i] = problem.state[i];
    warp.finish_filling();

    [[maybe_unused]] BlockScore own{};
    warp.starts_sums = layout.pools == 0;
#pragma unroll 1
    for (; top < rows; warp.starts_sums = false) {
      warp.first_row = top + warp.row_in_tile();
      top += Index{gridDim.x} * layout.tile_rows;
      prefetch_input<In>(warp, top + warp.row_in_tile());
      if constexpr (P::trains) {
        train_tile<In>(warp, problem.net, problem.end, problem.arguments.share, own);
      } else {
        write_output(warp, problem.end.out, forward(warp, problem.net, read_input<In>(warp)));
      }
    }
    if constexpr (P::trains) {
      auto* to = reinterpret_cast<Pack<float, 4>*>(warp.global_sums());
      each_shared_sum(warp, [&](const Pack<float, 4>& sums, int index) {
        layout.pools > 0 ? atomic_add(to[index].values, sums) : void(to[index] = sums);
      });
      write_score(warp, own, problem.scores + blockIdx.x);
    }
  }
}

}  // namespace laminate::detail::gpu
