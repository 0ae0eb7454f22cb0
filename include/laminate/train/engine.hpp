#pragma once

#include <laminate/layers/context.hpp>
#include <memory>
#include <vector>

namespace laminate::detail {

/// The part of a model that does not depend on its layers: weights, an arena, and the habit of rehearsing
/// work before running it.
template <Device D, PrecisionPolicy P>
class Engine {
public:
  using Ctx = Context<D, P>;

  Engine(D& device, const ParameterVisitor& declared)
      : device_(device), weights_(declared, device.memory()), note_(device.host_visible(sizeof(FaultNote))) {}

  D& device() const { return device_; }
  Weights<P>& weights() { return weights_; }
  const Weights<P>& weights() const { return weights_; }

  typename D::Operations operations() const { return bare_operations(device_); }

  /// Rehearses `body`, and returns a plan with its launches and its working set.
  template <std::invocable<Ctx&> Body>
  Plan rehearse(const Body& body) const {
    Ctx ctx(device_, std::make_shared<Arena>(), weights_, note());
    body(ctx);
    return {.parameter_bytes = weights_.bytes(),
            .working_bytes = ctx.arena().high_water(),
            .weights = {},
            .launches = ctx.launches(),
            .host_scalars = ctx.seen_scalars(),
            .recomputable = ctx.recomputable(),
            .flops = ctx.flops()};
  }

  /// The least that the device can hold with an arena of this size.
  std::size_t held_with(std::size_t working_bytes) const {
    const std::size_t held = device_.memory().held_bytes();
    if (arena_.use_count() == 1) return held - arena_->capacity() + working_bytes;
    return has_room(working_bytes) ? held : held + working_bytes;
  }

  /// Lets go of an idle arena that would be in the way of `bytes` more.
  void make_room(std::size_t bytes) {
    const Ledger& memory = device_.memory();
    if (bytes > 0 && arena_.use_count() == 1 && memory.held_bytes() + bytes + device_.headroom() > memory.capacity())
      arena_.reset();
  }

  bool has_room(std::size_t working_bytes) const {
    return arena_ && arena_->live_bytes() == 0 && arena_->capacity() >= working_bytes;
  }

  /// An empty arena of at least this size. It stays the same one until a run needs more, or `make_room` less.
  std::shared_ptr<Arena> reserve(std::size_t working_bytes) {
    require(!device_.plans_only(), "this device only plans, so nothing can run on it");
    if (has_room(working_bytes)) return arena_;
    require(!device_.capturing(), "memory cannot be allocated inside a graph capture: run or prepare this shape first");
    device_.memory().require_room("the model and its working set", held_with(working_bytes));
    arena_.reset();
    arena_ = std::make_shared<Arena>(device_.memory().allocate("the working set", working_bytes), working_bytes);
    return arena_;
  }

  std::unique_ptr<Ctx> context(std::size_t working_bytes) {
    auto arena = reserve(working_bytes);
    // The application's graph will use this memory for as long as it likes.
    if (device_.capturing() && (captured_.empty() || captured_.back() != arena)) captured_.push_back(arena);
    return std::make_unique<Ctx>(device_, std::move(arena), weights_, note());
  }

  /// If the application is capturing a graph, throws unless that could hold the plan's work.
  void check_capture(const Plan& plan) const {
    const auto host = std::ranges::find(plan.launches, Path::host, &Launch::path);
    if ((plan.host_scalars.empty() && host == plan.launches.end()) || !device_.capturing()) return;
    require(plan.host_scalars.empty(),
            "the application's graph would keep a HostScalar's value for ever: use a DeviceScalar");
    throw Error(reason_for(*host) + ", so it cannot run inside a graph capture");
  }

  /// Rehearses `body`, then runs it.
  template <std::invocable<Ctx&> Body>
  void run(const Body& body) {
    const Plan plan = rehearse(body);
    check_capture(plan);
    body(*context(plan.working_bytes));
    raise_fault();
  }

  /// What is queued from now on finds a pool's copies done.
  void await_paging() const {
    for (int slot = 0; slot < weights_.size(); ++slot) {
      if (const auto& residency = weights_[slot].residency) operations().await(residency->settled);
    }
  }

  /// Throws if the device has met a bad token so far. It does not wait for the device.
  void raise_fault() const { note()->raise(); }

  /// Changes whenever earlier plans no longer hold.
  int revision() const { return revision_; }
  void revise() { ++revision_; }

  /// Changes with that, and whenever the library changes a weight.
  std::int64_t edition() const { return revision_ + writes_; }
  void note_write() { ++writes_; }

private:
  FaultNote* note() const { return reinterpret_cast<FaultNote*>(note_.get()); }

  D& device_;
  Weights<P> weights_;
  Allocation note_;
  std::shared_ptr<Arena> arena_;
  std::vector<std::shared_ptr<Arena>> captured_;
  int revision_ = 0;
  std::int64_t writes_ = 0;
};

}  // namespace laminate::detail
