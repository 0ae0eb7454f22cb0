#pragma once
/// A fixture that runs a test on the CPU, or under nvcc on the GPU. Every fresh tensor is full of NaN.
///
/// ON_EVERY_PATH runs a suite with the Hopper kernels and with the portable ones, and fails a test that did not take
/// the path in its name. ON_THE_DEVICE runs it once, and is for tests that reach no Hopper kernel.

#include <gtest/gtest.h>

#include <laminate/networks.hpp>
#include <list>

#include "support/values.hpp"

namespace laminate::test {

#define LAMINATE_TEST_ON(Prefix, Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(Prefix, Suite, testing::Values(__VA_ARGS__), [](const auto& path) { return path.param; })

#ifdef __CUDACC__
using TestDevice = Cuda;
#define ON_EVERY_PATH(Suite) LAMINATE_TEST_ON(Cuda, Suite, "Hopper", "Portable")
#define ON_THE_DEVICE(Suite) LAMINATE_TEST_ON(Cuda, Suite, "Gpu")
#else
using TestDevice = Cpu;
#define ON_EVERY_PATH(Suite) LAMINATE_TEST_ON(Host, Suite, "Cpu")
#define ON_THE_DEVICE(Suite) LAMINATE_TEST_ON(Host, Suite, "Cpu")
#endif

/// Whether there are launches of this name, and all take the path.
inline testing::AssertionResult runs_on(Path path, const std::vector<Launch>& launches, std::string_view name) {
  bool found = false;
  for (const Launch& launch : launches) {
    if (launch.name != name) continue;
    if (launch.path != path) return testing::AssertionFailure() << name << " takes the path " << name_of(launch.path);
    found = true;
  }
  if (found) return testing::AssertionSuccess();
  auto failure = testing::AssertionFailure() << "there is no " << name << ", only:";
  for (const Launch& launch : launches) failure << '\n' << launch.name;
  return failure;
}

/// B starts at zero, which would hide every mistake in A.
template <class M>
void shake_adapters(M& model, float size) {
  for (const WeightInfo& weight : model.weights()) {
    if (weight.name.find("lora_") == std::string::npos) continue;
    auto values = random_matrix(weight.shape[0], weight.shape[1], std::hash<std::string>{}(weight.name)).values;
    for (float& value : values) value *= size;
    model.set(weight.name, values);
  }
}

class BackEnd : public testing::TestWithParam<std::string> {
protected:
#ifdef __CUDACC__
  void SetUp() override {
    if (!cuda_available()) GTEST_SKIP() << "there is no GPU";
    if (GetParam() == "Hopper" && !Cuda().hopper()) GTEST_SKIP() << "the Hopper kernels cannot run here";
  }

  void TearDown() override {
    if (IsSkipped()) return;
    const bool reached = std::ranges::any_of(devices_, [](const Cuda& own) { return own.launched(Path::hopper) > 0; });
    EXPECT_EQ(reached, GetParam() == "Hopper") << "whether a Hopper kernel ran";
  }

  /// GEMMs are strict unless `tf32`. Only those in TF32 and bf16 have a Hopper kernel.
  static CudaOptions options(bool tf32 = false) {
    const Kernels named = GetParam() == "Hopper" ? Kernels::hopper : Kernels::portable;
    return {.kernels = GetParam() == "Gpu" ? Kernels::best : named, .tf32 = tf32, .poison = true};
  }

  /// The path of an operation that has a Hopper kernel.
  static Path tuned_path() { return GetParam() == "Hopper" ? Path::hopper : Path::portable; }
#else
  static CpuOptions options(bool /*tf32*/ = false) { return {.poison = true}; }
  static Path tuned_path() { return Path::cpu; }
#endif

  /// A new device, which lasts as long as the test.
  TestDevice& device(const TestDevice::Options& settings = options()) { return devices_.emplace_back(settings); }

private:
  std::list<TestDevice> devices_;
};

}  // namespace laminate::test
