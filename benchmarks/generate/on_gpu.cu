#include "generate.hpp"

namespace laminate::bench {

// Generation never runs in FP8. This is the decoder benchmark's precision, so that the two share their kernels.
void add_cuda_generate_cases() {
  for (const GenerateCase& task :
       {GenerateCase{"7b", 1, 512}, {"7b", 16, 512}, {"7b", 1, 1536}, {"qwen3-1.7b", 1, 512}, {"gemma3-1b", 1, 512}})
    add_generate_case<Fp8<>, Cuda>("cuda", task);
}

}  // namespace laminate::bench
