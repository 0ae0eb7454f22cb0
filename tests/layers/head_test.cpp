/// Cross-entropy inside a bf16 head's GEMM, against the separate loss in fp32.

#include <numeric>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

class FusedHead : public BackEnd {
protected:
  static constexpr Index rows = TestDevice::uses_host_memory ? 70 : 700;
  static constexpr Index classes = TestDevice::uses_host_memory ? 1027 : 9003;
  static constexpr Index width = 72;

  struct Result {
    double evaluated;
    std::vector<float> dw, dx;
    double loss = 0;
    double norm = 0;
    Plan plan{};
  };

  /// The logits' deviation is about `spread`. Tokens look up their inputs, so the table's gradient is dx.
  template <class Types>
  Result run(float spread, std::size_t budget, const HostMatrix<Token>& labels) {
    auto model = make_model<Types>(
        device(), Stack(Embedding<>({.vocabulary = rows, .width = width}), linear(width, classes, false)),
        {.prediction_budget = budget});
    auto weight = random_matrix(classes, width, 1).values;
    for (float& value : weight) value *= spread / 8;
    model.set("0.weight", random_matrix(rows, width, 2).values);
    model.set("1.weight", weight);
    HostMatrix<Token> tokens(1, rows);
    std::iota(tokens.values.begin(), tokens.values.end(), 0);
    Gradients gradients(model);
    gradients.add(CrossEntropy{}, tokens, labels);
    Result result{.evaluated = model.evaluate(CrossEntropy{}, tokens, labels).loss,
                  .dw = gradients.get("1.weight"),
                  .dx = gradients.get("0.weight")};
    Trainer trainer(model, CrossEntropy{}, Sgd{}, {.clip = 1, .sink = SinkMode::defer});
    result.plan = trainer.plan(tokens, labels);
    trainer.step(tokens, labels);
    result.loss = trainer.loss();
    result.norm = trainer.report().grad_norm;
    return result;
  }
};
ON_EVERY_PATH(FusedHead);

/// The largest spread overflows in nearly every row, and the one before it in some.
TEST_P(FusedHead, MatchesTheSeparateLossAtAnySizeOfLogit) {
  auto labels = random_tokens(1, rows, classes, 3);
  labels(0, 0) = labels(0, 5) = ignored_label;
  labels(0, 1) = classes - 1;
  const bool fused = tuned_path() != Path::portable;
  for (const float spread : {1.0F, 8.0F, 256.0F}) {
    if (!fused && spread > 1) break;  // the separate loss rounds logits to bf16, and so cannot be this close
    const Result exact = run<float>(spread, no_limit, labels);
    for (const std::size_t budget : {no_limit, std::size_t{rows * classes}}) {
      const Result found = run<bf16>(spread, budget, labels);
      EXPECT_NEAR(found.loss / exact.loss, 1, fused ? 1e-5 : 1e-4) << spread;
      EXPECT_NEAR(found.evaluated / found.loss, 1, 1e-6) << spread;
      EXPECT_NEAR(found.norm / exact.norm, 1, 2e-3) << spread;
      EXPECT_LT(relative_error(found.dw, exact.dw), 5e-3) << spread;
      EXPECT_LT(relative_error(found.dx, exact.dx), 5e-3) << spread;
      EXPECT_EQ(static_cast<bool>(runs_on(tuned_path(), found.plan.launches, "linear + exp")), fused);
      EXPECT_LT(found.plan.flops, 1.2 * exact.plan.flops) << "the second GEMM was counted";
    }
  }
}

TEST_P(FusedHead, RefusesALabelOutOfRange) {
  auto labels = random_tokens(1, rows, classes, 3);
  labels(0, 7) = classes;
  EXPECT_TRUE(throws([&] { run<bf16>(1, no_limit, labels); }, {"label", message(classes)}));
}

}  // namespace
}  // namespace laminate::test
