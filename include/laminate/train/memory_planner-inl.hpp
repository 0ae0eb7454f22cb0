#pragma once

#include <laminate/train/memory_planner.hpp>

namespace laminate::detail {

LAMINATE_INLINE Offloaded spread(const std::vector<MomentUse>& updates, double share) {
  Offloaded picked;
  double due = 0;
  for (const MomentUse& use : updates) {
    due += share * static_cast<double>(use.bytes());
    if (due <= 0 || use.bytes() == 0) continue;
    picked.insert(use.slot);
    due -= static_cast<double>(use.bytes());
  }
  return picked;
}

LAMINATE_INLINE MemoryStrategy MemoryPlanner::plan(std::size_t capacity, std::size_t headroom,
                                                   const std::optional<MemoryStrategy>& placed) const {
  const auto within = [&](std::size_t room) {
    if (placed) {
      if (Choice unmoved = choose(room, &*placed); unmoved.fits) return unmoved;
    }
    return choose(room, nullptr);
  };
  const Choice roomy = within(capacity - std::min(headroom, capacity));
  return roomy.fits || headroom == 0 ? roomy.strategy : within(capacity).strategy;
}

LAMINATE_INLINE auto MemoryPlanner::choose(std::size_t room, const MemoryStrategy* placed) const -> Choice {
  MemoryStrategy best;
  std::pair<bool, double> best_rank{true, INFINITY};  // first what fits, by time; then what does not, by size
  for (const MemoryStrategy& start : starts) {
    for (Index recomputed = least_recomputed; recomputed <= most_recomputed; ++recomputed) {
      MemoryStrategy strategy = start;
      strategy.recomputed = recomputed;
      const Trial trial = dry_run(strategy);
      if (placed != nullptr) {
        strategy.offload = placed->offload;
        strategy.offloaded = placed->offloaded;
      } else {
        strategy.offload = offload ? *offload : share_needed(trial, room);
        strategy.offloaded = spread(trial.updates, strategy.offload);
      }
      strategy.paging = {trial.updates, strategy.offloaded};
      const std::size_t size = held(trial.working_bytes + strategy.paging.ring_bytes, strategy.offloaded);
      const std::pair rank{size > room, size > room ? static_cast<double>(size) : cost(trial, strategy)};
      const bool nothing_to_trade = size <= room && (strategy.offloaded.empty() || placed != nullptr || offload);
      if (rank < best_rank) std::tie(best, best_rank) = std::pair(std::move(strategy), rank);
      if (nothing_to_trade && recomputed == least_recomputed) return {best, true};
      if (nothing_to_trade) break;
    }
  }
  return {best, !best_rank.first};
}

LAMINATE_INLINE double MemoryPlanner::share_needed(const Trial& trial, std::size_t room) const {
  const std::size_t size = held(trial.working_bytes, {});
  if (size <= room) return 0;
  const OffloadPlan all(trial.updates, spread(trial.updates, 1));
  if (all.streamed_bytes <= all.ring_bytes) return 0;
  const std::size_t bytes = size - room + all.ring_limit;
  return std::min(1.0, static_cast<double>(bytes) / static_cast<double>(all.streamed_bytes));
}

LAMINATE_INLINE double MemoryPlanner::cost(const Trial& trial, const MemoryStrategy& strategy) const {
  const double copies = static_cast<double>(strategy.paging.streamed_bytes) * flops_per_byte;
  return trial.flops_before_updates + std::max(trial.flops - trial.flops_before_updates, copies) + 0.05 * copies;
}

}  // namespace laminate::detail
