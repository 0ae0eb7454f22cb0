/// FP8 GEMMs: the rounding and a small net against PyTorch, the kernels against the CPU's emulation, and the sink's
/// routes against each other.

#include <laminate/cpu/fp8.hpp>
#include <numeric>

#include "support/back_end.hpp"
#include "support/reference.hpp"

namespace laminate::test {
namespace {

HostMatrix<float> fp8_reference(const std::string& name) { return reference("fp8.safetensors", name); }

using Fp8Mlp = Model<Stack<Linear<>, Linear<>, Linear<>>, Fp8<>, TestDevice>;

Fp8Mlp fp8_mlp(TestDevice& device, Index in, Index wide, Index narrow) {
  return {device, Stack(linear(in, wide, false), linear(wide, narrow, false), linear(narrow, 4, false))};
}

class InFp8 : public BackEnd {
protected:
  /// Normal values, whose blocks of 128 × 128 differ in size by powers of two. `shift` is their mean.
  static HostMatrix<bf16> uneven(Index rows, Index cols, std::uint64_t seed, float shift) {
    HostMatrix<bf16> matrix(rows, cols);
    for (Index i = 0; i < rows * cols; ++i) {
      const auto block = RandomKey(seed).fork(-1 - i / cols / 128).fork(i % cols / 128).bits();
      matrix(i / cols, i % cols) =
          bf16((RandomKey(seed).fork(i).normal() + shift) * static_cast<float>(1U << block % 4));
    }
    return matrix;
  }

  /// The result must be the bf16 GEMM of operands that the CPU has rounded, in every element.
  template <Form F>
  void expect_as_emulated(Index rows, Index cols, const std::vector<Index>& depths, float shift = 0,
                          double tolerance = 0.002) {
    constexpr std::size_t bytes = std::size_t{200} << 20U;
    TestDevice& own = device();
    TestDevice::Operations ops(own, std::make_shared<detail::Arena>(own.memory().allocate("test", bytes), bytes));
    std::vector<Tensor<bf16>> owners;
    const auto operand = [&](Index extent, Index k, bool k_major) {
      auto values = uneven(k_major ? extent : k, k_major ? k : extent, owners.size(), shift);
      const auto uploaded = [&] {
        const View<bf16> view = owners.emplace_back(ops.allocate<bf16>(values.rows, values.cols)).view();
        own.copy_bytes(view.data, values.values.data(), values.values.size() * sizeof(bf16));
        return view;
      };
      const View<bf16> plain = uploaded();
      const View<bf16> on_host{values.values.data(), values.rows, values.cols, values.cols};
      detail::cpu::round_to_fp8(on_host, on_host);
      return std::pair(plain, uploaded());
    };
    std::vector<Factors<bf16>> plain;
    std::vector<Factors<bf16>> rounded;
    for (const Index k : depths) {
      const auto a = operand(rows, k, F != Form::atb);
      const auto b = operand(cols, k, F == Form::abt);
      plain.push_back({a.first, b.first});
      rounded.push_back({a.second, b.second});
    }
    const auto sums = ops.allocate<float>(rows, cols);
    HostMatrix<float> found(rows, cols);
    HostMatrix<float> expected(rows, cols);
    ops.fp8_product<F>("test", plain, detail::Accumulate<float>{{}, sums.view(), false});
    ops.copy_out(View<const float>(sums), buffer(found));
    ops.product<F, bf16>("test", rounded, Store(sums.view()));
    ops.copy_out(View<const float>(sums), buffer(expected));
    own.synchronize();
    // The tensor cores keep about 14 bits of each block's sum, so the error goes by the size of the result's own tile.
    double worst = 0;
    for (Index tile = 0, across = ceil_div<Index>(cols, 128); tile < across * ceil_div<Index>(rows, 128); ++tile) {
      const Index top = tile / across * 128;
      const Index left = tile % across * 128;
      double largest = 0;
      double error = 0;
      for (Index row = top; row < std::min(rows, top + 128); ++row) {
        for (Index col = left; col < std::min(cols, left + 128); ++col) {
          largest = std::max<double>(largest, std::abs(expected(row, col)));
          error = std::isnan(found(row, col)) ? INFINITY
                                              : std::max<double>(error, std::abs(found(row, col) - expected(row, col)));
        }
      }
      worst = std::max(worst, error / largest);
    }
    EXPECT_LT(worst, tolerance) << static_cast<int>(F) << ": " << rows << " x " << cols;
  }
};
ON_EVERY_PATH(InFp8);

#ifdef __CUDACC__
/// There are more tiles than blocks, the edges are ragged, and K laps the ring of stages.
TEST_P(InFp8, EachFormEqualsItsEmulation) {
  expect_as_emulated<Form::abt>(2801, 2000, {720});
  expect_as_emulated<Form::ab>(1409, 3216, {144});
  expect_as_emulated<Form::atb>(2064, 2320, {333, 1, 515});
}

/// The tensor cores alone would lose about 2% of it.
TEST_P(InFp8, ADeepSumOfOneSignKeepsItsDigits) { expect_as_emulated<Form::atb>(144, 272, {16000}, 4, 0.005); }

TEST(Fp8Cards, AnOlderOneIsRefusedByName) {
  EXPECT_TRUE(throws([] { detail::gpu::require_fp8(Card{"NVIDIA A100", 80}); }, {"FP8", "8.9", "A100"}));
  EXPECT_NO_THROW(detail::gpu::require_fp8(Card{"NVIDIA L40S", 89}));
}
#else
TEST(Fp8Codes, AreRoundedAndReadAsInPyTorch) {
  const auto values = fp8_reference("values").values;
  const auto codes = fp8_reference("codes").values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(detail::to_e4m3(values[i]), codes[i]) << values[i];
    ASSERT_EQ(detail::to_e4m3(-values[i]), codes[i] + 128) << values[i];
  }
  for (std::uint8_t code = 0; const float expected : fp8_reference("decoded").values) {
    const float found = detail::from_e4m3(code++);
    EXPECT_TRUE(found == expected || (std::isnan(found) && std::isnan(expected))) << expected;
  }
  EXPECT_EQ(detail::fp8_scale(detail::bits_of(448)), 1);
  EXPECT_EQ(detail::fp8_scale(detail::bits_of(450)), 2);
  EXPECT_EQ(detail::fp8_scale(0), 0x1p-60F);
}

TEST(Fp8Rule, TakesWhatIsLargeEnoughAndSaysWhyNotOfTheRest) {
  Cpu cpu({.plan_only = true});
  auto model =
      make_model<Fp8<>>(cpu, Stack(linear(2048, 2048), linear(2048, 512), linear(512, 1000), linear(1000, 4096)));
  Trainer trainer(model, MeanSquaredError{}, Sgd{});
  const auto verdicts = [&](Index rows) {
    const Buffer<const float> x{nullptr, rows, 2048, 2048};
    const Buffer<const float> y{nullptr, rows, 4096, 4096};
    std::string text;
    for (const Fp8Plan& weight : trainer.plan(x, y).fp8) text += weight.name + ": " + weight.why_not + "; ";
    EXPECT_NE(message(trainer.explain(x, y)).find("not in FP8: 3.weight, since it is the head"), std::string::npos);
    return text;
  };
  const std::string rest = "2.weight: its sizes are not multiples of 16; 3.weight: it is the head; ";
  EXPECT_EQ(verdicts(2048), "0.weight: ; 1.weight: it is too narrow to gain; " + rest);
  model.use_fp8("1.*");
  EXPECT_EQ(verdicts(1024), "0.weight: the micro-batch has too few rows for it to gain; 1.weight: ; " + rest);
  model.use_bf16("0.*");
  EXPECT_EQ(verdicts(2048), "1.weight: ; " + rest);
}

TEST(Fp8Rule, LeavesARouterAndItsExpertsInBf16) {
  Cpu cpu({.plan_only = true});
  auto model = make_model<Fp8<>>(cpu, Experts<32, 32>({.experts = 16}));
  model.use_fp8("*");
  const Buffer<const float> x{nullptr, 64, 32, 32};
  const std::string text = message(Trainer(model, MeanSquaredError{}, Sgd{}).explain(x, x));
  for (const char* reason : {"since it is a router", "since grouped GEMMs"})
    EXPECT_NE(text.find(reason), std::string::npos) << text;
  EXPECT_EQ(text.find("cast to fp8"), std::string::npos);
}
#endif

TEST_P(InFp8, GradientsMatchPyTorchsEmulationAndEvaluationStaysInBf16) {
  auto model = fp8_mlp(device(), 16, 144, 32);
  for (const WeightInfo& weight : model.weights()) model.set(weight.name, fp8_reference("start/" + weight.name).values);
  const auto x = fp8_reference("x");
  const auto target = fp8_reference("target");
  const double loss = model.evaluate(MeanSquaredError{}, x, target).loss;
  for (const bool fp8 : {false, true}) {
    if (fp8) model.use_fp8("*");
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, target);
    for (const std::string name : {"0.weight", "1.weight"}) {
      // The tensor cores' short sums flip a few codes of the next GEMM's operands.
      const double error = relative_error(gradients.get(name), fp8_reference(name).values);
      EXPECT_TRUE(fp8 ? error < (TestDevice::uses_host_memory ? 0.004 : 0.015) : error > 0.025)
          << name << ": " << error;
    }
  }
  EXPECT_EQ(model.evaluate(MeanSquaredError{}, x, target).loss, loss);
}

/// The rate is so large that the old weights vanish beside the step, and the new ones show the gradient in bf16.
TEST_P(InFp8, EveryRouteAppliesTheSameGradientAndReportsItsNorm) {
  const auto [rows, wide, narrow] =
      TestDevice::uses_host_memory ? std::array{256, 272, 144} : std::array{512, 2320, 2064};
  const auto x = random_matrix(rows, 48, 1);
  const auto y = random_matrix(rows, 4, 2);
  const auto check = [&](const auto& rule, TrainerOptions options, Index micro_batches, const char* launch) {
    auto model = fp8_mlp(device(), 48, wide, narrow);
    model.use_fp8("*");
    Gradients gradients(model);
    gradients.add(MeanSquaredError{}, x, y);
    Trainer trainer(model, MeanSquaredError{}, rule, options);
    const auto launches = trainer.plan(x, y, {.micro_batches = micro_batches}).launches;
    const auto found = std::ranges::find(launches, launch, &Launch::name);
    EXPECT_TRUE(found != launches.end() && found->path == tuned_path()) << launch;
    trainer.step(x, y, {.micro_batches = micro_batches});
    double squares = 0;
    for (const WeightInfo& weight : model.weights()) {
      auto expected = gradients.get(weight.name);
      squares += std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
      for (float& value : expected) value *= -1e8F;
      EXPECT_LT(relative_error(model.get(weight.name), expected), 0.008) << launch << ", " << weight.name;
    }
    EXPECT_NEAR(options.clip > 0 ? trainer.report().grad_norm / std::sqrt(squares) : 1, 1, 2e-4) << launch;
  };
  const Sgd sgd{.lr = 1e8, .momentum = 0.9};
  check(sgd, {}, 1, "fp8 weight gradient + update");
  check(sgd, {.offload = 1}, 1, "fp8 weight gradient + update");
  check(EightBit(sgd), {}, 1, "fp8 weight gradient + update");
  check(sgd, {.clip = 1e30, .sink = SinkMode::defer}, 2, "fp8 gradient squares");
  check(sgd, {.clip = 1e30, .sink = SinkMode::materialise, .sums = SumPrecision::bf16}, 2, "fp8 gradient + norm");
  check(sgd, {.clip = 1e30, .sink = SinkMode::materialise, .sums = SumPrecision::fp32}, 2, "fp8 gradient");
}

TEST_P(InFp8, SaturationHidesNoInfinityOrNan) {
  auto model = fp8_mlp(device(), 16, 144, 32);
  model.use_fp8("*");
  Trainer trainer(model, MeanSquaredError{}, Sgd{});
  for (const float value : {INFINITY, NAN, 1e6F}) {
    auto x = random_matrix(150, 16, 1);
    x(140, 3) = value;
    trainer.step(x, random_matrix(150, 4, 2));
    EXPECT_EQ(trainer.report().outcome, std::isfinite(value) ? Outcome::updated : Outcome::non_finite) << value;
  }
}

}  // namespace
}  // namespace laminate::test
