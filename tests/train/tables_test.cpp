/// Narrow tables, which are stored without padding, and sparse updates.

#include <laminate/io/checkpoint.hpp>
#include <numeric>

#include "support/fields.hpp"
#include "support/folder.hpp"
#include "support/thread_ranks.hpp"

namespace laminate::test {
namespace {

using NarrowTables = BackEnd;
ON_THE_DEVICE(NarrowTables);

/// Its last stored row is not full.
const Embedding<> narrow_table({.vocabulary = 1030, .width = 3});

HostMatrix<Token> table_ids() {
  const auto given = fields::tensor("table/inputs");
  HostMatrix<Token> ids(given.rows, 1);
  std::ranges::transform(given.values, ids.values.begin(), [](float id) { return static_cast<Token>(id); });
  return ids;
}

TEST_P(NarrowTables, TrainWithSparseAdamAsInPyTorch) {
  for (const Index micro_batches : {1, 2}) {
    auto model = fields::model(device(), narrow_table);
    fields::expect_steps("table", model, table_ids(), {}, micro_batches);
  }
}

TEST_P(NarrowTables, TakeAboutTheirOwnSize) {
  auto settings = options();
  settings.plan_only = true;
  auto model = make_model(device(settings), Embedding<>({.vocabulary = 1'000'000, .width = 3}));
  const Plan plan = Trainer(model, MeanSquaredError{}, AdamW{}).plan(HostMatrix<Token>(4, 1), HostMatrix<float>(4, 3));
  EXPECT_LT(plan.parameter_bytes, 12'100'000U);
  EXPECT_LT(plan.optimizer_bytes, 24'100'000U);
}

/// Scores its input against each row of a table, by both of the ways in which a layer can read a weight.
struct ScoreItems : LayerBase<3, 1030> {
  Parameter weight;

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    auto y = ctx.tensor(x.rows(), out());
    ctx.template multiply<Form::abt>("scores", x, ctx.weight(weight), Store(y.view()));
    return Forward{y, x};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, TensorOf<C> x, TensorOf<C> dy) const {
    auto dx = ctx.tensor(x.rows(), 3);
    ctx.linear_input_gradient(weight, dy, Store(dx.view()));
    ctx.sink().add_product(weight, dy, x);
    return dx;
  }
};

TEST_P(NarrowTables, StartTrainAndAreVisitedAsPaddedMatricesAre) {
  const auto trained = [&](const Parameter& weight) {
    auto model = make_model(device(), Stack(linear(2, 3), ScoreItems{{}, weight}));
    Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 0.1});
    for (int step = 0; step < 2; ++step) trainer.step(random_matrix(5, 2, step), random_tokens(5, 1, 1030, step));
    Gradients(model).for_each([&](const std::string& name, View<float> values, View<float> gradient) {
      if (name != "1.weight") return;
      const Index stride = weight.is_table() ? 3 : 8;
      for (const auto& own : {values, gradient})
        EXPECT_EQ((std::array{own.rows, own.cols, own.stride}), (std::array<Index, 3>{1030, 3, stride}));
    });
    return all_weights(model);
  };
  EXPECT_LT(max_difference(trained(Parameter::table(1030, 3, Init::normal(1))),
                           trained(Parameter::matrix(1030, 3, Init::normal(1)))),
            1e-5);
}

TEST_P(NarrowTables, TakeAnAdapterUnlessTheyAreReadAsAPlainMatrix) {
  auto model = make_model(device(), narrow_table);
  model.adapt("weight", {.rank = 2});
  Trainer(model, MeanSquaredError{}, AdamW{.lr = 0.1}).step(table_ids(), fields::patterned(3 * fields::rows, 3));
  const auto adapted = model.predict(table_ids()).values;
  EXPECT_GT(max_difference(adapted, make_model(device(), narrow_table).predict(table_ids()).values), 0.01);
  EXPECT_LT(max_difference(adapted, model.merged().predict(table_ids()).values), 1e-6);

  auto scores = make_model(device(), Stack(linear(2, 3), ScoreItems{{}, narrow_table.weight}));
  scores.adapt("1.weight");
  EXPECT_TRUE(throws([&] { scores.predict(random_matrix(5, 2, 0)); }, {"1.weight has an adapter", "ctx.linear"}));
}

TEST_P(NarrowTables, CanBeTiedToAHead) {
  auto model = make_model(device(), Tied<Embedding<>, Linear<>>(narrow_table, linear(3, 1030, false)));
  const auto table = fields::patterned(1030, 3);
  model.set("0.weight", table.values);
  const Token last = 1029;
  const auto logits = model.predict(buffer(&last, 1, 1));
  for (const Index row : {0, 65, 1029})
    EXPECT_NEAR(logits(0, row), std::inner_product(&table(row, 0), &table(row, 0) + 3, &table(1029, 0), 0.0), 1e-6);
}

/// A matrix is padded, as the first release's tables were.
TEST_P(NarrowTables, ShareCheckpointsWithPaddedMatrices) {
  const ScratchFolder folder;
  const auto step_on = [&](const Parameter& weight, const char* from, const char* to) {
    auto model = make_model(device(), Stack(linear(2, 3), ScoreItems{{}, weight}));
    Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 0.1});
    if (from != nullptr) load_checkpoint(trainer, folder / from);
    trainer.step(random_matrix(5, 2, trainer.report().steps), random_tokens(5, 1, 1030, 1));
    save_checkpoint(trainer, folder / to);
    return all_weights(model);
  };
  const Parameter matrix = Parameter::matrix(1030, 3, Init::normal(1));
  step_on(matrix, nullptr, "1");
  step_on(matrix, "1", "2");
  step_on(Parameter::table(1030, 3, Init::constant(0)), "1", "2 folded");
  EXPECT_LT(max_difference(step_on(matrix, "2 folded", "3"), step_on(matrix, "2", "3")), 1e-5);
}

#ifndef __CUDACC__
TEST(NarrowTablesOnRanks, AreShardedAndSavedWhole) {
  const ScratchFolder folder;
  const auto ids = table_ids();
  const auto train = [&](Ranks* ranks, const char* file) {
    Cpu device;
    auto model = fields::model(device, narrow_table);
    Trainer trainer(model, MeanSquaredError{}, fields::for_tables, {.ranks = ranks});
    if (ranks == nullptr && *file != 0) load_checkpoint(trainer, folder / file);
    for (Index step = trainer.report().steps; step < (ranks != nullptr ? 2 : 3); ++step)
      trainer.step(rows_of(ids, step * fields::rows, fields::rows), fields::patterned(fields::rows, 3));
    if (ranks != nullptr) save_checkpoint(trainer, folder / file);
    return all_weights(model);
  };
  ThreadRanks::run(3, [&](ThreadRanks& ranks) { train(&ranks, "saved"); });
  EXPECT_LT(max_difference(train(nullptr, "saved"), train(nullptr, "")), 1e-5);
}
#endif

}  // namespace
}  // namespace laminate::test
