#pragma once

#include <laminate/core/type_list.hpp>
#include <laminate/optim/coded_update.hpp>
#include <laminate/optim/eight_bit.hpp>
#include <laminate/optim/joint_update.hpp>
#include <laminate/params/weights.hpp>
#include <map>

namespace laminate::detail {

/// The settings of the groups that have this type of rule, and the kernels that apply them. Its state on the device is
/// a WeightStep for each slot, and then a Rule for each group.
template <Device D, PrecisionPolicy P, UpdateRule Rule>
class TypedRuleSet final : public RuleSet<D, P> {
public:
  using Ops = typename D::Operations;
  using Gradient = detail::Gradient<typename P::Compute>;

  TypedRuleSet(const Weights<P>& weights, const Moments<P>& moments);

  ~TypedRuleSet() override;

  const Rule& rule(int group) const { return rules_.at(group); }
  void set_rule(int group, const Rule& settings) { rules_.insert_or_assign(group, settings); }

  std::size_t moments_used(int group) const override;

  void send_rules(Ops& ops) const override;

  void begin(Ops& ops, UpdateStart start, std::span<const std::uint8_t> groups) const override;

  void end(Ops& ops) const override;

  void apply(Ops& ops, int slot, const Gradient& gradient, std::size_t moments, StagedMoments staged) const override;

  void update_all([[maybe_unused]] Ops& ops, [[maybe_unused]] const UpdateStart& start,
                  [[maybe_unused]] std::span<const std::uint8_t> groups,
                  [[maybe_unused]] const MegakernelSums& sums) const override;

private:
  using Update = UpdateEpilogue<Rule, P>;

  static std::size_t steps_bytes(int slots) { return round_up(slots * sizeof(WeightStep<Rule>), alignof(Rule)); }
  WeightStep<Rule>* device_steps() const { return reinterpret_cast<WeightStep<Rule>*>(this->state()); }
  Rule* device_rules() const { return reinterpret_cast<Rule*>(this->state() + steps_bytes(weights_.size())); }

  static std::vector<MomentKind> coded_kinds() {
    if constexpr (is_eight_bit<Rule>) return {std::begin(Rule::moment_kinds), std::end(Rule::moment_kinds)};
    return {};
  }

  /// E is Update or a CodedUpdateEpilogue, and `rest` is what its constructor takes after the moments.
  template <Epilogue E, std::integral... Rest>
  E epilogue_for(int slot, Index rows, std::size_t moments, StagedMoments staged, Rest... rest) const {
    const Index first = moments_.shard(slot).first + staged.first_row;
    const auto own = [&](auto view) { return view.slice_rows(first, rows); };
    const auto& dense = weights_.handle(slot).dense;
    std::byte* data[Update::slots]{};
    for (std::size_t k = 0; k < std::min(moments_[slot].size(), moments); ++k) {
      data[k] = staged.data != nullptr ? staged.data + k * staged.spacing
                                       : reinterpret_cast<std::byte*>(moments_[slot][k].view().data);
    }
    return {
        {own(dense.master.view()), own(dense.compute.view()).data, device_steps() + slot, slot, first}, data, rest...};
  }

  const Weights<P>& weights_;
  const Moments<P>& moments_;
  std::map<int, Rule> rules_;  // by group
};

template <Device D, PrecisionPolicy P, UpdateRule Rule>
TypedRuleSet<D, P, Rule>::TypedRuleSet(const Weights<P>& weights, const Moments<P>& moments)
    : RuleSet<D, P>({&type_tag<Rule>,
                     round_up(steps_bytes(weights.size()) + most_groups * sizeof(Rule), memory_alignment),
                     Rule::moments, coded_kinds(), MatrixStep<Rule>::enabled}),
      weights_(weights),
      moments_(moments) {}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
TypedRuleSet<D, P, Rule>::~TypedRuleSet() = default;

template <Device D, PrecisionPolicy P, UpdateRule Rule>
std::size_t TypedRuleSet<D, P, Rule>::moments_used(int group) const {
  return std::min<std::size_t>(RuleTraits<Rule>::moments_used(rule(group)), Rule::moments);
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void TypedRuleSet<D, P, Rule>::send_rules(Ops& ops) const {
  if (!this->allocated()) return;
  for (const auto& [group, settings] : rules_)
    ops.each("set rule", 1, 1, Assign<Rule>{device_rules() + group, settings});
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void TypedRuleSet<D, P, Rule>::begin(Ops& ops, UpdateStart start, std::span<const std::uint8_t> groups) const {
  constexpr std::size_t most = BeginUpdate<Rule>::most_slots;
  for (std::size_t first = 0; first < groups.size(); first += most) {
    const auto own = groups.subspan(first, std::min(most, groups.size() - first));
    BeginUpdate<Rule> functor{start, device_rules(), device_steps(), static_cast<int>(first), {}};
    std::copy(own.begin(), own.end(), functor.groups);
    ops.each("begin update", 1, std::ssize(own), functor);
    start.progress = nullptr;
  }
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void TypedRuleSet<D, P, Rule>::end(Ops& ops) const {
  ops.each("end update", 1, weights_.size(), EndUpdate<Rule>{device_steps()});
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void TypedRuleSet<D, P, Rule>::update_all([[maybe_unused]] Ops& ops, [[maybe_unused]] const UpdateStart& start,
                                          [[maybe_unused]] std::span<const std::uint8_t> groups,
                                          [[maybe_unused]] const MegakernelSums& sums) const {
  if constexpr (Ops::has_megakernel && !is_eight_bit<Rule> && !MatrixStep<Rule>::enabled && !Fp8Policy<P>) {
    using All = UpdateAll<Rule, P>;
    const All all{start, reinterpret_cast<const Progress*>(sums.state), device_rules()};
    ops.update_all(sums, all, start.progress != nullptr, [&](int slot) -> std::optional<typename All::Weight> {
      const int group = groups[static_cast<std::size_t>(slot)];
      if (group == no_group) return std::nullopt;
      const auto& dense = weights_.handle(slot).dense;
      const auto values = dense.master.view();
      typename All::Weight weight{values.data,
                                  dense.compute.view().data,
                                  {},
                                  static_cast<int>(values.rows),
                                  static_cast<int>(values.cols),
                                  static_cast<int>(values.stride),
                                  slot,
                                  group};
      for (std::size_t k = 0; k < std::min(moments_[slot].size(), moments_used(group)); ++k)
        weight.moments[k] = reinterpret_cast<std::byte*>(moments_[slot][k].view().data);
      return weight;
    });
  }
}

template <Device D, PrecisionPolicy P, UpdateRule Rule>
void TypedRuleSet<D, P, Rule>::apply(Ops& ops, int slot, const Gradient& gradient, std::size_t moments,
                                     StagedMoments staged) const {
  const char* name = gradient.pairs.empty() ? "update" : "weight gradient + update";
  if constexpr (MatrixStep<Rule>::enabled) {
    const auto momentum = moments_[slot].empty() ? View<typename P::Moment>{} : moments_[slot][0].view();
    const auto direction =
        MatrixStep<Rule>::template direction<P>(ops, weights_[slot], gradient, momentum, device_steps() + slot, slot);
    ops.map("update", gradient.rows, gradient.cols, Read<typename P::Compute>{direction},
            epilogue_for<Update>(slot, gradient.rows, 0, {}));
  } else if constexpr (SparseRule<Rule> && !is_eight_bit<Rule>) {
    const WhereNonzero<Update> update{{}, epilogue_for<Update>(slot, gradient.rows, moments, staged)};
    gradient.template into<Fp8Policy<P>>(ops, name, update);
  } else if constexpr (!is_eight_bit<Rule>) {
    gradient.template into<Fp8Policy<P>>(ops, name, epilogue_for<Update>(slot, gradient.rows, moments, staged));
  } else if (moments_.coded(slot)) {
    const auto row_bytes = static_cast<Index>(moments_.row_bytes(slot));
    gradient.template into<Fp8Policy<P>>(
        ops, name, epilogue_for<CodedUpdateEpilogue<Rule, P>>(slot, gradient.rows, moments, staged, row_bytes));
  } else {
    // A vector's gradient is nearly always dense, so no other kernel is compiled for it.
    auto dense = gradient.dense;
    if (!dense) {
      dense = ops.template allocate<typename P::Real>(gradient.rows, gradient.cols);
      gradient.add_to(ops, dense.view(), /*replace=*/true);
    }
    ops.map("update", gradient.rows, gradient.cols, Read<typename P::Real>{dense},
            epilogue_for<Update>(slot, gradient.rows, moments, staged));
  }
}

}  // namespace laminate::detail
