#pragma once
/// How the Hopper GEMM differs in FP8. A K tile is then 128 codes, and so one block of each operand, with a scale of
/// its own. The tensor cores keep only about 14 bits of a sum, so the consumers promote it to wider totals as they go.
/// Each leaves the tensor cores to the other meanwhile, so the schedule is always the cooperative one:
///
///   consumer 0   | wgmma | scale | wgmma | scale |
///   consumer 1           | wgmma | scale | wgmma | scale |

#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/ops/fp8.hpp>

namespace laminate::detail::sm90 {

/// A Problem whose elements are pairs of codes. It has its Fp8Factors as `codes`.
template <class P>
concept Fp8Problem = requires(const P problem) { problem.codes; };

/// For TMA, an operand is one column of all its blocks.
inline View<const bf16> column_of_blocks(Fp8View operand) {
  return {reinterpret_cast<const bf16*>(operand.codes), operand.blocks() * fp8_block, fp8_block / 2, fp8_block / 2};
}

/// Where in that column a K tile has the operand's rows from `top` on.
__device__ inline TileCoord box_of_codes(unsigned top, int k_tile, int k_tiles) {
  constexpr unsigned block = fp8_block;
  return {static_cast<int>((top / block * k_tiles + k_tile) * block + top % block), 0};
}

/// The scales of a K tile, for the left and the right half of a tile of 128 × 256. Blocks past the result's edge take
/// the last scale.
__device__ inline float2 tile_scales(const Fp8Factors& codes, TileCoord coord, int k_tile) {
  constexpr unsigned block = fp8_block;
  const auto of = [&](Fp8View operand, unsigned first) {
    const unsigned down = min(first, static_cast<unsigned>(operand.rows) - 1) / block;
    return __ldg(operand.scales + down * ceil_div(static_cast<unsigned>(operand.k), block) + k_tile);
  };
  const float a = of(codes.a, coord.row);
  return {a * of(codes.b, coord.col), a * of(codes.b, coord.col + block)};
}

/// A K tile in shared memory, as one consumer warpgroup sees it.
struct Fp8Tile {
  std::uint32_t a;
  std::uint32_t b;
  float2 scales;

  /// Multiplies by as many of B's rows as `sums` has room for, from the left or the right half on.
  template <int Count>
  __device__ void multiply(float (&sums)[Count], int half, bool accumulate) const {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < k_steps_per_box; ++step)
      wgmma_fp8(sums, {a}, {b + half * 2 * box_bytes}, step, accumulate || step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(sums);
  }
};

/// Sums a tile's K tiles into `acc`.
///   add(acc, tile, index, release)  `release` is called once the operands have been read
///   finish(acc)                     after the last
template <Promotion When>
class Fp8Sums;

/// `acc` has the totals. There are registers for the tensor cores' sums of only half the tile beside it.
template <>
class Fp8Sums<Promotion::each_block> {
public:
  template <Callable Release>
  __device__ void add(float (&acc)[128], const Fp8Tile& tile, int /*index*/, const Release& release) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[64];
#if __CUDACC_VER_MAJOR__ < 13  // see GemmBlock::consume
      for (float& sum : sums) sum = 0;
#endif
      tile.multiply(sums, half, /*accumulate=*/false);
      if (half == 1) release();
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[64 * half + i] += sums[i] * (half == 0 ? tile.scales.x : tile.scales.y);
      fence_operand(acc);  // or the next wgmma would start first, and need further registers
    }
  }

  __device__ void finish(float (& /*acc*/)[128]) const {}
};

/// `acc` has the tensor cores' sums, in units of the last tile's scales, and the totals are in bf16. Scales are powers
/// of two, so changing the unit is exact.
template <>
class Fp8Sums<Promotion::seldom> {
public:
  template <Callable Release>
  __device__ void add(float (&acc)[128], const Fp8Tile& tile, int index, const Release& release) {
    const float ratios[] = {math::divide(units_.x, tile.scales.x), math::divide(units_.y, tile.scales.y)};
    // A much smaller unit could overflow the sums, and NaN has to reach the totals.
    const bool promotes = index % tiles_in_run == 0 || !(ratios[0] + ratios[1] <= 256);
    if (promotes && index > 0) promote(acc);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (promotes || ratios[half] == 1) continue;
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[64 * half + i] *= ratios[half];
    }
    units_ = tile.scales;
    fence_operand(acc);
    tile.multiply(acc, 0, !promotes);
    release();
  }

  __device__ void finish(float (&acc)[128]) const {
#pragma unroll
    for (int i = 0; i < 128; ++i) acc[i] = acc[i] * unit(i) + widen(Stored<bf16, 2>{totals_[i / 2]})[i % 2];
  }

private:
  static constexpr int tiles_in_run = 8;

  __device__ float unit(int i) const { return i < 64 ? units_.x : units_.y; }

  __device__ void promote(const float (&acc)[128]) {
#pragma unroll
    for (int i = 0; i < 128; i += 2) {
      asm("fma.rn.bf16x2 %0, %1, %2, %0;"
          : "+r"(totals_[i / 2])
          : "r"(narrow<bf16>(Pack<float, 2>{acc[i], acc[i + 1]})[0]), "r"(__byte_perm(bits_of(unit(i)), 0, 0x3232)));
    }
  }

  std::uint32_t totals_[64]{};
  float2 units_{1, 1};
};

}  // namespace laminate::detail::sm90
