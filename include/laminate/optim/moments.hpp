#pragma once

#include <cstring>
#include <laminate/ops/grouping.hpp>
#include <laminate/optim/rule.hpp>
#include <laminate/params/shard.hpp>
#include <laminate/params/table.hpp>
#include <laminate/runtime/device.hpp>
#include <set>
#include <vector>

namespace laminate::detail {

/// The slots whose moments live in pinned host memory.
using Offloaded = std::set<int>;

/// The device copies of offloaded moments, for a slice of a shard's rows.
struct StagedMoments {
  std::byte* data = nullptr;  ///< null if they are not offloaded
  std::size_t spacing = 0;    ///< the bytes from one moment to the next
  Index first_row = 0;
};

/// The optimizer's moments, for this rank's shard of each weight. Each lives on the device or on the host. A
/// moment is a tensor shaped like the shard. If it is `coded`, that tensor's rows only hold the bytes of a CodedView's.
template <PrecisionPolicy P>
class Moments {
public:
  using Moment = typename P::Moment;

  /// How many moments each slot should have. One that exists is never dropped.
  using Counts = std::vector<std::size_t>;

  Moments(const ParameterTable& weights, int rank, int ranks)
      : weights_(weights),
        rank_(rank),
        ranks_(ranks),
        coded_kinds_(static_cast<std::size_t>(weights.size())),
        tensors_(static_cast<std::size_t>(weights.size())) {}

  /// The kind of each of a slot's moments if they are in 8 bits, and otherwise empty. Those of a vector or a folded
  /// table never are.
  const std::vector<MomentKind>& coded_kinds(int slot) const { return coded_kinds_[static_cast<std::size_t>(slot)]; }
  bool coded(int slot) const { return !coded_kinds(slot).empty(); }

  /// Only for a slot that has no moments yet.
  void set_coded_kinds(int slot, const std::vector<MomentKind>& kinds) {
    const Parameter& parameter = weights_[slot].parameter;
    if (!parameter.is_vector() && parameter.fold() == 1) coded_kinds_[static_cast<std::size_t>(slot)] = kinds;
  }

  Shard shard(int slot) const { return {weights_[slot].parameter.rows(), rank_, ranks_}; }
  const std::vector<Tensor<Moment>>& operator[](int slot) const { return tensors_[static_cast<std::size_t>(slot)]; }
  const Offloaded& offloaded() const { return offloaded_; }

  /// The size of one moment tensor of this rank's shard.
  std::size_t bytes(int slot) const { return tensor_bytes<Moment>(shard(slot).rows, cols(slot)); }

  std::size_t row_bytes(int slot) const { return padded_stride<Moment>(cols(slot)) * sizeof(Moment); }

  /// The moments' device bytes now, and after `arrange`.
  std::size_t device_bytes() const { return device_bytes({}, offloaded_); }

  std::size_t device_bytes(const Counts& counts, const Offloaded& offloaded) const {
    std::size_t total = 0;
    for (int slot = 0; slot < weights_.size(); ++slot)
      total += offloaded.contains(slot) ? 0 : count(counts, slot) * bytes(slot);
    return total;
  }

  /// Makes room ahead of `arrange`, if that will move any moment to the host. Moments share their allocations, so only
  /// moving all of them frees device memory; `arrange` then brings back those that stay.
  template <Device D>
  void evacuate(D& device, const Offloaded& wanted) {
    const auto must_leave = [&](int slot) { return !offloaded_.contains(slot) && !(*this)[slot].empty(); };
    if (std::none_of(wanted.begin(), wanted.end(), must_leave)) return;
    for (int slot = 0; slot < weights_.size(); ++slot) {
      if (!must_leave(slot)) continue;
      std::vector<Tensor<Moment>> moved;
      for (const auto& moment : (*this)[slot]) copy(device, moment, moved.emplace_back(on_host(device, slot)));
      tensors(slot) = std::move(moved);
      offloaded_.insert(slot);
    }
  }

  /// Puts the moments of the `wanted` slots on the host and the others on the device. New ones start as zeros.
  template <Device D, Operations Ops>
  void arrange(D& device, Ops& ops, const Counts& counts, const Offloaded& wanted) {
    evacuate(device, wanted);
    Layout layout;
    std::vector<std::vector<std::size_t>> offsets(tensors_.size());
    for (int slot = 0; slot < weights_.size(); ++slot) {
      const std::size_t placed = offloaded_.contains(slot) ? 0 : (*this)[slot].size();
      for (std::size_t k = placed; k < count(counts, slot) && !wanted.contains(slot); ++k)
        offsets[static_cast<std::size_t>(slot)].push_back(layout.add<Moment>(shard(slot).rows, cols(slot)));
    }
    layout.allocate(device.memory(), "the optimizer's state");
    for (int slot = 0; slot < weights_.size(); ++slot) {
      auto& own = tensors(slot);
      if (wanted.contains(slot)) {
        offloaded_.insert(slot);
        while (own.size() < count(counts, slot)) own.push_back(on_host(device, slot));
        continue;
      }
      std::size_t k = offloaded_.erase(slot) > 0 ? 0 : own.size();
      for (const std::size_t offset : offsets[static_cast<std::size_t>(slot)]) {
        const auto fresh = layout.tensor<Moment>(offset, shard(slot).rows, cols(slot));
        if (k < own.size()) {
          copy(device, std::exchange(own[k++], fresh), fresh);
        } else {
          clear(ops, own.emplace_back(fresh));
          ++k;
        }
      }
    }
  }

  template <Device D, Operations Ops>
  void clear_all(const D& device, Ops& ops) {
    if (!offloaded_.empty()) device.synchronize();
    for (int slot = 0; slot < weights_.size(); ++slot) {
      for (const auto& moment : (*this)[slot]) {
        if (!offloaded_.contains(slot)) {
          clear(ops, moment);
        } else if (moment.rows() > 0) {
          std::fill_n(moment.view().data, moment.rows() * moment.view().stride, Moment{});
        }
      }
    }
  }

  /// Stores this rank's shard of a moment that is given for the whole parameter, in rows of `row_bytes`.
  template <Device D>
  void write(const D& device, int slot, std::size_t k, std::vector<Moment> whole) const {
    const View<Moment> own = (*this)[slot][k].view();
    copy_view(device, View<Moment>{whole.data() + shard(slot).first * own.stride, own.rows, own.cols, own.stride}, own);
  }

private:
  Index cols(int slot) const {
    const Index own = weights_[slot].parameter.cols();
    return coded(slot) ? CodedView::least_stride(own) / Index{sizeof(Moment)} : own;
  }

  std::vector<Tensor<Moment>>& tensors(int slot) { return tensors_[static_cast<std::size_t>(slot)]; }

  std::size_t count(const Counts& counts, int slot) const {
    return std::max(counts.empty() ? 0 : counts[static_cast<std::size_t>(slot)], (*this)[slot].size());
  }

  template <Device D>
  Tensor<Moment> on_host(const D& device, int slot) const {
    return {bytes(slot) > 0 ? device.host_visible(bytes(slot)) : Allocation{}, shard(slot).rows, cols(slot)};
  }

  template <Device D>
  static void copy_view(const D& device, View<Moment> from, View<Moment> to) {
    if (to) device.copy_bytes(to.data, from.data, static_cast<std::size_t>(to.rows * to.stride) * sizeof(Moment));
  }

  template <Device D>
  static void copy(const D& device, const Tensor<Moment>& from, const Tensor<Moment>& to) {
    copy_view(device, from.view(), to.view());
  }

  template <Operations Ops>
  static void clear(Ops& ops, const Tensor<Moment>& moment) {
    ops.map("clear moments", moment.rows(), moment.cols(), Constant<Moment>{0}, Store(moment.view()));
  }

  const ParameterTable& weights_;
  int rank_;
  int ranks_;
  std::vector<std::vector<MomentKind>> coded_kinds_;
  std::vector<std::vector<Tensor<Moment>>> tensors_;
  Offloaded offloaded_;
};

}  // namespace laminate::detail
