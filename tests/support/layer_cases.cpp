#include "support/layer_cases.hpp"

namespace laminate::test {

const Observations& exact_observations(Index scale) {
  static std::map<Index, Observations> known;
  if (!known.contains(scale)) {
    Cpu cpu({.poison = true});
    known[scale] = observe_layers<double>(cpu, scale);
  }
  return known[scale];
}

}  // namespace laminate::test
