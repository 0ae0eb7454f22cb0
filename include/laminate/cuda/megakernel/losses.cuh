#pragma once
/// How a net ends in the megakernel. A loss adds to the thread's score and returns its gradient, both divided by the
/// number of the batch's rows. The update corrects for rows that do not count.

#include <laminate/core/math.hpp>
#include <laminate/cuda/megakernel/row_warp.cuh>

namespace laminate::detail::gpu {

/// Whether this lane is the one that counts a row.
template <KernelPolicy P>
__device__ bool leads_row(const RowWarp<P>& warp, int half) {
  return warp.has_row(half) && warp.lane % 4 == 0 && warp.index % P::column_warps == 0;
}

template <int Width, KernelPolicy P, Functor F>
__device__ RowValues<P, Width> read_targets(const RowWarp<P>& warp, const ErrorStep<F>& loss) {
  return loss.targets.data != nullptr ? warp.template read<Width, float>(loss.targets) : RowValues<P, Width>{};
}

template <KernelPolicy P, int Width, Functor F>
__device__ RowValues<P, Width> score(const RowWarp<P>& warp, const ErrorStep<F>& loss, const RowValues<P, Width>& y,
                                     const RowValues<P, Width>& targets, float share, BlockScore& own) {
  for (int half = 0; half < 2; ++half) own.targets += leads_row(warp, half) ? 1 : 0;
  share *= 1.0F / Width;
  return warp.template values<Width>([&](int i) {
    if (!warp.has_row(half_of(i))) return 0.0F;
    own.loss += share * static_cast<float>(loss.function(y.at[i], targets.at[i]));
    return share * static_cast<float>(loss.function.derivative(y.at[i], targets.at[i]));
  });
}

template <int Width, KernelPolicy P, Functor Check>
__device__ Pack<Token, 2> read_targets(const RowWarp<P>& warp, const CrossEntropyStep<Check>& loss) {
  return lanes<2>(
      [&](int half) { return warp.has_row(half) ? *warp.template row_of<Token>(loss.labels, half) : loss.ignored; });
}

template <KernelPolicy P, int Width, Functor Check>
__device__ RowValues<P, Width> score(const RowWarp<P>& warp, const CrossEntropyStep<Check>& loss,
                                     const RowValues<P, Width>& logits, Pack<Token, 2> labels, float share,
                                     BlockScore& own) {
  bool counts[2];
  for (int half = 0; half < 2; ++half) {
    const bool given = labels[half] != loss.ignored;
    counts[half] = given && loss.check(labels[half], Width);
    own.targets += given && leads_row(warp, half) ? 1 : 0;
    own.faults |= given && !counts[half] ? 1 : 0;
  }
  const auto tops = warp.template reduce_rows<Width>(
      math::lowest, [&](int i) { return logits.at[i]; }, [](float a, float b) { return math::max(a, b); });
  const auto shifted = [&](int i) { return logits.at[i] - tops[half_of(i)]; };
  const auto sums = warp.template sum_rows<Width>([&](int i) { return math::exp(shifted(i)); });
  const auto log_sums = lanes<2>([&](int half) { return math::log(sums[half]); });
  return warp.template values<Width>([&](int i) {
    const int half = half_of(i);
    if (!counts[half]) return 0.0F;
    const bool hit = warp.template col<Width>(i) == labels[half];
    if (hit) own.loss += share * (log_sums[half] - shifted(i));
    return share * (math::divide(math::exp(shifted(i)), sums[half]) - (hit ? 1.0F : 0.0F));
  });
}

template <KernelPolicy P, int Width, Floating T>
__device__ void write_output(const RowWarp<P>& warp, View<T> out, const RowValues<P, Width>& y) {
#pragma unroll
  for (int i = 0; i < y.count; i += 2) {
    if (warp.template inside<Width>(i) && warp.has_row(half_of(i)))
      store(out, Cell<2>{warp.row(half_of(i)), warp.template col<Width>(i)}, Pack<float, 2>{y.at[i], y.at[i + 1]});
  }
}

}  // namespace laminate::detail::gpu
