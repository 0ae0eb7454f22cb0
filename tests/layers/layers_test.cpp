#include <Eigen/Core>

#include "support/layer_cases.hpp"

namespace laminate::test {
namespace {

TEST(Layers, GradientsMatchFiniteDifferences) {
  Cpu cpu({.poison = true});
  for_each_layer_case<double>(1, [&](const char* name, auto net, const auto& input, const BatchOptions& options) {
    auto model = make_model<double>(cpu, std::move(net));
    const GradientError worst = check_gradients(model, input, options);
    EXPECT_LT(worst.error, 1e-7) << name << ": " << worst.where;
    EXPECT_GT(worst.checked, 100) << name;
  });
}

TEST(Layers, AttentionGradientIsRightAcrossQueryBlocks) {
  Cpu cpu({.poison = true});
  const HostMatrix<Token> lengths(1, 1, 70);
  for (const bool causal : {true, false}) {
    auto model = make_model<double>(cpu, Attention<3, 2, 1>({.head_dim = 2, .window = 40, .causal = causal}));
    EXPECT_LT(check_gradients(model, random_matrix(131, 3, 1), {.length = 131, .lengths = buffer(lengths)}).error,
              1e-7);
  }
}

/// A user's layer with a weight that it never uses.
struct Forgetful : Linear<> {
  using Linear::Linear;
  Parameter spare = Parameter::vector(2, Init::constant(0));

  void parameters(ParameterVisitor& visitor) {
    Linear::parameters(visitor);
    visitor.add("spare", spare);
  }
};

TEST(Layers, AWeightThatGetsNoGradientIsNamed) {
  Cpu cpu;
  auto model = make_model<double>(cpu, Forgetful({.in = 3, .out = 2}));
  const auto x = random_matrix<double>(4, 3, 1);
  const GradientError worst = check_gradients(model, x);
  EXPECT_EQ(worst.error, INFINITY);
  EXPECT_EQ(worst.where, "spare, which gets no gradient");
  Trainer trainer(model, Mean{}, Sgd{});
  EXPECT_TRUE(message(trainer.explain(x)).ends_with("no gradient: spare\n"));
  model.freeze("spare");
  EXPECT_LT(check_gradients(model, x).error, 1e-7);
  EXPECT_TRUE(trainer.explain(x).without_gradient.empty());
}

TEST(Layers, BytesAreTokensForAnEmbeddingAndValuesForALinear) {
  Cpu cpu;
  auto table = make_model<double>(cpu, Embedding<>({.vocabulary = 256, .width = 3}));
  EXPECT_EQ(table.predict(HostMatrix<std::uint8_t>(1, 2, 200)).values,
            table.predict(HostMatrix<Token>(1, 2, 200)).values);
  auto map = make_model<double>(cpu, linear(2, 3));
  EXPECT_EQ(map.predict(HostMatrix<std::uint8_t>(1, 2, 200)).values, map.predict(HostMatrix<double>(1, 2, 200)).values);
}

TEST(Layers, RoutedExpertsMatchFiniteDifferences) {
  Cpu cpu({.poison = true});
  const Experts<> experts({.width = 5,
                           .hidden = 3,
                           .experts = 4,
                           .capacity = 0.8,
                           .balance = 0.3,
                           .z_loss = 0.2,
                           .init = Init::normal(0.7)});
  auto model = make_model<double>(
      cpu, Stack(Loop<dynamic, Experts<>>(experts, {.width = 5, .returns = Passes::all}),
                 HaltingHead<>({.width = 5, .vocabulary = 3, .halt_init = Init::normal(2), .halt_bias = 1})));
  model.freeze("1.halt.*");  // only a PonderLoss gives them a gradient
  const GradientError worst = check_gradients(model, random_matrix<double>(9, 5, 1), {.depth = 3});
  EXPECT_LT(worst.error, 1e-7) << worst.where;
}

/// With hₙ = w (hₙ₋₁ + x), the input's gradient is a sum of powers of w, of which a window leaves out the highest.
TEST(Layers, AWindowTruncatesALoopsBackward) {
  Cpu cpu({.poison = true});
  const auto slope = [&](Passes returns, std::optional<Index> window) {
    auto model = make_model<double>(
        cpu, Loop<dynamic, Linear<>>(linear(1, 1, false), {.width = 1, .returns = returns, .window = window}));
    model.set("block.weight", std::vector{10.0});
    HostMatrix<double> x(1, 1, 1);
    HostMatrix<double> y(returns == Passes::all ? 4 : 1, 1);
    Gradients gradients(model);
    gradients.forward(x, y);
    EXPECT_EQ(y.values.back(), 11110);
    gradients.backward(HostMatrix<double>(y.rows, 1, 1), x);
    return x(0, 0);
  };
  EXPECT_EQ(slope(Passes::last, {}), 11110);
  EXPECT_EQ(slope(Passes::last, 2), 1110);
  EXPECT_EQ(slope(Passes::last, 0), 10);
  EXPECT_EQ(slope(Passes::all, {}), 11110 + 1110 + 110 + 10);
  EXPECT_EQ(slope(Passes::all, 1), 110 + 10 + 10 + 10);
}

TEST(Layers, Bf16StorageIsCloseToDouble) {
  Cpu cpu({.poison = true});
  expect_close(observe_layers<bf16>(cpu, 19), exact_observations(19), 3e-2);
}

struct WrongDerivative : SiluFunction {
  template <class R>
  R derivative(R x) const {
    return math::sigmoid(x);
  }
};

TEST(Layers, TheCheckerFindsAWrongDerivative) {
  Cpu cpu;
  auto model = make_model<Pointwise<WrongDerivative>, double>(cpu);
  const GradientError worst = check_gradients(model, random_matrix<double>(4, 3, 1));
  EXPECT_GT(worst.error, 0.01);
  EXPECT_EQ(worst.where.find("input 0["), 0U);
}

TEST(Layers, DynamicWidthsAreCheckedAtConstruction) {
  const Linear<> first({.in = 8, .out = 24});
  EXPECT_TRUE(throws([&] { Stack(first, Relu{}, Linear<32, 4>{}); }, {"layer 2", "24", "32"}));
  EXPECT_TRUE(throws([&] { Residual<Linear<>>{first}; }, {"8", "24"}));
  EXPECT_TRUE(throws([&] { Repeat<dynamic, Linear<>>(2, first); }, {"block 1", "24", "8"}));
  EXPECT_TRUE(throws([] { Linear<>{}; }, {"input width is dynamic"}));
  EXPECT_TRUE(throws([] { Linear<4, 4>({.in = 5}); }, {"4 in the type", "5"}));
  EXPECT_TRUE(throws([] { Attention<>({.width = 12, .heads = 4, .kv_heads = 3}); }, {"3 key/value heads", "4"}));
  EXPECT_TRUE(throws([] { Attention<12, 4>{}; }, {"even head_dim", "3"}));
}

TEST(Layers, NamesFollowPyTorchAndSurviveFusion) {
  Cpu cpu;
  using Block = Checkpoint<Residual<RmsNorm<4>, Attention<4, 2>, SwiGlu<4, 6>>>;
  const auto model = make_model<Tied<Embedding<9, 4>, Repeat<1, Block>, Linear<4, 4>, Gelu, Linear<4, 9>>>(cpu);
  std::string names;
  for (const auto& weight : model.weights())
    names += weight.name + (weight.tied_to.empty() ? " " : "=" + weight.tied_to + " ");
  EXPECT_EQ(
      names,
      "0.weight 1.0.0.weight 1.0.1.q_proj.weight 1.0.1.k_proj.weight 1.0.1.v_proj.weight 1.0.1.o_proj.weight "
      "1.0.2.gate_proj.weight 1.0.2.up_proj.weight 1.0.2.down_proj.weight 2.weight 2.bias 4.weight=0.weight 4.bias ");
  EXPECT_EQ(model.parameter_count(), 36 + 4 + 4 * 16 + 3 * 24 + 20 + 9);
}

/// Hands its gradient over before it has finished with the weight.
struct Hasty : Linear<4, 4> {
  template <class C>
  TensorOf<C> backward(C& ctx, TensorOf<C> x, TensorOf<C> dy) const {
    learn(ctx, x, dy);
    return input_gradient(ctx, dy);
  }
};

struct Undeclared : Linear<4, 4> {
  void parameters(ParameterVisitor& /*visitor*/) {}
};

TEST(Layers, MistakesInAUsersLayerAreNamedBeforeAnythingRuns) {
  Cpu cpu;
  const auto x = random_matrix(2, 4, 1);
  auto hasty = make_model<Hasty>(cpu);
  Trainer trainer(hasty, Mean{}, Sgd{});
  const auto before = all_weights(hasty);
  EXPECT_TRUE(throws([&] { trainer.step(x); }, {"weight", "compute dx first"}));
  EXPECT_EQ(all_weights(hasty), before);
  EXPECT_TRUE(throws([&] { make_model<Undeclared>(cpu).predict(x); }, {"parameters()"}));
}

TEST(Layers, EigenMatricesOfEitherOrderGoInAndOut) {
  Cpu cpu;
  auto model = make_model<Linear<5, 3>, double>(cpu);
  const Eigen::MatrixXd whole = Eigen::MatrixXd::Random(9, 8);
  const auto x = whole.block(1, 2, 7, 5);
  Eigen::MatrixXf y(7, 3);
  model.predict(x, y);
  const auto weight = model.get("weight");
  const auto bias = model.get("bias");
  const Eigen::MatrixXd expected =
      x.lazyProduct(Eigen::Matrix<double, 5, 3>(weight.data())).rowwise() + Eigen::RowVector3d(bias.data());
  EXPECT_LT((y.cast<double>() - expected).cwiseAbs().maxCoeff(), 1e-6);
  EXPECT_TRUE(throws([&] { model.predict(whole, y); }, {"expects width 5", "8"}));
  EXPECT_TRUE(throws([&] { model.predict(x.topRows(2), y); }, {"[7, 3]", "[2, 3]"}));
}

}  // namespace
}  // namespace laminate::test
