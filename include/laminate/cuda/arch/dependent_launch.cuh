#pragma once
/// Programmatic dependent launch, from sm_90 on: a kernel may start while the one before it on its stream still runs.
/// On other cards, and in a kernel that was not launched `early`, these do nothing.

namespace laminate::detail::gpu {

/// The next kernel may start, once every block of this one has said so or ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the kernel before has ended. Until then, a kernel may touch memory only to prefetch it.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace laminate::detail::gpu
