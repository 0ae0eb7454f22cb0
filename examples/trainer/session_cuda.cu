#include <laminate/cuda/operations.cuh>

#include "typed_session.hpp"

namespace laminate::cli {

std::unique_ptr<Session> open_cuda_session(const SessionSettings& settings) {
  return open_typed_session<Cuda>({.memory_limit = settings.memory_limit,
                                   .kernels = settings.portable ? Kernels::portable : Kernels::best,
                                   .deterministic = settings.deterministic,
                                   .tf32 = settings.tf32,
                                   .plan_only = settings.plan_only},
                                  settings);
}

std::size_t cuda_capacity() { return Cuda().memory().capacity(); }

std::optional<std::string> gpu_name() {
  if (!cuda_available()) return std::nullopt;
  return Cuda({.plan_only = true}).card().name;
}

}  // namespace laminate::cli
