#pragma once
/// How the Hopper GEMM differs in FP8. A K tile is then 128 codes, and so one block of each operand. The tensor
/// cores sum it on its own, and the consumer adds that sum, times the two blocks' scales, to its fp32 accumulators. It
/// leaves the tensor cores idle meanwhile, so the schedule is always the cooperative one:
///
///   consumer 0   | wgmma left | add | wait | wgmma right | add |
///   consumer 1         | wait  | wgmma left | add | wait | wgmma right |

#include <laminate/core/fp8.hpp>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/ops/gemm.hpp>

namespace laminate::detail::sm90 {

/// A Problem whose elements are pairs of codes. Its `block_scales` are Factors<float>, by block of each operand.
template <class P>
concept Fp8Problem = requires(const P problem) { problem.block_scales; };

/// The scales of a K tile, for the left and the right half of a tile of 128 × 256. Blocks past the result's edge take
/// the last scale.
__device__ inline float2 tile_scales(const Factors<float>& scales, TileCoord coord, int k_tile) {
  constexpr int block = fp8_block;
  const auto of = [&](View<const float> blocks, int first) {
    return __ldg(&blocks(min(first / block, static_cast<int>(blocks.rows) - 1), k_tile));
  };
  const float a = of(scales.a, coord.row);
  return {a * of(scales.b, coord.col), a * of(scales.b, coord.col + block)};
}

/// Adds one K tile to a warpgroup's accumulators. `release` is called once the operands have been read.
template <std::invocable Release>
__device__ void add_fp8_tile(float (&acc)[128], std::uint32_t a, std::uint32_t b, float2 scales,
                             const Release& release) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float sums[64];
#if __CUDACC_VER_MAJOR__ < 13  // see GemmBlock::consume
    for (float& sum : sums) sum = 0;
#endif
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < k_steps_per_box; ++step) wgmma_fp8(sums, {a}, {b + half * 2 * box_bytes}, step, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(sums);
    if (half == 1) release();
#pragma unroll
    for (int i = 0; i < 64; ++i) acc[64 * half + i] += sums[i] * (half == 0 ? scales.x : scales.y);
    fence_operand(acc);  // or the next wgmma would start first, and need further registers
  }
}

}  // namespace laminate::detail::sm90
