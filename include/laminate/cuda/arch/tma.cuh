#pragma once
/// Asynchronous bulk copies by Hopper's tensor memory accelerator (TMA). Shared memory is named by its 32-bit address.
/// runtime/tensor_map.cuh makes the tensor maps.

#include <cuda.h>

#include <cstdint>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/sm90.cuh>

namespace laminate::detail::sm90 {

/// Starts loading the box whose first element is at (row, col). Its bytes count towards the transaction count of
/// `barrier`.
__device__ inline void tma_load(std::uint32_t to, const CUtensorMap& map, int row, int col, Mbarrier barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared_pointer(to), &map, {col, row},
                            barrier.pointer());
}

/// The same for a head_map, from column `col` of a head.
__device__ inline void tma_load(std::uint32_t to, const CUtensorMap& map, int row, int head, int col,
                                Mbarrier barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared_pointer(to), &map, {col, head, row},
                            barrier.pointer());
}

/// A matrix's load, to the same address and barrier in each block of the cluster whose bit is set in `blocks`.
__device__ inline void tma_load_multicast(std::uint32_t to, const CUtensorMap& map, int row, int col, Mbarrier barrier,
                                          unsigned blocks) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared_pointer(to), &map, {col, row},
                            barrier.pointer(), static_cast<std::uint16_t>(blocks));
}

/// Starts loading contiguous bytes. Their number must be a multiple of 16.
__device__ inline void bulk_load(std::uint32_t to, const void* from, int bytes, Mbarrier barrier) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, shared_pointer(to), from, bytes, barrier.pointer());
}

/// Starts bringing contiguous bytes into L2. Their address and number must be multiples of 16.
__device__ inline void prefetch_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Each thread that has written shared memory calls this before TMA or wgmma may read it.
__device__ inline void fence_async_shared() { ptx::fence_proxy_async(ptx::space_shared); }

/// Starts storing a box from shared memory, with its first element at (row, col).
__device__ inline void tma_store(const CUtensorMap& map, int row, int col, std::uint32_t from) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {col, row}, shared_pointer(from));
}

/// The same for a head_map, from column `col` of a head.
__device__ inline void tma_store(const CUtensorMap& map, int row, int head, int col, std::uint32_t from) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {col, head, row}, shared_pointer(from));
}

/// Starts adding contiguous floats in shared memory to those at `to`, atomically.
__device__ inline void bulk_reduce_add(float* to, std::uint32_t from, int bytes) {
  ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, to, shared_pointer<const float>(from),
                            bytes);
}

__device__ inline void tma_store_commit() { ptx::cp_async_bulk_commit_group(); }

/// Waits until this thread's committed stores have read their shared memory. They may not have reached global memory
/// yet.
__device__ inline void tma_store_wait() { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{}); }

}  // namespace laminate::detail::sm90
