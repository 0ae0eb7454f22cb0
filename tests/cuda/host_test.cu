/// Living inside someone else's CUDA program.

#include <thrust/device_vector.h>

#include <laminate/cuda/runtime/graph.cuh>

#include "support/back_end.hpp"

namespace laminate::test {
namespace {

using Perceptron = Stack<Linear<9, 20>, Gelu, Linear<20, 3>>;

const HostMatrix<float> x = random_matrix(33, 9, 1);
const HostMatrix<float> target = random_matrix(33, 3, 2);

std::vector<double> after_steps(Cuda& device, int steps) {
  auto model = make_model<Perceptron>(device);
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.01});
  for (int step = 0; step < steps; ++step) trainer.step(x, target);
  return all_weights(model);
}

using HostApplication = BackEnd;
using HostApplicationOnEveryPath = HostApplication;
ON_THE_DEVICE(HostApplication);
ON_EVERY_PATH(HostApplicationOnEveryPath);

TEST(Driver, AnOlderOneIsNamedBesideTheToolkit) {
  EXPECT_TRUE(throws([] { detail::gpu::check_driver(12040, 13000); }, {"up to CUDA 12.4", "with CUDA 13.0", "12.8"}));
  EXPECT_NO_THROW(detail::gpu::check_driver(12040, 12080));
  EXPECT_NO_THROW(detail::gpu::check_driver(0, 13000));
}

TEST_P(HostApplication, AGraphGivesTheBitsOfPlainLaunchesOnAnyStream) {
  auto plain = options(true);
  plain.graphs = false;
  auto legacy = options(true);
  legacy.stream = cudaStreamLegacy;
  const auto expected = after_steps(device(plain), 5);
  EXPECT_EQ(after_steps(device(options(true)), 5), expected);
  EXPECT_EQ(after_steps(device(legacy), 5), expected);
}

TEST_P(HostApplication, ItsAllocatorSuppliesExactlyThePlan) {
  std::size_t held = 0;
  int calls = 0;
  auto settings = options(true);
  settings.allocator = {[&](std::size_t bytes) {
                          void* data = nullptr;
                          detail::check(cudaMalloc(&data, bytes), "test");
                          held += bytes;
                          ++calls;
                          return data;
                        },
                        [&](void* data, std::size_t bytes) {
                          held -= bytes;
                          cudaFree(data);
                        }};
  {
    Cuda own(settings);
    auto model = make_model<Perceptron>(own);
    Trainer trainer(model, MeanSquaredError{}, AdamW{});
    for (int step = 0; step < 10; ++step) trainer.step(x, target);
    EXPECT_EQ(held, trainer.plan(x, target).peak_bytes());
    EXPECT_EQ(calls, 5) << "weights, moments, the counts, the rules and the arena";
  }
  EXPECT_EQ(held, 0U);
}

TEST_P(HostApplication, AStepRunsInsideItsCaptureOnItsColumnMajorBuffers) {
  const auto stream = detail::gpu::make_stream(cudaStreamNonBlocking);
  std::vector<float> by_column;
  for (Index i = 0; i < 33 * 9; ++i) by_column.push_back(x(i % 33, i / 33));
  const thrust::device_vector<float> inputs = by_column;
  const thrust::device_vector<float> targets = target.values;
  thrust::device_vector<float> loss(1);
  const Buffer<const float> columns{inputs.data().get(), 33, 9, 1, 33};

  auto settings = options(true);
  settings.stream = stream.get();
  Cuda own(settings);
  auto model = make_model<Perceptron>(own);
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.01});
  const auto step = [&] {
    trainer.step(columns, buffer(targets, 33, 3));
    detail::check(
        cudaMemcpyAsync(loss.data().get(), trainer.device_loss(), sizeof(float), cudaMemcpyDefault, stream.get()),
        "test");
  };
  detail::gpu::Graph graph;
  EXPECT_TRUE(throws([&] { graph.capture(stream.get(), step); }, {"prepare"}));
  trainer.prepare(columns, buffer(targets, 33, 3));
  EXPECT_TRUE(throws([&] { graph.capture(stream.get(), [&] { trainer.step(x, target); }); }, {"device memory"}));
  graph.capture(stream.get(), step);
  EXPECT_EQ(trainer.report().steps, 0) << "preparing and capturing do not train";

  model.predict(random_matrix(5000, 9, 3));  // outgrows the arena that the graph uses
  for (int i = 0; i < 5; ++i) graph.launch(stream.get());
  EXPECT_EQ(all_weights(model), after_steps(device(options(true)), 5));
  EXPECT_EQ(static_cast<float>(loss[0]), trainer.loss());

  thrust::device_vector<float> output(33 * 3);
  model.predict(columns, buffer(output, 33, 3));
  own.synchronize();
  EXPECT_EQ(static_cast<float>(output[7 * 3 + 2]), model.predict(x)(7, 2));
}

TEST_P(HostApplicationOnEveryPath, AGraphIsCapturedAgainWhenTheArenaGrows) {
  auto model = make_model<Perceptron>(device(options(true)));
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.01});
  for (Index step = 1; step <= 5; ++step) {
    trainer.step(x, target);
    model.predict(random_matrix(3000 * step, 9, 3));
  }
  EXPECT_EQ(all_weights(model), after_steps(device(options(true)), 5));
}

}  // namespace
}  // namespace laminate::test
