/// A model as a value.

#include <optional>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

using Models = BackEnd;
ON_THE_DEVICE(Models);

TEST_P(Models, TrainersAndPredictorsFollowAMove) {
  const auto x = random_matrix(4, 5, 1);
  auto model = make_model(device(), linear(5, 3));
  auto unmoved = model.clone();
  Trainer trainer(model, Mean{}, AdamW{});
  Trainer other(unmoved, Mean{}, AdamW{});
  Predictor predictor(model);
  trainer.step(x);
  std::vector<decltype(model)> models;
  models.push_back(std::move(model));
  models.reserve(100);
  trainer.step(x);
  for (int step = 0; step < 2; ++step) other.step(x);
  EXPECT_EQ(&trainer.model(), models.data());
  EXPECT_EQ(predictor.predict(x).values, unmoved.predict(x).values);
  EXPECT_TRUE(throws([&] { model.get("bias"); }, {"moved from"}));  // NOLINT(bugprone-use-after-move)
  models.front() = unmoved.clone();
  EXPECT_TRUE(throws([&] { trainer.step(x); }, {"outlived its model"}));
}

TEST_P(Models, ACloneIsIndependentAndMayHaveAnotherPrecision) {
  auto model = make_model(device(), linear(5, 3));
  model.freeze("bias");
  const auto before = model.get("weight");
  auto copy = model.clone();
  const auto narrow = model.clone<bf16>();
  model.set("weight", std::vector<float>(15));
  EXPECT_EQ(copy.get("weight"), before);
  EXPECT_TRUE(copy.frozen("bias"));
  EXPECT_EQ(narrow.get("weight"), detail::converted<float>(detail::converted<bf16>(before)));
}

/// In bf16, each of these moves is far below half of a unit in the last place.
TEST_P(Models, AnAverageMovesAtItsRateEvenInBf16) {
  TestDevice& own = device();
  auto source = make_model(own, Linear<>({.in = 64, .out = 64, .init = Init::constant(2)}));
  auto wide = make_model(own, Linear<>({.in = 64, .out = 64, .init = Init::constant(1)}));
  auto narrow = wide.clone<bf16>();
  for (int step = 0; step < 100; ++step) {
    wide.average_in(source, 0.999);
    narrow.average_in(source, 0.999);
  }
  const double expected = 2 - std::pow(0.999, 100);
  EXPECT_LT(max_difference(wide.get("weight"), std::vector(4096, expected)), 1e-5);
  const auto values = narrow.get("weight");
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / 4096, expected, 2e-3);
  EXPECT_TRUE(throws([&] { wide.average_in(source, 2); }, {"decay"}));
  EXPECT_TRUE(
      throws([&] { wide.average_in(make_model(own, linear(64, 64, false)), 0.5); }, {"differ in the weight bias"}));
  EXPECT_TRUE(throws([&] { wide.average_in(make_model(device(), linear(64, 64)), 0.5); }, {"same device"}));
}

TEST_P(Models, AllThatOutlivesItsDeviceThrows) {
  std::optional<TestDevice> own(std::in_place, options());
  const auto x = random_matrix(4, 5, 1);
  HostMatrix<float> y(4, 3);
  auto model = make_model(*own, linear(5, 3));
  Trainer trainer(model, Mean{}, AdamW{});
  Gradients gradients(model);
  const DeviceScalar scalar(*own, 1);
  trainer.step(x);
  gradients.forward(x, y);
  own.reset();
  const std::function<void()> uses[] = {
      [&] { model.predict(x); }, [&] { model.get("bias"); },     [&] { model.clone(); }, [&] { trainer.step(x); },
      [&] { trainer.report(); }, [&] { gradients.backward(y); }, [&] { scalar.set(2); }};
  for (const auto& use : uses) EXPECT_TRUE(throws(use, {"outlived its device"}));
}

}  // namespace
}  // namespace laminate::test
