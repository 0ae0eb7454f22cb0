#pragma once
/// Chooses the tiling and the outlet of a Hopper product. docs/kernels.md gives the reasons.

#include <laminate/cuda/sm90/conveyor.cuh>
#include <laminate/cuda/sm90/drain.cuh>
#include <laminate/cuda/sm90/gemm.cuh>

namespace laminate::detail::sm90 {

template <int Stages>
struct Alternating {
  static constexpr int slabs = 2, cols = 128, cluster = 2, stages = Stages;
  static constexpr bool alternate = true;
};

template <class E>
concept Conveyable = Rewriter<E> && E::planes <= 4;

template <Form F, Floating T, Epilogue E>
void product(cudaStream_t stream, int multiprocessors, const Product<F, T>& problem, const E& epilogue) {
  if constexpr (Conveyable<E>) {
    gemm<Alternating<4>, Conveyor<E, Alternating<4>, 12 / E::planes>>(stream, multiprocessors, problem, epilogue);
  } else {
    gemm<Alternating<6>, Drain<E, Alternating<6>>>(stream, multiprocessors, problem, epilogue);
  }
}

}  // namespace laminate::detail::sm90
