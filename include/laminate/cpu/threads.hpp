#pragma once
/// The CPU back end's use of OpenMP.

#include <laminate/core/extent.hpp>
#include <laminate/runtime/tape.hpp>

namespace laminate::detail::cpu {

#ifdef _OPENMP
inline namespace openmp {  // or the linker might take the serial loop of a file that was compiled without OpenMP
#endif

/// Calls `body` on 0 … count − 1.
inline void parallel_for(Index count, FunctionRef<void(Index)> body) {
  if (real_time) {
    for (Index index = 0; index < count; ++index) body(index);
    return;
  }
#ifdef _OPENMP
#pragma omp parallel for schedule(static)
#endif
  for (Index index = 0; index < count; ++index) body(index);
}

/// The same for the rows of a matrix, on one thread if it is too small to repay waking the others.
[[gnu::noinline]] inline void for_each_row(Index rows, Index cols, FunctionRef<void(Index)> body) {
  if (rows * cols >= 16384) return parallel_for(rows, body);
  for (Index row = 0; row < rows; ++row) body(row);
}

#ifdef _OPENMP
}  // namespace openmp
#endif

}  // namespace laminate::detail::cpu
