#pragma once
/// The macros that let one definition serve the host compiler and nvcc.

#ifdef __CUDACC__
/// Marks a function that both back ends call.
#define LAMINATE_HD __host__ __device__
#else
#define LAMINATE_HD
#endif

#ifdef __CUDA_ARCH__
/// Unrolls the next loop in device code, which keeps the arrays that it indexes in registers.
#define LAMINATE_UNROLL _Pragma("unroll")
/// Keeps the next loop as it is in device code, where unrolling would only cost time to compile.
#define LAMINATE_NO_UNROLL _Pragma("unroll 1")
#else
#define LAMINATE_UNROLL
#define LAMINATE_NO_UNROLL
#endif
