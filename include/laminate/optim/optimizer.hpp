#pragma once

#include <algorithm>
#include <laminate/optim/routes.hpp>
#include <laminate/optim/typed_rule_set.hpp>
#include <map>
#include <memory>
#include <vector>

namespace laminate::detail {

/// A trainer's parameter groups with their rules, and each weight's moments and count of updates. Its own state on the
/// device is the Progress, and then those counts.
template <Device D, PrecisionPolicy P>
class Optimizer {
public:
  using Ops = typename D::Operations;
  using Gradient = detail::Gradient<typename P::Compute>;

  /// Every weight starts in group 0, with `rule`.
  template <UpdateRule Rule>
  Optimizer(const Weights<P>& weights, const Rule& rule, int rank, int ranks)
      : weights_(weights), moments_(weights, rank, ranks), slots_(static_cast<std::size_t>(weights.size())) {
    add_group({}, rule);
    for (int slot = 0; slot < weights.size(); ++slot) moments_.set_coded_kinds(slot, traits(slot).coded_kinds);
  }
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  template <UpdateRule Rule>
  int add_group(const std::vector<int>& slots, const Rule& rule) {
    check(rule);
    check_new_group(slots, &type_tag<Rule>);
    auto set =
        std::find_if(sets_.begin(), sets_.end(), [](const auto& own) { return own->traits().type == &type_tag<Rule>; });
    if (set == sets_.end()) set = sets_.insert(set, std::make_unique<TypedRuleSet<D, P, Rule>>(weights_, moments_));
    const auto group = static_cast<int>(groups_.size());
    groups_.push_back(set->get());
    rules<Rule>(group).set_rule(group, rule);
    for (const int slot : slots) {
      if (state_ && &set_of(slot) != set->get()) restarted_.push_back(slot);
      slots_[static_cast<std::size_t>(slot)].group = group;
      moments_.set_coded_kinds(slot, traits(slot).coded_kinds);
    }
    return group;
  }

  /// Throws unless the group has this type of rule.
  template <UpdateRule Rule>
  TypedRuleSet<D, P, Rule>& rules(int group) const {
    require(group >= 0 && group < std::ssize(groups_), "there is no parameter group ", group, "; the last is ",
            groups_.size() - 1);
    RuleSet<D, P>& set = *groups_[static_cast<std::size_t>(group)];
    require(set.traits().type == &type_tag<Rule>, "parameter group ", group, " has another type of rule");
    return static_cast<TypedRuleSet<D, P, Rule>&>(set);
  }

  /// Returns true if the group's number of moments has changed, so that steps must be planned again.
  template <UpdateRule Rule>
  bool set_rule(int group, const Rule& rule) {
    check(rule);
    auto& set = rules<Rule>(group);
    const std::size_t before = set.moments_used(group);
    set.set_rule(group, rule);
    return set.moments_used(group) != before;
  }

  /// Brings the device's copy of the rules up to date, if there is one yet. A weight with a new type of rule counts
  /// from 0 again.
  void send_rules(Ops& ops) {
    for (const int slot : std::exchange(restarted_, {}))
      ops.each("clear counts", 1, 1, ClearCounts{device_counts() + slot});
    for (const auto& set : sets_) set->send_rules(ops);
  }

  /// Whether `update_all` can apply every rule.
  bool has_plain_rules() const {
    return std::all_of(sets_.begin(), sets_.end(), [](const auto& set) {
      return set->traits().coded_kinds.empty() && !set->traits().whole_matrices;
    });
  }

  /// Of a weight's rule.
  const typename RuleSet<D, P>::Traits& traits(int slot) const { return set_of(slot).traits(); }

  /// Runs once the loss and the norm are in `totals`. On the device, decides whether to skip the step, and computes
  /// each weight's learning rate, clip scale and other constants. Only weights that `routes` gives a gradient count the
  /// update.
  void begin(Ops& ops, const Totals* totals, const Schedule& schedule, double clip, std::uint64_t seed,
             const std::vector<Route>& routes) const {
    const auto muting = ops.mute(false);
    for_each_set(start_of(totals, schedule, clip, seed), routes,
                 [&](const auto& set, const auto& start, const auto& groups) { set.begin(ops, start, groups); });
  }

  /// After the megakernel: does the work of `begin` and every update, in a launch for each type of rule.
  void update_all(Ops& ops, const MegakernelSums& sums, const Schedule& schedule, double clip, std::uint64_t seed,
                  const std::vector<Route>& routes) const {
    for_each_set(
        start_of(nullptr, schedule, clip, seed), routes,
        [&](const auto& set, const auto& start, const auto& groups) { set.update_all(ops, start, groups, sums); });
  }

  /// The Progress and the counts, in device memory.
  std::span<const std::int64_t> state() const {
    return {reinterpret_cast<const std::int64_t*>(device_progress()),
            sizeof(Progress) / sizeof(std::int64_t) + slots_.size()};
  }

  /// Until the next `begin`, updates do nothing. One graph can therefore start with lagged updates, due or not.
  void end(Ops& ops) const {
    for (const auto& set : sets_) set->end(ops);
  }

  /// Updates this rank's shard of a weight, or a slice of it, from the gradient of those rows.
  void update(Ops& ops, int slot, const Gradient& gradient, StagedMoments staged) const {
    const auto scope = ops.log().scope(weights_[slot].name);
    if (const auto& residency = weights_.handle(slot).residency) {
      require(residency->moments == &moments_, weights_[slot].name,
              " is paged for another trainer, which alone can train it");
      require(!moments_.coded(slot) && !traits(slot).whole_matrices, weights_[slot].name,
              " is paged, so it can have neither 8-bit moments nor Muon");
      ops.streams().wait(residency->settled);
    }
    set_of(slot).apply(ops, slot, gradient, moments_needed(slot), staged);
  }

  const Moments<P>& moments() const { return moments_; }

  /// How many moments a weight's rule uses with its present settings, and how many its next update does.
  std::size_t moments_used(int slot) const { return set_of(slot).moments_used(group_of(slot)); }
  std::size_t moments_needed(int slot) const { return weights_[slot].learns() ? moments_used(slot) : 0; }

  /// The most that any of the rules has.
  std::size_t most_moments() const {
    std::size_t most = 0;
    for (const auto& set : sets_) most = std::max(most, set->traits().most_moments);
    return most;
  }

  /// Its device bytes now, and after `allocate`.
  std::size_t held_bytes() const { return state_bytes(true) + moments_.device_bytes(); }
  std::size_t bytes(const Offloaded& offloaded) const {
    return state_bytes(false) + moments_.device_bytes(counts(), offloaded);
  }

  /// Whether it has all its state and moments, wherever those are.
  bool complete() const {
    for (int slot = 0; slot < weights_.size(); ++slot) {
      if (moments_[slot].size() < count(slot)) return false;
    }
    return state_bytes(true) == state_bytes(false);
  }

  bool allocated(const Offloaded& offloaded) const { return complete() && offloaded == moments_.offloaded(); }

  /// Does `allocate`'s moves to the host early, so that the arena can take the device memory that they free.
  void make_way(D& device, const Offloaded& offloaded) { moments_.evacuate(device, offloaded); }

  /// Makes zeroed moments for the weights that need them. Those of a weight that was frozen later are kept.
  void allocate(D& device, Ops& ops, const Offloaded& offloaded) {
    moments_.arrange(device, ops, counts(), offloaded);
    if (!state_) {
      state_ = device.memory().allocate("the optimizer's state", own_bytes());
      set_report(ops, {});
      ops.each("clear counts", 1, weights_.size(), ClearCounts{device_counts()});
    }
    for (const auto& set : sets_) set->allocate(device.memory(), ops);
  }

  /// Has `allocate` make at least `counts[slot]` moments for each slot. Returns the counts that held before.
  std::map<int, std::size_t> keep_moments(std::map<int, std::size_t> counts) {
    for (auto& [slot, count] : counts) std::swap(slots_[static_cast<std::size_t>(slot)].restored, count);
    return counts;
  }

  void clear_moments(const D& device, Ops& ops) { moments_.clear_all(device, ops); }

  /// In device memory; null until `allocate`.
  const Progress* progress() const { return state_ ? device_progress() : nullptr; }

  /// The report's count of steps, for a kernel to read.
  const std::int64_t* steps() const { return &device_progress()->report.steps; }

  void set_report(Ops& ops, const StepReport& report) {
    ops.each("set report", 1, 1, Assign<Progress>{device_progress(), {report, {}}});
  }

  /// By slot, how often each weight has been updated. Both wait for the device.
  std::vector<std::int64_t> updates(const D& device) const {
    std::vector<std::int64_t> all(slots_.size());
    if (state_) device.copy_bytes(all.data(), device_counts(), all.size() * sizeof all[0]);
    return all;
  }

  void set_updates(const D& device, const std::vector<std::int64_t>& all) {
    device.copy_bytes(device_counts(), all.data(), all.size() * sizeof all[0]);
  }

private:
  struct SlotState {
    int group = 0;
    std::size_t restored = 0;  // moments that a checkpoint brought, needed now or not
  };

  template <UpdateRule Rule>
  static void check(const Rule& rule) {
    require_non_negative("lr", rule.lr);
    RuleTraits<Rule>::check(rule);
  }

  void check_new_group(const std::vector<int>& slots, const void* type) const {
    require(groups_.size() < most_groups, "a trainer can have at most ", most_groups, " parameter groups");
    for (const int slot : slots) {
      require(moments_[slot].empty() || traits(slot).type == type, weights_[slot].name,
              " already has the moments of another type of rule: add its group before any step or checkpoint");
    }
  }

  UpdateStart start_of(const Totals* totals, const Schedule& schedule, double clip, std::uint64_t seed) const {
    return {device_progress(), device_counts(), totals, schedule, clip, stream_of(seed, RandomStream::rounding)};
  }

  /// Gives each set the groups of its weights that have a gradient. Only the first gets the Progress to write.
  void for_each_set(
      UpdateStart start, const std::vector<Route>& routes,
      FunctionRef<void(const RuleSet<D, P>&, const UpdateStart&, std::span<const std::uint8_t>)> visit) const {
    for (const auto& set : sets_) {
      std::vector<std::uint8_t> groups(slots_.size(), no_group);
      for (int slot = 0; slot < weights_.size(); ++slot) {
        if (routes[static_cast<std::size_t>(slot)].uses > 0 && &set_of(slot) == set.get())
          groups[static_cast<std::size_t>(slot)] = static_cast<std::uint8_t>(group_of(slot));
      }
      visit(*set, start, groups);
      start.progress = nullptr;
    }
  }

  int group_of(int slot) const { return slots_[static_cast<std::size_t>(slot)].group; }
  const RuleSet<D, P>& set_of(int slot) const { return *groups_[static_cast<std::size_t>(group_of(slot))]; }

  Progress* device_progress() const {
    return reinterpret_cast<Progress*>(state_ ? state_.get() : placeholder_address());
  }
  std::int64_t* device_counts() const { return reinterpret_cast<std::int64_t*>(device_progress() + 1); }

  std::size_t own_bytes() const {
    return round_up(sizeof(Progress) + slots_.size() * sizeof(std::int64_t), memory_alignment);
  }

  std::size_t state_bytes(bool only_allocated) const {
    std::size_t total = state_ || !only_allocated ? own_bytes() : 0;
    for (const auto& set : sets_) total += set->allocated() || !only_allocated ? set->traits().state_bytes : 0;
    return total;
  }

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
  std::vector<std::unique_ptr<RuleSet<D, P>>> sets_;  // the first has group 0
  std::vector<RuleSet<D, P>*> groups_;
  std::vector<int> restarted_;  // until `send_rules`
  Allocation state_;
};

}  // namespace laminate::detail
