#pragma once
/// Describes a convolution to a back end that has a library for it.

#include <laminate/ops/gemm.hpp>

namespace laminate::detail {

/// One axis of a window that slides over images. It is in 32 bits, since a GPU divides far faster in those.
struct WindowAxis {
  int kernel = 1;
  int stride = 1;
  int padding = 0;
  int in = 0;  ///< the images' size

  LAMINATE_HD int out() const { return (in + 2 * padding - kernel) / stride + 1; }
};

/// x and y have a row for each pixel. The filter W has a row for each channel of y, laid out as [height, width,
/// channels / groups]. No row has padding.
template <Floating T>
struct Convolution {
  Form form;  ///< as for a linear map: abt gives y from x and W, ab dx from dy and W, and atb dW from dy and x
  Factors<T> operands;
  View<T> out;
  WindowAxis down;
  WindowAxis across;
  Index groups;
};

}  // namespace laminate::detail
