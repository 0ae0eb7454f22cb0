#pragma once
/// Memory that belongs to the application.

#include <laminate/core/view.hpp>
#include <type_traits>
#include <vector>

namespace laminate {

/// A matrix with any strides, in host or device memory. It owns nothing.
template <Scalar T>
struct Buffer {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index row_stride = 0;  ///< elements from one row to the next
  Index col_stride = 1;  ///< elements from one column to the next

  LAMINATE_HD T& operator()(Index row, Index col) const { return data[row * row_stride + col * col_stride]; }

  template <std::same_as<const T> Const>
  operator Buffer<Const>() const {
    return {data, rows, cols, row_stride, col_stride};
  }
};

/// std::vector, std::span, thrust::device_vector and the like.
template <class C>
concept Container = requires(C& container) {
  container.data();
  container.size();
};

/// An Eigen matrix, map or block, in either storage order.
template <class M>
concept StridedMatrix = Container<M> && requires(M& matrix) {
  matrix.rowStride();
  matrix.colStride();
};

/// A dense row-major matrix at `data`.
template <Scalar T>
Buffer<T> buffer(T* data, Index rows, Index cols) {
  return {data, rows, cols, cols, 1};
}

/// A container's elements as a dense row-major matrix.
template <Container C>
  requires(!StridedMatrix<C>)
auto buffer(C& container, Index rows, Index cols) {
  require(static_cast<Index>(container.size()) == rows * cols, "buffer: the container holds ", container.size(),
          " elements, but [", rows, ", ", cols, "] needs ", rows * cols);
  if constexpr (std::is_pointer_v<decltype(container.data())>) {
    return buffer(container.data(), rows, cols);
  } else {
    return buffer(container.data().get(), rows, cols);
  }
}

template <StridedMatrix M>
auto buffer(M& matrix) {
  using T = std::remove_pointer_t<decltype(matrix.data())>;
  return Buffer<T>{matrix.data(), matrix.rows(), matrix.cols(), matrix.rowStride(), matrix.colStride()};
}

template <Scalar T>
Buffer<T> buffer(View<T> view) {
  return {view.data, view.rows, view.cols, view.stride, 1};
}

template <Scalar T>
Buffer<T> buffer(Buffer<T> same) {
  return same;
}

/// A dense row-major matrix that owns its host memory.
template <Scalar T>
struct HostMatrix {
  Index rows = 0;
  Index cols = 0;
  std::vector<T> values;

  HostMatrix() = default;
  HostMatrix(Index height, Index width, T fill = {})
      : rows(height), cols(width), values(static_cast<std::size_t>(height * width), fill) {}

  T& operator()(Index row, Index col) { return values[static_cast<std::size_t>(row * cols + col)]; }
  const T& operator()(Index row, Index col) const { return values[static_cast<std::size_t>(row * cols + col)]; }
};

template <Scalar T>
Buffer<T> buffer(HostMatrix<T>& matrix) {
  return buffer(matrix.values, matrix.rows, matrix.cols);
}

template <Scalar T>
Buffer<const T> buffer(const HostMatrix<T>& matrix) {
  return buffer(matrix.values, matrix.rows, matrix.cols);
}

/// Anything that describes its own shape, and so can be passed where a Buffer is wanted.
template <class M>
concept Matrix = requires(M& matrix) { buffer(matrix); };

namespace detail {

template <Matrix M>
auto read_only(const M& matrix) {
  const auto described = buffer(matrix);
  return Buffer<const std::remove_pointer_t<decltype(described.data)>>(described);
}

/// Copies one element between two buffers of the same shape.
template <Scalar From, Scalar To>
struct CopyElement {
  Buffer<const From> from;
  Buffer<To> to;

  LAMINATE_HD void operator()(Index row, Index col) const { to(row, col) = convert<To>(from(row, col)); }
};

template <Scalar From, Scalar To>
void copy_on_host(Buffer<const From> from, Buffer<To> to) {
  for (Index row = 0; row < to.rows; ++row) {
    for (Index col = 0; col < to.cols; ++col) CopyElement<From, To>{from, to}(row, col);
  }
}

}  // namespace detail
}  // namespace laminate
