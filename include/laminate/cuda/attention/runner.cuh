#pragma once

/// Runs attention on the kernels that choice.cuh picks.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/attention.hpp>

namespace laminate::detail::gpu {

template <Floating T>
void run_attention(CudaQueue& queue, const AttentionShape& shape, View<const T> qkv, View<T> out, View<float> log_sums);

/// The compiled library has this for the epilogues Store, Rotate and NormHeadsGradient.
template <Floating T, Epilogue E>
void run_attention_backward(CudaQueue& queue, const AttentionShape& shape, const AttentionGradient<T>& io,
                            const E& epilogue);

}  // namespace laminate::detail::gpu

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/attention/runner-inl.cuh>
#endif
