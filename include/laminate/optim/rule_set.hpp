#pragma once

#include <laminate/core/random.hpp>
#include <laminate/ops/megakernel.hpp>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/moments.hpp>
#include <laminate/optim/report.hpp>
#include <laminate/optim/schedule.hpp>
#include <span>
#include <vector>

namespace laminate::detail {

inline constexpr int most_groups = 32;

/// In place of a group's number: the weight gets no gradient, or another rule updates it.
inline constexpr std::uint8_t no_group = 0xff;

/// Specialised for a rule that needs all of a matrix's gradient at once. Its `direction` updates the one moment, and
/// returns what the rule's functor then gets in place of the gradient.
template <UpdateRule Rule>
struct MatrixStep {
  static constexpr bool enabled = false;
};

/// What a step leaves on the device.
struct Progress {
  StepReport report;
  Totals totals;
};

/// What decides a step's constants. The pointers are to device memory.
struct UpdateStart {
  Progress* progress;    ///< null for all but one of the launches that share the step's weights
  std::int64_t* counts;  ///< by slot, how often each weight has been updated
  const Totals* totals;
  Schedule schedule;
  double clip;
  RandomKey key;  ///< of stochastic rounding
};

/// The parameter groups that have one type of rule, with that type erased. Optimizer has the contracts.
template <Device D, PrecisionPolicy P>
class RuleSet {
public:
  using Ops = typename D::Operations;

  struct Traits {
    const void* type;
    std::size_t state_bytes;  ///< on the device
    std::size_t most_moments;
    std::vector<MomentKind> coded_kinds;  ///< of each moment, if those of matrices are in 8 bits
    bool whole_matrices;                  ///< an update needs all of a matrix's gradient at once
  };

  explicit RuleSet(Traits traits) : traits_(std::move(traits)) {}
  RuleSet(const RuleSet&) = delete;
  RuleSet& operator=(const RuleSet&) = delete;
  virtual ~RuleSet() = default;

  const Traits& traits() const { return traits_; }
  bool allocated() const { return state_ != nullptr; }

  void allocate(Ledger& memory, Ops& ops) {
    if (allocated()) return;
    state_ = memory.allocate("the optimizer's state", traits_.state_bytes);
    send_rules(ops);
  }

  virtual std::size_t moments_used(int group) const = 0;
  virtual void send_rules(Ops& ops) const = 0;

  /// `groups` has each slot's group, or no_group.
  virtual void begin(Ops& ops, UpdateStart start, std::span<const std::uint8_t> groups) const = 0;
  virtual void end(Ops& ops) const = 0;

  /// The update uses the first `moments` of the weight's moments.
  virtual void apply(Ops& ops, int slot, const Gradient<typename P::Compute>& gradient, std::size_t moments,
                     StagedMoments staged) const = 0;

  /// After the megakernel, in place of `begin` and `apply`.
  virtual void update_all(Ops& ops, const UpdateStart& start, std::span<const std::uint8_t> groups,
                          const MegakernelSums& sums) const = 0;

protected:
  std::byte* state() const { return allocated() ? state_.get() : placeholder_address(); }

private:
  Traits traits_;
  Allocation state_;
};

}  // namespace laminate::detail
