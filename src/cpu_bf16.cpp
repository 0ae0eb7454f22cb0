/// The step engine on the CPU, in bf16, Mixed and FP8.

#include <laminate/compiled/cpu.hpp>

namespace laminate {

LAMINATE_SINK(, Cpu, bf16)
LAMINATE_ENGINE(, Cpu, Precision<bf16>)
LAMINATE_ENGINE(, Cpu, Mixed)
LAMINATE_ENGINE(, Cpu, Fp8<>)

}  // namespace laminate
