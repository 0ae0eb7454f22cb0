#pragma once
/// x Wᵀ for a few rows of x, as in generation, where the time is that of reading W once.
///
/// A block takes 16 rows of W and 8 of x. Its warps share out K in steps of 64, and feed mma.sync straight from global
/// memory: a lane's 16 bytes stand for other indices of K than the instruction's layout says, but for the same in both
/// operands. The warps' sums meet in shared memory.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/dependent_launch.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/mma.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/gemm.hpp>

namespace laminate::detail::gpu {

struct FewRows {
  static constexpr int warps = 8, weight_rows = 16, rows = 8, step = 64;
  static constexpr int resident_blocks = 3;  ///< on each multiprocessor
  static constexpr int most_terms = 2;
  static constexpr Index most_rows = 32;

  Factors<bf16> terms[most_terms];  ///< the second may be empty
  unsigned groups;                  ///< of rows of x. Neighbouring blocks take them, and so share W in L2

  /// The blocks that start while the kernel before still runs, and how much of each of their rows they then ask L2 for.
  unsigned early_blocks;
  int prefetched_bytes;
};

/// For what is read once. A miss brings 256 bytes into L2, which the warp's next reads, or its neighbour's, then find.
__device__ inline uint4 read_streaming(const uint4* from) {
  uint4 bytes;
  asm volatile("ld.global.cs.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
               : "l"(from));
  return bytes;
}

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
        cells[i][j] = col >= k ? uint4{} : j < 2 ? read_streaming(at) : *at;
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
__global__ void __launch_bounds__(FewRows::warps* warp_size, FewRows::resident_blocks)
    few_rows_kernel(FewRows problem, E epilogue) {
  __shared__ Pack<float, row_padding> sums[FewRows::warps][FewRows::rows][FewRows::weight_rows / row_padding];
  const auto top = static_cast<int>(blockIdx.x % problem.groups) * FewRows::rows;
  const auto left = static_cast<int>(blockIdx.x / problem.groups) * FewRows::weight_rows;
  const auto& [x, weight] = problem.terms[0];
  const auto thread = static_cast<int>(threadIdx.x);
#if __CUDA_ARCH__ >= 900
  if (blockIdx.x < problem.early_blocks && top == 0 && thread < FewRows::weight_rows && left + thread < weight.rows)
    sm90::prefetch_to_l2(&weight(left + thread, 0), problem.prefetched_bytes);
#endif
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
         gemm.terms.size() <= FewRows::most_terms && std::all_of(gemm.terms.begin(), gemm.terms.end(), in_cells);
}

template <Epilogue E>
void few_rows_gemm(CudaQueue& queue, std::string_view name, const Gemm<Form::abt, bf16>& gemm, const E& epilogue) {
  constexpr Index prefetched = 12 << 20;  // more would hold up that kernel's own reads
  const auto groups = static_cast<unsigned>(ceil_div<Index>(gemm.rows(), FewRows::rows));
  const auto blocks = static_cast<unsigned>(ceil_div<Index>(gemm.cols(), FewRows::weight_rows)) * groups;
  const auto early = std::min<unsigned>(blocks, FewRows::resident_blocks * queue.multiprocessors());
  const auto row_bytes =
      round_up<Index>(ceil_div<Index>(prefetched * groups, Index{early} * FewRows::weight_rows), 128);
  FewRows problem{
      {}, groups, early, static_cast<int>(std::min<Index>(row_bytes, gemm.terms[0].b.cols * Index{sizeof(bf16)}))};
  std::copy(gemm.terms.begin(), gemm.terms.end(), problem.terms);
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
