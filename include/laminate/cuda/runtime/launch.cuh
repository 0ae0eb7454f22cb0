#pragma once
/// Launches a kernel that needs more than the triple chevrons offer: over 48 KB of shared memory, clusters, or a
/// cooperative or early launch.

#include <algorithm>
#include <cstddef>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/runtime/check.cuh>
#include <type_traits>

namespace laminate::detail::gpu {

struct LaunchShape {
  cudaStream_t stream;
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;  ///< its blocks wait for one another, so all must run at once
  bool early = false;        ///< it calls await_previous_kernel, so it may start before that has ended

  /// For a kernel whose `shared_bytes` vary: their limit, which all host threads share.
  int most_shared_bytes = 0;
};

template <Functor... Parameters>
void launch_kernel(void (*kernel)(Parameters...), const LaunchShape& shape,
                   const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute attributes[3]{};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  if (shape.early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{shape.grid,   shape.block, static_cast<std::size_t>(shape.shared_bytes),
                                  shape.stream, attributes,  count};
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             std::max(shape.shared_bytes, shape.most_shared_bytes)),
        "asking for shared memory");
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace laminate::detail::gpu
