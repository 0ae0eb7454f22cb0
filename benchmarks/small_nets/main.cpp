/// usage: small_nets [--benchmark_…]
/// A case reads inputs-width x hidden layers/rows, and `grid` has a hash grid in front of 32-64x2. They need a GPU.

#include "../common/cases.hpp"

namespace laminate::bench {

/// Defined in on_gpu.cu.
void add_cuda_small_net_cases();

}  // namespace laminate::bench

int main(int argc, char** argv) {
  return laminate::bench::run_cases(argc, argv, [] {
#ifdef LAMINATE_WITH_CUDA
    laminate::bench::add_cuda_small_net_cases();
#endif
  });
}
