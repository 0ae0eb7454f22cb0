#pragma once
/// The whole-stack kernel. Each block takes a few rows through every step of forward, loss and backward. It is
/// compiled for the kinds of step that a net's type expands into, and told their order when it is launched.

#include <cstring>
#include <laminate/core/steps.hpp>
#include <laminate/cuda/reduce.cuh>
#include <laminate/cuda/stack/warp_product.cuh>

namespace laminate::detail::gpu {

inline constexpr int stack_warps = 16;
inline constexpr int stack_threads = stack_warps * warp_size;

/// Steps of any kind, one after another. Each is a word with its kind and length, and then its bytes.
struct StepProgram {
  static constexpr int capacity = 1024;

  int rows = 0;
  int block_rows = 0;
  bool strict = false;
  int used = 0;
  uint4 words[capacity];

  /// Returns false if there is no room.
  template <Functor Step>
  bool append(int kind, const Step& step) {
    static_assert(alignof(Step) <= sizeof(uint4));
    constexpr int length = 1 + ceil_div(sizeof(Step), sizeof(uint4));
    if (used + length > capacity) return false;
    words[used] = {static_cast<unsigned>(kind), length, 0, 0};
    std::memcpy(static_cast<void*>(&words[used + 1]), &step, sizeof step);
    used += length;
    return true;
  }
};

/// One block's rows, and how it runs each kind of step on them.
struct StackBlock {
  int first;
  int end;
  bool strict;
  float* tallies;

  template <Form F, Floating T, Epilogue E>
  __device__ void run(ProductStep<F, T, E> step) const {
    constexpr int side = WarpProduct<F, T>::side;
    if (!step.epilogue.begin()) return;
    const int across = ceil_div(static_cast<int>(F == Form::abt ? step.term.b.rows : step.term.b.cols), side);
    for (int square = static_cast<int>(threadIdx.y); square < ceil_div(end - first, side) * across;
         square += stack_warps) {
      WarpProduct<F, T> product(step.term, end, first + square / across * side, square % across * side);
      decltype(step.epilogue.fetch(Cell<4>{})) fetched[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (product.inside(half)) fetched[half] = step.epilogue.fetch(product.cell(half));
      }
      product.add(0, 1, strict && sizeof(T) == 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (product.inside(half)) step.epilogue.finish(product.cell(half), product.sums[half], fetched[half]);
      }
    }
  }

  template <Source S, Epilogue E>
  __device__ void run(MapStep<S, E> step) const {
    if (!step.epilogue.begin()) return;
    const int across = ceil_div(static_cast<int>(step.cols), 4);
    for (int cell = static_cast<int>(threadIdx.y * warp_size + threadIdx.x); cell < (end - first) * across;
         cell += stack_threads) {
      const Cell<4> at{first + cell / across, cell % across * 4};
      step.epilogue.finish(at, step.source(at), step.epilogue.fetch(at));
    }
  }

  template <RowFunctor F>
  __device__ void run(RowsStep<F> step) const {
    for (int row = first + static_cast<int>(threadIdx.y); row < end; row += stack_warps)
      step.functor(team_for<F>(row, step.cols));
  }

  template <RowFunctor F>
  __device__ void run(TallyStep<F> step) const {
    const View<float> own{tallies, step.sums ? min(stack_warps, end - first) : 0, step.cols, widest_in_stack};
    tally_rows(step.functor, first, end, stack_warps, own, step.sums);
  }
};

template <Functor... Steps>
__global__ void __launch_bounds__(stack_threads) stack_kernel(const __grid_constant__ StepProgram program) {
  __shared__ uint4 words[StepProgram::capacity];  // the constant cache would miss on every step
  __shared__ __align__(16) float tallies[stack_warps * widest_in_stack];
  static_assert(sizeof words + sizeof tallies <= portable_shared_bytes);
  const uint4* source = program.words;
  asm("" : "+l"(source));  // a plain pointer, whose loads coalesce
  for (int i = static_cast<int>(threadIdx.y * warp_size + threadIdx.x); i < program.used; i += stack_threads)
    words[i] = source[i];
  const int first = static_cast<int>(blockIdx.x) * program.block_rows;
  const StackBlock block{first, min(first + program.block_rows, program.rows), program.strict, tallies};
  for (int at = 0; at < program.used; at += static_cast<int>(words[at].y)) {
    __syncthreads();
    unsigned kind = 0;
    ((words[at].x == kind++ ? block.run(*reinterpret_cast<const Steps*>(&words[at + 1])) : void()), ...);
  }
}

template <Functor... Steps>
void run_stack(cudaStream_t stream, const StepProgram& program) {
  stack_kernel<Steps...>
      <<<ceil_div(program.rows, program.block_rows), dim3(warp_size, stack_warps), 0, stream>>>(program);
}

}  // namespace laminate::detail::gpu
