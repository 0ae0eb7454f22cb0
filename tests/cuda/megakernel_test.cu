/// The megakernel against the CPU, and against the layers' own kernels. encodings_test.cpp has it against PyTorch.

#include <laminate/cuda/runtime/graph.cuh>

#include "support/back_end.hpp"
#include "support/small_nets.hpp"

namespace laminate::test::small {

/// Its backward may do anything, so the megakernel must not take it.
struct OwnBackward : Residual<Linear<13, 13>> {
  template <class C, class Saved>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    return Residual::backward(ctx, std::move(saved), std::move(dy));
  }
};

/// A thread for each pixel of a square, as a renderer has.
template <class Net>
__global__ void render(const Net net, Buffer<const float> points, Buffer<float> colours) {
  extern __shared__ uint4 shared[];
  net.load(shared);
  const Index pixel = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const auto colour = net(shared, {{points(pixel, 0), points(pixel, 1), points(pixel, 2)}});
  for (int i = 0; i < 3; ++i) colours(pixel, i) = colour[i];
}

namespace {

class Megakernel : public BackEnd {
protected:
  template <class Net, class Types, class Reference = Types>
  void expect_like_the_cpu(const CudaOptions& settings, Index rows, double clip, Path path, double tolerance) {
    const Trained ours = train<Net, Types>(device(settings), rows, clip);
    const Trained expected = train_on_the_cpu<Net, Reference>(rows, clip);
    EXPECT_TRUE(runs_on(path, ours.plan.launches, "megakernel")) << ours.plan.why_not_megakernel;
    for (const auto& [name, moves] : expected.moves)
      EXPECT_LT(relative_error(ours.moves.at(name), moves), tolerance) << name << ", " << rows << " rows";
    EXPECT_LT(relative_error(ours.losses, expected.losses), tolerance / 5) << rows << " rows";
    EXPECT_LT(relative_error(ours.norms, expected.norms, 1e-9), tolerance) << rows << " rows";
  }

  template <class T>
  Buffer<T> on_the_gpu(Cuda& own, const std::vector<T>& values, Index rows, Index cols) {
    const Allocation& memory = kept_.emplace_back(own.memory().allocate("test", values.size() * sizeof(T)));
    own.copy_bytes(memory.get(), values.data(), values.size() * sizeof(T));
    return buffer(reinterpret_cast<T*>(memory.get()), rows, cols);
  }

private:
  std::vector<Allocation> kept_;
};

using MegakernelOnEveryPath = Megakernel;
ON_THE_DEVICE(Megakernel);
ON_EVERY_PATH(MegakernelOnEveryPath);

TEST_P(MegakernelOnEveryPath, TrainsAsTheCpuDoesInBf16) {
  for (const Index rows : {1, 37, 9001, 70'001}) {
    expect_like_the_cpu<Narrow, Mixed>(options(), rows, 0, tuned_path(), 0.02);
    expect_like_the_cpu<Deep, Mixed>(options(), std::min<Index>(rows, 35'001), rows == 37 ? 0.1 : 0, tuned_path(),
                                     0.15);
    expect_like_the_cpu<Odd, Mixed, float>(options(), rows, 0.1, tuned_path(), 0.03);
    expect_like_the_cpu<Wide, Mixed, float>(options(), std::min<Index>(rows, 8191), 0, Path::portable, 0.03);
  }
}

TEST_P(Megakernel, TrainsAsTheCpuDoesInFp32) {
  for (const bool tf32 : {false, true}) {
    CudaOptions small_card = options(tf32);
    small_card.kernels = Kernels::portable;
    for (const Index rows : {1, 37, 8191}) {
      const double tolerance = tf32 ? 5e-3 : 1e-3;
      expect_like_the_cpu<Odd, float>(options(tf32), rows == 8191 && tf32 ? 40'001 : rows, 0, Path::portable,
                                      tolerance);
      expect_like_the_cpu<Wide, float>(rows == 37 ? options(tf32) : small_card, rows, 0.1, Path::portable, tolerance);
    }
  }
}

TEST_P(MegakernelOnEveryPath, PoolsLargeSumsUnlessItIsToRepeatBitForBit) {
  CudaOptions settings = options();
  const auto pools = [](const Trained& run) { return runs_on(Path::vendor, run.plan.launches, "clear gradients"); };
  const Trained pooled = train<Deep, Mixed>(device(settings), 50'001, 1);
  settings.deterministic = true;
  const Trained ordered = train<Deep, Mixed>(device(settings), 50'001, 1);
  EXPECT_TRUE(pools(pooled));
  EXPECT_FALSE(pools(ordered));
  EXPECT_EQ(ordered.moves, (train<Deep, Mixed>(device(settings), 50'001, 1).moves));
  for (const auto& [name, moves] : ordered.moves) EXPECT_LT(relative_error(pooled.moves.at(name), moves), 5e-3) << name;
}

TEST_P(MegakernelOnEveryPath, ReadsTheApplicationsBuffersInPlace) {
  constexpr Index rows = 301;
  Cuda& own = device();
  const auto wide = random_matrix(rows, 67, 1);
  const auto targets = random_matrix(rows, 3, 2);
  const auto y = on_the_gpu(own, targets.values, rows, 3);
  const auto trained = [&](const auto& x, const auto& target, Index launches) {
    auto model = make_model<Narrow, Mixed>(own);
    Trainer trainer(model, HuberLoss{}, Sgd{.lr = 0.1});
    trainer.prepare(x, target);
    const Index before = own.launched(Path::hopper) + own.launched(Path::portable);
    trainer.step(x, target);
    EXPECT_EQ(own.launched(Path::hopper) + own.launched(Path::portable) - before, launches);
    return all_weights(model);
  };
  const float* floats = on_the_gpu(own, wide.values, rows, 67).data;
  const bf16* halves = on_the_gpu(own, detail::converted<bf16>(std::span<const float>(wide.values)), rows, 67).data;
  for (const auto& [first, stride, step] : {std::tuple{0, 32, 1}, {1, 66, 1}, {2, 67, 1}, {0, 67, 2}}) {
    const auto part = [&, first = first, stride = stride, step = step]<class T>(const T* all) {
      return Buffer<const T>{all + first, rows, 32, stride, step};
    };
    const auto expected = trained(part(wide.values.data()), targets, 4);
    EXPECT_EQ(trained(part(floats), y, step == 1 ? 2 : 3), expected);
    EXPECT_EQ(trained(part(halves), y, step == 1 ? 2 : 3), expected);
  }
}

TEST_P(MegakernelOnEveryPath, RunsInTheApplicationsGraph) {
  Cuda& own = device();
  const auto x = on_the_gpu(own, random_matrix(200, 32, 1).values, 200, 32);
  const auto y = on_the_gpu(own, random_matrix(200, 3, 2).values, 200, 3);
  const auto trained = [&](bool captured) {
    auto model = make_model<Narrow, Mixed>(own);
    Trainer trainer(model, HuberLoss{}, AdamW{}, {.schedule = {.warmup = 5}});
    trainer.warm_up(x, y);
    detail::gpu::Graph graph;
    if (captured) graph.capture(own.stream(), [&] { trainer.step(x, y); });
    for (int step = 0; step < 3; ++step) captured ? graph.launch(own.stream()) : trainer.step(x, y);
    EXPECT_EQ(trainer.report().updates, 3);
    return all_weights(model);
  };
  EXPECT_EQ(trained(true), trained(false));
}

/// It has more weights than one launch of the update takes.
TEST_P(Megakernel, TakesGroupsAndFrozenWeightsAsTheLayersDo) {
  const auto x = random_matrix(19, 13, 1);
  const auto labels = random_tokens(19, 1, 13, 2);
  const auto trained = [&](bool whole_stack) {
    auto model = make_model(device(), Repeat<dynamic, OwnBlock>(20, {}));
    model.freeze("3.*");
    model.freeze("7.1.weight");
    Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0.02, .momentum = 0.5}, {.clip = 1, .whole_stack = whole_stack});
    trainer.add_group("*.bias", AdamW{.eps = 1e-3});
    trainer.add_group("5.*", Sgd{.lr = 0.1});
    EXPECT_EQ(trainer.plan(x, labels).megakernel, whole_stack);
    auto bad = labels;
    bad(18, 0) = 13;
    trainer.step(x, labels);
    EXPECT_TRUE(throws([&] { trainer.step(x, bad), trainer.report(); }, {"label 13"}));
    EXPECT_EQ(trainer.report().outcome, Outcome::bad_input);
    trainer.step(x, HostMatrix<Token>(19, 1, ignored_label));
    EXPECT_EQ(trainer.report().outcome, Outcome::no_targets);
    trainer.step(x, labels);
    EXPECT_EQ(std::pair(trainer.report().steps, trainer.report().updates),
              (std::pair<std::int64_t, std::int64_t>(4, 2)));
    return all_weights(model);
  };
  EXPECT_LT(max_difference(trained(true), trained(false)), 1e-5);
}

TEST_P(MegakernelOnEveryPath, PredictsAsTheLayersDoAndSoDoesAUsersKernel) {
  constexpr Index rows = 3 * 256;
  Cuda& own = device();
  const HashGrid<3, 5, 4> grid({.entries = 1024, .resolution = 4, .init = Init::normal(1)});
  auto model = make_model<Mixed>(
      own, Stack(grid, Linear<20, 48>(), Residual<LayerNorm<48>, Linear<48, 48>, Tanh>(), Linear<48, 3>()));
  const auto points = random_matrix(rows, 3, 1);
  const auto expected = model.predict(points).values;
  Predictor predictor(model);
  EXPECT_TRUE(runs_on(tuned_path(), predictor.explain(points).segments.front().launches, "megakernel"));
  EXPECT_LT(relative_error(predictor.predict(points).values, expected), 0.01);
  EXPECT_LT(relative_error(predictor.predict(rows_of(points, 0, 5)).values,
                           std::vector(expected.begin(), expected.begin() + 15)),
            0.02);

  const DeviceNet net(model);
  std::vector<float> colours(expected.size());
  const auto out = on_the_gpu(own, colours, rows, 3);
  render<<<3, dim3(16, 16), net.shared_bytes(256), own.stream()>>>(net, on_the_gpu(own, points.values, rows, 3), out);
  own.copy_bytes(colours.data(), out.data, colours.size() * sizeof(float));
  EXPECT_LT(relative_error(colours, expected), 0.01);
  EXPECT_TRUE(throws([&] { net.shared_bytes(40); }, {"whole warps", "40"}));
}

TEST(MegakernelPlans, SayWhyANetDoesNotQualify) {
  Cuda device({.plan_only = true});
  const auto reason = [&](const auto& net, Index rows, const TrainerOptions& options = {},
                          const BatchOptions& batch = {}) {
    auto model = make_model<Mixed>(device, net);
    const Buffer<const float> x{nullptr, rows, net.in(), net.in()};
    const Buffer<const Token> labels{nullptr, rows, 1, 1};
    return message(Trainer(model, CrossEntropy{}, Sgd{}, options).explain(x, labels, batch));
  };
  const auto has = [](const std::string& text, const char* piece) { return text.find(piece) != std::string::npos; };
  EXPECT_PRED2(has, reason(Wide(), 8192), "portable  megakernel");
  using Blocks = Repeat<dynamic, Stack<Linear<8, 8>, Relu>>;
  const Blocks two(2, {});
  EXPECT_PRED2(has, reason(Stack(Linear<8, 8>(), two, Repeat<2, Blocks>(two)), 9), "hopper    megakernel");
  EXPECT_PRED2(has, reason(Wide(), 8193), "no megakernel, since its layers are so wide");
  EXPECT_PRED2(has, reason(Wide(), 9, {.whole_stack = false}), "since whole_stack is off");
  EXPECT_PRED2(has, reason(Wide(), 9, {}, {.micro_batches = 2}), "since the batch has micro-batches");
  EXPECT_PRED2(has, reason(Stack<Linear<9, 13>, OwnBackward>(), 9), "layer 1 has a forward or backward of its own");
  EXPECT_PRED2(has, reason(Stack(Linear<9, 13>(), linear(13, 2)), 9), "layer 1 has a dynamic width");
  EXPECT_PRED2(has, reason(Stack(Linear<9, 13>(), Scale(HostScalar())), 9), "layer 1 is not a Linear");
}

}  // namespace
}  // namespace laminate::test::small
