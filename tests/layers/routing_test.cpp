/// Which tokens each expert of an Experts layer gets, and what it makes of them.

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

/// Experts that send each token to the one named by its first four columns.
template <class T>
auto steered(TestDevice& device, Index width, double capacity) {
  auto model = std::make_unique<Model<Experts<>, T, TestDevice>>(device, Experts<>({.width = width,
                                                                                    .hidden = 70,
                                                                                    .experts = 4,
                                                                                    .top = 1,
                                                                                    .capacity = capacity,
                                                                                    .balance = 0,
                                                                                    .z_loss = 0,
                                                                                    .init = Init::normal(0.1)}));
  HostMatrix<float> router(4, width);
  for (Index expert = 0; expert < 4; ++expert) router(expert, expert) = 1;
  model->set("router.weight", router.values);
  return model;
}

/// Each expert must act on the tokens that it keeps as a SwiGlu with its weights does, and dropped tokens give zeros.
template <class T>
void expect_as_swiglus(TestDevice& device, const std::vector<Index>& wishes, double capacity, std::size_t room,
                       double tolerance) {
  const Index rows = std::ssize(wishes);
  const Index width = rows < 100 ? 27 : 270;  // the second spans two clusters' tiles
  auto x = random_matrix(rows, width, 1);
  const auto dy = random_matrix(rows, width, 2);
  for (Index row = 0; row < rows; ++row) x(row, wishes[row]) = 6;
  const auto model = steered<T>(device, width, capacity);
  Gradients gradients(*model);
  HostMatrix<float> y(rows, width);
  HostMatrix<float> dx(rows, width);
  gradients.forward(x, y);
  gradients.backward(dy, dx);

  HostMatrix<float> expected_y(rows, width);
  HostMatrix<float> expected_dx(rows, width);
  std::map<std::string, std::vector<float>> expected;
  const std::vector<std::string> names{"gate_proj.weight", "up_proj.weight", "down_proj.weight"};
  for (Index expert = 0; expert < 4; ++expert) {
    auto plain = make_model<T>(device, SwiGlu<>({.width = width, .hidden = 70}));
    for (const std::string& name : names)
      plain.set(name, std::span<const float>(model->get(name)).subspan(expert * 70 * width, 70 * width));
    HostMatrix<float> own_dy(rows, width);
    std::vector<Index> kept;
    for (Index row = 0; row < rows; ++row) {
      if (wishes[row] == expert && kept.size() < room)
        std::copy_n(&dy(kept.emplace_back(row), 0), width, &own_dy(row, 0));
    }
    Gradients own(plain);
    HostMatrix<float> own_y(rows, width);
    HostMatrix<float> own_dx(rows, width);
    own.forward(x, own_y);
    own.backward(own_dy, own_dx);
    for (const Index row : kept) {
      std::copy_n(&own_y(row, 0), width, &expected_y(row, 0));
      std::copy_n(&own_dx(row, 0), width, &expected_dx(row, 0));
    }
    for (const std::string& name : names) std::ranges::copy(own.get(name), std::back_inserter(expected[name]));
  }
  EXPECT_LT(relative_error(y.values, expected_y.values), tolerance);
  EXPECT_LT(relative_error(dx.values, expected_dx.values), tolerance);
  for (std::size_t i = 0; i < y.values.size(); ++i)
    ASSERT_EQ(y.values[i] == 0, expected_y.values[i] == 0) << "row " << i / width;
  for (const std::string& name : names)
    EXPECT_LT(relative_error(gradients.get(name), expected[name]), tolerance) << name;
}

using Routing = BackEnd;
using RoutingOnTheDevice = Routing;
ON_EVERY_PATH(Routing);
ON_THE_DEVICE(RoutingOnTheDevice);

TEST_P(RoutingOnTheDevice, DroplessExpertsBalanceOnlyTheTokensBeforeThePadding) {
  const auto loss_with = [&](double balance, const HostMatrix<float>& x, const BatchOptions& options) {
    auto model = make_model(device(), DroplessExperts<>({12, 5, 7, 2, true, balance, Init::normal(0.5)}));
    return model.evaluate(Mean{}, x, Nothing{}, options).loss;
  };
  const auto balance_of = [&](Index rows, const BatchOptions& options) {
    const auto x = random_matrix(rows, 12, 1);
    return loss_with(1, x, options) - loss_with(0, x, options);
  };
  const HostMatrix<Token> lengths(1, 1, 6);
  EXPECT_NEAR(balance_of(10, {.length = 10, .lengths = buffer(lengths)}), balance_of(6, {}), 1e-5);
  EXPECT_GT(std::abs(balance_of(10, {}) - balance_of(6, {})), 1e-2);
}

TEST_P(Routing, ExpertsWithFewTokensOrNoneAreRight) {
  const std::vector<Index> wishes{2, 0, 2, 2, 0, 2, 0, 2};  // 3, 0, 5 and 0 tokens
  expect_as_swiglus<float>(device(), wishes, 4, 8, 1e-5);
  expect_as_swiglus<bf16>(device(), wishes, 4, 8, 1e-2);
}

TEST_P(Routing, OverflowDropsTheLatestTokens) {
  std::vector<Index> wishes(5001);
  for (Index row = 0; Index& wish : wishes)
    wish = std::array{3, 3, 3, 3, 3, 1, 1, 1, 1, 0}[RandomKey(row++).bits() % 10];
  expect_as_swiglus<float>(device(), wishes, 1.5, 1876, 1e-5);  // ⌈1.5 × 5001 / 4⌉
  expect_as_swiglus<bf16>(device(), wishes, 1.5, 1876, 1e-2);
}

TEST_P(RoutingOnTheDevice, RefusesSettingsThatMakeNoSense) {
  EXPECT_TRUE(throws([] { Experts<8, 8>({.experts = 4, .top = 5}); }, {"top is 5", "4"}));
  EXPECT_TRUE(throws([] { Experts<8, 8>({.experts = 4, .resident = 5}); }, {"resident is 5"}));
  EXPECT_TRUE(throws([] { Experts<8, 8>({.capacity = NAN}); }, {"capacity"}));
  auto lacking = make_model(device(), Experts<>({.width = 8, .hidden = 8, .resident = 3}));
  EXPECT_TRUE(throws([&] { lacking.predict(random_matrix(2, 8, 1)); }, {"3 of 8", "ExpertPool"}));
  EXPECT_TRUE(throws([&] { lacking.predict(random_matrix(2, 8, 1), {.depth = 2}); }, {"no Loop"}));
}

}  // namespace
}  // namespace laminate::test
