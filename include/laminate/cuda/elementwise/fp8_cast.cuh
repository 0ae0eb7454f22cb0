#pragma once
/// Casts a bf16 matrix to FP8, as it is or transposed. A thread block takes one block of 128 × 128, and each thread
/// holds 8 × 8 of it in registers, where it can be transposed for nothing.

#include <laminate/core/fp8.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/sizes.cuh>

namespace laminate::detail::gpu {

struct Fp8Cast {
  View<const bf16> in;       ///< its columns are whole cells
  View<std::uint8_t> codes;  ///< each row is filled with zeros up to the end of its last block
  View<float> scales;        ///< by block of `codes`

  /// Unless it is null, the largest magnitude of a whole operand, as a float's bits, and the one scale follows that.
  /// With no `codes`, the kernel only raises it.
  std::uint32_t* peak = nullptr;
};

__device__ inline std::uint32_t pair_to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_e4m3(low) | to_e4m3(high) << 8U;
#endif
}

/// The largest of the threads' values, for all of them.
__device__ inline std::uint32_t block_maximum(std::uint32_t value) {
  __shared__ std::uint32_t of_warps[block_size / warp_size];
  value = __reduce_max_sync(whole_warp, value);
  if (threadIdx.x % warp_size == 0) of_warps[threadIdx.x / warp_size] = value;
  __syncthreads();
  return __reduce_max_sync(whole_warp, of_warps[threadIdx.x % (block_size / warp_size)]);
}

template <bool Transposes>
__global__ void __launch_bounds__(block_size) fp8_cast_kernel(Fp8Cast cast, unsigned across) {
  const auto down = static_cast<int>(blockIdx.x / across);
  const auto along = static_cast<int>(blockIdx.x % across);
  // Transposing, a warp has 64 rows of 32 columns, so that its reads and its writes are both in runs of 64 bytes.
  const auto thread = static_cast<int>(threadIdx.x);
  const int top = down * fp8_block + 8 * (Transposes ? thread / 128 * 8 + thread % 32 / 4 : thread / 16);
  const int left = along * fp8_block + 8 * (Transposes ? thread % 128 / 32 * 4 + thread % 4 : thread % 16);
  Stored<bf16, 8> rows[8]{};
  std::uint32_t peaks = 0;  // of the even and the odd columns
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (top + i < cast.in.rows && left < cast.in.cols) rows[i] = load_stored(cast.in, Cell<8>{top + i, left});
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) peaks = __vmaxu2(peaks, rows[i / 4][i % 4] & 0x7fff7fffU);
  std::uint32_t peak = block_maximum(max(peaks << 16U, peaks & 0xffff0000U));
  if (!cast.codes) {
    if (thread == 0) atomicMax(cast.peak, peak);
    return;
  }
  if (cast.peak != nullptr) peak = *cast.peak;
  const float scale = fp8_scale(peak);
  if (thread == 0) cast.scales(Transposes ? along : down, Transposes ? down : along) = scale;
  const float factor = 1 / scale;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto value = [&](int j) { return widen(rows[Transposes ? j : i])[Transposes ? i : j] * factor; };
    const auto four = [&](int j) {
      return __byte_perm(pair_to_e4m3(value(j), value(j + 1)), pair_to_e4m3(value(j + 2), value(j + 3)), 0x5410);
    };
    if (const int row = (Transposes ? left : top) + i; row < cast.codes.rows)
      *reinterpret_cast<uint2*>(&cast.codes(row, Transposes ? top : left)) = {four(0), four(4)};
  }
}

template <bool Transposes>
void fp8_cast(cudaStream_t stream, const Fp8Cast& cast) {
  const auto across = static_cast<unsigned>(ceil_div(cast.in.cols, fp8_block));
  const auto blocks = static_cast<unsigned>(ceil_div(cast.in.rows, fp8_block)) * across;
  fp8_cast_kernel<Transposes><<<blocks, block_size, 0, stream>>>(cast, across);
}

}  // namespace laminate::detail::gpu
