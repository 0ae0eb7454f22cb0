#pragma once

#include <laminate/core/element.hpp>
#include <laminate/core/extent.hpp>

namespace laminate {

/// Rows of floating-point tensors are padded to a multiple of this many elements. Every width therefore
/// gets aligned 16-byte accesses. Padding holds anything, NaN included, and never reaches a result.
inline constexpr Index row_padding = 8;

/// The distance between the rows of a tensor that the library allocates. A wide row that needs padding anyway gets
/// enough to end on a cache line, since tensor-core kernels read such rows much faster.
template <Scalar T>
constexpr Index padded_stride(Index cols) {
  if (!Floating<T> || cols % row_padding == 0) return cols;
  return round_up(cols, cols > 512 ? 64 : row_padding);
}

/// A row-major matrix in a device's memory. It owns nothing.
template <Scalar T>
struct View {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;  ///< elements from one row to the next

  /// Rows and strides are below 2³¹, so a GPU can form the 64-bit offset in one instruction.
  LAMINATE_HD T& operator()(Index row, Index col) const {
#ifdef __CUDA_ARCH__
    return data[Index{static_cast<int>(row)} * static_cast<int>(stride) + col];
#else
    return data[row * stride + col];
#endif
  }

  /// False for a view of nothing, such as an absent bias.
  LAMINATE_HD explicit operator bool() const { return rows != 0; }

  template <std::same_as<const T> Const>
  LAMINATE_HD operator View<Const>() const {
    return {data, rows, cols, stride};
  }

  LAMINATE_HD View slice_rows(Index first, Index count) const { return {data + first * stride, count, cols, stride}; }

  /// Operations need `first` to be a multiple of row_padding.
  LAMINATE_HD View slice_cols(Index first, Index count) const { return {data + first, rows, count, stride}; }
};

}  // namespace laminate
