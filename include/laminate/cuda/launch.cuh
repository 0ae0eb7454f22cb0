#pragma once
/// Launches a kernel that needs more than the triple chevrons offer.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/check.cuh>

namespace laminate::detail::gpu {

struct LaunchShape {
  cudaStream_t stream;
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;
};

template <Functor... Parameters>
void launch_kernel(void (*kernel)(Parameters...), const LaunchShape& shape,
                   const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{shape.grid,   shape.block, static_cast<std::size_t>(shape.shared_bytes),
                                  shape.stream, &cluster,    shape.cluster > 1 ? 1U : 0U};
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
        "asking for shared memory");
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace laminate::detail::gpu
