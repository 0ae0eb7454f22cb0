#pragma once
/// A fixture that runs a test on the CPU, or under nvcc on each GPU path. Every fresh tensor is full of NaN.

#include <gtest/gtest.h>

#include <laminate/laminate.hpp>
#include <list>

#include "support/values.hpp"

namespace laminate::test {

#ifdef __CUDACC__
using TestDevice = Cuda;
#define ON_EVERY_PATH(Suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(Cuda, Suite, testing::Values("Hopper", "Portable"), \
                           [](const auto& path) { return path.param; })
#else
using TestDevice = Cpu;
#define ON_EVERY_PATH(Suite) \
  INSTANTIATE_TEST_SUITE_P(Host, Suite, testing::Values("Cpu"), [](const auto& path) { return path.param; })
#endif

class BackEnd : public testing::TestWithParam<std::string> {
protected:
#ifdef __CUDACC__
  void SetUp() override {
    if (!cuda_available()) GTEST_SKIP() << "there is no GPU";
    if (GetParam() == "Hopper" && !Cuda().hopper()) GTEST_SKIP() << "the Hopper kernels cannot run here";
  }

  /// Products are strict unless `tf32`. Only TF32 and bf16 products have a Hopper kernel.
  static CudaOptions options(bool tf32 = false) {
    return {.kernels = GetParam() == "Hopper" ? Kernels::hopper : Kernels::portable, .tf32 = tf32, .poison = true};
  }
#else
  static CpuOptions options(bool /*tf32*/ = false) { return {.poison = true}; }
#endif

  /// A new device, which lasts as long as the test.
  TestDevice& device(const TestDevice::Options& settings = options()) { return devices_.emplace_back(settings); }

private:
  std::list<TestDevice> devices_;
};

}  // namespace laminate::test
