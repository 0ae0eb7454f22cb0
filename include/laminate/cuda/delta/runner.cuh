#pragma once

#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/delta_rule.hpp>

namespace laminate::detail::gpu {

/// ops/operations.hpp has the contracts.
template <std::same_as<bf16> T>
DeltaChunks run_delta_chunks(CudaQueue& queue, const DeltaProblem<T>& problem, View<T> out, View<float> final,
                             bool saves);

template <std::same_as<bf16> T>
void run_delta_chunks_backward(CudaQueue& queue, const DeltaProblem<T>& problem, const DeltaChunks& chunks,
                               const DeltaGradient<T>& gradient);

/// One token, as in generation, would fill too little of a chunk.
template <Floating T>
bool suits_delta_chunks(CudaQueue& queue, const DeltaProblem<T>& problem) {
  const DeltaHeads& heads = problem.heads;
  if (problem.length == 1) return false;
  if (std::same_as<T, bf16> && (heads.key_dim | heads.value_dim) % row_padding == 0 && heads.key_dim <= 128 &&
      heads.value_dim <= 128)
    return true;
  queue.log().note_slow_path(
      "the gated delta rule runs a token at a time, since only bf16 heads of a multiple of 8 up to 128 have kernels");
  return false;
}

}  // namespace laminate::detail::gpu

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/delta/runner-inl.cuh>
#endif
