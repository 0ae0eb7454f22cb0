/// Gradients that are summed in bf16, against the fp32 sums of Gradients, and the planner's choice of routes.

#include <numeric>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

class NarrowSums : public BackEnd {
protected:
  struct Result {
    std::vector<double> found;  ///< the gradient that the step applied
    std::vector<double> exact;
    double norm;
    Plan plan;
  };

  /// The weights are fp32 and start at zero, so one step of SGD leaves the very sum in them. It never clips.
  Result step_from_zero(const HostMatrix<float>& x, const HostMatrix<float>& y, Index micro_batches, int repeats = 1) {
    auto model = make_model<Mixed>(device(), linear(x.cols, y.cols, false));
    const std::vector<float> zeros(static_cast<std::size_t>(x.cols * y.cols));
    model.set("weight", zeros);
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, y);
    const auto exact = gradients.get("weight");
    Trainer trainer(model, MeanSquaredError{}, Sgd{.lr = 1},
                    {.clip = 1e30, .sink = SinkMode::materialise, .sums = SumPrecision::bf16});
    Result result{{}, {exact.begin(), exact.end()}, 0, trainer.plan(x, y, {.micro_batches = micro_batches})};
    for (int step = 0; step < repeats; ++step) {
      model.set("weight", zeros);
      trainer.step(x, y, {.micro_batches = micro_batches});
    }
    result.found = model.get<double>("weight");
    for (double& value : result.found) value = -value;
    result.norm = trainer.report().grad_norm;
    return result;
  }

  static double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }
};
using NarrowSumsOnTheDevice = NarrowSums;
ON_EVERY_PATH(NarrowSums);
ON_THE_DEVICE(NarrowSumsOnTheDevice);

TEST_P(NarrowSums, AreRightInEveryElementAndKeepTheNormExact) {
  // On a GPU, there are more tiles than blocks, and the edges are ragged.
  const auto [rows, in, out] = TestDevice::uses_host_memory ? std::array{90, 131, 270} : std::array{3300, 2203, 3001};
  for (const Index micro_batches : {1, 3}) {
    const Result result = step_from_zero(random_matrix(rows, in, 1), random_matrix(rows, out, 2), micro_batches);
    const double norm = std::sqrt(dot(result.exact, result.exact));
    const double typical = norm / std::sqrt(in * out);
    EXPECT_LT(max_difference(result.found, result.exact), 0.04 * typical * static_cast<double>(micro_batches));
    EXPECT_GT(relative_error(result.found, result.exact), 1e-3) << "the sum was not narrow";
    EXPECT_NEAR(result.norm / norm, 1, micro_batches == 1 ? 1e-5 : 1e-4);
    EXPECT_TRUE(result.plan.weights.front().narrow);
    EXPECT_EQ(std::ranges::find(result.plan.launches, "gradient + norm", &Launch::name)->path, tuned_path());
  }
}

/// Equal terms are the worst case: rounding to the nearest would drop much of each later one.
TEST_P(NarrowSums, HaveNoBiasOver256MicroBatches) {
  const auto repeated = [](const HostMatrix<float>& row) {
    HostMatrix<float> all(256, row.cols);
    for (Index i = 0; i < all.rows; ++i) std::ranges::copy(row.values, &all(i, 0));
    return all;
  };
  for (const bool equal : {true, false}) {
    const auto data = [&](int seed) {
      return equal ? repeated(random_matrix(1, 128, seed)) : random_matrix(256, 128, seed);
    };
    const Result result = step_from_zero(data(1), data(2), 256);
    EXPECT_NEAR(dot(result.found, result.exact) / dot(result.exact, result.exact), 1, 2e-3);
    EXPECT_LT(relative_error(result.found, result.exact), 0.03);
    EXPECT_NEAR(result.norm / std::sqrt(dot(result.exact, result.exact)), 1, 2e-3);
  }
}

TEST_P(NarrowSums, RoundAnewAtEachStepAndRepeatBitForBit) {
  const auto found = [&](int steps) {
    return step_from_zero(random_matrix(64, 40, 1), random_matrix(64, 72, 2), 2, steps).found;
  };
  EXPECT_EQ(found(3), found(3));
  EXPECT_NE(found(2), found(3));
}

TEST_P(NarrowSums, TakeATiedEmbeddingAndSlicesOfOffloadedMoments) {
  const auto train = [&](SumPrecision sums, double offload) {
    auto model = make_model<Mixed>(
        device(), Tied<Embedding<>, Linear<>, Linear<>>(Embedding<>({.vocabulary = 1100, .width = 40}), linear(40, 40),
                                                        linear(40, 1100, false)));
    Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 1, .momentum = 0.9},
                    {.clip = 1, .offload = offload, .sums = sums});
    auto moved = all_weights(model);
    const auto tokens = random_tokens(4, 30, 1100, 1);
    const auto labels = random_tokens(4, 30, 1100, 2);
    for (int step = 0; step < 2; ++step) trainer.step(tokens, labels, {.micro_batches = 2});
    const Plan plan = trainer.plan(tokens, labels, {.micro_batches = 2});
    EXPECT_EQ(std::ranges::count(plan.launches, "page out", &Launch::name), offload > 0 ? 4 : 0)
        << "the table moves in slices";
    std::ranges::transform(moved, all_weights(model), moved.begin(), std::minus{});
    return moved;
  };
  const auto narrow = train(SumPrecision::bf16, 0);
  const double error = relative_error(narrow, train(SumPrecision::fp32, 0));
  EXPECT_TRUE(error > 0 && error < 1e-2) << error;
  EXPECT_EQ(train(SumPrecision::bf16, 1), narrow);
}

TEST_P(NarrowSumsOnTheDevice, AreTheDefaultForLargeBf16MatricesWhereTheyAreFaster) {
  const auto route = [&]<class Types>(Types /*precision*/, Index width, Index rows, const TrainerOptions& settings,
                                      std::size_t limit = no_limit) {
    auto planning = options();
    planning.plan_only = true;
    planning.memory_limit = limit;
    auto model = make_model<Types>(device(planning), linear(width, width, false));
    const Buffer<const float> x{nullptr, rows, width, width};
    const Plan plan = Trainer(model, MeanSquaredError{}, AdamW{}, settings).plan(x, x);
    const WeightPlan& weight = plan.weights.front();
    return std::pair<std::string, std::size_t>(
        weight.mode != SinkMode::materialise ? "fused" : (weight.narrow ? "bf16" : "fp32"), plan.peak_bytes());
  };
  EXPECT_EQ(route(bf16{}, 8192, 8192, {}).first, "fused");
  EXPECT_EQ(route(bf16{}, 8192, 128, {.clip = 1}).first, "fused");  // Gram matrices give the norm cheaply
  EXPECT_EQ(route(bf16{}, 8192, 8192, {.clip = 1}).first, "bf16");
  EXPECT_EQ(route(bf16{}, 8192, 8192, {.clip = 1, .sums = SumPrecision::fp32}).first, "fp32");
  EXPECT_EQ(route(bf16{}, 8192, 8192, {.clip = 1, .sink = SinkMode::materialise}).first, "fp32");
  EXPECT_EQ(route(bf16{}, 512, 8192, {.clip = 1}).first, "fp32");
  EXPECT_EQ(route(Mixed{}, 8192, 8192, {.clip = 1}).first, "fp32");

  // Where the faster sum does not fit, the operands are kept.
  const auto [fastest, bytes] = route(bf16{}, 16384, 6000, {.clip = 1});
  EXPECT_EQ(fastest, "bf16");
  EXPECT_EQ(route(bf16{}, 16384, 6000, {.clip = 1}, bytes - 1).first, "fused");
  EXPECT_TRUE(throws([&] { route(float{}, 8, 8, {.sums = SumPrecision::bf16}); }, {"summed in bf16"}));
}

}  // namespace
}  // namespace laminate::test
