/// The step engine and the layers' GEMMs on CUDA, in bf16 and Mixed.

#include <laminate/compiled/cuda.cuh>

namespace laminate {

LAMINATE_SINK(, Cuda, bf16)
LAMINATE_ENGINE(, Cuda, Precision<bf16>)
LAMINATE_ENGINE(, Cuda, Mixed)
LAMINATE_LAYER_GEMMS(, bf16)
LAMINATE_GEMM(, abt, bf16, AddBias<detail::NormHeads>)

}  // namespace laminate
