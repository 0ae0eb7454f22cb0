#pragma once

/// Tells the compiler which templates laminate::compiled_cuda holds. Without that library it declares nothing.

#ifdef LAMINATE_COMPILED_CUDA

#include <laminate/compiled/engine.hpp>
#include <laminate/cuda/operations.cuh>
#include <laminate/layers/moe/experts.hpp>
#include <laminate/layers/recurrent/rg_lru.hpp>
#include <laminate/layers/recurrent/samu.hpp>
#include <laminate/layers/transformer/attention.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

#define LAMINATE_GEMM(EXTERN, F, T, ...)                                                \
  EXTERN template void detail::gpu::run_gemm(detail::gpu::CudaQueue&, std::string_view, \
                                             const detail::Gemm<Form::F, T>&, const __VA_ARGS__&);

#define LAMINATE_GROUPED_GEMM(EXTERN, F, T, ...)                                                         \
  EXTERN template void detail::gpu::run_grouped_gemm<Form::F>(detail::gpu::CudaQueue&, std::string_view, \
                                                              const Factors<T>&, const Groups&, const __VA_ARGS__&);

#define LAMINATE_SCAN(EXTERN, CELL, T)                                                                            \
  EXTERN template void detail::gpu::run_scan(detail::gpu::CudaQueue&, const CELL&, const detail::ScanProblem<T>&, \
                                             View<T>, View<float>);                                               \
  EXTERN template detail::ScanSums<float> detail::gpu::run_scan_backward(                                         \
      detail::gpu::CudaQueue&, const CELL&, const detail::ScanProblem<T>&, const detail::ScanAdjoint<T>&);

/// The GEMMs of the library's layers, each with its epilogue.
#define LAMINATE_LAYER_GEMMS(EXTERN, T)                     \
  LAMINATE_GEMM(EXTERN, abt, T, Store<T>)                   \
  LAMINATE_GEMM(EXTERN, abt, T, StoreSum<T>)                \
  LAMINATE_GEMM(EXTERN, abt, T, AddBias<Store<T>>)          \
  LAMINATE_GEMM(EXTERN, abt, T, AddBias<StoreSum<T>>)       \
  LAMINATE_GEMM(EXTERN, abt, T, AddBias<detail::Rotate<T>>) \
  LAMINATE_GEMM(EXTERN, abt, T, AddBias<detail::Gate<T>>)   \
  LAMINATE_GEMM(EXTERN, ab, T, Store<T>)                    \
  LAMINATE_GEMM(EXTERN, ab, T, detail::GateGradient<T>)     \
  LAMINATE_GROUPED_GEMM(EXTERN, abt, T, Store<T>)           \
  LAMINATE_GROUPED_GEMM(EXTERN, abt, T, detail::Gate<T>)    \
  LAMINATE_GROUPED_GEMM(EXTERN, ab, T, Store<T>)            \
  LAMINATE_GROUPED_GEMM(EXTERN, ab, T, detail::GateGradient<T>)

#define LAMINATE_FP8_GEMM(EXTERN, WHEN, ...)                               \
  EXTERN template void detail::gpu::run_fp8_gemm<detail::Promotion::WHEN>( \
      CudaOperations&, std::string_view, std::span<const detail::Fp8Factors>, const __VA_ARGS__&, double*);

#define LAMINATE_LAYER_FP8_GEMMS(EXTERN)                           \
  LAMINATE_FP8_GEMM(EXTERN, seldom, Store<bf16>)                   \
  LAMINATE_FP8_GEMM(EXTERN, seldom, StoreSum<bf16>)                \
  LAMINATE_FP8_GEMM(EXTERN, seldom, AddBias<Store<bf16>>)          \
  LAMINATE_FP8_GEMM(EXTERN, seldom, AddBias<StoreSum<bf16>>)       \
  LAMINATE_FP8_GEMM(EXTERN, seldom, AddBias<detail::Rotate<bf16>>) \
  LAMINATE_FP8_GEMM(EXTERN, seldom, AddBias<detail::NormHeads>)    \
  LAMINATE_FP8_GEMM(EXTERN, seldom, AddBias<detail::Gate<bf16>>)   \
  LAMINATE_FP8_GEMM(EXTERN, seldom, detail::GateGradient<bf16>)    \
  LAMINATE_FP8_GEMM(EXTERN, each_block, detail::Accumulate<float>) \
  LAMINATE_FP8_GEMM(EXTERN, each_block, detail::NarrowSum<float>)

#define LAMINATE_LAYER_SCANS(EXTERN, T)              \
  LAMINATE_SCAN(EXTERN, detail::RgLruCell<float>, T) \
  LAMINATE_SCAN(EXTERN, detail::SamuCell<float>, T)

// NOLINTEND(bugprone-macro-parentheses)

namespace laminate {

LAMINATE_SINK(extern, Cuda, float)
LAMINATE_SINK(extern, Cuda, bf16)
LAMINATE_ENGINE(extern, Cuda, Precision<float>)
LAMINATE_ENGINE(extern, Cuda, Precision<bf16>)
LAMINATE_ENGINE(extern, Cuda, Mixed)
LAMINATE_ENGINE(extern, Cuda, Fp8<>)
LAMINATE_LAYER_FP8_GEMMS(extern)
LAMINATE_LAYER_GEMMS(extern, float)
LAMINATE_LAYER_GEMMS(extern, bf16)
LAMINATE_GEMM(extern, abt, bf16, AddBias<detail::NormHeads>)
LAMINATE_LAYER_SCANS(extern, float)
LAMINATE_LAYER_SCANS(extern, bf16)

}  // namespace laminate

#endif
