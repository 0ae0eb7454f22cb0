#pragma once
/// The encodings in the megakernel. Each lane computes the features that it is to hold, straight from the coordinates.

#include <laminate/cuda/megakernel/row_warp.cuh>

namespace laminate::detail::gpu {

template <int Count, KernelPolicy P>
__device__ Few<float, Count> read_point(const RowWarp<P>& warp, int half) {
  Few<float, Count> point;
#pragma unroll
  for (int axis = 0; axis < Count; ++axis) point[axis] = warp.template row_of<float>(warp.arguments.input, half)[axis];
  return point;
}

template <KernelPolicy P, FeatureMap F>
__device__ RowValues<P, F::out> forward(const RowWarp<P>& warp, const FeatureStep<F>& step,
                                        const RowValues<P, F::in>& /*x*/) {
  RowValues<P, F::out> y{};
#pragma unroll
  for (int i = 0; i < y.count; i += 2) {
    if (!warp.template inside<F::out>(i)) continue;
    const auto both =
        step.map.pair(warp.template row_of<float>(warp.arguments.input, half_of(i)), warp.template col<F::out>(i));
    y.at[i] = both[0];
    y.at[i + 1] = both[1];
  }
  return y;
}

template <bool WantsDx, KernelPolicy P, FeatureMap F>
__device__ RowValues<P, F::in> backward(const RowWarp<P>& /*warp*/, const FeatureStep<F>& /*step*/,
                                        const RowValues<P, F::out>& /*dy*/) {
  return {};
}

/// How many of an entry's features move as one.
template <TableLookup F>
inline constexpr int table_run = F::features % 2 == 0 ? 2 : 1;

/// Two neighbouring lanes hold four adjacent columns of a row, and look them up together: each takes one side of the
/// cell, so that their two entries mostly go as one request. `visit(column, offset, weight)` gets the column among
/// the four, and where in the table the `table_run` elements from there on lie.
template <KernelPolicy P, Floating T, TableLookup F, Callable<int, int, float> Visit>
__device__ void each_entry(const RowWarp<P>& warp, const TableStep<T, F>& step, const Few<float, F::in>& point, int i,
                           const Visit& visit) {
#pragma unroll
  for (int column = 0; column < 4; column += table_run<F>) {
    const int col = (warp.template col<F::out>(i) & ~3) + column;
    if (F::out < P::padded(F::out) && col >= F::out) continue;
    step.lookup.each_corner(point.values, col, warp.lane % 2, [&](int entry, float weight) {
      visit(column, entry * step.entry_stride + col % F::features, weight);
    });
  }
}

template <KernelPolicy P, Floating T, TableLookup F>
__device__ RowValues<P, F::out> forward(const RowWarp<P>& warp, const TableStep<T, F>& step,
                                        const RowValues<P, F::in>& /*x*/) {
  const Few<float, F::in> points[] = {read_point<F::in>(warp, 0), read_point<F::in>(warp, 1)};
  const bool second = warp.lane % 2 != 0;
  RowValues<P, F::out> y;
#pragma unroll
  for (int i = 0; i < y.count; i += 2) {
    Pack<float, 4> sums{};
    each_entry(warp, step, points[half_of(i)], i, [&](int column, int offset, float weight) {
      if constexpr (table_run<F> == 2) {
        const auto pair = widen(read_aligned<Stored<T, 2>>(step.stored.data + offset));
        for (int k = 0; k < 2; ++k) sums[column + k] += weight * pair[k];
      } else {
        sums[column] += weight * convert<float>(step.stored.data[offset]);
      }
    });
    for (int k = 0; k < 2; ++k)
      y.at[i + k] = (second ? sums[2 + k] : sums[k]) + __shfl_xor_sync(whole_warp, second ? sums[k] : sums[2 + k], 1);
  }
  return y;
}

template <bool WantsDx, KernelPolicy P, Floating T, TableLookup F>
__device__ RowValues<P, F::in> backward(const RowWarp<P>& warp, const TableStep<T, F>& step,
                                        const RowValues<P, F::out>& dy) {
  if (step.sums == nullptr) return {};
  const Few<float, F::in> points[] = {read_point<F::in>(warp, 0), read_point<F::in>(warp, 1)};
  const bool second = warp.lane % 2 != 0;
#pragma unroll
  for (int i = 0; i < dy.count; i += 2) {
    Pack<float, 4> four;
    for (int k = 0; k < 2; ++k) {
      const float other = __shfl_xor_sync(whole_warp, dy.at[i + k], 1);
      four[k] = second ? other : dy.at[i + k];
      four[2 + k] = second ? dy.at[i + k] : other;
    }
    each_entry(warp, step, points[half_of(i)], i, [&](int column, int offset, float weight) {
      atomic_add(step.sums + offset, lanes<table_run<F>>([&](int k) { return weight * four[column + k]; }));
    });
  }
  return {};
}

}  // namespace laminate::detail::gpu
