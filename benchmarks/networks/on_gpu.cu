#include "../../examples/pretrained/bert.hpp"
#include "../../examples/pretrained/resnet.hpp"
#include "../../examples/pretrained/vit.hpp"
#include "../common/harness.hpp"

namespace laminate::bench {

/// An AdamW step, on one batch with random labels.
template <Layer Net, Matrices Input>
void time_classifier(benchmark::State& state, Bench<Cuda>& bench, const Net& net, const Input& input, Index samples) {
  auto model = make_model<bf16>(bench.device, net);
  const auto labels = random_tensor<Token>(bench.device, samples, 1, 3, net.out());
  Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 1e-5});
  const auto step = [&] { trainer.step(input, labels.view()); };
  step();
  const double first = trainer.loss();
  for (int count = 0; count < 40; ++count) step();
  require(trainer.loss() < first, "the step is wrong: 40 updates took the loss on one batch from ", first, " to ",
          trainer.loss());
  state.counters["samples_per_s"] = static_cast<double>(samples) / measure(state, bench, step) * 1e3;
}

template <Layer Net>
void add_image_case(const std::string& name, const Net& net, Index images, const CudaOptions& options = {}) {
  add_case(message("networks/", name, '/', images), 20, [=](benchmark::State& state) {
    Bench<Cuda> bench(options);
    const auto pixels = random_tensor<std::uint8_t>(bench.device, images, Index{224} * 224 * 3, 1, 256);
    time_classifier(state, bench, net, pixels.view(), images);
  });
}

void add_cuda_network_cases() {
  add_case("networks/cuda/bert/32x512", 20, [](benchmark::State& state) {
    Bench<Cuda> bench({});
    const auto tokens = random_tensor<Token>(bench.device, 32, 512, 1, 30522);
    const auto segments = random_tensor<Token>(bench.device, 32, 512, 2, 2);
    time_classifier(state, bench, bert::net(2), std::tuple(tokens.view(), segments.view()), 32);
  });
  add_image_case("cuda/vit", vit::net(), 128);
  add_image_case("cuda/resnet", resnet::net(), 256);
  add_image_case("patches/resnet", resnet::net(), 256, {.cudnn_convolutions = false});
}

}  // namespace laminate::bench
