#include "decoder_steps.hpp"

namespace laminate::bench {

Measurement run_decoder_on_cuda(benchmark::State& state, const DecoderCase& task) {
  CudaOptions options;
  if (task.variant == "portable") options.kernels = Kernels::portable;
  if (task.variant != "cuda")
    options.attention = task.variant == "cudnn" ? AttentionBackEnd::cudnn : AttentionBackEnd::own;
  return run_decoder<bf16, Cuda>(state, task, options);
}

std::string gpu_name() { return cuda_available() ? Cuda({.plan_only = true}).card().name : ""; }

}  // namespace laminate::bench
