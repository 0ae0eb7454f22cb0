/// Explanations against the real graphs.

#include <laminate/cuda/runtime/graph.cuh>

#include "support/back_end.hpp"

namespace laminate::test {

namespace {

using Graphs = BackEnd;
using GraphsOnEveryPath = Graphs;
ON_THE_DEVICE(Graphs);
ON_EVERY_PATH(GraphsOnEveryPath);

/// A graph's kernel nodes, in order: 1 for each that is ours, and 0 for a vendor's.
std::vector<int> kernels_of(const detail::AnyGraph& any) {
  cudaGraph_t graph = static_cast<const detail::gpu::Graph*>(any.get())->nodes();
  std::size_t count = 0;
  detail::check(cudaGraphGetNodes(graph, nullptr, &count), "test");
  std::vector<cudaGraphNode_t> nodes(count);
  detail::check(cudaGraphGetNodes(graph, nodes.data(), &count), "test");
  std::vector<int> ours;
  for (cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type{};
    detail::check(cudaGraphNodeGetType(node, &type), "test");
    if (type != cudaGraphNodeTypeKernel) continue;
    // The runtime knows only the kernels of this program, and not cuBLASLt's.
    cudaKernelNodeParams parameters{};
    const char* name = "";
    if (cudaGraphKernelNodeGetParams(node, &parameters) == cudaSuccess) cudaFuncGetName(&name, parameters.func);
    cudaGetLastError();
    ours.push_back(std::string_view(name).find("laminate") != std::string_view::npos ? 1 : 0);
  }
  return ours;
}

/// A vendor may run one call as several kernels, so each run of theirs counts as one.
std::vector<int> condensed(std::vector<int> kernels) {
  kernels.erase(std::ranges::unique(kernels, [](int a, int b) { return a + b == 0; }).begin(), kernels.end());
  return kernels;
}

template <class T, class Input, class Target>
void expect_explained(T& trainer, const Input& input, const Target& target, int graphs) {
  const Explanation explanation = trainer.explain(input, target);
  trainer.step(input, target);
  EXPECT_EQ(explanation.graphs(), graphs);
  EXPECT_EQ(trainer.counts().captures, graphs);
  auto real = detail::core_of(trainer).latest_recording().segments.begin();
  for (const auto& segment : explanation.segments) {
    std::vector<int> expected;
    for (const Launch& launch : segment.launches)
      expected.insert(expected.end(), std::max(launch.kernels, 1), std::min(launch.kernels, 1));
    EXPECT_EQ(condensed(kernels_of(real++->second.graph)), condensed(expected)) << explanation;
  }
}

TEST_P(GraphsOnEveryPath, HoldTheKernelsThatExplainLists) {
  const Residual attention(RmsNorm<>({.width = 128}), Attention<>({.width = 128, .heads = 2}));
  const Residual feed_forward(RmsNorm<>({.width = 128}), SwiGlu<>({.width = 128, .hidden = 200}));
  auto decoder =
      make_model<bf16>(device(), Stack(Embedding<>({.vocabulary = 50, .width = 128}), attention,
                                       Log([](const HostValues&) {}), feed_forward, Linear<>({.in = 128, .out = 50})));
  Trainer split(decoder, CrossEntropy{}, AdamW{}, {.clip = 1});
  expect_explained(split, random_tokens(2, 20, 50, 1), random_tokens(2, 20, 50, 2), 2);
}

TEST_P(Graphs, OfTheApplicationRefuseWhatWouldGoStale) {
  Cuda& own = device();
  const auto refused = [&](const auto& layer, const std::string& piece) {
    auto model = make_model(own, Stack(Linear<>({.in = 5, .out = 1}), layer));
    Trainer trainer(model, Mean{}, Sgd{});
    const Buffer<const float> x{nullptr, 3, 5, 5};
    trainer.prepare(x);
    EXPECT_TRUE(throws([&] { detail::gpu::Graph().capture(own.stream(), [&] { trainer.step(x); }); }, {piece}));
  };
  refused(Scale(HostScalar()), "DeviceScalar");
  refused(Log([](const HostValues&) {}), "layer 1 logs a tensor");
}

}  // namespace
}  // namespace laminate::test
