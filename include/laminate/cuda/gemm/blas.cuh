#pragma once

/// One GEMM, or a strided batch of them, through cuBLASLt.

#include <algorithm>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/gemm.hpp>
#include <span>

namespace laminate::detail::gpu {

/// The workspace that cuBLASLt may use for a result of this size: room to split K eight ways, up to the 32 MiB that
/// NVIDIA recommends for Hopper.
inline std::size_t blas_workspace_bytes(Index rows, Index cols) {
  return std::clamp<std::size_t>(8 * sizeof(float) * rows * cols, 64 << 10, 32 << 20);
}

/// A fallback forms this much of a result at a time: enough tiles for any card, yet little memory.
inline constexpr Index scratch_elements = Index{1} << 23;

/// Some of cuBLASLt's kernels go wrong, without an error, on a matrix that spans 2³¹ elements.
inline Index most_blas_rows(Index stride) {
  return std::max(row_padding, INT32_MAX / stride / row_padding * row_padding);
}

/// A View whose element type is a value.
struct BlasMatrix {
  template <Floating T>
  BlasMatrix(View<T> view)
      : data(const_cast<std::remove_const_t<T>*>(view.data)),
        rows(view.rows),
        cols(view.cols),
        stride(view.stride),
        type(MmaTraits<T>::blas_type),
        element_bytes(sizeof(T)) {}

  void* data;
  Index rows, cols, stride;
  cudaDataType type;
  std::size_t element_bytes;
};

/// `count` GEMMs, with each matrix so many elements after that of the one before.
struct StridedBatch {
  Index count = 1;
  Index a = 0;
  Index b = 0;
  Index out = 0;
};

/// Unless these are null, each element of a GEMM's operands is two FP8 codes, and this is where their scales lie on the
/// device.
struct Fp8Scales {
  const float* a = nullptr;
  const float* b = nullptr;
};

/// out = the product of a and b + addend, unless that is empty. The last two may be the same.
struct BlasGemm {
  Form form;
  BlasMatrix a, b, out, addend;
  StridedBatch batch{};
  Fp8Scales fp8{};
};

LAMINATE_CUDA_INLINE void blas_gemm(CudaQueue& queue, std::string_view name, Path path, const BlasGemm& gemm,
                                    std::span<std::byte> workspace);

}  // namespace laminate::detail::gpu

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/gemm/blas-inl.cuh>
#endif
