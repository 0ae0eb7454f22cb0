#pragma once

#include <laminate/params/weights.hpp>
#include <laminate/train/plan.hpp>
#include <map>

namespace laminate::detail {

/// `seen` has, by slot, the `why_not` of each linear map that a dry run has met.
template <PrecisionPolicy P>
std::vector<Fp8Plan> fp8_plans(const Weights<P>& weights, const std::map<int, std::string>& seen) {
  std::vector<Fp8Plan> plans;
  for (int slot = 0; slot < weights.size(); ++slot) {
    if (seen.contains(slot)) {
      plans.push_back({weights[slot].name, seen.at(slot)});
    } else if (weights.handle(slot).fp8 == Fp8Choice::always && !weights[slot].parameter.is_vector()) {
      plans.push_back({weights[slot].name, "it is not used as a linear map"});
    }
  }
  return plans;
}

}  // namespace laminate::detail
