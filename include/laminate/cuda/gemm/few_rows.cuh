#pragma once
/// x Wᵀ for a few rows of x, as in generation, where the time is that of reading W once.
///
/// A block takes 16 rows of W and 8 of x. Its warps share out K in steps of 64, and feed mma.sync straight from global
/// memory: a lane's 16 bytes stand for other indices of K than the instruction's layout says, but for the same in both
/// operands. The warps' sums meet in shared memory.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/dependent_launch.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/mma.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/gemm.hpp>

namespace laminate::detail::gpu {

struct FewRows {
  static constexpr int warps = 8, weight_rows = 16, rows = 8, step = 64;
  static constexpr int prefetched = 4096;  ///< how much of K a block asks L2 for, while the kernel before it still runs
  static constexpr int most_terms = 2;
  static constexpr Index most_rows = 32;

  Factors<bf16> terms[most_terms];  ///< the second may be empty
  unsigned groups;                  ///< of rows of x. Neighbouring blocks take them, and so share W in L2
};

/// Adds this warp's share of one term.
__device__ inline void add_few_rows(const Factors<bf16>& term, int top, int left, float (&acc)[4]) {
  constexpr int steps = 2;  // whose reads are in flight at once
  const auto k = static_cast<int>(term.a.cols);
  const int row = lane_id() / 4;
  const auto start_of = [&](View<const bf16> view, int own) {
    return &view(min(own, static_cast<int>(view.rows) - 1), 0);
  };
  const bf16* const from[] = {start_of(term.b, left + row), start_of(term.b, left + row + 8),
                              start_of(term.a, top + row)};
  const int own = static_cast<int>(threadIdx.x / warp_size) * FewRows::step + lane_id() % 4 * 8;
#pragma unroll 1
  for (int first = 0; first < k; first += steps * FewRows::warps * FewRows::step) {
    uint4 cells[2 * steps][3];
#pragma unroll
    for (int i = 0; i < 2 * steps; ++i) {
      const int col = first + own + i / 2 * FewRows::warps * FewRows::step + i % 2 * 32;
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        const auto* at = reinterpret_cast<const uint4*>(from[j] + col);
        cells[i][j] = col >= k ? uint4{} : j < 2 ? __ldcs(at) : *at;
      }
    }
#pragma unroll
    for (const auto& [upper, lower, x] : cells) {
      const std::uint32_t a[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      mma_bf16(acc, a, x.x, x.y);
      mma_bf16(acc, a + 4, x.z, x.w);
    }
  }
}

template <Epilogue E>
__global__ void __launch_bounds__(FewRows::warps* warp_size, 3) few_rows_kernel(FewRows problem, E epilogue) {
  __shared__ Pack<float, row_padding> sums[FewRows::warps][FewRows::rows][FewRows::weight_rows / row_padding];
  const auto top = static_cast<int>(blockIdx.x % problem.groups) * FewRows::rows;
  const auto left = static_cast<int>(blockIdx.x / problem.groups) * FewRows::weight_rows;
  const auto& [x, weight] = problem.terms[0];
  const auto thread = static_cast<int>(threadIdx.x);
  if (left + thread / 16 < weight.rows) {
    for (int col = thread % 16 * 64; col < min(static_cast<int>(weight.cols), FewRows::prefetched); col += 16 * 64)
      prefetch(&weight(left + thread / 16, col));
  }
  await_previous_kernel();
  let_next_kernel_start();
  if (!epilogue.begin()) return;

  const Cell<row_padding> at{top + thread / 2, left + thread % 2 * row_padding};
  const bool finishes = thread < 2 * FewRows::rows && at.row < x.rows && at.col < weight.rows;
  decltype(epilogue.fetch(at)) fetched{};
  if (finishes) fetched = epilogue.fetch(at);
  float acc[4]{};
#pragma unroll
  for (const Factors<bf16>& term : problem.terms) add_few_rows(term, top, left, acc);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[thread / warp_size][fragment_col() + i % 2][half_of(i)][fragment_row(0)] = acc[i];
  __syncthreads();
  if (!finishes) return;
  Pack<float, row_padding> total{};
  for (const auto& own : sums) total = plus(total, own[thread / 2][thread % 2]);
  epilogue.finish(at, total, fetched);
}

/// A small W is no faster here than anywhere else.
inline bool has_few_rows(const Gemm<Form::abt, bf16>& gemm) {
  const auto in_cells = [](const Factors<bf16>& term) { return term.a.cols % row_padding == 0; };
  return gemm.rows() <= FewRows::most_rows && gemm.cols() * gemm.k() >= Index{1} << 18 &&
         gemm.terms.size() <= FewRows::most_terms && std::ranges::all_of(gemm.terms, in_cells);
}

template <Epilogue E>
void few_rows_gemm(CudaQueue& queue, std::string_view name, const Gemm<Form::abt, bf16>& gemm, const E& epilogue) {
  FewRows problem{.terms = {}, .groups = static_cast<unsigned>(ceil_div<Index>(gemm.rows(), FewRows::rows))};
  std::ranges::copy(gemm.terms, problem.terms);
  const auto blocks = static_cast<unsigned>(ceil_div<Index>(gemm.cols(), FewRows::weight_rows)) * problem.groups;
  queue.launch(message(name, " for few rows"), [&](cudaStream_t stream) {
    launch_kernel(few_rows_kernel<E>,
                  {.stream = stream,
                   .grid = blocks,
                   .block = FewRows::warps * warp_size,
                   .early = queue.device().traits().dependent_launch},
                  problem, epilogue);
  });
}

}  // namespace laminate::detail::gpu
