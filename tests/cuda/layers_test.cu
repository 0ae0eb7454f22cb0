#include "support/back_end.hpp"
#include "support/layer_cases.hpp"

namespace laminate::test {
namespace {

using LayersAgainstCpu = BackEnd;
using LayersAgainstCpuOnTheDevice = LayersAgainstCpu;
ON_EVERY_PATH(LayersAgainstCpu);
ON_THE_DEVICE(LayersAgainstCpuOnTheDevice);

TEST_P(LayersAgainstCpuOnTheDevice, InStrictFp32) {
  for (const Index scale : {1, 19})
    expect_close(observe_layers<float>(device(), scale), exact_observations(scale), 1e-5);
}

TEST_P(LayersAgainstCpu, InTf32) {
  for (const Index scale : {1, 19})
    expect_close(observe_layers<float>(device(options(true)), scale), exact_observations(scale), 4e-3);
}

TEST_P(LayersAgainstCpu, InBf16) {
  for (const Index scale : {1, 19})
    expect_close(observe_layers<bf16>(device(), scale), exact_observations(scale), 3e-2);
}

/// The kernel that forms a Linear's dy also sums it, once it has 2²² elements. A weight's gradient for an input that is
/// always 1 is the same sum, by a GEMM.
TEST_P(LayersAgainstCpuOnTheDevice, ALargeGradientIsSummedForItsBiasOnTheWay) {
  auto x = random_matrix(4101, 5, 1);
  for (Index row = 0; row < x.rows; ++row) x(row, 0) = 1;
  const auto check = [&](const std::string& name, auto... after) {
    auto model = make_model(device(), Stack(linear(5, 1029), after..., linear(1029, 5)));
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, x);
    const auto of_weight = gradients.get("0.weight");
    std::vector<float> expected;
    for (std::size_t i = 0; i < of_weight.size(); i += 5) expected.push_back(of_weight[i]);
    EXPECT_LT(relative_error(gradients.get("0.bias"), expected), 1e-5) << name;
    EXPECT_TRUE(
        runs_on(Path::portable, Trainer(model, MeanSquaredError{}, Sgd{}).plan(x, x).launches, name + " + sums"));
  };
  check("activation gradient", Gelu{});
  check("dropout gradient", Dropout(0.3));
  check("dropout gradient + activation gradient", Gelu{}, Dropout(0.3));
}

}  // namespace
}  // namespace laminate::test
