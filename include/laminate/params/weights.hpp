#pragma once

#include <algorithm>
#include <functional>
#include <laminate/params/handle.hpp>
#include <laminate/params/table.hpp>
#include <utility>
#include <vector>

namespace laminate::detail {

/// A model's parameters with their values. The net's own lie in one allocation, and each call of `add` makes another.
template <PrecisionPolicy P>
class Weights : public ParameterTable {
public:
  using Master = typename P::Master;
  using Compute = typename P::Compute;

  /// The slots that are `quantised` are held in NF4.
  template <Device D>
  Weights(D& device, const ParameterVisitor& declared, const std::vector<int>& quantised) {
    Layout layout;
    add(device, declared, layout, "the model", quantised);
  }

  /// Takes on the parameters that `declared` has beyond the present ones. They join `layout`, which is then allocated.
  template <Device D>
  void add(D& device, const ParameterVisitor& declared, Layout& layout, const std::string& what,
           const std::vector<int>& quantised = {}) {
    const auto added = std::span(declared.parameters()).subspan(handles_.size());
    std::vector<WeightHandle<P>> handles(added.size());
    std::vector<std::pair<std::size_t, std::size_t>> offsets(added.size());
    for (std::size_t i = 0; i < added.size(); ++i) {
      if (const Parameter& p = added[i]; std::binary_search(quantised.begin(), quantised.end(), p.slot())) {
        handles[i].nf4 = std::make_shared<Nf4Weight>(p, layout);
      } else {
        const std::size_t master = layout.add<Master>(p.rows(), p.cols());
        offsets[i] = {master, P::keeps_copy ? layout.add<Compute>(p.rows(), p.cols()) : master};
      }
    }
    layout.allocate(device.memory(), what);
    bytes_ += layout.bytes();
    declare(declared);
    for (std::size_t i = 0; i < added.size(); ++i) {
      if (const Parameter& p = added[i]; handles[i].nf4) {
        handles[i].nf4->attach(device, layout);
        (*this)[p.slot()].frozen = (*this)[p.slot()].in_base = true;
      } else {
        handles[i].dense = {layout.tensor<Master>(offsets[i].first, p.rows(), p.cols()),
                            layout.tensor<Compute>(offsets[i].second, p.rows(), p.cols())};
      }
      handles_.push_back(std::move(handles[i]));
    }
  }

  std::size_t bytes() const { return bytes_; }

  static std::size_t dense_bytes(const Parameter& p) {
    return tensor_bytes<Master>(p.rows(), p.cols()) + (P::keeps_copy ? tensor_bytes<Compute>(p.rows(), p.cols()) : 0);
  }

  WeightHandle<P>& handle(int slot) { return handles_[static_cast<std::size_t>(slot)]; }
  const WeightHandle<P>& handle(int slot) const { return handles_[static_cast<std::size_t>(slot)]; }

  /// Picks the weights that are in NF4 here, if there are any.
  std::optional<Nf4Weights> quantised() const {
    const auto is_nf4 = [this](const WeightInfo& weight) { return handle(weight.slot).nf4 != nullptr; };
    if (std::none_of(infos().begin(), infos().end(), is_nf4)) return std::nullopt;
    return Nf4Weights({"the weights in NF4", is_nf4});
  }

  bool all_dense() const { return adapters().empty() && !quantised(); }

  /// A dense slot's values, with every update applied.
  View<Master> master(int slot) const {
    settle();
    return handle(slot).dense.master.view();
  }

  View<Compute> compute(int slot) const {
    settle();
    return handle(slot).dense.compute.view();
  }

  /// The updates that a trainer's last step has left for its next.
  struct Lagging {
    const void* trainer = nullptr;
    std::function<void()> apply{};
  };

  Lagging& lagging() const { return lagging_; }

  /// Queues those updates now, if there are any.
  void settle() const {
    if (!lagging_.apply) return;
    lagging_.apply();
    lagging_ = {};
  }

  /// Draws the values of the slots from `first` on.
  template <Device D>
  void initialise(D& device, std::uint64_t seed, int first = 0) {
    if (device.plans_only()) return;
    auto ops = bare_operations(device);
    for (int slot = first; slot < size(); ++slot) {
      const Parameter& p = (*this)[slot].parameter;
      const auto& nf4 = handle(slot).nf4;
      const auto drawn = nf4 ? to_quantise(device, p.rows(), p.cols()) : handle(slot).dense.master;
      draw_values(ops, p.init(), RandomKey(seed).fork(slot), drawn.view());
      nf4 ? nf4->quantise(device, View<const Master>(drawn)) : refresh_copy(ops, slot);
    }
  }

  /// Device memory for values on their way to NF4.
  template <Device D>
  static Tensor<Master> to_quantise(D& device, Index rows, Index cols) {
    return {device.memory().allocate("quantising a weight", tensor_bytes<Master>(rows, cols)), rows, cols};
  }

  /// Call after writing to a slot's master values, or to `rows` of them from `first` on.
  template <Operations Ops>
  void refresh_copy(Ops& ops, int slot) {
    refresh_copy(ops, slot, 0, master(slot).rows);
  }

  template <Operations Ops>
  void refresh_copy([[maybe_unused]] Ops& ops, int slot, Index first, Index rows) {
    [[maybe_unused]] const auto values = master(slot).slice_rows(first, rows);
    if constexpr (P::keeps_copy)
      ops.map("copy weights", rows, values.cols, Read<Master>{values}, Store(compute(slot).slice_rows(first, rows)));
  }

private:
  mutable Lagging lagging_;
  std::size_t bytes_ = 0;
  std::vector<WeightHandle<P>> handles_;
};

}  // namespace laminate::detail
