#pragma once
/// Describes a matrix to the tensor memory accelerator (TMA).

#include <cuda.h>
#include <cudaTypedefs.h>

#include <laminate/core/view.hpp>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/runtime/check.cuh>
#include <vector>

namespace laminate::detail::sm90 {

struct TmaBox {
  int rows = gpu::box_rows;
  bool mma_operand = false;  ///< the boxes feed wgmma, so TMA rounds fp32 to TF32 as it loads them
};

/// A tensor map with one of `extents` and of `box` for each dimension, innermost first. `strides` are in bytes, and
/// leave out the innermost. Boxes are swizzled, and elements outside the extents load as zeros and are never stored.
inline CUtensorMap encode_tensor_map(CUtensorMapDataType type, const void* data, const std::vector<Index>& extents,
                                     const std::vector<Index>& strides, const std::vector<int>& box,
                                     CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  // The driver's function is looked up through the runtime, so that programs need not link the driver, and can start on
  // machines without one.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    require(function != nullptr, "the CUDA driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map{};
  const CUresult status = encode(
      &map, type, extents.size(), const_cast<void*>(data), reinterpret_cast<const cuuint64_t*>(extents.data()),
      reinterpret_cast<const cuuint64_t*>(strides.data()), reinterpret_cast<const cuuint32_t*>(box.data()), steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "TMA refused ", extents.back(), " rows that lie ", strides.back(),
          " bytes apart (driver error ", static_cast<int>(status), ")");
  return map;
}

/// A tensor map of `view` without its rows' padding, whose boxes are 128 bytes wide.
template <Floating T>
CUtensorMap tensor_map(View<const T> view, TmaBox options = {}) {
  const auto type = options.mma_operand ? gpu::MmaTraits<T>::tma_mma_type : gpu::MmaTraits<T>::tma_type;
  return encode_tensor_map(type, view.data, {view.cols, view.rows}, {view.stride * Index{sizeof(T)}},
                           {gpu::box_cols<T>, options.rows});
}

/// The same for a matrix whose rows are cut into heads. A box ends with its head, so a kernel that is compiled for
/// wider heads sees zeros beyond `head_dim`.
template <Floating T>
CUtensorMap head_map(View<const T> view, Index head_dim, int box_rows) {
  return encode_tensor_map(gpu::MmaTraits<T>::tma_type, view.data, {head_dim, view.cols / head_dim, view.rows},
                           {head_dim * Index{sizeof(T)}, view.stride * Index{sizeof(T)}},
                           {gpu::box_cols<T>, 1, box_rows});
}

}  // namespace laminate::detail::sm90
