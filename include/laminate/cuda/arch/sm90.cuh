#pragma once
/// What all Hopper kernels share: their limits, libcu++'s PTX wrappers, and the names that they take from the portable
/// code.

#include <cstdint>
#include <cuda/ptx>
#include <laminate/cuda/arch/shared.cuh>

namespace laminate::detail::sm90 {

namespace ptx = ::cuda::ptx;

using gpu::block_memory;
using gpu::box_bytes;
using gpu::box_cols;
using gpu::box_row_bytes;
using gpu::box_rows;
using gpu::shared_address;
using gpu::shared_pointer;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool built_for_hopper = true;
#else
inline constexpr bool built_for_hopper = false;
#endif

inline constexpr int warpgroup_size = 128;
inline constexpr int most_shared_bytes = 227 * 1024;

}  // namespace laminate::detail::sm90
