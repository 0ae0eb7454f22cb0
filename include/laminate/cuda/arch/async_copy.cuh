#pragma once
/// cp.async: asynchronous copies from global to shared memory, from sm_80 on.

#include <cstdint>

namespace laminate::detail::gpu {

/// Starts filling 16 bytes of shared memory: with the first `bytes` at `from`, and then with zeros.
__device__ inline void copy_some_async(std::uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

/// Copies all 16, or unless `present` none.
__device__ inline void copy_async(std::uint32_t to, const void* from, bool present = true) {
  copy_some_async(to, from, present ? 16 : 0);
}

/// Commits the copies that this thread has started since its previous commit, as one group.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups are unfinished.
template <int Pending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Prefetches the cache line of `at` into L2.
__device__ inline void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

}  // namespace laminate::detail::gpu
