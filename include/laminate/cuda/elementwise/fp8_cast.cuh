#pragma once
/// Casts a source to FP8. A thread block takes one block of 128 × 128, and each thread holds 8 × 8 of it in registers.
/// So the source is evaluated once, for the block's largest value and for the codes of both layouts.

#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/ops/fp8.hpp>

namespace laminate::detail::gpu {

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

/// Column `col` of 4 × 4 bytes, whose rows are every second word from `rows` on.
__device__ inline std::uint32_t byte_column(const std::uint32_t* rows, int col) {
  const unsigned pairs = col < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(rows[0], rows[2], pairs), __byte_perm(rows[4], rows[6], pairs),
                     col % 2 == 0 ? 0x5410 : 0x7632);
}

template <Source S>
__device__ void cast_block(const Fp8Cast<S>& cast, int rows, int down, int along) {
  constexpr int side = fp8_block;
  // A warp has 32 rows of 64 columns, so that it writes whole sectors in both layouts.
  const auto thread = static_cast<int>(threadIdx.x);
  const int top = 8 * (thread / 64 * 4 + thread % 32 / 8);
  const int left = 8 * (thread / 32 % 2 * 8 + thread % 8);
  const auto cols = static_cast<int>(cast.cols);

  // Cells past the edge are read from inside it and then cleared: with no branch between them, all reads start at once.
  Stored<bf16, 8> cells[8];
  std::uint32_t peaks = 0;  // of the even and the odd columns
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Cell<8> at{min(down * side + top + i, rows - 1), min(along * side + left, cols - 8)};
    if constexpr (std::same_as<S, Read<bf16>>) {
      cells[i] = load_stored(cast.source.in, at);
    } else {
      cells[i] = narrow<bf16>(cast.source(at));
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    cells[i / 4][i % 4] &= down * side + top + i / 4 < rows && along * side + left < cols ? ~0U : 0U;
    peaks = __vmaxu2(peaks, cells[i / 4][i % 4] & 0x7fff7fffU);
  }
  const float scale = fp8_scale(block_maximum(max(peaks << 16U, peaks & 0xffff0000U)));
  const float factor = math::divide(1.0F, scale);

  std::uint32_t codes[16];  // two words for each row
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const auto values = widen(cells[i / 2]);
    const auto pair = [&](int j) {
      return pair_to_e4m3(values[i % 2 * 4 + j] * factor, values[i % 2 * 4 + j + 1] * factor);
    };
    codes[i] = __byte_perm(pair(0), pair(2), 0x5410);
  }
  const auto store_rows = [&](Fp8View to, Index block, int offset, const auto& row) {
    if (!to) return;
    if (thread == 0) to.scales[block] = scale;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      *reinterpret_cast<uint2*>(to.codes + block * Fp8View::block_bytes + offset + i * side) = row(i);
  };
  store_rows(cast.plain, down * ceil_div(cols, side) + along, top * side + left,
             [&](int i) { return uint2{codes[2 * i], codes[2 * i + 1]}; });
  store_rows(cast.transposed, along * ceil_div(rows, side) + down, left * side + top,
             [&](int i) { return uint2{byte_column(codes + i / 4, i % 4), byte_column(codes + 8 + i / 4, i % 4)}; });
}

template <Source S>
__global__ void __launch_bounds__(block_size, 4) fp8_cast_kernel(int rows, unsigned across, Fp8Cast<S> cast) {
  cast_block(cast, rows, static_cast<int>(blockIdx.x / across), static_cast<int>(blockIdx.x % across));
}

/// The two casts' blocks are spread evenly among one another. Where both sources read the same part of a tensor, the
/// later therefore finds it in L2.
template <Source S, Source Other>
__global__ void __launch_bounds__(block_size, 3)
    fp8_cast_kernel(int rows, unsigned across, Fp8Cast<S> cast, Fp8Cast<Other> other) {
  const auto down = static_cast<int>(blockIdx.x / across);
  const unsigned place = blockIdx.x % across;
  const auto others = static_cast<std::uint64_t>(ceil_div(other.cols, fp8_block));
  const auto before = static_cast<int>(place * others / across);
  if (static_cast<int>((place + 1) * others / across) > before) {
    cast_block(other, rows, down, before);
  } else {
    cast_block(cast, rows, down, static_cast<int>(place) - before);
  }
}

template <Source... Sources>
void fp8_cast(cudaStream_t stream, Index rows, const Fp8Cast<Sources>&... casts) {
  const auto across = static_cast<unsigned>((ceil_div(casts.cols, fp8_block) + ...));
  const auto blocks = static_cast<unsigned>(ceil_div(rows, fp8_block)) * across;
  fp8_cast_kernel<<<blocks, block_size, 0, stream>>>(static_cast<int>(rows), across, casts...);
}

}  // namespace laminate::detail::gpu
