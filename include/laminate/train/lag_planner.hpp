#pragma once

#include <laminate/optim/lag.hpp>
#include <laminate/optim/offload.hpp>
#include <laminate/optim/routes.hpp>
#include <vector>

namespace laminate::detail {

/// Lets the updates from narrow sums lag. `updates` is in the order of backward, whose reverse is that of forward. The
/// weights that forward reads first stay out, to give the others a head start: the first, and then 3% of the bytes.
template <Floating T>
LagPlan lag_narrow_sums(const std::vector<MomentUse>& updates, const std::vector<Route>& routes,
                        const ParameterTable& weights) {
  std::vector<std::pair<int, std::size_t>> narrow;
  std::size_t total = 0;
  for (Index index = std::ssize(updates) - 2; index >= 0; --index) {
    const MomentUse& use = updates[static_cast<std::size_t>(index)];
    if (!routes[static_cast<std::size_t>(use.slot)].narrow) continue;
    total += narrow.emplace_back(use.slot, tensor_bytes<T>(use.rows, weights[use.slot].parameter.cols())).second;
  }
  LagPlan plan;
  std::size_t passed = 0;
  for (const auto& [slot, bytes] : narrow) {
    passed += bytes;
    if (passed <= total / 32) continue;
    plan.sums.push_back({slot, std::exchange(plan.bytes, plan.bytes + bytes)});
  }
  return plan;
}

}  // namespace laminate::detail
