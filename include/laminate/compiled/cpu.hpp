#pragma once

/// Tells the compiler which templates laminate::compiled holds. Without that library it declares nothing.

#ifdef LAMINATE_COMPILED

#include <laminate/compiled/engine.hpp>
#include <laminate/cpu/operations.hpp>

namespace laminate {

LAMINATE_SINK(extern, Cpu, float)
LAMINATE_SINK(extern, Cpu, bf16)
LAMINATE_SINK(extern, Cpu, double)
LAMINATE_ENGINE(extern, Cpu, Precision<float>)
LAMINATE_ENGINE(extern, Cpu, Precision<bf16>)
LAMINATE_ENGINE(extern, Cpu, Precision<double>)
LAMINATE_ENGINE(extern, Cpu, Mixed)
LAMINATE_ENGINE(extern, Cpu, Fp8<>)

}  // namespace laminate

#endif
