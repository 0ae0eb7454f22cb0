#pragma once
/// Brings moments that live on the host to the device for their update, and takes them back.

#include <laminate/optim/moments.hpp>
#include <laminate/runtime/page_copy.hpp>

namespace laminate::detail {

/// Rows of a weight that a step updates, and the moments that it uses for them.
struct MomentUse {
  int slot;
  std::size_t moments;
  std::size_t row_bytes;  ///< of one moment
  Index rows;
  Index first_row = 0;

  /// The bytes of one moment's rows, as they are spaced in the ring buffer.
  std::size_t spacing() const { return round_up(static_cast<std::size_t>(rows) * row_bytes, memory_alignment); }
  std::size_t bytes() const { return moments * spacing(); }
};

/// Offloaded moments pass through a ring buffer on the device, those of a large weight in slices of its rows. This says
/// where in the ring each slice is staged, and how early it can be copied there.
struct OffloadPlan {
  struct Staging {
    MomentUse use;
    std::size_t offset;
    std::size_t departures;  ///< how many slices must have been copied out again before this memory is free
  };

  std::vector<Staging> stagings;  ///< in the order of the updates
  std::size_t ring_bytes = 0;
  std::size_t streamed_bytes = 0;

  /// Three times the largest slice, so that copy-in, update and copy-out overlap. A smaller ring leaves the host link
  /// idle, and a larger one takes memory in which more moments could have stayed on the device.
  std::size_t ring_limit = 0;

  OffloadPlan() = default;

  /// A weight's slices are nearly equal, and whole GEMM tiles. Each has at most about 3% of all moments, or 256 MiB.
  OffloadPlan(const std::vector<MomentUse>& updates, const Offloaded& offloaded) {
    std::size_t all = 0;
    for (const MomentUse& use : updates) all += use.bytes();
    const std::size_t slice_bytes = std::clamp(all / 32, std::size_t{64} << 10U, std::size_t{256} << 20U);
    for (const MomentUse& whole : updates) {
      if (!offloaded.contains(whole.slot) || whole.bytes() == 0) continue;
      const auto slices = static_cast<Index>(ceil_div(whole.bytes(), slice_bytes));
      const auto height = round_up<Index>(ceil_div(whole.rows, slices), 256);
      for (MomentUse use = whole; use.first_row < whole.rows; use.first_row += height) {
        use.rows = std::min(height, whole.rows - use.first_row);
        stagings.push_back({use, 0, 0});
        ring_limit = std::max(ring_limit, 3 * use.bytes());
      }
      streamed_bytes += whole.bytes();
    }
    std::size_t next = 0;
    std::size_t departures = 0;
    for (std::size_t i = 0; i < stagings.size(); ++i) {
      Staging& staging = stagings[i];
      staging.offset = next + staging.use.bytes() <= ring_limit ? next : 0;
      next = staging.offset + staging.use.bytes();
      for (std::size_t j = departures; j < i; ++j) {
        if (stagings[j].offset < next && staging.offset < stagings[j].offset + stagings[j].use.bytes())
          departures = j + 1;
      }
      staging.departures = departures;
      ring_bytes = std::max(ring_bytes, next);
    }
  }
};

/// Follows an OffloadPlan through one step. The first copies to the device overlap forward, and the rest backward.
template <Operations Ops, PrecisionPolicy P>
class MomentPager {
public:
  MomentPager(Ops& ops, const Moments<P>& moments, const OffloadPlan& plan)
      : ops_(ops), moments_(moments), stagings_(plan.stagings) {
    if (stagings_.empty()) return;
    ring_ = ops.allocate_bytes(plan.ring_bytes);
    prefetch();
  }

  /// Calls `update(rows, staged)` on each slice of the slot's offloaded moments, once it is in the ring buffer, and
  /// then queues its copy back to the host. If they are not offloaded, there is one call for all the shard's rows.
  void with_moments(int slot, FunctionRef<void(Index, StagedMoments)> update) {
    const auto is_next = [&] { return departed_ < stagings_.size() && stagings_[departed_].use.slot == slot; };
    if (!is_next()) return update(moments_.shard(slot).rows, {});
    while (is_next()) {
      const OffloadPlan::Staging& staging = stagings_[departed_];
      ops_.streams().wait(std::move(arrivals_[departed_++]));
      update(staging.use.rows, {ring_.get() + staging.offset, staging.use.spacing(), staging.use.first_row});
      const auto muting = ops_.mute(false);
      last_ = swap_pages(ops_, pages(staging), {});
      prefetch();
    }
  }

  /// Has the main stream wait for the last copy to the host.
  void finish() {
    require(departed_ == stagings_.size(), "the step and its dry run update the weights in different orders");
    ops_.streams().wait(std::move(last_));
  }

private:
  /// Starts every copy to the device whose place in the ring is free.
  void prefetch() {
    while (arrivals_.size() < stagings_.size() && stagings_[arrivals_.size()].departures <= departed_)
      last_ = arrivals_.emplace_back(swap_pages(ops_, {}, pages(stagings_[arrivals_.size()])));
  }

  std::vector<Page> pages(const OffloadPlan::Staging& staging) const {
    const MomentUse& use = staging.use;
    std::vector<Page> result;
    for (std::size_t k = 0; k < use.moments; ++k) {
      auto* host = ops_.dry_run() ? nullptr : &moments_[use.slot][k].view()(use.first_row, 0);
      result.push_back({ring_.get() + staging.offset + k * use.spacing(), reinterpret_cast<std::byte*>(host),
                        static_cast<std::size_t>(use.rows) * use.row_bytes});
    }
    return result;
  }

  Ops& ops_;
  const Moments<P>& moments_;
  const std::vector<OffloadPlan::Staging>& stagings_;
  Allocation ring_;
  std::vector<Fence> arrivals_;
  Fence last_;
  std::size_t departed_ = 0;
};

}  // namespace laminate::detail
