/// Which tokens a query sees, and at what angle.

#include <numbers>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

constexpr Index width = 64;
using Head = Attention<width, 1>;

/// The rows of the output that change when one row of the input does.
template <AnyModel M>
std::vector<Index> rows_that_see(M& model, Index row, const BatchOptions& options) {
  auto x = random_matrix(options.length, width, 1);
  const auto before = model.predict(x, options);
  for (Index col = 0; col < width; ++col) x(row, col) += 1;
  const auto after = model.predict(x, options);
  std::vector<Index> changed;
  for (Index t = 0; t < x.rows; ++t) {
    if (!std::equal(&before(t, 0), &before(t, 0) + width, &after(t, 0))) changed.push_back(t);
  }
  return changed;
}

using Positions = BackEnd;
ON_EVERY_PATH(Positions);

TEST_P(Positions, LongropeTakesItsLongFactorsOnceAnyPositionIsBeyondTheOriginalLength) {
  const auto x = random_matrix(300, width, 1);
  HostMatrix<Token> positions(1, 300);
  for (Index i = 0; Token& position : positions.values) position = static_cast<Token>(i < 260 ? i++ % 10 : i++ - 260);
  const auto predict = [&](const Rotary& rotary) {
    auto model = make_model<bf16>(device(), Head({.rotary = rotary}));
    return model.predict(x, {.length = 300, .positions = buffer(positions)}).values;
  };
  Rotary rotary{.scaling = Rotary::Scaling::longrope};
  std::fill_n(rotary.short_factors, width / 2, 2);
  std::fill_n(rotary.long_factors, width / 2, 8);
  for (const auto& [original, factor] : {std::pair{40.0, 2.0}, {39.0, 8.0}}) {
    rotary.original_length = original;
    EXPECT_EQ(predict(rotary), predict({.scaling = Rotary::Scaling::linear, .factor = factor})) << original;
  }
  rotary.long_factors[5] = 0;
  EXPECT_TRUE(throws([&] { Head({.rotary = rotary}); }, {"takes 32 positive"}));
  EXPECT_TRUE(throws([] { Head({.rotary = Rotary{.fraction = 0.3}}); }, {"turns 19 of a head's 64"}));
}

TEST_P(Positions, AWindowOfTwoCoversTheQueryAndOneTokenBeforeIt) {
  auto model = make_model<bf16>(device(), Head({.window = 2}));
  for (const Index row : {0, 63, 127}) {
    EXPECT_EQ(rows_that_see(model, row, {.length = 140}), (std::vector{row, row + 1}));
  }
}

TEST_P(Positions, NoQuerySeesAnEarlierDocument) {
  auto model = make_model<bf16>(device(), Head());
  HostMatrix<Token> positions(1, 140);
  for (Token t = 0; t < 140; ++t) positions(0, t) = t % 65;
  EXPECT_EQ(rows_that_see(model, 62, {.length = 140, .positions = buffer(positions)}),
            (std::vector<Index>{62, 63, 64}));
}

// bf16 cannot tell 256 from 257. All projections here are the identity, and tokens alternate between the two columns
// of the fastest rotary pair. A query therefore meets the key before it at one radian plus or minus a right angle,
// and the share that it gives that key shows in the output.
TEST_P(Positions, Positions256And257RotateDifferentlyInBf16) {
  constexpr Index length = 300;
  constexpr float size = 2;
  const auto column_of = [](Index t) { return t % 2 * (width / 2); };
  auto model = make_model<bf16>(device(), Head({.window = 2}));
  HostMatrix<float> identity(width, width);
  for (Index i = 0; i < width; ++i) identity(i, i) = 1;
  for (const auto& weight : model.weights()) model.set(weight.name, identity.values);
  HostMatrix<float> x(length, width);
  HostMatrix<Token> positions(1, length);
  for (Token t = 0; t < length; ++t) {
    x(t, column_of(t)) = size;
    positions(0, t) = t;
  }

  const double own_score = size * size / std::sqrt(double{width});
  for (const Buffer<const Token> given : {Buffer<const Token>{}, buffer(std::as_const(positions))}) {
    const auto y = model.predict(x, {.length = length, .positions = given});
    for (Index t = 1; t < length; ++t) {
      const double angle = 1 + (t % 2 == 1 ? 1 : -1) * std::numbers::pi / 2;
      const double share = 1 / (1 + std::exp(own_score * (1 - std::cos(angle))));
      // With no turn between the two, the share would be off by 0.09 or more.
      ASSERT_NEAR(y(t, column_of(t - 1)) / size, share, 0.01) << "at position " << t;
    }
  }
}

}  // namespace
}  // namespace laminate::test
