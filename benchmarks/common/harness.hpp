#pragma once
/// What all benchmarks share: random data, the timing protocol and the memory counters.

#include <benchmark/benchmark.h>
#include <unistd.h>

#include <fstream>
#include <laminate/laminate.hpp>
#include <numeric>

#include "cases.hpp"

namespace laminate::bench {

/// How many bytes the system sees as taken. For a GPU: in use on the card, by anyone. For the CPU: resident.
template <Device D>
std::size_t system_bytes([[maybe_unused]] const D& device) {
#ifdef __CUDACC__
  std::size_t free = 0;
  std::size_t total = 0;
  detail::check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
  return total - free;
#else
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
#endif
}

/// A device, and how much the system has handed out since just after it was made.
template <Device D>
struct Bench {
  explicit Bench(const typename D::Options& options) : device(options), before(system_bytes(device)) {}

  std::size_t reserved_bytes() const { return std::max(system_bytes(device), before) - before; }

  D device;
  std::size_t before;
};

/// Fills a tensor with standard normal values, or with tokens below `limit`.
template <Scalar T>
struct FillRandom {
  View<T> out;
  RandomKey key;
  Index limit;

  LAMINATE_HD void operator()(Index row, Index col) const {
    const RandomKey own = key.fork(row * out.cols + col);
    if constexpr (Floating<T>) {
      out(row, col) = convert<T>(own.normal());
    } else {
      out(row, col) = static_cast<T>(own.bits() % static_cast<std::uint64_t>(limit));
    }
  }
};

/// A tensor outside any arena. It counts towards peak_bytes, as PyTorch's inputs do.
template <Scalar T, Device D>
Tensor<T> data_tensor(D& device, Index rows, Index cols) {
  return {device.memory().allocate("the benchmark's data", tensor_bytes<T>(rows, cols)), rows, cols};
}

template <Scalar T, Device D>
Tensor<T> random_tensor(D& device, Index rows, Index cols, std::uint64_t seed, Index limit = 0) {
  auto tensor = data_tensor<T>(device, rows, cols);
  detail::bare_operations(device).each("random data", rows, cols, FillRandom<T>{tensor.view(), RandomKey(seed), limit});
  return tensor;
}

/// The device time of one call, in milliseconds.
template <Device D, std::invocable Step>
double time_ms(D& device, const Step& step) {
  typename D::Clock clock(device);
  clock.mark();
  step();
  clock.mark();
  return clock.ms(1);
}

/// Warms up, times `step` on the device, and reports the memory counters. Returns the mean, in milliseconds.
/// Each iteration is the mean of `in_a_row` steps, which keeps the host's delay in starting one out of the figure.
/// `finish` ends each iteration, with whatever work its last step has left undone.
template <Device D, std::invocable Step>
double measure(benchmark::State& state, Bench<D>& bench, const Step& step, int in_a_row = 1,
               const std::function<void()>& finish = {}) {
  const auto steps = [&] {
    for (int i = 0; i < in_a_row; ++i) step();
    if (finish) finish();
  };
  for (int warm_up = 0; warm_up < 2; ++warm_up) time_ms(bench.device, step);
  if (finish) finish();
  std::vector<double> times;
  for ([[maybe_unused]] auto iteration : state) {
    times.push_back(time_ms(bench.device, steps) / in_a_row);
    state.SetIterationTime(times.back() / 1e3);
  }
  // A card at its power limit slows down for a few steps in each second, which the mean counts and this does not.
  std::ranges::sort(times);
  state.counters["median_ms"] = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  state.counters["peak_bytes"] = static_cast<double>(bench.device.memory().peak_bytes());
  state.counters["reserved_bytes"] = static_cast<double>(bench.reserved_bytes());
  return std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
}

}  // namespace laminate::bench
