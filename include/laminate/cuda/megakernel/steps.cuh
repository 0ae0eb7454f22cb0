#pragma once
/// Forward and backward for each kind of step. Unless `WantsDx`, backward may return anything.

#include <laminate/core/math.hpp>
#include <laminate/cuda/megakernel/encodings.cuh>
#include <laminate/cuda/megakernel/linear.cuh>

namespace laminate::detail::gpu {

/// What an activation saves: its derivative, in the compute type or as a bit for each value.
template <KernelPolicy P, int Width, bool Binary>
using Slopes =
    std::conditional_t<Binary, Pack<std::uint32_t, (P::count(Width) + 31) / 32>, typename RowValues<P, Width>::Rounded>;

template <KernelPolicy P, int Width, Functor F, bool Binary>
__device__ RowValues<P, Width> forward(const RowWarp<P>& warp, const ActivationStep<F, Binary> step,
                                       const RowValues<P, Width>& x) {
  const auto y = warp.template values<Width>([&](int i) { return step.function(x.at[i]); });
  if constexpr (P::trains) {
    const auto slopes = warp.template values<Width>([&](int i) { return step.function.derivative(x.at[i]); });
    Slopes<P, Width, Binary> saved{};
    if constexpr (Binary) {
#pragma unroll
      for (int i = 0; i < x.count; ++i) saved[i / 32] |= slopes.at[i] != 0 ? 1U << i % 32U : 0;
    } else {
      saved = slopes.rounded();
    }
    warp.save(step.saved, saved);
  }
  return y;
}

template <bool WantsDx, KernelPolicy P, int Width, Functor F, bool Binary>
__device__ RowValues<P, Width> backward(const RowWarp<P>& warp, const ActivationStep<F, Binary> step,
                                        const RowValues<P, Width>& dy) {
  Slopes<P, Width, Binary> saved;
  warp.restore(step.saved, saved);
  if constexpr (Binary) {
    return warp.template values<Width>([&](int i) { return (saved[i / 32] >> i % 32U & 1U) != 0 ? dy.at[i] : 0; });
  } else {
    return {times(dy.at, widen(saved))};
  }
}

template <KernelPolicy P, Floating T, int Width, bool Centred, bool Offset>
__device__ RowValues<P, Width> times_weights(const RowWarp<P>& warp, const NormStep<T, Width, Centred, Offset> step,
                                             const RowValues<P, Width>& x) {
  if (step.weight.values == nullptr) return x;
  const auto weights = warp.template read_vector<Width>(step.weight.values);
  return warp.template values<Width>([&](int i) { return x.at[i] * (Offset ? 1 + weights.at[i] : weights.at[i]); });
}

template <KernelPolicy P, Floating T, int Width, bool Centred, bool Offset>
__device__ RowValues<P, Width> forward(const RowWarp<P>& warp, const NormStep<T, Width, Centred, Offset> step,
                                       const RowValues<P, Width>& x) {
  const auto sums = Centred ? warp.template sum_rows<Width>([&](int i) { return x.at[i]; }) : Pack<float, 2>{};
  const auto centred = [&](int i) { return x.at[i] - sums[half_of(i)] * (1.0F / Width); };
  const auto squares = warp.template sum_rows<Width>([&](int i) { return centred(i) * centred(i); });
  const auto scales = lanes<2>([&](int half) { return math::rsqrt(squares[half] * (1.0F / Width) + step.eps); });
  const auto unit = warp.template values<Width>([&](int i) { return centred(i) * scales[half_of(i)]; });
  if constexpr (P::trains) {
    warp.save(step.saved, scales);
    warp.save(step.saved + int{sizeof scales} * warp.threads, unit.rounded());
  }
  auto y = times_weights(warp, step, unit);
  if (step.bias.values != nullptr) y.at = plus(y.at, warp.template read_vector<Width>(step.bias.values).at);
  return y;
}

/// NormGradientRows has the formula.
template <bool WantsDx, KernelPolicy P, Floating T, int Width, bool Centred, bool Offset>
__device__ RowValues<P, Width> backward(const RowWarp<P>& warp, const NormStep<T, Width, Centred, Offset> step,
                                        const RowValues<P, Width>& dy) {
  Pack<float, 2> scales;
  typename RowValues<P, Width>::Rounded saved;
  warp.restore(step.saved, scales);
  warp.restore(step.saved + int{sizeof scales} * warp.threads, saved);
  const auto unit = widen(saved);
  const auto learn = [&](Place sums, const RowValues<P, Width>& terms) {
    if (sums == nowhere) return;
    __syncthreads();
    warp.template store<Width>(warp.template own_rows<Width>(warp.layout().work_tile), terms.rounded());
    __syncthreads();
    warp.template add_column_sums<Width>(warp.template tile<Width>(warp.layout().work_tile), sums);
  };
  learn(step.weight.sums, {times(dy.at, unit)});
  learn(step.bias.sums, dy);
  const auto g = times_weights(warp, step, dy);
  const auto shifts = Centred ? warp.template sum_rows<Width>([&](int i) { return g.at[i]; }) : Pack<float, 2>{};
  const auto slopes = warp.template sum_rows<Width>([&](int i) { return g.at[i] * unit[i]; });
  return warp.template values<Width>([&](int i) {
    const int half = half_of(i);
    return scales[half] * (g.at[i] - (shifts[half] + unit[i] * slopes[half]) * (1.0F / Width));
  });
}

template <KernelPolicy P, int Width, NetStep Body>
__device__ RowValues<P, Width> forward(const RowWarp<P>& warp, const ResidualStep<Body>& step,
                                       const RowValues<P, Width>& x) {
  return {plus(x.at, forward(warp, step.body, x).at)};
}

template <bool WantsDx, KernelPolicy P, int Width, NetStep Body>
__device__ RowValues<P, Width> backward(const RowWarp<P>& warp, const ResidualStep<Body>& step,
                                        const RowValues<P, Width>& dy) {
  return {plus(dy.at, backward<WantsDx>(warp, step.body, dy).at)};
}

template <KernelPolicy P, int Width, NetStep Block, int Capacity>
__device__ RowValues<P, Width> forward(const RowWarp<P>& warp, const RepeatStep<Block, Capacity>& step,
                                       RowValues<P, Width> x) {
#pragma unroll 1
  for (int index = 0; index < step.count; ++index) x = forward(warp, step[index], x);
  return x;
}

template <bool WantsDx, KernelPolicy P, int Width, NetStep Block, int Capacity>
__device__ RowValues<P, Width> backward(const RowWarp<P>& warp, const RepeatStep<Block, Capacity>& step,
                                        RowValues<P, Width> dy) {
#pragma unroll 1
  for (int index = step.count - 1; index >= 0; --index) dy = backward<true>(warp, step[index], dy);
  return dy;
}

/// In a long net, all layers of one type share these two functions.
template <KernelPolicy P, int Width, NetStep Step>
__device__ __noinline__ auto outlined_forward(const RowWarp<P>& warp, const Step& step, RowValues<P, Width> x) {
  return forward(warp, step, x);
}

template <bool WantsDx, KernelPolicy P, int Width, NetStep Step>
__device__ __noinline__ auto outlined_backward(const RowWarp<P>& warp, const Step& step, RowValues<P, Width> dy) {
  return backward<WantsDx>(warp, step, dy);
}

/// Runs `Count` of a stack's steps, from `First` on.
template <int First, int Count, KernelPolicy P, int Width, NetStep Stack>
__device__ auto forward_through(const RowWarp<P>& warp, const Stack& stack, const RowValues<P, Width>& x) {
  if constexpr (constexpr int half = Count / 2; half > 0) {
    return forward_through<First + half, Count - half>(warp, stack, forward_through<First, half>(warp, stack, x));
  } else if constexpr (P::outlines) {
    return outlined_forward(warp, nth<First>(stack), x);
  } else {
    return forward(warp, nth<First>(stack), x);
  }
}

/// `WantsDx` is for the first of those steps.
template <bool WantsDx, int First, int Count, KernelPolicy P, int Width, NetStep Stack>
__device__ auto backward_through(const RowWarp<P>& warp, const Stack& stack, const RowValues<P, Width>& dy) {
  if constexpr (constexpr int half = Count / 2; half > 0) {
    return backward_through<WantsDx, First, half>(warp, stack,
                                                  backward_through<true, First + half, Count - half>(warp, stack, dy));
  } else if constexpr (P::outlines) {
    return outlined_backward<WantsDx>(warp, nth<First>(stack), dy);
  } else {
    return backward<WantsDx>(warp, nth<First>(stack), dy);
  }
}

template <KernelPolicy P, int Width, std::copyable Indices, NetStep... Steps>
__device__ auto forward(const RowWarp<P>& warp, const StackStep<Indices, Steps...>& stack,
                        const RowValues<P, Width>& x) {
  return forward_through<0, sizeof...(Steps)>(warp, stack, x);
}

template <bool WantsDx, KernelPolicy P, int Width, std::copyable Indices, NetStep... Steps>
__device__ auto backward(const RowWarp<P>& warp, const StackStep<Indices, Steps...>& stack,
                         const RowValues<P, Width>& dy) {
  return backward_through<WantsDx, 0, sizeof...(Steps)>(warp, stack, dy);
}

/// Starts to copy the weights that stay in shared memory.
template <KernelPolicy P, NetStep Step>
__device__ void start_weights(const RowWarp<P>& /*warp*/, const Step& /*step*/) {}

template <KernelPolicy P, Floating T, int In, int Out>
__device__ void start_weights(const RowWarp<P>& warp, const LinearStep<T, In, Out> step) {
  const WeightGemm<Major::k, P, In, Out> gemm(warp, step);
  if (!gemm.streams()) gemm.start_chunk();
}

template <KernelPolicy P, NetStep Body>
__device__ void start_weights(const RowWarp<P>& warp, const ResidualStep<Body>& step) {
  start_weights(warp, step.body);
}

template <KernelPolicy P, NetStep Block, int Capacity>
__device__ void start_weights(const RowWarp<P>& warp, const RepeatStep<Block, Capacity>& step) {
#pragma unroll 1
  for (int index = 0; index < step.count; ++index) start_weights(warp, step[index]);
}

template <KernelPolicy P, std::size_t... Is, NetStep... Steps>
__device__ void start_weights(const RowWarp<P>& warp, const StackStep<std::index_sequence<Is...>, Steps...>& stack) {
  (start_weights(warp, nth<Is>(stack)), ...);
}

}  // namespace laminate::detail::gpu
