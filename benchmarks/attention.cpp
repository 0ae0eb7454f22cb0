/// usage: attention [--benchmark_…]
/// A case's shape reads batch x length x heads : key/value heads x head size. GPU cases are bf16, CPU ones fp32.

#include "attention.hpp"

#include <iostream>

int main(int argc, char** argv) try {
  using namespace laminate;
  benchmark::Initialize(&argc, argv);
  require(argc == 1, "usage: attention [--benchmark_…]");
#ifdef LAMINATE_WITH_CUDA
  bench::add_cuda_attention_cases();
#endif
  bench::add_attention_cases<float, Cpu>("cpu", {}, bench::attention_shape(2, 256, 9, 3, 64), 20);
  const std::size_t matched = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return matched > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "attention: " << error.what() << '\n';
  return 1;
}
