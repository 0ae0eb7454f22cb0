/// Image models, encoders and nets with several heads.

#include "support/networks.hpp"

#include <laminate/io/matching_weights.hpp>

#include "support/back_end.hpp"
#include "support/folder.hpp"

namespace laminate::test {
namespace {

using Networks = BackEnd;
ON_THE_DEVICE(Networks);

Attention<> bidirectional(Index width) {
  return Attention<>({.width = width, .heads = 2, .rotary = std::nullopt, .causal = false});
}

auto image_net() {
  const Stack tokens(Patches<>({.channels = 9, .width = 4, .size = {2, 1}}), ClassToken<>({.width = 4}),
                     bidirectional(4), FirstTokenPool{});
  const Stack pooled(AvgPool2d({.kernel = 3, .stride = 2, .padding = 1}), Flatten(), linear(36, 4));
  return Stack(ImageInput<3>({.height = 15, .width = 12, .mean = {120, 110, 100}, .deviation = {60, 70, 80}}),
               Conv2d<>({.in = 3, .out = 6, .kernel = 3, .stride = 2, .padding = 1, .bias = false}),
               Checkpoint(BatchNorm<>({.width = 6, .momentum = 0.3})), LeakyRelu({.slope = 0.2}),
               MaxPool2d({.kernel = 3, .stride = 2, .padding = 1}),
               Conv2d<>({.in = 6, .out = 9, .kernel = {1, 2}, .padding = {0, 1}, .groups = 3}),
               GroupNorm<>({.width = 9, .groups = 3}), Tanh{}, Checkpoint(Parallel(pooled, tokens)), AddBranches{});
}

const CrossEntropyWith image_loss{.label_smoothing = 0.2, .class_weights = {0.1, 2, 0.5, 0.01}};
constexpr Sgd with_momentum{.lr = 0.1, .momentum = 0.9};

/// The running statistics must move once a step, though blocks are recomputed and the batch may run twice.
TEST_P(Networks, AnImageModelTrainsAsInPyTorch) {
  const auto pixels = networks::tensor<std::uint8_t>("images/pixels");
  const auto labels = networks::column<Token>("images/labels");
  for (const int passes : {1, 2}) {
    auto model = make_model(device(), image_net());
    networks::load(model, "images/start");
    Trainer trainer(model, image_loss, with_momentum, {.clip = 0.5, .backward_passes = passes});
    for (Index step = 0; step < 3; ++step) {
      trainer.step(pixels, labels);
      EXPECT_NEAR(trainer.loss(), networks::tensor("images/losses")(step, 0), 1e-4);
      EXPECT_EQ(trainer.report().targets, 5);
    }
    EXPECT_LT(max_difference(model.predict(pixels).values, networks::tensor("images/logits").values), 1e-4);
    networks::expect_weights(model, "images/end", 2e-5);
  }
}

auto residual_net() {
  const auto conv = [](Index in, Index out, Index kernel) {
    return Conv2d<>({.in = in, .out = out, .kernel = kernel, .stride = 2, .padding = kernel / 2, .bias = false});
  };
  const Stack body(conv(8, 16, 3), BatchNorm<>({.width = 16}), Relu{},
                   Conv2d<>({.in = 16, .out = 16, .padding = 1, .groups = 16}));
  return Stack(ImageInput<3>({.height = 21, .width = 18}), conv(3, 8, 5), BatchNorm<>({.width = 8}), Relu{},
               MaxPool2d({.kernel = 3, .stride = 2, .padding = 1}), Parallel(body, conv(8, 16, 1)), AddBranches{},
               Relu{}, Conv2d<>({.in = 16, .out = 8, .kernel = {2, 3}, .groups = 2}), MeanPool{});
}

TEST_P(Networks, AResidualNetTrainsAsInPyTorchWithCudnnAndWithout) {
  const auto pixels = networks::tensor("residual/pixels");
  const auto labels = networks::column<Token>("residual/labels");
  const auto train = [&](TestDevice& on, int gathers) {
    auto model = make_model(on, residual_net());
    networks::load(model, "residual/start");
    Trainer trainer(model, CrossEntropy{}, with_momentum, {.clip = 0.5, .backward_passes = 1});
    for (Index step = 0; step < 3; ++step) {
      trainer.step(pixels, labels);
      EXPECT_NEAR(trainer.loss(), networks::tensor("residual/losses")(step, 0), 1e-4);
    }
    networks::expect_weights(model, "residual/end", 2e-5);
    const auto launches = trainer.plan(pixels, labels).launches;
    EXPECT_EQ(std::ranges::count(launches, "patches", &Launch::name), 2 * gathers);
    EXPECT_EQ(std::ranges::count(launches, "norm + activation", &Launch::name), 2);
    EXPECT_EQ(std::ranges::count(launches, "add + activation", &Launch::name), 1);
  };
  auto settings = options();
#if defined(__CUDACC__) && defined(LAMINATE_WITH_CUDNN)
  train(device(), 2);  // for the first layer's lines, and the shortcut's stride
  settings.deterministic = true;
  train(device(settings), 2);
  settings.cudnn_convolutions = false;
#endif
  train(device(settings), 5);
}

/// The first row is an outlier, as an image's corner or a sequence's first token may be.
TEST_P(Networks, NormsKeepTheVarianceOfManyRowsFarFromZero) {
  constexpr Index rows = 70001;
  auto x = random_matrix(2 * rows, 11, 1);
  for (float& value : x.values) value += 3000;
  x(0, 10) += 300;
  double sum = 0;
  double squares = 0;
  for (Index row = 0; row < rows; ++row) {
    sum += x(row, 10) - 3000.0;
    squares += std::pow(x(row, 10) - 3000.0, 2);
  }
  const double variance = (squares - sum * sum / rows) / rows;
  auto model = make_model(device(), BatchNorm<>({.width = 11, .momentum = 1}));
  Trainer(model, Mean{}, Sgd{}).step(rows_of(x, 0, rows));
  EXPECT_NEAR(model.get("running_mean")[10], 3000 + sum / rows, 1e-3);
  EXPECT_NEAR(model.get("running_var")[10] / variance, rows / (rows - 1.0), 1e-4);
  auto groups = make_model(device(), GroupNorm<>({.width = 11, .groups = 11}));
  EXPECT_NEAR(groups.predict(x, {.length = rows})(0, 10) * std::sqrt(variance) / (x(0, 10) - 3000), 1, 2e-3);
}

TEST_P(Networks, FrozenStatisticsAreUsedAndKept) {
  const auto pixels = networks::tensor<std::uint8_t>("images/pixels");
  const auto labels = networks::column<Token>("images/labels");
  auto model = make_model(device(), image_net());
  networks::load(model, "images/end");
  model.freeze("*.running_*");
  const double before = model.evaluate(image_loss, pixels, labels).loss;
  Trainer trainer(model, image_loss, with_momentum);
  trainer.step(pixels, labels, {.micro_batches = 4});
  EXPECT_NEAR(trainer.loss(), before, 1e-5);
  EXPECT_EQ(model.get("2.running_var"), networks::tensor("images/end/2.running_var").values);
  model.unfreeze("*.running_mean");
  EXPECT_TRUE(throws([&] { trainer.step(pixels, labels); }, {"both of a BatchNorm's statistics"}));
}

TEST_P(Networks, AConvolutionIsSavedInPyTorchsShapeAndLoadedInPart) {
  const ScratchFolder folder;
  auto model = make_model(device(), image_net(), {.seed = 1});
  save_weights(model, folder / "all");
  EXPECT_EQ(SafetensorsReader(folder / "all").entry("5.weight").shape, (std::vector<Index>{9, 2, 1, 2}));
  auto whole = make_model(device(), image_net(), {.seed = 2});
  load_weights(whole, folder / "all");
  EXPECT_EQ(all_weights(whole), all_weights(model));

  SafetensorsWriter writer;
  writer.add("body.8.1.1.weight", {1, 1, 4}, [] { return std::vector<float>{1, 2, 3, 4}; });
  writer.add("body.1.weight", {6, 9, 3}, [] { return std::vector<float>(162); });
  writer.add("batches", {1}, [] { return std::vector<Index>{7}; });
  writer.write(folder / "some");
  const auto report =
      load_matching_weights(whole, folder / "some", [](const std::string& name) { return name.substr(5); });
  EXPECT_EQ(report.loaded, std::vector<std::string>{"8.1.1.weight"});
  EXPECT_EQ(report.mismatched, std::vector<std::string>{"1.weight"});
  EXPECT_EQ(report.unused, std::vector<std::string>{"batches"});
  EXPECT_EQ(report.missing.size(), whole.weights().size() - 2);
  model.set("8.1.1.weight", std::vector<float>{1, 2, 3, 4});
  EXPECT_EQ(all_weights(whole), all_weights(model));
  EXPECT_TRUE(
      throws([&] { load_matching_weights(whole, folder / "some"); }, {"no tensor with the name and the shape"}));
  EXPECT_TRUE(
      throws([&] { load_matching_weights(whole, folder / "all", [](const auto&) { return "6.bias"; }); }, {"differ"}));
}

auto encoder_body() {
  return Stack(Embedding<>({.vocabulary = 11, .width = 6}), LearnedPositions<>({.count = 9, .width = 6}),
               Residual(LayerNorm<>({.width = 6}), bidirectional(6)), GeluTanh{},
               Parallel(Stack(MeanPool{}, linear(6, 3)), Stack(MaxPool{}, linear(6, 2), Sigmoid{}),
                        Stack(FirstTokenPool{}, linear(6, 2)), Stack(LastTokenPool{}, linear(6, 2)), linear(6, 3)));
}

struct EncoderBatch {
  HostMatrix<Token> tokens = networks::tensor<Token>("encoder/tokens");
  HostMatrix<Token> lengths = networks::column<Token>("encoder/lengths");
  HostMatrix<Token> labels = networks::column<Token>("encoder/labels");
  HostMatrix<Token> tags = networks::tensor<Token>("encoder/tags");
  HostMatrix<float> values = networks::tensor("encoder/values");
  HostMatrix<float> weights = networks::column("encoder/weights");

  auto targets() const {
    return std::tuple(std::tie(labels, weights), values, values, std::tie(values, weights), tags);
  }
};

auto encoder_loss() {
  return LossSum(LossTerm("a", SampleWeighted(CrossEntropy{})), LossTerm("b", HuberLoss({.delta = 0.2}), 4),
                 LossTerm("c", BinaryCrossEntropy({.pos_weight = 3}), 0.5), LossTerm("d", SampleWeighted(L1Loss{})),
                 LossTerm("e", CrossEntropy{}, 2));
}

TEST_P(Networks, APaddedEncoderWithFiveHeadsTrainsAsInPyTorch) {
  const EncoderBatch batch;
  const auto expected = networks::tensor("encoder/losses");
  for (const auto& [micro_batches, passes] : {std::pair{1, 1}, {3, 2}}) {
    auto model = make_model(device(), encoder_body());
    networks::load(model, "encoder/start");
    const BatchOptions options{.micro_batches = micro_batches, .lengths = buffer(batch.lengths)};
    const TermScores scores = model.evaluate(encoder_loss(), batch.tokens, batch.targets(), options);
    EXPECT_NEAR(scores.loss, expected(0, 0), 1e-5);
    EXPECT_NEAR(scores.terms.at("c").loss, expected(0, 3), 1e-5);
    EXPECT_EQ(scores.terms.at("a").targets, 3);
    EXPECT_EQ(scores.terms.at("e").targets, 16);

    Trainer trainer(model, encoder_loss(), with_momentum, {.clip = 0.5, .backward_passes = passes});
    for (Index step = 0; step < 3; ++step) {
      trainer.step(batch.tokens, batch.targets(), options);
      EXPECT_NEAR(trainer.loss(), expected(step, 0), 1e-5);
      ASSERT_EQ(trainer.losses().size(), 5);
      for (Index term = 0; const auto& [name, score] : trainer.losses())
        EXPECT_NEAR(score.loss, expected(step, ++term), 1e-5) << name;
    }
    networks::expect_weights(model, "encoder/end", 1e-5);
  }
}

/// The pooled heads' outputs, end to end.
template <class M>
std::vector<HostMatrix<float>> pooled_heads(M& model, Buffer<const Token> tokens, const BatchOptions& options) {
  const Index rows = tokens.rows * options.documents;
  std::vector<HostMatrix<float>> heads{{rows, 3}, {rows, 2}, {rows, 2}, {rows, 2}, {tokens.rows * tokens.cols, 3}};
  model.predict(tokens, std::tie(heads[0], heads[1], heads[2], heads[3], heads[4]), options);
  heads.pop_back();
  return heads;
}

TEST_P(Networks, PackedDocumentsAreEncodedAndPooledAsIfAlone) {
  auto model = make_model(device(), encoder_body());
  networks::load(model, "encoder/start");
  const auto tokens = random_tokens(2, 70, 11, 1);
  HostMatrix<Token> positions(2, 70);
  for (Index i = 0; Token& position : positions.values) position = static_cast<Token>(i++ % 70 % 9);
  const std::vector<Token> lengths{70, 13};
  const auto packed = pooled_heads(model, buffer(tokens),
                                   {.positions = buffer(positions), .lengths = buffer(lengths, 2, 1), .documents = 8});
  for (const auto& [row, first, length] : {std::array<Index, 3>{0, 0, 9}, {3, 27, 9}, {7, 63, 7}, {9, 79, 4}}) {
    const auto alone = pooled_heads(model, buffer(&tokens.values[first], 1, length), {});
    for (std::size_t head = 0; head < alone.size(); ++head) {
      for (Index col = 0; col < alone[head].cols; ++col)
        EXPECT_NEAR(packed[head](row, col), alone[head](0, col), 1e-5) << row;
    }
  }
  EXPECT_EQ(packed[0](10, 1), model.get("4.0.1.bias")[1]);
  EXPECT_TRUE(throws([&] { pooled_heads(model, buffer(tokens), {.positions = buffer(positions), .documents = 7}); },
                     {"has 8 documents", "documents is 7"}));
}

TEST_P(Networks, BadLengthsPositionsAndTargetsAreNamedAndChangeNothing) {
  auto model = make_model(device(), encoder_body());
  Trainer trainer(model, encoder_loss(), with_momentum);
  const auto before = all_weights(model);
  const auto fails = [&](const EncoderBatch& batch, const BatchOptions& options, const std::string& cause) {
    const auto step = [&] {
      trainer.step(batch.tokens, batch.targets(), options);
      trainer.report();
    };
    EXPECT_TRUE(throws(step, {cause}));
  };
  const EncoderBatch good;
  const HostMatrix<Token> zeros(4, 1);
  const HostMatrix<Token> eights(4, 1, 8);
  const HostMatrix<Token> nines(4, 7, 9);
  fails(good, {.lengths = buffer(zeros)}, "the length 0 is not from 1 to the batch's 7");
  fails(good, {.lengths = buffer(eights)}, "the length 8");
  fails(good, {.lengths = buffer(nines)}, "the lengths are [4, 7]");
  fails(good, {.positions = buffer(nines)}, "position 9");
  fails(good, {.documents = 2}, "documents is 2");
  fails({.tokens = {4, 10}}, {}, "longer than the 9 learned positions");
  fails({.tags = zeros}, {}, "4 targets for 28 rows");
  fails({.values = {5, 2}}, {}, "5 targets for 4 sequences");
  fails({.weights = {4, 1, -1}}, {}, "is negative or not finite");
  fails({.weights = {4, 2}}, {}, "one column");
  EXPECT_EQ(all_weights(model), before);
}

TEST(NetworkSettings, ThoseThatMakeNoSenseAreNamed) {
  EXPECT_TRUE(throws([] { Conv2d<4, 6>({.groups = 4}); }, {"4 groups do not divide"}));
  EXPECT_TRUE(throws([] { Conv2d<4, 6>({.stride = 0}); }, {"stride", "but is 0"}));
  EXPECT_TRUE(throws([] { MaxPool2d({.kernel = 2, .padding = 2}); }, {"half"}));
  EXPECT_TRUE(throws([] { MaxPool2d({.kernel = 257}); }, {"at most 65536 pixels"}));
  EXPECT_TRUE(throws([] { ImageInput<3>({.height = 2, .width = 2, .mean = {1}}); }, {"3 channels was given 1"}));
  EXPECT_TRUE(throws([] { GroupNorm<6, 4>(); }, {"4 groups do not divide 6"}));
  EXPECT_TRUE(throws([] { Dropout(1.5); }, {"1.5"}));
  EXPECT_TRUE(throws([] { HuberLoss({.delta = 0}); }, {"delta"}));
  EXPECT_TRUE(throws([] { LossTerm("a", Mean{}, -1); }, {"loss a", "-1"}));
  EXPECT_TRUE(throws([] { LossSum(LossTerm("a", Mean{}), LossTerm("a", Mean{})); }, {"two losses are named a"}));
}

}  // namespace
}  // namespace laminate::test
