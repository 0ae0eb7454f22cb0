/// usage: attention [--benchmark_…]
/// A case's shape reads batch x length x heads : key/value heads x head size. It is causal unless "-encoder" follows.
/// GPU cases are bf16, CPU ones fp32.

#include "attention.hpp"

int main(int argc, char** argv) {
  using namespace laminate;
  return bench::run_cases(argc, argv, [] {
#ifdef LAMINATE_WITH_CUDA
    bench::add_cuda_attention_cases();
#endif
    bench::add_attention_cases<float, Cpu>("cpu", {}, bench::attention_shape(2, 256, 9, 3, 64), 20);
  });
}
