/// usage: capture [--benchmark_…]
/// A case's shape reads batch x length x width. On the GPU, `cuda` is the default step, `layers` a graph of each
/// layer's own kernels, and `plain` those kernels without a graph. The two cases of 784-512-10 predict one row.

#include "capture.hpp"

namespace laminate::bench {

inline void predict_one_row(benchmark::State& state, bool real_time) {
  Bench<Cpu> bench({});
  auto model = make_model<Stack<Linear<784, 512>, Relu, Linear<512, 10>>>(bench.device);
  const auto x = random_tensor<float>(bench.device, 8, 784, 1);
  const auto row = x.view().slice_rows(0, 1);
  HostMatrix<float> y(1, 10);
  Predictor predictor(model);
  if (real_time) predictor.prepare_real_time(row);
  predictor.predict(row, y);
  require(std::abs(y(0, 9) - model.predict(x.view())(0, 9)) < 1e-5, "one row's prediction is not that of a batch");
  measure(state, bench, [&] { predictor.predict(row, y); }, 100);
}

}  // namespace laminate::bench

int main(int argc, char** argv) {
  using namespace laminate;
  return bench::run_cases(argc, argv, [] {
#ifdef LAMINATE_WITH_CUDA
    bench::add_cuda_capture_cases();
#endif
    bench::add_capture_cases<Cpu>("cpu", {}, true, 1);
    for (const bool real_time : {false, true}) {
      bench::add_case(message("capture/cpu/784-512-10/", real_time ? "real_time" : "predict"), 20,
                      [=](benchmark::State& state) { bench::predict_one_row(state, real_time); });
    }
  });
}
