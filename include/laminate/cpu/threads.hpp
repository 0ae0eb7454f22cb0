#pragma once
/// The CPU back end's use of OpenMP.

#include <laminate/core/extent.hpp>

namespace laminate::detail::cpu {

/// Calls `body` on 0 … count − 1.
template <std::invocable<Index> Body>
void parallel_for(Index count, const Body& body) {
#ifdef _OPENMP
#pragma omp parallel for schedule(static)
#endif
  for (Index index = 0; index < count; ++index) body(index);
}

/// The same for the rows of a matrix, on one thread if it is too small to repay waking the others.
template <std::invocable<Index> Body>
void for_each_row(Index rows, Index cols, const Body& body) {
  if (rows * cols >= 16384) return parallel_for(rows, body);
  for (Index row = 0; row < rows; ++row) body(row);
}

}  // namespace laminate::detail::cpu
