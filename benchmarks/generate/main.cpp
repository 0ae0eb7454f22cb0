/// usage: generate [--benchmark_…]
/// A case's shape reads prompts x their length. Its time is that of one token for each of them.

#include "generate.hpp"

int main(int argc, char** argv) {
  using namespace laminate;
  return bench::run_cases(argc, argv, [] {
#ifdef LAMINATE_WITH_CUDA
    bench::add_cuda_generate_cases();
#endif
    bench::add_generate_case<float, Cpu>("cpu", {"tiny", 2, 16, 32});
    bench::add_generate_case<float, Cpu>("cpu", {"135m", 1, 128, 32});
  });
}
