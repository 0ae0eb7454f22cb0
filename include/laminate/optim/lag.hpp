#pragma once
/// Lagged updates: those that a step leaves for the next to run beside its forward pass. An update only moves memory,
/// so a few multiprocessors do it while the others multiply.
///
///   main   | forward t   | backward t | norm | forward t + 1, waiting for each weight | backward t + 1 |
///   side                                     | update t, in the order of forward      |

#include <algorithm>
#include <laminate/params/table.hpp>
#include <laminate/runtime/queue.hpp>
#include <map>
#include <vector>

namespace laminate::detail {

/// Which updates lag, and where their narrow sums stay from one step to the next: in the arena, above all else.
struct LagPlan {
  struct Sum {
    int slot;
    std::size_t offset;  ///< from `base`
  };

  std::vector<Sum> sums;  ///< in the order in which forward is expected to read their weights
  std::size_t bytes = 0;
  std::size_t base = 0;     ///< where in the arena the first lies
  int multiprocessors = 0;  ///< that the updates have to themselves

  explicit operator bool() const { return !sums.empty(); }
  auto find(int slot) const {
    return std::find_if(sums.begin(), sums.end(), [&](const Sum& sum) { return sum.slot == slot; });
  }
  bool has(int slot) const { return find(slot) != sums.end(); }

  /// The sum of a weight whose update lags; empty for any other.
  template <Floating T>
  Tensor<T> sum_of(int slot, const ParameterTable& weights, const Arena& arena) const {
    const auto found = find(slot);
    if (found == sums.end()) return {};
    return {arena.at(base + found->offset), weights[slot].parameter.rows(), weights[slot].parameter.cols()};
  }
};

/// The lagged updates that are under way, which the main stream has yet to wait for.
class UpdatesInFlight {
public:
  /// Runs one weight's `update` on the side stream, and keeps `multiprocessors` for it.
  void start(Queue& ops, int slot, int multiprocessors, FunctionRef<void()> update) {
    ops.set_aside(multiprocessors);
    fences_[slot] = ops.streams().fork(Stream::side, update);
  }

  /// What is launched from now on finds the weight updated.
  void await(Queue& ops, int slot) {
    if (ops.streams().current() == Stream::side) return;  // it follows the updates anyway
    const auto found = fences_.find(slot);
    if (found == fences_.end()) return;
    ops.streams().wait(std::move(found->second));
    fences_.erase(found);
    flops_beside_ = ops.log().gemm_time();
    if (fences_.empty()) ops.set_aside(0);
  }

  void await_all(Queue& ops) {
    while (!fences_.empty() && ops.streams().current() != Stream::side) await(ops, fences_.begin()->first);
  }

  /// In a dry run: the time, in FLOPs, of the GEMMs that could run beside the updates.
  double flops_beside() const { return flops_beside_; }

private:
  std::map<int, Fence> fences_;  // by slot
  double flops_beside_ = 0;
};

}  // namespace laminate::detail
