/// The optimizer's update inside the weight gradient's GEMM. Every weight, gradient and moment is a random integer and
/// all the arithmetic is exact, so one misplaced, stale or missing element shows.

#include "support/back_end.hpp"

namespace laminate::test {

/// A loss whose gradient is its target, over the number of elements.
struct Dot {
  template <class R>
  LAMINATE_HD R operator()(R y, R target) const {
    return y * target;
  }

  template <class R>
  LAMINATE_HD R derivative(R /*y*/, R target) const {
    return target;
  }
};

/// Rounds lr × gradient to an integer and passes it down a line of moments. The one that leaves the line moves the
/// weight.
template <int Moments>
struct Delay {
  static constexpr int moments = Moments;
  double lr = 1;

  struct Update {
    float scale;

    template <class R>
    LAMINATE_HD void operator()(R& weight, R gradient, R* line) const {
      R passed = rintf(gradient * scale);
      for (int i = 0; i < Moments; ++i) {
        const R leaving = line[i];
        line[i] = passed;
        passed = leaving;
      }
      weight -= passed;
    }
  };

  LAMINATE_HD Update at(Step step) const { return {static_cast<float>(step.lr)}; }
};

namespace {

/// Each value is −1, 0 or 1.
HostMatrix<float> signs(Index rows, Index cols, std::uint64_t seed) {
  HostMatrix<float> matrix(rows, cols);
  for (Index index = 0; float& value : matrix.values)
    value = static_cast<float>(RandomKey(seed).fork(index++).bits() % 3) - 1;
  return matrix;
}

class FusedUpdate : public BackEnd {
protected:
  /// Two steps' gradients must reach the weights. They are expected to be what cuBLASLt alone makes of them.
  template <class Types, int Moments>
  void expect_exact(Index rows, Index in, Index out) {
    const PointwiseLoss<Dot> loss;
    const auto elements = static_cast<float>(rows * out);
    auto expected = signs(out, in, 100).values;
    auto model = make_model<Types>(device(options(true)), linear(in, out, false));
    model.set("weight", expected);
    Trainer trainer(model, loss, Delay<Moments>{elements}, {.sink = SinkMode::apply});
    for (int step = 0; step < Moments + 2; ++step) {
      const auto x = signs(rows, in, 2 * step);
      const auto dy = signs(rows, out, 2 * step + 1);
      EXPECT_TRUE(runs_on(tuned_path(), trainer.plan(x, dy).launches, "weight gradient + update"));
      trainer.step(x, dy);
      if (step >= 2) continue;
      auto plain = make_model<float>(device(), linear(in, out, false));
      Gradients gradients(plain);
      gradients.add(loss, x, dy);
      std::ranges::transform(expected, gradients.get("weight"), expected.begin(),
                             [&](float weight, float gradient) { return weight - std::rint(gradient * elements); });
    }
    EXPECT_EQ(max_difference(model.get("weight"), expected), 0) << rows << " rows, [" << out << ", " << in << "]";
  }

  /// Both shapes have more tiles than the card has blocks, and ragged edges. The first's K fits the ring of stages, and
  /// the second's laps it.
  template <class Types, int Moments>
  void expect_exact_on_many_tiles() {
    expect_exact<Types, Moments>(150, 2200, 3001);
    expect_exact<Types, Moments>(700, 2899, 1500);
  }
};
ON_EVERY_PATH(FusedUpdate);

TEST_P(FusedUpdate, IsExactInBf16WithTwoMoments) { expect_exact_on_many_tiles<bf16, 2>(); }

/// The result has nearly 2²³ elements, so that dy is exact in bf16, and with it the sums.
TEST_P(FusedUpdate, IsExactBesideALongMainloop) {
  const Factors<bf16> term{{nullptr, 2049, 4095, 4096}, {nullptr, 2049, 1501, 1536}};
  using Update = detail::UpdateEpilogue<Delay<2>, Precision<bf16>>;
  EXPECT_TRUE(detail::sm90::takes_wide_tiles<Update>(detail::Gemm<Form::atb, bf16>{{&term, 1}}, 0));
  expect_exact<bf16, 2>(2049, 1501, 4095);
}

TEST_P(FusedUpdate, IsExactInTf32WithOneMoment) { expect_exact_on_many_tiles<float, 1>(); }

/// The weights' copy keeps this one out of the TMA epilogue.
TEST_P(FusedUpdate, IsExactInMixedPrecision) { expect_exact_on_many_tiles<Mixed, 1>(); }

/// On Hopper, which warps finish a tile depends on which block happens to take it, and when.
TEST_P(FusedUpdate, RepeatsToTheBitInFp8) {
  const auto outcome = [&](double clip) {
    auto model = make_model<Fp8<>>(device(), Stack(linear(4112, 4112, false), linear(4112, 8, false)));
    model.use_fp8("*");
    Trainer trainer(model, Mean{}, AdamW{}, {.clip = clip, .sink = SinkMode::defer});
    const auto x = random_matrix(300, 4112, 1);
    EXPECT_TRUE(runs_on(tuned_path(), trainer.plan(x).launches, "fp8 weight gradient + update"));
    for (int step = 0; step < 3; ++step) trainer.step(x);
    return std::pair(model.get("0.weight"), trainer.report().grad_norm);
  };
  const auto first = outcome(1e-3);
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(outcome(1e-3) == first);
}

}  // namespace
}  // namespace laminate::test
