#pragma once

#include <benchmark/benchmark.h>

#include <concepts>
#include <laminate/core/error.hpp>
#include <string>

namespace laminate::bench {

/// Registers a case that runs a fixed number of steps, so that its model is built once. An Error skips it
/// with its message: no GPU, too little memory, or a wrong result.
template <std::invocable<benchmark::State&> Body>
void add_case(const std::string& name, int steps, Body body) {
  const auto guarded = [body](benchmark::State& state) {
    try {
      body(state);
    } catch (const Error& error) {
      state.SkipWithError(error.what());
    }
  };
  benchmark::RegisterBenchmark(name.c_str(), guarded)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond)
      ->Iterations(steps);
}

}  // namespace laminate::bench
