#pragma once
/// Finds the fastest way to fit a step into memory. docs/scaling.md describes the choices.

#include <functional>
#include <laminate/optim/offload.hpp>
#include <optional>

namespace laminate::detail {

/// What a step gives up to save memory.
struct MemoryStrategy {
  int backward_passes = 1;  ///< 2 runs the batch once more, in place of holding the gradients for clipping
  bool frugal = false;      ///< gradients take their routes with the least memory, and none is formed beside backward
  Index recomputed = 0;     ///< blocks that run forward again in backward
  double offload = 0;       ///< the fraction of the moments' bytes that `offloaded` aims for
  Offloaded offloaded{};
  OffloadPlan paging{};
};

/// What a dry run finds with all moments on the device.
struct Trial {
  std::size_t working_bytes;
  double flops;
  double flops_before_updates;
  std::vector<MomentUse> updates;  ///< those whose moments may be offloaded
};

/// Picks weights to offload, whose moments make up `share` of all moment bytes. They are evenly spaced in update order,
/// so that their copies always have compute to overlap.
LAMINATE_INLINE Offloaded spread(const std::vector<MomentUse>& updates, double share);

/// Tries each of its `starts` with more and more recomputed blocks, and offloads what still does not fit.
struct MemoryPlanner {
  std::vector<MemoryStrategy> starts;  ///< each with its backward passes and routes, fastest first
  Index least_recomputed;
  Index most_recomputed;
  std::optional<double> offload;  ///< unless the planner is to choose it
  double flops_per_byte;          ///< FLOPs in the time to copy one byte to the host and one back
  std::function<Trial(const MemoryStrategy&)> dry_run;

  /// Total device bytes for a step with this working set and these moments offloaded.
  std::function<std::size_t(std::size_t working_bytes, const Offloaded&)> held;

  /// The fastest strategy that fits, or if none does the one that uses least memory. If possible, it leaves `headroom`
  /// bytes free, and offloads the same moments as `placed`, the strategy now in effect.
  LAMINATE_INLINE MemoryStrategy plan(std::size_t capacity, std::size_t headroom,
                                      const std::optional<MemoryStrategy>& placed) const;

private:
  struct Choice {
    MemoryStrategy strategy;
    bool fits;
  };

  LAMINATE_INLINE Choice choose(std::size_t room, const MemoryStrategy* placed) const;

  /// The fraction of the moments to offload so that the step, with its staging ring buffer, fits in `room` bytes.
  LAMINATE_INLINE double share_needed(const Trial& trial, std::size_t room) const;

  /// The step's time, in flops. Copies overlap the work from the first update on, except for 5% of their time.
  LAMINATE_INLINE double cost(const Trial& trial, const MemoryStrategy& strategy) const;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/train/memory_planner-inl.hpp>
#endif
