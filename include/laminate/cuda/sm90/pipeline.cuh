#pragma once
/// Hopper's barriers and bulk copies. Shared memory is named by its 32-bit address.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace laminate::detail::sm90 {

inline constexpr int warpgroup_size = 128;

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// This warp's number in its block, in a form that the compiler knows to be the same in every lane.
__device__ inline int uniform_warp() { return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x / 32), 0); }

/// True in one lane of the warp. Code behind it may use the uniform registers that TMA instructions need.
__device__ inline bool elect_one() {
  int elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

/// An mbarrier. A phase completes when all arrivals, and all bytes that were announced, are in.
struct Barrier {
  std::uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  /// Arrives on the same barrier in block `rank` of the cluster.
  __device__ void arrive_in(unsigned rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  __device__ void wait(std::uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// A place in a ring of buffers, and the parity of the lap.
template <int Stages>
struct RingCursor {
  std::uint32_t stage = 0;
  std::uint32_t parity = 0;

  __device__ void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1U;
    }
  }

  __device__ void skip(std::uint32_t count) {
    parity ^= ((stage + count) / Stages) & 1U;
    stage = (stage + count) % Stages;
  }
};

/// Makes freshly initialised barriers visible to the copy engine and to the cluster.
__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Named barrier `id` joins `Threads` threads, of which some wait and the others only signal.
template <int Threads>
__device__ void named_wait(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

template <int Threads>
__device__ void named_signal(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

/// Starts copying the box whose corner is (row, col). Its bytes count towards `barrier`.
__device__ inline void copy_box(std::uint32_t to, const CUtensorMap& map, int row, int col, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address)
      : "memory");
}

/// The same, into the same place in each of a cluster's `Blocks` blocks.
template <int Blocks>
__device__ void broadcast_box(std::uint32_t to, const CUtensorMap& map, int row, int col, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(col), "r"(row), "r"(barrier.address), "h"(static_cast<std::uint16_t>((1U << Blocks) - 1))
      : "memory");
}

/// A warpgroup that only copies gives its registers to those that multiply.
template <int Registers>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace laminate::detail::sm90
