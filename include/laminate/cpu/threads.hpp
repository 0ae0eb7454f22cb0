#pragma once
/// The CPU back end's use of OpenMP.

#include <laminate/core/extent.hpp>
#include <laminate/runtime/tape.hpp>

#ifdef _OPENMP
// Without a name of its own, the linker might take the serial loop of a file that was compiled without OpenMP.
namespace laminate::detail::cpu::inline openmp {
#else
namespace laminate::detail::cpu {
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

}  // namespace
