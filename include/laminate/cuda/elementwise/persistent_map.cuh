#pragma once
/// `map` on a given number of multiprocessors, which it fills, so that it can run beside GEMMs that have the others.

#include <algorithm>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/runtime/launch.cuh>

namespace laminate::detail::gpu {

inline constexpr int persistent_map_threads = 1024;

/// Threads stride through the cells in row-major order. Each has the loads of two cells in flight, which is what its 64
/// registers hold of an update.
template <Floating T, Epilogue E>
__global__ void __launch_bounds__(persistent_map_threads, 1) persistent_map_kernel(View<const T> in, E epilogue) {
  constexpr int width = pack_width<typename E::Element>;
  if (!epilogue.begin()) return;
  const auto rows = static_cast<unsigned>(in.rows);
  const auto across = static_cast<unsigned>(ceil_div<Index>(in.cols, width));
  const unsigned threads = gridDim.x * persistent_map_threads;
  const unsigned first = blockIdx.x * persistent_map_threads + threadIdx.x;
  const uint2 step{threads % across, threads / across};
  uint2 next{first % across, first / across};
  const auto take = [&] {
    const Cell<width> at{static_cast<int>(next.y), static_cast<int>(next.x * width)};
    next = next.x + step.x < across ? uint2{next.x + step.x, next.y + step.y}
                                    : uint2{next.x + step.x - across, next.y + step.y + 1};
    return at;
  };
  while (next.y < rows) {
    const Cell<width> one = take();
    const bool both = next.y < rows;
    const Cell<width> two = both ? take() : one;
    const Stored<T, width> values[] = {load_stored(in, one), load_stored(in, two)};
    const decltype(epilogue.fetch(one)) fetched[] = {epilogue.fetch(one), epilogue.fetch(two)};
    epilogue.finish(one, widen(values[0]), fetched[0]);
    if (both) epilogue.finish(two, widen(values[1]), fetched[1]);
  }
}

/// Where there are clusters, blocks come in pairs, so that the GEMMs' own pairs can still use all other
/// multiprocessors.
template <Floating T, Epilogue E>
void persistent_map(cudaStream_t stream, int multiprocessors, bool clusters, View<const T> in, const E& epilogue) {
  const int cluster = clusters && multiprocessors % 2 == 0 ? 2 : 1;
  launch_kernel(persistent_map_kernel<T, E>, {stream, dim3(multiprocessors), dim3(persistent_map_threads), 0, cluster},
                in, epilogue);
}

}  // namespace laminate::detail::gpu
