#pragma once
/// What a case of the mixers benchmark is, apart from the device that runs it.

#include <benchmark/benchmark.h>

#include <array>
#include <laminate/core/extent.hpp>
#include <memory>
#include <string>

namespace laminate::bench {

enum class Pass : std::uint8_t {
  forward,   ///< keeping what backward needs
  backward,  ///< dx and every parameter's gradient, for a given dy
  both,
};

inline constexpr std::array all_passes{Pass::forward, Pass::backward, Pass::both};

inline const char* name_of(Pass pass) {
  return std::array{"forward", "backward", "both"}[static_cast<std::size_t>(pass)];
}

struct MixerShape {
  Index batch;
  Index length;
  Index width;                         ///< for the delta rule, of a head
  std::string schedule = "automatic";  ///< or serial, or look-back
  int key_heads = 0, value_heads = 0;  ///< of the delta rule
};

struct MixerCase {
  std::string mixer;  ///< rglru, samu or delta
  MixerShape shape;
  bool portable = false;
  std::uint64_t seed = 75031;
};

struct MixerFacts {
  Index parameters;
  std::size_t baseline_bytes;  ///< the weights, x and dy
  std::size_t baseline_reserved_bytes;
  std::size_t peak_bytes;
  std::size_t reserved_bytes;
  std::string forward_scan;  ///< the names of those launches
  std::string backward_scan;
};

/// A mixer with its data, on a device of its own. Making one checks its results.
class MixerRun {
public:
  virtual ~MixerRun() = default;

  /// Gets ready to repeat one pass.
  virtual void select(Pass pass) = 0;

  /// Runs that pass, and waits for it.
  virtual void run_and_wait() = 0;

  /// Times it on the device.
  virtual void measure(benchmark::State& state) = 0;

  virtual const MixerFacts& facts() const = 0;
};

/// It has the memory for `largest` and for a forward pass. Defined in mixers_cpu.cpp and mixers.cu.
std::unique_ptr<MixerRun> open_mixer_on_cpu(const MixerCase& task, Pass largest);
std::unique_ptr<MixerRun> open_mixer_on_cuda(const MixerCase& task, Pass largest);

}  // namespace laminate::bench
