#include "attention.hpp"

namespace laminate::bench {

void add_cuda_attention_cases() {
  for (const auto& shape : {attention_shape(1, 1024, 32, 8, 128), attention_shape(2, 4096, 32, 8, 128),
                            attention_shape(1, 16384, 32, 8, 128), attention_shape(16, 2048, 9, 3, 64),
                            attention_shape(1, 1024, 32, 8, 96), attention_shape(2, 4096, 8, 2, 256)}) {
    const auto add = [&](const char* variant, const CudaOptions& options) {
      add_attention_cases<bf16, Cuda>(variant, options, shape, 20);
    };
    add("cuda", {.attention = AttentionBackEnd::own});
    add("cudnn", {.attention = AttentionBackEnd::cudnn});
    add("portable", {.kernels = Kernels::portable, .attention = AttentionBackEnd::own});
    add_attention_cases<float, Cuda>("tf32", {}, shape, 5);
  }
  for (auto shape : {attention_shape(32, 512, 12, 12, 64), attention_shape(128, 197, 12, 12, 64)}) {
    shape.causal = false;
    add_attention_cases<bf16, Cuda>("cuda", {}, shape, 20);
    add_attention_cases<bf16, Cuda>("portable", {.kernels = Kernels::portable}, shape, 20);
  }
}

}  // namespace laminate::bench
