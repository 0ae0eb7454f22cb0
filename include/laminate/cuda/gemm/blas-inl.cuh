#pragma once

#include <laminate/cuda/gemm/blas.cuh>
#include <laminate/cuda/runtime/cublas.cuh>

namespace laminate::detail::gpu {

/// cuBLASLt is column-major, so it sees each of our matrices as its transpose.
inline auto transposed_layout(const BlasMatrix& matrix, Index count, Index step) {
  constexpr const char* what = "describing a matrix to cuBLASLt";
  cublasLtMatrixLayout_t raw = nullptr;
  check(cublasLtMatrixLayoutCreate(&raw, matrix.type, matrix.cols, matrix.rows, matrix.stride), what);
  Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy> layout(raw);
  if (const auto batch = static_cast<std::int32_t>(count); batch > 1) {
    check(cublasLtMatrixLayoutSetAttribute(raw, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof batch), what);
    check(cublasLtMatrixLayoutSetAttribute(raw, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &step, sizeof step), what);
  }
  return layout;
}

/// The alignment that a matrix shares with those `step` elements on. Slices of tensors have less than whole ones.
inline std::uint32_t alignment_of(const BlasMatrix& matrix, Index step) {
  const auto address =
      reinterpret_cast<std::uintptr_t>(matrix.data) | (static_cast<std::uintptr_t>(step) * matrix.element_bytes) | 256U;
  return static_cast<std::uint32_t>(address & (~address + 1));
}

inline void launch_blas(const CudaQueue& queue, cudaStream_t stream, const BlasGemm& gemm,
                        std::span<std::byte> workspace) {
  auto* handle = static_cast<cublasLtHandle_t>(queue.blas_handle());
  cublasLtMatmulDesc_t raw_operation = nullptr;
  const auto compute =
      gemm.a.type == CUDA_R_32F && queue.device().options().tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  check(cublasLtMatmulDescCreate(&raw_operation, compute, CUDA_R_32F), "describing a GEMM to cuBLASLt");
  const Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation(raw_operation);
  const auto set = [&](cublasLtMatmulDescAttributes_t which, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation.get(), which, static_cast<const void*>(&value), sizeof value),
          "describing a GEMM to cuBLASLt");
  };
  // Cᵀ = Bᵀ Aᵀ, so our b is their first operand.
  set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.form == Form::abt ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.form == Form::atb ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (queue.aside() > 0) set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, std::int32_t{queue.multiprocessors()});
  if (gemm.fp8.a != nullptr) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, static_cast<const void*>(gemm.fp8.b));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, static_cast<const void*>(gemm.fp8.a));
  }
  const auto operand = [&](BlasMatrix matrix) {
    if (gemm.fp8.a == nullptr) return matrix;
    matrix.type = CUDA_R_8F_E4M3;
    matrix.cols *= 2;
    matrix.stride *= 2;
    return matrix;
  };

  const float alpha = 1;
  const float beta = gemm.addend.rows > 0 ? 1 : 0;
  const BlasMatrix& out = gemm.out;
  const BlasMatrix& addend = gemm.addend.rows > 0 ? gemm.addend : out;
  const StridedBatch& batch = gemm.batch;
  const auto first = transposed_layout(operand(gemm.b), batch.count, batch.b);
  const auto second = transposed_layout(operand(gemm.a), batch.count, batch.a);
  const auto added = transposed_layout(addend, batch.count, batch.out);
  const auto result = transposed_layout(out, batch.count, batch.out);

  cublasLtMatmulPreference_t raw_preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&raw_preference), "configuring cuBLASLt");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(raw_preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t which, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(preference.get(), which, &value, sizeof value), "configuring cuBLASLt");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace.size()});
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.b, batch.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.a, batch.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(addend, batch.out));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(out, batch.out));

  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), first.get(), second.get(), added.get(), result.get(),
                                       preference.get(), 1, &choice, &found),
        "asking cuBLASLt for a kernel");
  require(found == 1, "cuBLASLt has no kernel for a result of [", out.rows, ", ", out.cols, "]");
  check(cublasLtMatmul(handle, operation.get(), &alpha, gemm.b.data, first.get(), gemm.a.data, second.get(), &beta,
                       addend.data, added.get(), out.data, result.get(), &choice.algo, workspace.data(),
                       workspace.size(), stream),
        "a cuBLASLt GEMM");
}

LAMINATE_CUDA_INLINE void blas_gemm(CudaQueue& queue, std::string_view name, Path path, const BlasGemm& gemm,
                                    std::span<std::byte> workspace) {
  queue.run(name, path, 0, [&](cudaStream_t stream) { launch_blas(queue, stream, gemm, workspace); });
}

}  // namespace laminate::detail::gpu
