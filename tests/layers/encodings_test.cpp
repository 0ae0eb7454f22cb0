/// The hash grid and Fourier features.

#include <numeric>

#include "support/fields.hpp"

namespace laminate::test {
namespace {

using Encodings = BackEnd;
ON_THE_DEVICE(Encodings);
using EncodingsInBf16 = BackEnd;
ON_EVERY_PATH(EncodingsInBf16);

/// Both have dense levels and hashed ones. The first one's table is long enough to be folded.
const HashGrid<2, 5> plane({.entries = 500, .resolution = 6, .growth = 1.7});
const HashGrid<3, 3, 3> space({.entries = 128, .resolution = 3, .growth = 1.6, .smoothstep = true});

HostMatrix<float> points_in_square(Index count) {
  HostMatrix<float> points(count, 2);
  for (Index index = 0; float& value : points.values) value = static_cast<float>(RandomKey(5).fork(index++).uniform());
  return points;
}

TEST_P(Encodings, TrainAndGiveInputGradientsAsInPyTorch) {
  const auto check = [&](const std::string& name, const auto& encoding) {
    const auto inputs = fields::tensor(name + "/inputs");
    for (const Index micro_batches : {1, 3}) {
      auto model = fields::model(device(), encoding);
      HostMatrix<float> dx(fields::rows, inputs.cols);
      Gradients(model).add(MeanSquaredError{}, rows_of(inputs, 0, dx.rows), fields::patterned(dx.rows, 3), {}, dx);
      EXPECT_LT(relative_error(dx.values, fields::tensor(name + "/input_gradient").values), 1e-4) << name;
      fields::expect_steps(name, model, inputs, {.clip = micro_batches > 1 ? 100.0 : 0}, micro_batches);
    }
  };
  check("plane", plane);
  check("space", space);
  check("waves", FourierFeatures<3, 5>{});
}

TEST_P(Encodings, TheGridOfTheImageSampleHasItsPublishedSize) {
  const HashGrid<2> grid({.entries = 1 << 15, .growth = 1.5});
  EXPECT_EQ(make_model(device(), grid).parameter_count(), 708'368);
}

TEST_P(Encodings, ManyPointsInOneCellGiveTheSameBitsInAnyOrder) {
  auto model = make_model(device(), plane);
  Gradients gradients(model);
  const auto gradient = [&](const HostMatrix<float>& points, float each) {
    HostMatrix<float> y(points.rows, 10);
    gradients.clear();
    gradients.forward(points, y);
    std::ranges::fill(y.values, each);
    gradients.backward(y);
    return gradients.get("weight");
  };
  const auto points = points_in_square(20'001);
  auto reversed = points;
  for (Index row = 0; row < points.rows; ++row) std::copy_n(&points(row, 0), 2, &reversed(points.rows - 1 - row, 0));
  const auto sums = gradient(points, 0.5);
  EXPECT_EQ(sums, gradient(reversed, 0.5));
  EXPECT_NEAR(std::accumulate(sums.begin(), sums.end(), 0.0), 0.5 * 10 * 20'001, 0.01);
  EXPECT_EQ(gradient(points, 0), std::vector<float>(sums.size()));
  EXPECT_FALSE(std::isfinite(gradient(points, INFINITY)[0]));
}

TEST_P(Encodings, APointThatIsNotFiniteSkipsTheStep) {
  auto model = fields::model(device(), plane);
  const auto before = all_weights(model);
  Trainer trainer(model, MeanSquaredError{}, fields::for_tables);
  for (const float bad : {NAN, INFINITY}) {
    auto points = points_in_square(4);
    points(2, 1) = bad;
    trainer.step(points, fields::patterned(4, 3));
    EXPECT_EQ(trainer.report().updates, 0);
  }
  EXPECT_EQ(all_weights(model), before);
}

TEST_P(Encodings, BadSettingsAreNamed) {
  EXPECT_TRUE(throws([] { HashGrid<2>({.entries = 0}); }, {"entries"}));
  EXPECT_TRUE(throws([] { HashGrid<2>({.resolution = 1}); }, {"resolution"}));
  EXPECT_TRUE(throws([] { HashGrid<2>({.growth = NAN}); }, {"growth"}));
  EXPECT_TRUE(throws([] { HashGrid<2>({.growth = 3}); }, {"level 13", "fp32"}));
  EXPECT_TRUE(throws([] { HashGrid<3>({.entries = Index{1} << 40}); }, {"at most", "weights"}));
  EXPECT_TRUE(throws([] { FourierFeatures<2, 4>({.lowest = 0}); }, {"frequencies"}));
  auto model = fields::model(device(), plane);
  model.adapt("0.weight");
  EXPECT_TRUE(throws([&] { model.predict(points_in_square(2)); }, {"0.weight", "adapter"}));
}

/// In bf16, a coordinate would miss the finest cells and waves by many of them.
TEST_P(EncodingsInBf16, KeepTheirCoordinatesInFp32) {
  const HashGrid<2, 8> grid({.entries = 4096, .resolution = 64, .init = Init::normal(1)});
  const Stack net(Parallel(grid, FourierFeatures<2, 4>({.lowest = 500})), AddBranches{}, linear(16, 64), Sine{},
                  linear(64, 3));
  const auto points = points_in_square(1001);
  const auto results = [&](auto model) {
    HostMatrix<float> y(points.rows, 3);
    HostMatrix<float> dx(points.rows, 2);
    Gradients gradients(model);
    gradients.forward(points, y);
    gradients.backward(fields::patterned(y.rows, 3), dx);
    const Score score = model.evaluate(MeanSquaredError{}, points, y, {.micro_batches = 2});
    EXPECT_LT(score.loss, 1e-4);
    return std::array{y.values, dx.values, gradients.get("0.0.weight")};
  };
  const auto narrow = results(make_model<Mixed>(device(), net));
  const auto exact = results(make_model<float>(device(), net));
  for (std::size_t i = 0; i < exact.size(); ++i) EXPECT_LT(relative_error(narrow[i], exact[i]), 0.02) << i;
}

#ifndef __CUDACC__
TEST(EncodingsOnTheCpu, MatchFiniteDifferences) {
  Cpu device;
  const HashGrid<2, 3, 4> grid({.entries = 24, .resolution = 3, .smoothstep = true, .init = Init::normal(1)});
  auto model = make_model<double>(device, Stack(Parallel(grid, FourierFeatures<2, 3>{}), AddBranches{}, Sine{}));
  EXPECT_LT(check_gradients(model, points_in_square(5)).error, 1e-7);
}

TEST(EncodingsOnTheCpu, RunInRealTime) {
  Cpu device;
  auto model = fields::model<bf16>(device, plane);
  const auto points = points_in_square(3);
  const auto expected = model.predict(points);
  Predictor predictor(model);
  HostMatrix<float> y(3, 3);
  predictor.prepare_real_time(HostMatrix<float>(3, 2));
  predictor.predict(points, y);
  EXPECT_LT(max_difference(y.values, expected.values), 0.01);
}
#endif

}  // namespace
}  // namespace laminate::test
