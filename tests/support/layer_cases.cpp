#include "support/layer_cases.hpp"

#include "support/attention_cases.hpp"

namespace laminate::test {

const Observations& exact_observations(Index scale) {
  static std::map<Index, Observations> known;
  if (!known.contains(scale)) {
    Cpu cpu({.poison = true});
    known[scale] = observe_layers<double>(cpu, scale);
  }
  return known[scale];
}

AttentionResult exact_attention(const AttentionCase& task) {
  Cpu cpu({.poison = true});
  return attend<double>(cpu, task);
}

}  // namespace laminate::test
