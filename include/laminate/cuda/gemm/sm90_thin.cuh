#pragma once
/// Both ThinGemms in one pass over the matrix, on Hopper. A block takes a rectangle of tiles of 128 × 128, band by
/// band:
///
///                 one strip
///              ┌────┬────┬────┐
///    left ───  │  0 │  1 │  2 │ ──▶ the band's rows of matrix × rightᵀ, summed over this strip
///    left ───  │  3 │  4 │  5 │ ──▶
///              └────┴────┴────┘
///                 ▼    ▼    ▼      the strip's columns of matrixᵀ × left, which stay in registers until the end
///
/// A producer warp loads by TMA. Of each tile, a consumer warpgroup multiplies 64 rows by `right`, and 64 columns by
/// `left`: wgmma reads the same shared memory either way round. Both results are partial sums, in a fixed order.

#include <algorithm>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/elementwise/map.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>
#include <laminate/ops/thin.hpp>

namespace laminate::detail::sm90 {

inline constexpr int thin_tile = 128;
inline constexpr int most_thin_rank = 64;

/// How many tiles' columns a consumer has registers for.
LAMINATE_HD constexpr int most_strip_tiles(int rank) { return rank == 16 ? 8 : 224 / rank; }

/// Both counts are in tiles. The grid is [strips, splits].
struct ThinLayout {
  int strip_tiles, split_bands;
  int strips, splits;
};

/// Finds the rectangle with the least time, in that of reading tiles: wide strips leave few sums of rows, and tall ones
/// few of columns. `rank` is the kernel's.
inline ThinLayout thin_layout(const ThinGemms<bf16>& gemms, int rank, int multiprocessors) {
  const auto across = static_cast<int>(ceil_div<Index>(gemms.matrix.cols, thin_tile));
  const auto bands = static_cast<int>(ceil_div<Index>(gemms.matrix.rows, thin_tile));
  const auto layout_for = [&](int width) {
    const int strips = ceil_div(across, width);
    const int height = ceil_div(bands, std::clamp(multiprocessors / strips, 1, bands));
    return ThinLayout{width, height, strips, ceil_div(bands, height)};
  };
  const auto time_of = [&](const ThinLayout& own) {
    // A block can read about a fifth faster than its share of the card's bandwidth.
    const double longest = ceil_div(own.strips * own.splits, multiprocessors) * own.strip_tiles * own.split_bands / 1.2;
    const double sums = (gemms.right ? 1.0 * own.strips * bands : 0) + 1.0 * own.splits * across;
    return std::max(longest * multiprocessors, 1.0 * across * bands) + sums * 4 * rank / thin_tile;
  };
  ThinLayout best = layout_for(std::min(across, 2));
  for (int width = 3; width <= std::min(across, most_strip_tiles(rank)); ++width) {
    if (time_of(layout_for(width)) < time_of(best)) best = layout_for(width);
  }
  return best;
}

struct ThinProblem {
  CUtensorMap matrix, left, right;
  ThinLayout layout;
  int rows, cols, rank;
  View<float> by_rows;  ///< one [rows, rank] for each strip
  View<float> by_cols;  ///< one [cols, rank], or its transpose, for each split
  bool transposed;
};

/// `Rank` is the problem's, rounded up to 16. TMA fills the rest with zeros.
template <int Rank, bool ByRows>
class ThinBlock {
  static constexpr int half_bytes = 2 * box_bytes;  // 128 rows of 64 columns
  static constexpr int right_bytes = ByRows ? 2 * Rank * box_row_bytes : 0;
  static constexpr int stage_bytes = 2 * half_bytes + right_bytes;
  static constexpr int stages = (most_shared_bytes - 1024 - 2 * half_bytes) / stage_bytes;

public:
  static constexpr int threads = 2 * warpgroup_size + 32;
  static constexpr int shared_bytes = 1024 + 2 * half_bytes + stages * stage_bytes;

  __device__ explicit ThinBlock(const ThinProblem& problem)
      : problem_(problem),
        barriers_{shared_address(block_memory())},
        first_col_(static_cast<int>(blockIdx.x) * problem.layout.strip_tiles * thin_tile),
        first_row_(static_cast<int>(blockIdx.y) * problem.layout.split_bands * thin_tile),
        tiles_(min(problem.layout.strip_tiles, ceil_div(problem.cols - first_col_, thin_tile))),
        bands_(min(problem.layout.split_bands, ceil_div(problem.rows - first_row_, thin_tile))) {}

  __device__ void init() const {
    for (int index = 0; index < stages + 2; ++index) barriers_[index].init(8);
  }

  __device__ void produce() const {
    PipelineState<stages> state;
    for (int band = 0; band < bands_; ++band) {
      const int row = first_row_ + band * thin_tile;
      tma_load(left(band), problem_.left, row, 0, left_barriers(band).producer_acquire(band / 2 % 2, half_bytes));
      for (int tile = 0; tile < tiles_; ++tile, state.advance()) {
        const Mbarrier barrier = barriers_[state.stage].producer_acquire(state.phase, stage_bytes);
        for (int half = 0; half < 2; ++half) {
          const int col = first_col_ + tile * thin_tile + half * box_rows;
          tma_load(stage(state) + half * half_bytes, problem_.matrix, row, col, barrier);
          if (ByRows) tma_load(stage(state) + 2 * half_bytes + half * right_bytes / 2, problem_.right, 0, col, barrier);
        }
      }
    }
  }

  __device__ void consume(int group) const {
    constexpr int steps = thin_tile / gpu::MmaTraits<bf16>::mma_k;
    const int own = group * box_rows + uniform_warp() % 4 * 16;  // this warp's first row, or column, of a tile
    float by_cols[most_strip_tiles(Rank)][Rank / 2]{};
    PipelineState<stages> state;
    for (int band = 0; band < bands_; ++band) {
      float by_rows[Rank / 2]{};
      left_barriers(band).full().wait(band / 2 % 2);
#pragma unroll
      for (int tile = 0; tile < most_strip_tiles(Rank); ++tile) {
        if (tile >= tiles_) break;
        barriers_[state.stage].full().wait(state.phase);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          wgmma<bf16>(by_cols[tile], SharedTile<Major::mn, thin_tile>{stage(state) + group * half_bytes},
                      SharedTile<Major::mn, thin_tile>{left(band)}, step, true);
          if constexpr (ByRows) {
            wgmma<bf16>(by_rows, SharedTile<Major::k, thin_tile>{stage(state) + group * box_bytes},
                        SharedTile<Major::k, Rank>{stage(state) + 2 * half_bytes}, step, true);
          }
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_operand(by_cols[tile]);
        if constexpr (ByRows) fence_operand(by_rows);
        barriers_[state.stage].empty().arrive_as_warp();
        state.advance();
      }
      left_barriers(band).empty().arrive_as_warp();
      if constexpr (ByRows)
        write(by_rows, problem_.by_rows, blockIdx.x, first_row_ + band * thin_tile + own, problem_.rows, false);
    }
#pragma unroll
    for (int tile = 0; tile < most_strip_tiles(Rank); ++tile) {
      if (tile < tiles_)
        write(by_cols[tile], problem_.by_cols, blockIdx.y, first_col_ + tile * thin_tile + own, problem_.cols,
              problem_.transposed);
    }
  }

private:
  __device__ std::uint32_t left(int band) const { return barriers_.address + 1024 + band % 2 * half_bytes; }
  __device__ StageBarriers left_barriers(int band) const { return barriers_[stages + band % 2]; }
  __device__ std::uint32_t stage(PipelineState<stages> state) const {
    return barriers_.address + 1024 + 2 * half_bytes + state.stage * stage_bytes;
  }

  /// Stores a warp's 16 rows, from `top` on, of one part of a result that has `count` rows.
  __device__ void write(const float (&acc)[Rank / 2], View<float> to, Index part, int top, int count,
                        bool transposed) const {
#pragma unroll
    for (int i = 0; i < Rank / 2; i += 2) {
      const int row = top + gpu::fragment_row(gpu::half_of(i));
      const int col = gpu::fragment_col() + gpu::fragment_col_offset(i);
      if (row >= count || col >= problem_.rank) continue;
      if (transposed) {
        to(part * problem_.rank + col, row) = acc[i];
        to(part * problem_.rank + col + 1, row) = acc[i + 1];
      } else {
        store(to, Cell<2>{part * count + row, col}, Pack<float, 2>{acc[i], acc[i + 1]});
      }
    }
  }

  const ThinProblem& problem_;
  StageBarriers barriers_;  // of the stages, and then of left's two buffers
  int first_col_, first_row_, tiles_, bands_;
};

template <int Rank, bool ByRows>
__global__ void __launch_bounds__(ThinBlock<Rank, ByRows>::threads, 1)
    thin_kernel([[maybe_unused]] const __grid_constant__ ThinProblem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const ThinBlock<Rank, ByRows> block(problem);
  if (threadIdx.x == 0) {
    block.init();
    fence_barrier_init();
  }
  __syncthreads();
  if (const int warp = uniform_warp(); warp < 8) {
    block.consume(warp / 4);
  } else if (elect_one()) {
    block.produce();
  }
#else
  __trap();
#endif
}

template <int Rank>
void launch_thin(cudaStream_t stream, const ThinProblem& problem) {
  if constexpr (Rank < most_thin_rank) {
    if (problem.rank > Rank) return launch_thin<Rank + 16>(stream, problem);
  }
  const auto launch = [&]<bool ByRows>(std::bool_constant<ByRows> /*by_rows*/) {
    using Block = ThinBlock<Rank, ByRows>;
    const dim3 grid(problem.layout.strips, problem.layout.splits);
    gpu::launch_kernel(thin_kernel<Rank, ByRows>, {stream, grid, dim3(Block::threads), Block::shared_bytes}, problem);
  };
  problem.by_rows ? launch(std::true_type{}) : launch(std::false_type{});
}

/// The rank must be at most most_thin_rank.
template <std::same_as<bf16> T>
PartialSums<float> thin_gemms(gpu::CudaQueue& queue, std::string_view name, const ThinGemms<T>& gemms) {
  const auto rows = static_cast<int>(gemms.matrix.rows);
  const auto cols = static_cast<int>(gemms.matrix.cols);
  const auto rank = static_cast<int>(gemms.left.cols);
  const int padded = round_up(rank, 16);
  const ThinLayout layout = thin_layout(gemms, padded, queue.device().card().multiprocessors);
  const auto by_cols =
      queue.allocate<float>(Index{layout.splits} * (gemms.transposed ? rank : cols), gemms.transposed ? cols : rank);
  const auto by_rows = gemms.right ? queue.allocate<float>(Index{layout.strips} * rows, rank) : Tensor<float>{};
  queue.run(name, Path::hopper, by_rows ? 2 : 1, [&](cudaStream_t stream) {
    const auto map_of = [](View<const T> view, int box) { return view ? tensor_map(view, {box}) : CUtensorMap{}; };
    launch_thin<gpu::MmaTraits<T>::mma_k>(
        stream, {map_of(gemms.matrix, thin_tile), map_of(gemms.left, thin_tile), map_of(gemms.right, padded), layout,
                 rows, cols, rank, by_rows.view(), by_cols.view(), gemms.transposed});
    if (by_rows) gpu::map(stream, rows, rank, SumOfParts<float>{by_rows, rows, layout.strips}, Store(gemms.by_rows));
  });
  return {by_cols, layout.splits};
}

}  // namespace laminate::detail::sm90
