/// The CUDA device, and its kernels for attention, dispatch and scans.

#include <laminate/compiled/cuda.cuh>
#include <laminate/cuda/attention/runner-inl.cuh>
#include <laminate/cuda/gemm/blas-inl.cuh>
#include <laminate/cuda/megakernel/layout-inl.cuh>
#include <laminate/cuda/reduce/dispatch-inl.cuh>
#include <laminate/cuda/runtime/device-inl.cuh>
#include <laminate/cuda/runtime/queue-inl.cuh>

namespace laminate {

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define LAMINATE_CUDA_ATTENTION(T)                                                                                  \
  template void detail::gpu::run_attention(CudaQueue&, const AttentionShape&, View<const T>, View<T>, View<float>); \
  template void detail::gpu::run_attention_backward(CudaQueue&, const AttentionShape&, const AttentionGradient<T>&, \
                                                    const Store<T>&);                                               \
  template void detail::gpu::run_attention_backward(CudaQueue&, const AttentionShape&, const AttentionGradient<T>&, \
                                                    const Rotate<T>&);
// NOLINTEND(bugprone-macro-parentheses)

LAMINATE_CUDA_ATTENTION(float)
LAMINATE_CUDA_ATTENTION(bf16)
template void detail::gpu::run_attention_backward(CudaQueue&, const AttentionShape&, const AttentionGradient<bf16>&,
                                                  const NormHeadsGradient&);
LAMINATE_LAYER_SCANS(, float)
LAMINATE_LAYER_SCANS(, bf16)
template void detail::gpu::dispatch<>(cudaStream_t, const GroupLayout&, const DispatchTables&);

}  // namespace laminate
