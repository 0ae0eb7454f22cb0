/// FP8 GEMMs: the rounding and a small net against PyTorch, the kernels against the CPU's emulation, and the sink's
/// routes against each other.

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
  /// Normal values, whose blocks of 128 × 128 differ in size by powers of two. `shift` is their mean. If there is none,
  /// a block in sixteen is tiny.
  static HostMatrix<bf16> uneven(Index rows, Index cols, std::uint64_t seed, float shift) {
    HostMatrix<bf16> matrix(rows, cols);
    for (Index i = 0; i < rows * cols; ++i) {
      const auto block = RandomKey(seed).fork(-1 - i / cols / 128).fork(i % cols / 128).bits();
      const float size = shift == 0 && block % 64 >= 60 ? 0x1p-50F : static_cast<float>(1U << block % 4);
      matrix(i / cols, i % cols) = bf16((RandomKey(seed).fork(i).normal() + shift) * size);
    }
    return matrix;
  }

  /// Each block of 128 × 128 of a matrix on its own, as core/fp8.hpp says.
  static void round_to_fp8(HostMatrix<bf16>& matrix) {
    const auto across = ceil_div<Index>(matrix.cols, 128);
    const auto block = [&](std::size_t i) { return i / matrix.cols / 128 * across + i % matrix.cols / 128; };
    std::vector<float> peaks(block(matrix.values.size() - 1) + 1);
    for (std::size_t i = 0; const bf16 value : matrix.values) {
      float& peak = peaks[block(i++)];
      peak = std::max(peak, std::abs(static_cast<float>(value)));
    }
    for (std::size_t i = 0; bf16& value : matrix.values) {
      const float scale = detail::fp8_scale(detail::bits_of(peaks[block(i++)]));
      value = bf16(detail::from_e4m3(detail::to_e4m3(static_cast<float>(value) / scale)) * scale);
    }
  }

  /// In fp32 as a weight's gradient is formed, and in bf16 as an activation. The result must be the bf16 GEMM of
  /// operands that the host has rounded, in every element.
  template <Form F, class Out = float>
  void expect_as_emulated(Index rows, Index cols, const std::vector<Index>& depths, float shift = 0,
                          double tolerance = 0.002) {
    constexpr std::size_t bytes = std::size_t{300} << 20U;
    TestDevice& own = device();
    TestDevice::Operations ops(own, std::make_shared<detail::Arena>(own.memory().allocate("test", bytes), bytes));
    std::vector<Tensor<bf16>> owners;
    std::vector<detail::Fp8Operand> casts;
    const auto operand = [&](Index extent, Index k, bool k_major) {
      auto values = uneven(k_major ? extent : k, k_major ? k : extent, owners.size(), shift);
      const View<bf16> view = owners.emplace_back(ops.allocate<bf16>(values.rows, values.cols)).view();
      const auto upload = [&] { own.copy_bytes(view.data, values.values.data(), values.values.size() * sizeof(bf16)); };
      upload();
      const detail::PendingCast cast(ops, view.rows, view.cols, Read<bf16>{view}, {true, true});
      ops.fp8_cast("test", view.rows, cast.work);
      casts.push_back(cast.operand);
      round_to_fp8(values);
      upload();
      return std::pair(k_major ? cast.work.plain : cast.work.transposed, view);
    };
    std::vector<detail::Fp8Factors> codes;
    std::vector<Factors<bf16>> rounded;
    for (const Index k : depths) {
      const auto a = operand(rows, k, F != Form::atb);
      const auto b = operand(cols, k, F == Form::abt);
      codes.push_back({a.first, b.first});
      rounded.push_back({a.second, b.second});
    }
    const auto result = ops.allocate<Out>(rows, cols);
    constexpr auto promotion = std::same_as<Out, float> ? detail::Promotion::each_block : detail::Promotion::seldom;
    if constexpr (std::same_as<Out, float>) {
      ops.fp8_product<promotion>("test", codes, detail::Accumulate<float>{{}, result.view(), false});
    } else {
      ops.map("clear", rows, cols, Constant<bf16>{0}, Store(result.view()));  // so that a cell finished twice shows
      ops.fp8_product<promotion>("test", codes, AddBias<StoreSum<bf16>>{{}, {result.view(), result}});
    }
    const auto sums = ops.allocate<float>(rows, cols);
    ops.product<F, bf16>("test", rounded, Store(sums.view()));
    HostMatrix<float> found(rows, cols);
    HostMatrix<float> expected(rows, cols);
    ops.copy_out(View<const Out>(result), buffer(found));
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
      // Under cuBLASLt's one scale for an operand, a tiny block is zeros.
      worst = std::max(worst, error / std::max(largest, 1e-3));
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

/// Each block of the Hopper kernel takes over six tiles, so that the barriers of its epilogue warps go through all
/// their phases.
TEST_P(InFp8, AResultInBf16EqualsItsEmulation) {
  expect_as_emulated<Form::abt, bf16>(5201, 5648, {400}, 0, 0.008);
  expect_as_emulated<Form::ab, bf16>(144, 16, {144}, 0, 0.008);
  expect_as_emulated<Form::ab, bf16>(300, 528, {5008}, 0, 0.012);  // its totals are rounded several times
}

/// The tensor cores alone would lose about 2% of it.
TEST_P(InFp8, ADeepSumOfOneSignKeepsItsDigits) { expect_as_emulated<Form::atb>(144, 272, {16000}, 4, 0.005); }

TEST(Fp8Cards, AnOlderOneIsRefusedByName) {
  EXPECT_TRUE(throws([] { detail::gpu::require_fp8(Card{"NVIDIA A100", 80}); }, {"FP8", "8.9", "A100"}));
  EXPECT_NO_THROW(detail::gpu::require_fp8(Card{"NVIDIA L40S", 89}));
}
#else
TEST_P(InFp8, EachFormEqualsItsEmulation) {
  expect_as_emulated<Form::abt>(131, 144, {272}, 0, 1e-6);
  expect_as_emulated<Form::atb>(144, 272, {133, 1}, 0, 1e-6);
}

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

TEST(Fp8Rule, CastsEachActivationAndGradientOnceAndSavesOnlyCodes) {
  Cpu cpu({.plan_only = true});
  auto model = make_model<Fp8<>>(cpu, Repeat<40, Linear<>>(linear(2048, 2048, false)));
  const Buffer<const float> x{nullptr, 4096, 2048, 2048};
  Trainer trainer(model, Mean{}, Sgd{});
  const Plan plan = trainer.plan(x);
  // x, dy and the weight twice. The first map has no dx, but casts the batch twice.
  EXPECT_EQ(std::ranges::count(plan.launches, "cast to fp8", &Launch::name), 40 * 4);
  model.use_bf16("*");
  EXPECT_LT(plan.working_bytes, trainer.plan(x).working_bytes * 2 / 3);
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

/// The norm's output and the gate's gradient exist only in FP8 here.
TEST_P(InFp8, AGatedBlocksGradientsMatchPyTorchsEmulation) {
  auto model = make_model<Fp8<>>(device(), Stack(RmsNorm<16>(), SwiGlu<16, 144>(), linear(16, 4, false)));
  model.use_fp8("1.*");
  for (const WeightInfo& weight : model.weights())
    model.set(weight.name, fp8_reference("block/start/" + weight.name).values);
  const auto x = fp8_reference("x");
  const auto target = fp8_reference("target");
  Gradients gradients(model);
  gradients.add(MeanSquaredError{}, x, target);
  for (const WeightInfo& weight : model.weights()) {
    EXPECT_LT(relative_error(gradients.get(weight.name), fp8_reference("block/" + weight.name).values),
              TestDevice::uses_host_memory ? 0.002 : 0.015)
        << weight.name;
  }
  const auto launches = Trainer(model, MeanSquaredError{}, Sgd{}).plan(x, target).launches;
  EXPECT_EQ(std::ranges::count(launches, "norm + cast to fp8", &Launch::name), 2);
  EXPECT_EQ(std::ranges::count(launches, "swiglu gradient + cast to fp8", &Launch::name), 1);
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

TEST(Fp8Routes, AWeightThatIsUsedInBothPrecisionsIsMaterialised) {
  detail::UseCounts counts(1);
  const detail::Fp8Products<bf16> products{};
  for (const auto* fp8 : {&products, decltype(&products){}})
    counts.count(0, detail::Gradient<bf16>{.rows = 16, .cols = 16, .pairs = {{}}, .fp8 = fp8}, false, 1);
  EXPECT_EQ(counts.routes({SinkMode::defer, true, true, false, 0, 1, 1})[0].mode, SinkMode::materialise);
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
