#pragma once

#include <algorithm>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/moments.hpp>
#include <laminate/optim/report.hpp>
#include <laminate/optim/schedule.hpp>
#include <laminate/params/weights.hpp>
#include <map>
#include <vector>

namespace laminate::detail {

inline constexpr int most_groups = 32;

/// The part of an optimizer that does not depend on its rule: each weight's parameter group, its moments, and the
/// memory of the state on the device. RuleOptimizer adds the rule.
template <Device D, PrecisionPolicy P>
class Optimizer {
public:
  using Ops = typename D::Operations;
  using Gradient = detail::Gradient<typename P::Compute>;

  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Runs once the loss and the norm are in `totals`. On the device, decides whether to skip the step, and computes
  /// each parameter group's learning rate, clip scale and other constants.
  virtual void begin(Ops& ops, const Totals* totals, const Schedule& schedule, double clip,
                     std::uint64_t seed) const = 0;

  /// Until the next `begin`, updates do nothing. One graph can therefore start with lagged updates, due or not.
  virtual void end(Ops& ops) const = 0;

  /// Updates this rank's shard of a weight, or a slice of it, from the gradient of those rows.
  void update(Ops& ops, int slot, const Gradient& gradient, StagedMoments staged) const {
    const auto scope = ops.log().scope(weights_[slot].name);
    if (const auto& residency = weights_.handle(slot).residency) {
      require(residency->moments == &moments_, weights_[slot].name,
              " is paged for another trainer, which alone can train it");
      ops.streams().wait(residency->settled);
    }
    apply_rule(ops, slot, gradient, staged);
  }

  const Moments<P>& moments() const { return moments_; }

  /// How many moments the rule has at most, and how many the next update of this weight uses.
  std::size_t most_moments() const { return most_moments_; }
  std::size_t moments_needed(int slot) const {
    return weights_[slot].frozen ? 0 : std::min(moments_used(group_of(slot)), most_moments_);
  }

  /// Its device bytes now, and after `allocate`.
  std::size_t held_bytes() const { return (state_ ? state_bytes_ : 0) + moments_.device_bytes(); }
  std::size_t bytes(const Offloaded& offloaded) const {
    return state_bytes_ + moments_.device_bytes(counts(), offloaded);
  }

  bool allocated(const Offloaded& offloaded) const {
    for (int slot = 0; slot < weights_.size(); ++slot) {
      if (moments_[slot].size() < count(slot)) return false;
    }
    return state_ && offloaded == moments_.offloaded();
  }

  /// Does `allocate`'s moves to the host early, so that the arena can take the device memory that they free.
  void make_way(D& device, const Offloaded& offloaded) { moments_.evacuate(device, offloaded); }

  /// Makes zeroed moments for the weights that need them. Those of a weight that was frozen later are kept.
  void allocate(D& device, Ops& ops, const Offloaded& offloaded) {
    moments_.arrange(device, ops, counts(), offloaded);
    if (state_) return;
    state_ = device.memory().allocate("the optimizer's state", state_bytes_);
    set_report(ops, {});
    send_rules(ops);
  }

  /// Has `allocate` make at least `counts[slot]` moments for each slot. Returns the counts that held before.
  std::map<int, std::size_t> keep_moments(std::map<int, std::size_t> counts) {
    for (auto& [slot, count] : counts) std::swap(slots_[static_cast<std::size_t>(slot)].restored, count);
    return counts;
  }

  void clear_moments(const D& device, Ops& ops) { moments_.clear_all(device, ops); }

  /// In device memory; null until `allocate`.
  const StepReport* report() const { return reinterpret_cast<const StepReport*>(state_.get()); }

  /// The report's count of steps, for a kernel to read.
  const std::int64_t* steps() const { return &reinterpret_cast<const StepReport*>(state())->steps; }

  void set_report(Ops& ops, const StepReport& report) {
    ops.each("set report", 1, 1, Assign<StepReport>{reinterpret_cast<StepReport*>(state()), report});
  }

  /// Brings the device's copy of the rules up to date, if there is one yet.
  virtual void send_rules(Ops& ops) const = 0;

protected:
  /// The state on the device takes `state_bytes`, and starts with the StepReport. See Moments for `coded_kinds`.
  Optimizer(const Weights<P>& weights, int rank, int ranks, std::size_t state_bytes, std::size_t most_moments,
            std::vector<MomentKind> coded_kinds)
      : weights_(weights),
        moments_(weights, rank, ranks, std::move(coded_kinds)),
        slots_(static_cast<std::size_t>(weights.size())),
        state_bytes_(round_up(state_bytes, memory_alignment)),
        most_moments_(most_moments) {}

  const Weights<P>& weights() const { return weights_; }
  std::byte* state() const { return state_ ? state_.get() : placeholder_address(); }
  int group_of(int slot) const { return slots_[static_cast<std::size_t>(slot)].group; }
  void set_group(int slot, int group) { slots_[static_cast<std::size_t>(slot)].group = group; }

private:
  virtual std::size_t moments_used(int group) const = 0;
  virtual void apply_rule(Ops& ops, int slot, const Gradient& gradient, StagedMoments staged) const = 0;

  struct SlotState {
    int group = 0;
    std::size_t restored = 0;  // moments that a checkpoint brought, needed now or not
  };

  std::size_t count(int slot) const {
    return std::max(moments_needed(slot), slots_[static_cast<std::size_t>(slot)].restored);
  }

  typename Moments<P>::Counts counts() const {
    typename Moments<P>::Counts result;
    result.reserve(slots_.size());
    for (int slot = 0; slot < weights_.size(); ++slot) result.push_back(count(slot));
    return result;
  }

  const Weights<P>& weights_;
  Moments<P> moments_;
  std::vector<SlotState> slots_;
  std::size_t state_bytes_;
  std::size_t most_moments_;
  Allocation state_;
};

}  // namespace laminate::detail
