/// Moments in 8 bits: each stored code against the formulas of docs/formats.md, and whole runs against full moments.

#include <laminate/io/checkpoint.hpp>
#include <numeric>

#include "support/back_end.hpp"
#include "support/folder.hpp"

namespace laminate::test {
namespace {

/// One moment of a matrix, as a checkpoint has it.
struct StoredCodes {
  StoredCodes(const std::filesystem::path& path, int moment, const std::string& weight) {
    const SafetensorsReader file(path);
    const TensorEntry& entry = file.entry(message("moment", moment, '/', weight));
    square = entry.dtype == "U8";
    cols = static_cast<std::size_t>(entry.shape[1]);
    bytes.resize(entry.bytes);
    file.file().read(entry.offset, bytes.data(), entry.bytes);
    scales = file.read<double>(message("scales", moment, '/', weight));
  }

  std::size_t group(std::size_t i) const { return i / cols * ((cols + 31) / 32) + i % cols / 32; }
  double code(std::size_t i) const { return square || bytes[i] < 128 ? bytes[i] : bytes[i] - 256; }

  double value(std::size_t i) const {
    const double c = scales[group(i)];
    return square ? std::pow(c * code(i) / 255, 2) : c * code(i) / (254 - std::abs(code(i)));
  }

  /// Whether these are the `exact` values, each rounded to a neighbouring code and without bias. `slack` is the
  /// values' own relative error.
  testing::AssertionResult hold(const std::vector<double>& exact, double slack) const {
    std::vector<double> peaks(scales.size());
    double bias = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const double c = scales[group(i)];
      const double level = square ? std::sqrt(exact[i]) : exact[i];
      const double ideal = square ? std::max(255 * level / c, 1.0) : 254 * level / (c + std::abs(level));
      if (!(std::abs(code(i) - ideal) < 1 + 255 * slack))
        return testing::AssertionFailure()
               << "[" << i / cols << ", " << i % cols << "] is " << code(i) << ", not " << ideal;
      bias += code(i) - ideal;
      peaks[group(i)] = std::max(peaks[group(i)], std::abs(level));
    }
    for (std::size_t g = 0; g < peaks.size(); ++g) {
      if (!(scales[g] > peaks[g] * (1 - slack) && scales[g] < peaks[g] * (1.008 + slack) + 1e-30))
        return testing::AssertionFailure() << "group " << g << " has the scale " << scales[g] << " for " << peaks[g];
    }
    if (std::abs(bias) > 3 * std::sqrt(exact.size())) return testing::AssertionFailure() << "the codes are biased";
    return testing::AssertionSuccess();
  }

  bool square;
  std::size_t cols;
  std::vector<std::uint8_t> bytes;
  std::vector<double> scales;
};

/// PyTorch's formulas for the third step, which return the weight's change.
double third_step(const AdamW& rule, double gradient, double* moments) {
  moments[0] = rule.beta1 * moments[0] + (1 - rule.beta1) * gradient;
  moments[1] = rule.beta2 * moments[1] + (1 - rule.beta2) * gradient * gradient;
  return -rule.lr * moments[0] / (1 - std::pow(rule.beta1, 3)) /
         (std::sqrt(moments[1] / (1 - std::pow(rule.beta2, 3))) + rule.eps);
}

double third_step(const Sgd& rule, double gradient, double* moments) {
  return -rule.lr * (moments[0] = rule.momentum * moments[0] + gradient);
}

class EightBitMoments : public BackEnd {
protected:
  ScratchFolder folder;

  /// On a GPU, the second weight has more tiles than the card has blocks. All have ragged edges.
  static auto ragged_net() {
    const auto [in, out] = TestDevice::uses_host_memory ? std::pair{651, 101} : std::pair{2203, 1701};
    return Stack(linear(70, in), linear(in, out), linear(out, 9), linear(9, 70));
  }

  Index rows = 150;

  HostMatrix<float> batch(std::uint64_t seed) const { return random_matrix(rows, 70, seed); }

  /// From the state after two steps, the third must give the right weights and codes. Returns its plan.
  template <class Types, class Rule>
  Plan expect_right_step(const Rule& rule, const TrainerOptions& options, double slack = 1e-4) {
    auto model = make_model<Types>(device(), ragged_net());
    Trainer trainer(model, MeanSquaredError{}, EightBit(rule), options);
    for (const int step : {1, 2}) trainer.step(batch(step), batch(10 + step));
    save_checkpoint(trainer, folder / "before");
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, batch(3), batch(13));
    trainer.step(batch(3), batch(13));
    save_checkpoint(trainer, folder / "after");
    for (const std::string name : {"0.weight", "1.weight", "2.weight", "3.weight"}) {
      const auto gradient = gradients.get(name);
      const auto start = SafetensorsReader(folder / "before").read<double>("weight/" + name);
      const auto found = model.get(name);
      std::vector<StoredCodes> before;
      before.reserve(Rule::moments);
      for (int k = 0; k < Rule::moments; ++k) before.emplace_back(folder / "before", k, name);
      std::vector exact(Rule::moments, start);
      int wrong = 0;
      for (std::size_t i = 0; i < start.size(); ++i) {
        double moments[2]{};
        for (int k = 0; k < Rule::moments; ++k) moments[k] = before[k].value(i);
        const double weight = start[i] + third_step(rule, gradient[i], moments);
        const double spacing = std::same_as<Types, bf16> ? std::abs(weight) / 128 : 0;
        wrong += std::abs(found[i] - weight) <= spacing + 1e-3 * (0.01 + slack) ? 0 : 1;
        for (int k = 0; k < Rule::moments; ++k) exact[k][i] = moments[k];
      }
      EXPECT_EQ(wrong, 0) << name;
      for (int k = 0; k < Rule::moments; ++k)
        EXPECT_TRUE(StoredCodes(folder / "after", k, name).hold(exact[k], slack)) << name << ", moment " << k;
    }
    return trainer.plan(batch(0), batch(0));
  }

  static constexpr AdamW adamw{.lr = 1e-3, .beta2 = 0.95, .weight_decay = 0};
};
ON_EVERY_PATH(EightBitMoments);

TEST_P(EightBitMoments, AreRightInsideTheGemm) {
  for (const Plan& plan : {expect_right_step<bf16>(adamw, {}), expect_right_step<bf16>(Sgd{1, 0.9}, {})})
    EXPECT_TRUE(runs_on(tuned_path(), plan.launches, "weight gradient + update"));
}

#ifdef __CUDACC__
/// On Hopper these rows take the asynchronous epilogue, which gets the gradient in bf16.
TEST_P(EightBitMoments, AreRightBesideALongMainloop) {
  rows = 3100;
  EXPECT_TRUE(runs_on(tuned_path(), expect_right_step<bf16>(adamw, {}, 0.02).launches, "weight gradient + update"));
}
#endif

TEST_P(EightBitMoments, AreRightInMixedPrecision) {
  EXPECT_TRUE(runs_on(tuned_path(), expect_right_step<Mixed>(adamw, {}).launches, "weight gradient + update"));
}

TEST_P(EightBitMoments, AreRightFromStoredGradients) {
  expect_right_step<bf16>(adamw, {.sink = SinkMode::materialise, .sums = SumPrecision::fp32});
}

TEST_P(EightBitMoments, AreRightFromNarrowSumsAndDoNotLag) {
  const TrainerOptions options{.sink = SinkMode::materialise, .sums = SumPrecision::bf16, .lag = Lag::always};
  EXPECT_FALSE(expect_right_step<bf16>(adamw, options, 0.02).lags());
}

TEST_P(EightBitMoments, ChangeNoBitWhenOffloadedOrUnused) {
  const auto trained = [&](const auto& rule, double offload) {
    auto model = make_model<bf16>(device(), ragged_net());
    Trainer trainer(model, MeanSquaredError{}, rule, {.offload = offload});
    for (const int step : {1, 2, 3}) trainer.step(batch(step), batch(0));
    return std::pair(all_weights(model), trainer.plan(batch(0), batch(0)).host_bytes);
  };
  const auto [offloaded, bytes] = trained(EightBit(adamw), 1);
  EXPECT_TRUE(offloaded == trained(EightBit(adamw), 0).first);
  EXPECT_NEAR(static_cast<double>(bytes) / static_cast<double>(trained(adamw, 1).second), 0.55, 0.05);
  EXPECT_TRUE(trained(EightBit(Sgd{1}), 0).first == trained(Sgd{1}, 0).first) << "it has no moments";
}

// An embedding, a bias, and the parts that SwiGlu stores interleaved.
using CodedNet = Stack<Embedding<13, 40>, SwiGlu<40, 37>, Linear<40, 13>>;

template <class Rule>
struct CodedRun {
  CodedRun(TestDevice& device, const Rule& rule) : model(device, {}), trainer(model, {}, rule) {}

  std::vector<double> train(std::uint64_t first, std::uint64_t last) {
    for (auto step = first; step <= last; ++step)
      trainer.step(random_tokens(8, 5, 13, step), random_tokens(8, 5, 13, 0));
    return all_weights(model);
  }

  Model<CodedNet, bf16, TestDevice> model;
  Trainer<Model<CodedNet, bf16, TestDevice>, CrossEntropy, Rule> trainer;
};

TEST_P(EightBitMoments, ResumeBitForBitAndConvertBothWays) {
  const AdamW rule{.lr = 0.01};
  const auto resumed = [&](const auto& own, const char* from, const char* to) {
    CodedRun run(device(), own);
    load_checkpoint(run.trainer, folder / from);
    save_checkpoint(run.trainer, folder / to);
    return run.train(6, 9);
  };
  CodedRun coded(device(), EightBit(rule));
  coded.train(1, 5);
  save_checkpoint(coded.trainer, folder / "coded");
  EXPECT_TRUE(resumed(EightBit(rule), "coded", "same") == coded.train(6, 9));
  resumed(rule, "coded", "full");
  resumed(EightBit(rule), "full", "again");
  const SafetensorsReader full(folder / "full");
  EXPECT_EQ(SafetensorsReader(folder / "coded").read<float>("moment1/2.bias"), full.read<float>("moment1/2.bias"));
  for (const int k : {0, 1}) {
    for (const std::string name : {"0.weight", "1.gate_proj.weight", "1.up_proj.weight"}) {
      const auto values = full.read<double>(message("moment", k, '/', name));
      const StoredCodes first(folder / "coded", k, name);
      for (std::size_t i = 0; i < values.size(); ++i) ASSERT_NEAR(values[i], first.value(i), std::abs(values[i]) / 256);
      const StoredCodes again(folder / "again", k, name);
      std::vector<double> decoded(values.size());
      for (std::size_t i = 0; i < values.size(); ++i) decoded[i] = again.value(i);
      EXPECT_LT(relative_error(decoded, values), 0.008) << name;
    }
  }
}

#ifndef __CUDACC__
/// A user's rule, with its kinds in another order than AdamW's. It makes NaN of padding, whose gradient is zero.
struct RootMeanSquare {
  static constexpr int moments = 2;
  static constexpr MomentKind moment_kinds[] = {MomentKind::square, MomentKind::mean};
  double lr = 1e-3;

  struct Update {
    float lr;

    void operator()(float& weight, float gradient, float* state) const {
      state[0] += 0.001F * (gradient * gradient - state[0]);
      state[1] += 0.1F * (gradient / std::sqrt(state[0]) - state[1]);
      weight -= lr * state[1];
    }
  };

  Update at(Step step) const { return {static_cast<float>(step.lr)}; }
};

/// The gradient of one column stays, and those of the others fall tenfold. Their squares then decay by far less than a
/// code in each step, so rounding to the nearest would leave them where they were.
TEST(EightBitRule, FollowsASlowDecayAsFullMomentsDo) {
  const auto late_movement = [](const auto& rule) {
    Cpu cpu({.poison = true});
    auto model = make_model(cpu, linear(29, 64, false));
    Trainer trainer(model, MeanSquaredError{}, rule);
    HostMatrix<float> x(1, 29);
    HostMatrix<float> far(1, 64);
    std::ranges::fill(far.values, 1e4F);
    std::vector<double> start;
    for (int step = 0; step < 4000; ++step) {
      std::ranges::fill(x.values, step < 1000 ? 1.0F : 0.1F);
      x(0, 0) = 1;
      if (step == 3000) start = all_weights(model);
      trainer.step(x, far);
    }
    const auto end = all_weights(model);
    return std::reduce(end.begin(), end.end()) - std::reduce(start.begin(), start.end());
  };
  EXPECT_NEAR(late_movement(EightBit(RootMeanSquare{})) / late_movement(RootMeanSquare{}), 1, 0.05);
}

TEST(EightBitRule, DoesNotHideAMomentThatOverflows) {
  const ScratchFolder folder;
  Cpu cpu;
  auto model = make_model(cpu, linear(3, 1, false));
  Trainer trainer(model, MeanSquaredError{}, EightBit(RootMeanSquare{}));
  auto x = random_matrix(1, 3, 0);
  x(0, 1) = 1e15F;
  trainer.step(x, random_matrix(1, 1, 0));
  EXPECT_TRUE(throws([&] { save_checkpoint(trainer, folder / "saved"); }, {"scales0/weight", "not finite"}));
}
#endif

}  // namespace
}  // namespace laminate::test
