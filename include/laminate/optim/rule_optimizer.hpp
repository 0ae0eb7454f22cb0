#pragma once

#include <laminate/ops/megakernel.hpp>
#include <laminate/optim/coded_update.hpp>
#include <laminate/optim/eight_bit.hpp>
#include <laminate/optim/optimizer.hpp>

namespace laminate::detail {

/// Everything about the optimizer that changes between steps, other than its moments.
template <UpdateRule Rule>
struct OptimizerState {
  StepReport report;
  Rule rules[most_groups];
  GroupStep<Rule> groups[most_groups];
};

/// For `each` over one element: decides whether the step is taken, writes its report, and prepares each group's
/// constants.
template <UpdateRule Rule>
struct BeginUpdate {
  OptimizerState<Rule>* state;
  const Totals* totals;
  Schedule schedule;
  double clip;
  RandomKey key;
  int groups;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    StepReport& report = state->report;
    // A sum of Gram terms that should be zero may round to just below it.
    const double norm =
        std::sqrt(totals->squared_norm < 0 && math::is_finite(totals->squared_norm) ? 0 : totals->squared_norm);
    report.loss = static_cast<float>(totals->loss);
    report.grad_norm = static_cast<float>(norm);
    report.targets = static_cast<std::int64_t>(totals->targets);
    report.outcome = outcome(report);
    report.steps += 1;
    report.updates += report.outcome == Outcome::updated ? 1 : 0;
    const double factor = schedule.factor(report.steps);
    report.lr = state->rules[0].lr * factor;
    for (int group = 0; group < groups; ++group) {
      const Rule& rule = state->rules[group];
      state->groups[group] = {rule.at({math::max<std::int64_t>(report.updates, 1), rule.lr * factor}),
                              static_cast<float>(clip > 0 ? math::min(1.0, clip / (norm + 1e-6)) : 1),
                              static_cast<std::uint32_t>(key.fork(report.steps).bits()),
                              report.outcome != Outcome::updated};
    }
  }

  LAMINATE_HD Outcome outcome(const StepReport& report) const {
    if (totals->faulted != 0) return Outcome::bad_input;
    if (!math::is_finite(report.loss) || !math::is_finite(report.grad_norm)) return Outcome::non_finite;
    return report.targets == 0 ? Outcome::no_targets : Outcome::updated;
  }
};

/// For `each` over the groups: has their updates cancel themselves.
template <UpdateRule Rule>
struct EndUpdate {
  OptimizerState<Rule>* state;

  LAMINATE_HD void operator()(Index /*row*/, Index group) const { state->groups[group].skip = true; }
};

/// An Optimizer with its rule: the settings of each parameter group, and the kernels that apply them.
template <Device D, PrecisionPolicy P, UpdateRule Rule>
class RuleOptimizer final : public Optimizer<D, P> {
public:
  using Ops = typename D::Operations;
  using Gradient = detail::Gradient<typename P::Compute>;

  RuleOptimizer(const Weights<P>& weights, const Rule& rule, int rank, int ranks);

  ~RuleOptimizer() override;

  const Rule& rule(int group) const;

  int add_group(const std::vector<int>& slots, const Rule& settings);

  /// Returns true if the group's number of moments has changed, so that steps must be planned again.
  bool set_rule(int group, const Rule& settings);

  void send_rules(Ops& ops) const override;

  void begin(Ops& ops, const Totals* totals, const Schedule& schedule, double clip, std::uint64_t seed) const override;

  void end(Ops& ops) const override;

  /// After the megakernel: forms every gradient and updates from it, in one launch. Only CUDA has that kernel.
  void update_all([[maybe_unused]] Ops& ops, [[maybe_unused]] const std::map<int, Gradient>& gradients) const;

private:
  using Update = UpdateEpilogue<Rule, P>;

  int groups() const { return static_cast<int>(rules_.size()); }
  OptimizerState<Rule>* device_state() const { return reinterpret_cast<OptimizerState<Rule>*>(this->state()); }

  static void check(const Rule& settings) {
    require_non_negative("lr", settings.lr);
    RuleTraits<Rule>::check(settings);
  }

  std::size_t moments_used(int group) const override;

  void apply_rule(Ops& ops, int slot, const Gradient& gradient, StagedMoments staged) const override;

  static std::vector<MomentKind> coded_kinds() {
    if constexpr (is_eight_bit<Rule>) return {std::begin(Rule::moment_kinds), std::end(Rule::moment_kinds)};
    return {};
  }

  /// E is Update or a CodedUpdateEpilogue, and `rest` is what its constructor takes after the moments.
  template <Epilogue E, std::integral... Rest>
  E epilogue_for(int slot, Index rows, StagedMoments staged, Rest... rest) const {
    const Moments<P>& moments = this->moments();
    const Index first = moments.shard(slot).first + staged.first_row;
    const auto own = [&](auto view) { return view.slice_rows(first, rows); };
    const auto& dense = this->weights().handle(slot).dense;
    std::byte* data[Update::slots]{};
    for (std::size_t k = 0; k < std::min(moments[slot].size(), this->moments_needed(slot)); ++k) {
      data[k] = staged.data != nullptr ? staged.data + k * staged.spacing
                                       : reinterpret_cast<std::byte*>(moments[slot][k].view().data);
    }
    const GroupStep<Rule>* step = &device_state()->groups[this->group_of(slot)];
    return {{own(dense.master.view()), own(dense.compute.view()).data, step, slot, first}, data, rest...};
  }

  std::vector<Rule> rules_;
};

template <Device D, PrecisionPolicy P, UpdateRule Rule>
RuleOptimizer<D, P, Rule>::RuleOptimizer(const Weights<P>& weights, const Rule& rule, int rank, int ranks)
    : Optimizer<D, P>(weights, rank, ranks, sizeof(OptimizerState<Rule>), Rule::moments, coded_kinds()) {
  add_group({}, rule);
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
RuleOptimizer<D, P, Rule>::~RuleOptimizer() = default;

template <Device D, PrecisionPolicy P, UpdateRule Rule>
auto RuleOptimizer<D, P, Rule>::rule(int group) const -> const Rule& {
  require(group >= 0 && group < groups(), "there is no parameter group ", group, "; the last is ", groups() - 1);
  return rules_[static_cast<std::size_t>(group)];
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
int RuleOptimizer<D, P, Rule>::add_group(const std::vector<int>& slots, const Rule& settings) {
  require(groups() < most_groups, "a trainer can have at most ", most_groups, " parameter groups");
  check(settings);
  rules_.push_back(settings);
  for (const int slot : slots) this->set_group(slot, groups() - 1);
  return groups() - 1;
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
bool RuleOptimizer<D, P, Rule>::set_rule(int group, const Rule& settings) {
  check(settings);
  const bool replan = RuleTraits<Rule>::moments_used(settings) != RuleTraits<Rule>::moments_used(rule(group));
  rules_[static_cast<std::size_t>(group)] = settings;
  return replan;
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void RuleOptimizer<D, P, Rule>::send_rules(Ops& ops) const {
  if (this->report() == nullptr) return;
  for (int group = 0; group < groups(); ++group)
    ops.each("set rule", 1, 1, Assign<Rule>{&device_state()->rules[group], rule(group)});
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void RuleOptimizer<D, P, Rule>::begin(Ops& ops, const Totals* totals, const Schedule& schedule, double clip,
                                      std::uint64_t seed) const {
  const auto muting = ops.mute(false);
  ops.each(
      "begin update", 1, 1,
      BeginUpdate<Rule>{device_state(), totals, schedule, clip, stream_of(seed, RandomStream::rounding), groups()});
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void RuleOptimizer<D, P, Rule>::end(Ops& ops) const {
  ops.each("end update", 1, most_groups, EndUpdate<Rule>{device_state()});
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void RuleOptimizer<D, P, Rule>::update_all([[maybe_unused]] Ops& ops,
                                           [[maybe_unused]] const std::map<int, Gradient>& gradients) const {
  if constexpr (Ops::has_megakernel && !is_eight_bit<Rule> && !Fp8Policy<P>) {
    std::vector<Reduction<typename P::Compute, Update>> jobs;
    std::vector<std::string> names;
    for (const auto& [slot, gradient] : gradients) {
      jobs.push_back({{}, gradient.dense, epilogue_for<Update>(slot, gradient.rows, {})});
      if (!gradient.dense) jobs.back().term = {gradient.pairs.front().dy, gradient.pairs.front().x};
      names.push_back(this->weights()[slot].name);
    }
    ops.reduce(std::move(jobs), std::move(names));
  }
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
std::size_t RuleOptimizer<D, P, Rule>::moments_used(int group) const {
  return static_cast<std::size_t>(RuleTraits<Rule>::moments_used(rule(group)));
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void RuleOptimizer<D, P, Rule>::apply_rule(Ops& ops, int slot, const Gradient& gradient, StagedMoments staged) const {
  const char* name = gradient.pairs.empty() ? "update" : "weight gradient + update";
  if constexpr (!is_eight_bit<Rule>) {
    gradient.template into<Fp8Policy<P>>(ops, name, epilogue_for<Update>(slot, gradient.rows, staged));
  } else if (this->moments().coded(slot)) {
    const auto row_bytes = static_cast<Index>(this->moments().row_bytes(slot));
    gradient.template into<Fp8Policy<P>>(
        ops, name, epilogue_for<CodedUpdateEpilogue<Rule, P>>(slot, gradient.rows, staged, row_bytes));
  } else {
    // A vector's gradient is nearly always dense, so no other kernel is compiled for it.
    auto dense = gradient.dense;
    if (!dense) {
      dense = ops.template allocate<typename P::Real>(gradient.rows, gradient.cols);
      gradient.add_to(ops, dense.view(), /*replace=*/true);
    }
    ops.map("update", gradient.rows, gradient.cols, Read<typename P::Real>{dense},
            epilogue_for<Update>(slot, gradient.rows, staged));
  }
}

}  // namespace laminate::detail
