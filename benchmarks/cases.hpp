#pragma once

#include <benchmark/benchmark.h>

#include <concepts>
#include <laminate/core/error.hpp>
#include <string>

namespace laminate::bench {

/// Registers a case that runs a fixed number of steps, so that its model is built once. An Error skips it
/// with its message: no GPU, too little memory, or a wrong result.
template <std::invocable<benchmark::State&> Body>
void add_case([[maybe_unused]] const std::string& name, [[maybe_unused]] int steps, const Body& body) {
  [[maybe_unused]] const auto guarded = [body](benchmark::State& state) {
    try {
      body(state);
    } catch (const Error& error) {
      state.SkipWithError(error.what());
    }
  };
#ifndef __clang_analyzer__  // it cannot see that the registry takes ownership
  benchmark::RegisterBenchmark(name.c_str(), guarded)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond)
      ->Iterations(steps);
#endif
}

}  // namespace laminate::bench
