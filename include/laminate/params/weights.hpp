#pragma once

#include <functional>
#include <laminate/params/handle.hpp>
#include <laminate/params/table.hpp>
#include <utility>
#include <vector>

namespace laminate::detail {

/// A model's parameters with their values, which lie in one allocation.
template <PrecisionPolicy P>
class Weights : public ParameterTable {
public:
  using Master = typename P::Master;
  using Compute = typename P::Compute;

  Weights(const ParameterVisitor& declared, Ledger& ledger) : ParameterTable(declared) {
    std::vector<std::pair<std::size_t, std::size_t>> offsets;
    for (const Parameter& p : declared.parameters()) {
      const std::size_t master = layout_.add<Master>(p.rows(), p.cols());
      offsets.emplace_back(master, P::keeps_copy ? layout_.add<Compute>(p.rows(), p.cols()) : master);
    }
    layout_.allocate(ledger, "the model");
    for (const Parameter& p : declared.parameters()) {
      const auto [master, compute] = offsets[handles_.size()];
      handles_.push_back(
          {{layout_.tensor<Master>(master, p.rows(), p.cols()), layout_.tensor<Compute>(compute, p.rows(), p.cols())}});
    }
  }

  std::size_t bytes() const { return layout_.bytes(); }
  WeightHandle<P>& handle(int slot) { return handles_[static_cast<std::size_t>(slot)]; }
  const WeightHandle<P>& handle(int slot) const { return handles_[static_cast<std::size_t>(slot)]; }

  /// A slot's values, with every update applied.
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

  template <Operations Ops>
  void initialise(Ops& ops, std::uint64_t seed) {
    for (int slot = 0; slot < size(); ++slot) {
      draw_values(ops, (*this)[slot].parameter.init(), RandomKey(seed).fork(slot), master(slot));
      refresh_copy(ops, slot);
    }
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
  Layout layout_;
  std::vector<WeightHandle<P>> handles_;
};

}  // namespace laminate::detail
