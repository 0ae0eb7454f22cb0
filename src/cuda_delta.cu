/// The kernels of the gated delta rule.

#include <laminate/cuda/delta/runner-inl.cuh>

namespace laminate::detail::gpu {

template DeltaChunks run_delta_chunks(CudaQueue&, const DeltaProblem<bf16>&, View<bf16>, View<float>, bool);
template void run_delta_chunks_backward(CudaQueue&, const DeltaProblem<bf16>&, const DeltaChunks&,
                                        const DeltaGradient<bf16>&);

}  // namespace laminate::detail::gpu
