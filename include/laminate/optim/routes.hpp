#pragma once
/// Decides, from a first dry run, what the sink does with each weight's gradient. docs/architecture.md gives the rule.

#include <algorithm>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/norm.hpp>
#include <vector>

namespace laminate {

/// What the gradient sink does with a weight's gradient.
enum class SinkMode : std::uint8_t {
  automatic,    ///< as an option: let the planner choose for each weight
  apply,        ///< update inside the kernel that forms the gradient, during backward
  defer,        ///< keep the operands dY and X, and apply them later as one GEMM over all uses
  materialise,  ///< sum into a dense gradient, and update from that
};

/// The type in which a matrix's gradient is summed, if it is materialised. A vector's is never narrow.
enum class SumPrecision : std::uint8_t {
  automatic,  ///< bf16 for matrices of 2²⁰ elements or more, if the weights are bf16, the sink is automatic and there
              ///< are no ranks
  bf16,       ///< rounded stochastically after each contribution; for a model that computes in bf16
  fp32,       ///< or double, for a model that computes in it
};

namespace detail {

struct Route {
  SinkMode mode = SinkMode::apply;
  int uses = 0;
  bool narrow = false;  ///< it is materialised in bf16

  bool operator==(const Route&) const = default;
};

/// What the choice of routes depends on, beside the gradients' shapes.
struct RoutePolicy {
  SinkMode asked;
  bool hold;              ///< no update may start before backward ends
  bool needs_norm;        ///< of each whole gradient, ahead of any update
  bool smallest;          ///< take the route with the least memory, and not the fastest
  Index least_narrow;     ///< the fewest elements of a matrix whose sum is narrow
  double flops_per_byte;  ///< what the device computes in the time that it takes to move a byte of its memory
  double update_bytes;    ///< what an update reads and writes for each element, its gradient aside
};

/// Counts the contributions to each weight's gradient.
class UseCounts {
public:
  explicit UseCounts(int slots) : entries_(static_cast<std::size_t>(slots)) {}

  /// A `conditional` contribution lies behind a host's branch and may be skipped, so it cannot be one term of a GEMM.
  /// Nor can those in FP8 share one with others.
  template <Floating T>
  void count(int slot, const Gradient<T>& gradient, bool conditional, int times) {
    Entry& entry = entries_[static_cast<std::size_t>(slot)];
    entry.rows = gradient.rows;
    entry.cols = gradient.cols;
    const bool fp8 = gradient.fp8 != nullptr;
    const bool mixed = entry.uses > 0 && entry.fp8 != fp8;
    entry.uses += times;
    entry.k += gradient.k() * times;
    entry.only_pairs = entry.only_pairs && !gradient.pairs.empty() && !conditional && !mixed;
    entry.any_dense = entry.any_dense || gradient.dense || !gradient.grouped.empty();
    entry.fp8 = fp8;
    any_conditional_ = any_conditional_ || conditional;
    entry.kept_bytes += gradient.bytes() * static_cast<std::size_t>(times);
    entry.dense_bytes = tensor_bytes<RealOf<T>>(gradient.rows, gradient.cols);
  }

  bool any_conditional() const { return any_conditional_; }

  bool all_single() const {
    return std::all_of(entries_.begin(), entries_.end(), [](const Entry& entry) { return entry.uses <= 1; });
  }

  /// Each slot's route.
  std::vector<Route> routes(const RoutePolicy& policy) const {
    std::vector<Route> result;
    result.reserve(entries_.size());
    for (const Entry& entry : entries_) {
      const bool narrow = !entry.any_dense && entry.rows * entry.cols >= policy.least_narrow;
      const SinkMode mode = choose(entry, policy, narrow);
      result.push_back({mode, entry.uses, narrow && mode == SinkMode::materialise});
    }
    return result;
  }

private:
  struct Entry {
    Index rows = 0;
    Index cols = 0;
    int uses = 0;
    Index k = 0;  // the rows of all its GEMMs' operands
    bool only_pairs = true;
    bool any_dense = false;
    bool fp8 = false;  // whether its latest contribution was in FP8
    std::size_t kept_bytes = 0;
    std::size_t dense_bytes = 0;
  };

  static SinkMode choose(const Entry& entry, const RoutePolicy& policy, bool narrow) {
    // Several uses can be summed without a dense gradient only as terms of one GEMM.
    if (policy.asked == SinkMode::materialise || entry.any_dense || (entry.uses > 1 && !entry.only_pairs)) {
      return SinkMode::materialise;
    }
    if (entry.uses <= 1 && !policy.hold) return SinkMode::apply;
    if (policy.asked != SinkMode::automatic) return SinkMode::defer;
    const std::size_t most_kept = entry.dense_bytes / (policy.smallest && narrow ? 2 : 1);
    if (entry.kept_bytes > most_kept) return SinkMode::materialise;
    if (policy.smallest || !entry.only_pairs) return SinkMode::defer;
    // A sum mostly takes more memory than the operands that get this far, so it has to be clearly faster.
    return 1.05 * summed_cost(entry, policy, narrow) < deferred_cost(entry, policy) ? SinkMode::materialise
                                                                                    : SinkMode::defer;
  }

  // The costs are times, in FLOPs for each element of the weight.

  /// A GEMM and its epilogue's traffic overlap, but slow each other by about half of the shorter one.
  static double overlapped(double gemm, double traffic) {
    return std::max(gemm, traffic) + std::min(gemm, traffic) / 2;
  }

  static double deferred_cost(const Entry& entry, const RoutePolicy& policy) {
    const double norm =
        policy.needs_norm ? NormCosts(entry.rows, entry.cols, entry.k, entry.uses, entry.fp8).least() : 0;
    return norm + overlapped(gemm_cost(entry.k, entry.fp8), policy.update_bytes * policy.flops_per_byte);
  }

  /// Each GEMM writes the sum, and all but the first read it. The update reads it, as does the norm unless it is
  /// narrow.
  static double summed_cost(const Entry& entry, const RoutePolicy& policy, bool narrow) {
    const double pass = (narrow ? 2 : 4) * policy.flops_per_byte;
    const double gemms = overlapped(gemm_cost(entry.k, entry.fp8), (2 * entry.uses - 1) * pass);
    return gemms + (policy.needs_norm && !narrow ? 2 : 1) * pass + policy.update_bytes * policy.flops_per_byte;
  }

  std::vector<Entry> entries_;
  bool any_conditional_ = false;
};

}  // namespace detail
}  // namespace laminate
