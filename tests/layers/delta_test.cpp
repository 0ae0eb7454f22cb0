/// GatedDeltaNet and CausalConv. tests/tools holds them against transformers, as parts of Qwen3.5.

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

using DeltaNet = BackEnd;
ON_THE_DEVICE(DeltaNet);
using DeltaNetInBf16 = BackEnd;
ON_EVERY_PATH(DeltaNetInBf16);

const GatedDeltaNet<> odd_mixer({.width = 7, .key_heads = 2, .value_heads = 6, .key_dim = 3, .value_dim = 5});

/// A slow decay by default, so that every token matters to the last.
template <class Types>
auto model_of(TestDevice& device, const GatedDeltaNet<>& mixer, float log_rate = -4) {
  auto model = make_model<Types>(device, mixer);
  model.set("A_log", std::vector(model.get("A_log").size(), log_rate));
  return model;
}

HostMatrix<Token> positions_with(Index sequences, Index length, std::initializer_list<Index> starts) {
  HostMatrix<Token> positions(sequences, length);
  for (Index row = 0; row < sequences * length; ++row) {
    const bool resets = row % length == 0 || std::ranges::count(starts, row) > 0;
    positions.values[row] = resets ? 0 : positions.values[row - 1] + 1;
  }
  return positions;
}

/// Runs one sequence in pieces that end at `ends`. With `carries`, each starts from the state of the one before.
template <class M>
std::vector<float> in_pieces(M& model, const HostMatrix<float>& x, std::initializer_list<Index> ends, bool carries) {
  std::vector<float> all;
  HostMatrix<double> state(1, model.state_width());
  for (Index first = 0; const Index end : ends) {
    const HostMatrix<double> before = carries ? state : HostMatrix<double>(1, state.cols);
    const BatchOptions options{.length = end - first, .initial_state = buffer(before), .final_state = buffer(state)};
    std::ranges::copy(model.predict(rows_of(x, first, end - first), options).values, std::back_inserter(all));
    first = end;
  }
  return all;
}

template <class M>
void expect_pieces_and_documents(M model, double tolerance) {
  const auto x = random_matrix(200, model.net().in(), 1);
  const auto ends = {Index{1}, Index{3}, Index{64}, Index{65}, Index{66}, Index{131}, Index{200}};
  EXPECT_LT(relative_error(in_pieces(model, x, ends, true), model.predict(x, {.length = 200}).values), tolerance);
  const auto positions = positions_with(1, 200, ends);
  const auto packed = model.predict(x, {.length = 200, .positions = buffer(positions)});
  EXPECT_LT(relative_error(packed.values, in_pieces(model, x, ends, false)), tolerance);
}

TEST_P(DeltaNet, CarriesItsStateAcrossPiecesAndDropsItBetweenDocuments) {
  expect_pieces_and_documents(model_of<float>(device(), odd_mixer), 1e-5);
  expect_pieces_and_documents(make_model(device(), CausalConv<>({.width = 6, .taps = 3})), 1e-6);
}

TEST_P(DeltaNet, AStateThatIsLeftAfterAResetHasNothingFromBeforeIt) {
  auto model = model_of<float>(device(), odd_mixer);
  const auto x = random_matrix(9, 7, 1);
  const auto state_after = [&](Index first) {
    HostMatrix<double> state(1, model.state_width());
    const auto positions = positions_with(1, 9 - first, {8 - first});
    model.predict(rows_of(x, first, 9 - first),
                  {.length = 9 - first, .positions = buffer(positions), .final_state = buffer(state)});
    return state.values;
  };
  EXPECT_LT(max_difference(state_after(0), state_after(8)), 1e-6);
}

TEST_P(DeltaNet, BadSettingsAreNamed) {
  EXPECT_TRUE(throws([] { GatedDeltaNet<8>({.key_heads = 3}); }, {"3 key heads", "32 value heads"}));
  EXPECT_TRUE(throws([] { GatedDeltaNet<8>({.key_dim = 0}); }, {"key_dim"}));
  EXPECT_TRUE(throws([] { CausalConv<8>({.taps = 5}); }, {"taps", "5"}));
  EXPECT_TRUE(throws([&] { model_of<float>(device(), odd_mixer).predict(random_matrix(4, 7, 1)); }, {"length"}));
}

void expect_fused(const Plan& plan, Path tuned, bool shares_heads) {
  for (const char* name : {"delta chunks", "delta states", "delta states gradient", "delta chunks gradient"})
    EXPECT_TRUE(runs_on(tuned, plan.launches, name));
  EXPECT_EQ(std::ranges::count(plan.launches, "input gradient + gated head norm", &Launch::name),
            shares_heads && tuned == Path::hopper ? 1 : 0);
}

/// On a GPU, that is the chunked form against the plain one.
TEST_P(DeltaNetInBf16, AgreesWithFp32AtAnyDecayAndLength) {
  const bool large = !TestDevice::uses_host_memory;
  const GatedDeltaNet<> whole({.width = 64, .key_heads = 2, .value_heads = 4});
  const GatedDeltaNet<> partial({.width = 48, .key_heads = 3, .value_heads = 3, .key_dim = 24, .value_dim = 72});
  const GatedDeltaNet<> wide({.width = 64, .key_heads = 5, .value_heads = 15, .key_dim = 32, .taps = 3});
  for (const auto& [mixer, length, log_rate] : {std::tuple{&whole, 333, -4.0F},
                                                {&whole, 128, -30.0F},
                                                {&whole, 70, 0.0F},
                                                {&wide, 900, -3.0F},
                                                {&partial, 191, -3.0F},
                                                {&partial, 65, 2.0F},
                                                {&partial, 2, 8.0F}}) {
    if (!large && mixer != &partial) continue;
    const auto x = random_matrix(3 * Index{length}, mixer->in(), 1);
    const auto dy = random_matrix(x.rows, x.cols, 2);
    const auto positions =
        positions_with(3, length, {length + 17, length + 18, length + 64, length + 127, length + 129, length + 150});
    const auto results = [&](auto model) {
      const auto state = random_matrix<double>(3, model.state_width(), 3);
      const BatchOptions batch = length == 70 ? BatchOptions{.length = length, .initial_state = buffer(state)}
                                              : BatchOptions{.length = length, .positions = buffer(positions)};
      if (large && std::same_as<typename decltype(model)::Element, bf16>)
        expect_fused(Trainer(model, MeanSquaredError{}, Sgd{}).plan(x, dy, batch), tuned_path(), mixer != &partial);
      HostMatrix<float> y(x.rows, x.cols);
      Gradients gradients(model);
      gradients.forward(x, y, batch);
      gradients.backward(dy);
      std::map<std::string, std::vector<float>> all{{"y", y.values}};
      for (const WeightInfo& weight : model.weights()) all[weight.name] = gradients.get(weight.name);
      return all;
    };
    const auto narrow = results(model_of<Mixed>(device(), *mixer, log_rate));
    for (const auto& [name, values] : results(model_of<float>(device(), *mixer, log_rate))) {
      const double bound = values.size() < 10 ? 0.1 : 0.03;
      EXPECT_LT(relative_error(narrow.at(name), values, 0.1), bound) << name << ", " << length << " tokens";
    }
  }
  expect_pieces_and_documents(model_of<Mixed>(device(), partial), 0.02);
}

/// An adapter adds a term to the GEMM that the norm's gradient follows, and with dropout comes between the two.
TEST_P(DeltaNetInBf16, AgreesWithFp32BesideAnAdapter) {
  const GatedDeltaNet<> mixer({.width = 64, .key_heads = 1, .value_heads = 3, .key_dim = 16, .value_dim = 32});
  const auto x = random_matrix(150, 64, 1);
  const auto targets = random_matrix(150, 64, 2);
  for (const double dropout : {0.0, 0.25}) {
    const auto results = [&](auto model) {
      model.adapt("out_proj.weight", {.rank = 8, .dropout = dropout});
      shake_adapters(model, 0.25);
      model.unfreeze("*");
      Gradients gradients(model);
      gradients.add(MeanSquaredError{}, x, targets, {.length = 75});
      return std::array{gradients.get("norm.weight"), gradients.get("in_proj_z.weight"),
                        gradients.get("conv1d.weight")};
    };
    const auto narrow = results(model_of<Mixed>(device(), mixer));
    const auto exact = results(model_of<float>(device(), mixer));
    for (std::size_t i = 0; i < exact.size(); ++i) EXPECT_LT(relative_error(narrow[i], exact[i]), 0.03) << i << dropout;
  }
}

#ifndef __CUDACC__
TEST(DeltaNetOnTheCpu, MatchesFiniteDifferences) {
  Cpu device;
  const auto check = [&](auto model, Index length) {
    const auto positions = positions_with(2, length, {3, 4, length + 62});
    const auto state = random_matrix<double>(2, model.state_width(), 2);
    const auto x = random_matrix(2 * length, model.net().in(), 1);
    for (const BatchOptions& batch : {BatchOptions{.length = length, .positions = buffer(positions)},
                                      {.length = length, .initial_state = buffer(state)}}) {
      const GradientError worst = check_gradients(model, x, batch);
      EXPECT_LT(worst.error, 1e-6) << worst.where;
    }
  };
  check(model_of<double>(device, odd_mixer, -1), 7);
  check(make_model<double>(device, CausalConv<>({.width = 5, .silu = true})), 67);
  check(make_model<double>(device, CausalConv<>({.width = 2, .taps = 2})), 5);
}
#endif

}  // namespace
}  // namespace laminate::test
