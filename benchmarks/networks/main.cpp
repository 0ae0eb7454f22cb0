/// usage: networks [--benchmark_…]
/// The nets of examples/pretrained, with fresh weights in bf16, and BERT with its dropout. They need a GPU.

#include "../common/cases.hpp"

namespace laminate::bench {

/// Defined in on_gpu.cu.
void add_cuda_network_cases();

}  // namespace laminate::bench

int main(int argc, char** argv) {
  return laminate::bench::run_cases(argc, argv, [] {
#ifdef LAMINATE_WITH_CUDA
    laminate::bench::add_cuda_network_cases();
#endif
  });
}
