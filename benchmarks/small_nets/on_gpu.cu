/// ReLU nets without biases and with three outputs, in Mixed: Adam on the squared error, from fp32 data on the GPU.

#include <chrono>
#include <laminate/networks.hpp>

#include "../common/harness.hpp"

namespace laminate::bench {

template <Index In, Index Width, Index Hidden>
auto perceptron() {
  const Stack hidden(Linear<Width, Width>({.bias = false}), Relu{});
  return Stack(Linear<In, Width>({.bias = false}), Relu{},
               Repeat<Hidden - 1, std::remove_const_t<decltype(hidden)>>(hidden), Linear<Width, 3>({.bias = false}));
}

struct FillUniform {
  View<float> out;
  RandomKey key;

  LAMINATE_HD void operator()(Index row, Index col) const {
    out(row, col) = static_cast<float>(key.fork(row * out.cols + col).uniform());
  }
};

/// Its rows have no padding, as an application's would not.
inline Tensor<float> uniform_rows(Cuda& device, Index rows, Index cols, std::uint64_t seed) {
  auto tensor = data_tensor<float>(device, 1, rows * cols);
  detail::bare_operations(device).each("random data", 1, rows * cols, FillUniform{tensor.view(), RandomKey(seed)});
  return tensor;
}

template <std::invocable Step>
void measure_on_the_wall_clock(benchmark::State& state, Bench<Cuda>& bench, const Step& step) {
  constexpr int in_a_row = 300;
  for ([[maybe_unused]] auto iteration : state) {
    bench.device.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < in_a_row; ++i) step();
    bench.device.synchronize();
    state.SetIterationTime(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / in_a_row);
  }
  state.counters["peak_bytes"] = static_cast<double>(bench.device.memory().peak_bytes());
  state.counters["reserved_bytes"] = static_cast<double>(bench.reserved_bytes());
}

template <Layer Net>
void time_small_net(benchmark::State& state, const std::string& variant, const Net& net, Index rows) {
  Bench<Cuda> bench({.kernels = variant == "portable" ? Kernels::portable : Kernels::best});
  const auto inputs = uniform_rows(bench.device, rows, net.in(), 1);
  const auto targets = uniform_rows(bench.device, rows, 3, 2);
  const auto x = buffer(inputs.view().data, rows, net.in());
  const auto y = buffer(targets.view().data, rows, 3);
  auto model = make_model<Mixed>(bench.device, net);
  Trainer trainer(model, MeanSquaredError{}, AdamW{.weight_decay = 0}, {.whole_stack = variant != "layers"});
  if (net.in() == 2) trainer.add_group("0.weight", SparseAdam{.eps = 1e-15});

  // The best constant leaves a loss of 1/12. `evaluate` takes the layers' own kernels.
  for (int step = 0; step < 100; ++step) trainer.step(x, y);
  const Index some = std::min<Index>(rows, 16384);
  const double expected =
      model.evaluate(MeanSquaredError{}, buffer(x.data, some, x.cols), buffer(y.data, some, 3)).loss;
  trainer.step(x, y);
  require(expected < 0.1 && std::abs(trainer.loss() / expected - 1) < 0.02, "the step is wrong: its loss is ",
          trainer.loss(), ", and the layers' own kernels find ", expected);
  measure_on_the_wall_clock(state, bench, [&] { trainer.step(x, y); });
}

void add_cuda_small_net_cases() {
  for (const std::string variant : {"cuda", "portable", "layers"}) {
    const auto add = [&](const char* name, const auto& net) {
      for (const Index rows : {16384, 262144}) {
        add_case(message("small_nets/", variant, '/', name, '/', rows), 3,
                 [=](benchmark::State& state) { time_small_net(state, variant, net, rows); });
      }
    };
    add("32-64x2", perceptron<32, 64, 2>());
    add("64-64x5", perceptron<64, 64, 5>());
    add("128-128x5", perceptron<128, 128, 5>());
    add("grid", Stack(HashGrid<2>({.entries = 1 << 15, .growth = 1.5}), perceptron<32, 64, 2>()));
  }
}

}  // namespace laminate::bench
