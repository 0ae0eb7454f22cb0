/// The step engine and the layers' GEMMs on CUDA, in FP8.

#include <laminate/compiled/cuda.cuh>

namespace laminate {

LAMINATE_ENGINE(, Cuda, Fp8<>)
LAMINATE_LAYER_FP8_GEMMS()

}  // namespace laminate
