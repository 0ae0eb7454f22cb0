#pragma once
/// A linear layer's three GEMMs in the megakernel. For y and dx, a warp needs only its own rows. For dW, the block puts
/// its whole tile of dy in shared memory, beside that of x, and its warps divide the result.

#include <laminate/cuda/megakernel/row_warp.cuh>

namespace laminate::detail::gpu {

/// The K of a weight's chunks: all of it, or else the largest divisor that fits.
template <KernelPolicy P>
LAMINATE_HD constexpr int chunk_k(int n, int k) {
  int own = k;
  while (!P::embedded && (k % own != 0 || n * own * int{sizeof(typename P::Element)} > most_chunk_bytes)) own -= 16;
  return own;
}

/// Some rows times a weight: x Wᵀ if the weight is K-major, and otherwise dy W.
template <Major Layout, KernelPolicy P, int In, int Out>
class WeightGemm {
  using T = typename P::Element;
  using Warp = RowWarp<P>;
  static constexpr bool forward = Layout == Major::k;
  static constexpr int given = forward ? In : Out;
  static constexpr int result = forward ? Out : In;
  static constexpr int k = chunk_k<P>(P::padded(result), P::padded(given));
  using Chunk = CoreTile<T, forward ? k : P::padded(In)>;

public:
  __device__ WeightGemm(const Warp& warp, const LinearStep<T, In, Out> step) : warp_(warp), step_(step) {}

  __device__ bool streams() const { return !P::embedded && (k < P::padded(given) || step_.resident == nowhere); }

  /// Starts copying a chunk to shared memory. No warp may still be reading the one before.
  __device__ void start_chunk(int first = 0) const {
    const int row = forward ? 0 : first;
    const int col = forward ? first : 0;
    chunk().template start_filling<forward ? P::padded(Out) : k>(
        step_.weight.values + (row < Out && col < In ? row * step_.stride + col : 0), Out - row, In - col, step_.stride,
        warp_.thread, warp_.threads);
  }

  /// wgmma takes the rows from registers, and mma.sync from shared memory. A weight that `streams` has been started.
  __device__ RowValues<P, result> operator()(typename Warp::template Tile<given> rows,
                                             const typename RowValues<P, given>::Rounded& words) const {
    Pack<float, P::count(result)> acc[1]{};
    const auto weight = as_operand<Layout>(chunk()).from(warp_.template first_col<result>(), 0);
#pragma unroll 1
    for (int first = 0; first < P::padded(given); first += k) {
      if (first > 0) {
        __syncthreads();
        start_chunk(first);
      }
      if (streams()) warp_.finish_filling();
      if constexpr (P::hopper) {
        static_assert(k == P::padded(given));
        start_warpgroup_gemm<k>(acc[0], words, weight, false);
        finish_warpgroup_gemms(acc[0]);
      } else {
        warp_gemm(acc, as_operand<Major::k>(rows).from(0, first), weight, k, warp_.lane, warp_.arguments.strict);
      }
    }
    return {acc[0]};
  }

private:
  __device__ Chunk chunk() const { return {warp_.shared + (streams() ? warp_.layout().chunk : step_.resident)}; }

  const Warp& warp_;
  const LinearStep<T, In, Out> step_;
};

/// Adds dyᵀ x to the block's sums, which are laid out as fragments of 16 × 8.
template <KernelPolicy P, Floating T, int In, int Out>
__device__ void add_weight_gradient(const RowWarp<P>& warp, Place sums, CoreTile<T, Out> dy, CoreTile<T, In> x) {
  constexpr bool by_warpgroups = P::hopper && Out % 64 == 0;
  constexpr int tiles = Out / 16 * (In / 16);
  constexpr int down = !by_warpgroups && tiles >= 32 && Out % 32 == 0 ? 2 : 1;
  constexpr int height = by_warpgroups ? 64 : 16 * down;
  constexpr int halved = Out == 64 && In % 32 == 0 ? In / 2 : In;
  constexpr int width = by_warpgroups ? halved : tiles >= 16 && In % 32 == 0 ? 32 : 16;
  constexpr int team = by_warpgroups ? 4 : 1;
#pragma unroll 1
  for (int task = warp.index / team; task < Out / height * (In / width); task += warp.warps() / team) {
    const int top = task / (In / width) * height;
    const int left = task % (In / width) * width;
    const auto a = as_operand<Major::mn>(dy).from(top, 0);
    const auto b = as_operand<Major::mn>(x).from(left, 0);
    Pack<float, width / 2> acc[down]{};
    if constexpr (by_warpgroups) {
      if (warp.layout().tile_rows == 128) {
        start_warpgroup_gemm<128>(acc[0], a, b, false);
        finish_warpgroup_gemms(acc[0]);
      } else {
        start_warpgroup_gemm<64>(acc[0], a, b, false);
        finish_warpgroup_gemms(acc[0]);
      }
    } else {
      warp_gemm(acc, a, b, warp.used_rows(), warp.lane, warp.arguments.strict);
    }
#pragma unroll
    for (int m = 0; m < down; ++m) {
      const int row = top + 16 * (m + warp.index % team);
      warp.template add_to_sums<4>(sums, row * In + 16 * left + 4 * warp.lane, acc[m], 16 * 8);
    }
  }
}

template <KernelPolicy P, Floating T, int In, int Out>
__device__ RowValues<P, Out> forward(const RowWarp<P>& warp, const LinearStep<T, In, Out> step,
                                     const RowValues<P, In>& x) {
  const WeightGemm<Major::k, P, In, Out> gemm(warp, step);
  gemm.streams() ? __syncthreads() : warp.sync_rows();
  if (gemm.streams()) gemm.start_chunk();
  const auto words = x.rounded();
  const bool stays = P::trains && step.saved != nowhere && step.saved < first_spilled;
  const auto rows = stays ? warp.template own_rows<In>(step.saved) : warp.template private_rows<In>();
  if (stays || !P::hopper) warp.template store<In>(rows, words);
  if (P::trains && step.saved >= first_spilled) warp.save(step.saved, words);
  warp.sync_rows();
  RowValues<P, Out> y = gemm(rows, words);
  if (step.bias.values != nullptr) y.at = plus(y.at, warp.template read_vector<Out>(step.bias.values).at);
  return y;
}

template <bool WantsDx, KernelPolicy P, Floating T, int In, int Out>
__device__ RowValues<P, In> backward(const RowWarp<P>& warp, const LinearStep<T, In, Out> step,
                                     const RowValues<P, Out>& dy) {
  const WeightGemm<Major::mn, P, In, Out> gemm(warp, step);
  const MegakernelLayout& layout = warp.layout();
  const auto words = dy.rounded();
  const bool spilled = step.saved >= first_spilled;
  __syncthreads();
  if (WantsDx && gemm.streams()) gemm.start_chunk();
  const auto rows = warp.template own_rows<Out>(layout.work_tile);
  warp.template store<Out>(rows, words);
  if (spilled) {
    typename RowValues<P, In>::Rounded x;
    warp.restore(step.saved, x);
    warp.template store<In>(warp.template own_rows<In>(layout.input_tile), x);
  }
  warp.publish();
  const auto all = warp.template tile<Out>(layout.work_tile);
  if (step.weight.sums != nowhere)
    add_weight_gradient(warp, step.weight.sums, all, warp.template tile<In>(spilled ? layout.input_tile : step.saved));
  if (step.bias.sums != nowhere) warp.template add_column_sums<Out>(all, step.bias.sums);
  return WantsDx ? gemm(rows, words) : RowValues<P, In>{};
}

}  // namespace laminate::detail::gpu
