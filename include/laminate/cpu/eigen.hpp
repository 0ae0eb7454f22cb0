#pragma once
/// The CPU back end's use of Eigen and OpenMP.

#include <Eigen/Core>
#include <concepts>
#include <laminate/core/product.hpp>

namespace laminate::detail::cpu {

template <std::floating_point R>
using Dense = Eigen::Matrix<R, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <std::floating_point R>
auto as_matrix(View<R> view) {
  using Plain = Dense<std::remove_const_t<R>>;
  using Target = std::conditional_t<std::is_const_v<R>, const Plain, Plain>;
  return Eigen::Map<Target, 0, Eigen::OuterStride<>>(view.data, view.rows, view.cols,
                                                     Eigen::OuterStride<>(view.stride));
}

template <std::floating_point R>
View<R> as_view(Dense<R>& matrix) {
  return {matrix.data(), matrix.rows(), matrix.cols(), matrix.cols()};
}

/// A view in the arithmetic type: the view itself, or for bf16 a converted copy.
template <Floating T>
class Widened {
public:
  using R = RealOf<T>;

  explicit Widened(View<const T> view) {
    if constexpr (std::same_as<T, R>) {
      view_ = view;
    } else {
      copy_.resize(view.rows, view.cols);
      for (Index row = 0; row < view.rows; ++row) {
        for (Index col = 0; col < view.cols; ++col) copy_(row, col) = convert<R>(view(row, col));
      }
      view_ = as_view(copy_);
    }
  }

  operator View<const R>() const { return view_; }

private:
  Dense<R> copy_;
  View<const R> view_;
};

/// sums += the product of a and b. The only place that instantiates Eigen's product, which compiles slowly.
template <Form F, std::floating_point R>
void multiply_add(View<const R> a, View<const R> b, View<R> sums) {
  if constexpr (F == Form::abt) {
    as_matrix(sums).noalias() += as_matrix(a) * as_matrix(b).transpose();
  } else if constexpr (F == Form::ab) {
    as_matrix(sums).noalias() += as_matrix(a) * as_matrix(b);
  } else {
    as_matrix(sums).noalias() += as_matrix(a).transpose() * as_matrix(b);
  }
}

/// Calls `body` on 0 … count − 1. Eigen starts no threads of its own inside it.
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
