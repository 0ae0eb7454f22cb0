#pragma once

/// Asks the driver about the GPU.

#include <laminate/cuda/arch/card.cuh>
#include <laminate/cuda/runtime/check.cuh>

namespace laminate {

/// Whether this machine has a GPU that CUDA can use.
inline bool cuda_available() {
  int count = 0;
  const bool found = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  cudaGetLastError();
  return found;
}

namespace detail::gpu {

/// Throws if there is a driver, but of an older CUDA than the program's. Versions are as CUDA numbers them: 12080.
inline void check_driver(int driver, int toolkit = CUDART_VERSION) {
  const auto name = [](int version) { return message("CUDA ", version / 1000, '.', version % 1000 / 10); };
  require(driver == 0 || driver / 1000 >= toolkit / 1000, "no usable GPU: the driver supports up to ", name(driver),
          ", but this program was built with ", name(toolkit), "; update the driver",
          driver / 1000 == 12 ? ", or build with a toolkit from 12.8 to 12.9" : "");
}

inline void check_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  check_driver(driver);
}

/// Never launched. Its launch bound tells the host which build of the device code the driver chose.
template <bool InLibrary>
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(32) build_probe() {
}
#else
__global__ void __launch_bounds__(64) build_probe() {
}
#endif

/// The compiled library and the program that links it each have kernels, and may be built for different cards. The
/// default argument is the program's probe.
inline Card current_card(void (*probe)() = build_probe<false>) {
  check_driver();
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "no usable GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "no usable GPU");
  Card card{properties.name, 10 * properties.major + properties.minor, properties.multiProcessorCount, true};
  card.shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor);
  require(card.capability >= 80, card.name, " is sm_", card.capability, ", but Laminate needs sm_80 or later");
  for (void (*kernel)() : {probe, build_probe<true>}) {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
    // This may be the call that starts CUDA, which fails on a card that is full or taken.
    if (status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable)
      check(status, message("starting CUDA on ", card.name));
    check(status, message("this program was not built for ", card.name,
                          "; configure it with -DCMAKE_CUDA_ARCHITECTURES=", card.capability,
                          card.capability == 90 ? "a" : ""));
    card.runs_hopper_kernels = card.runs_hopper_kernels && attributes.maxThreadsPerBlock == 32;
  }
  return card;
}

}  // namespace detail::gpu

}  // namespace laminate
