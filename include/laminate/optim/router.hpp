#pragma once

#include <deque>
#include <functional>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/routes.hpp>
#include <laminate/params/table.hpp>
#include <optional>
#include <vector>

namespace laminate::detail {

/// How far the sink's work may run behind backward, on the side stream. It pins its memory until backward has waited.
enum class Aside : std::uint8_t {
  no,
  near,  ///< four GEMMs: enough for each GEMM's last wave to be filled by another's first
  far,   ///< ten contributions, for a net whose kernels are too small to fill the card
};

/// Takes each contribution to a gradient from the sink, follows the route that the plan gave its weight, and passes
/// whole gradients on to a consumer.
template <Operations Ops, Floating T>
class GradientRouter {
public:
  using R = RealOf<T>;
  using Gradient = detail::Gradient<T>;
  using Consumer = std::function<void(int slot, const Gradient&)>;

  GradientRouter(Ops& ops, const ParameterTable& weights) : ops_(ops), weights_(weights) {}

  /// Starts a backward pass. Without routes, `consumer` gets each contribution as it comes. With routes it gets each
  /// weight's whole gradient as soon as that is complete, or with `hold` not until `release`. `aside` applies to
  /// gradient accumulation and the consumer's work.
  void open(Consumer consumer, std::vector<Route> routes = {}, bool hold = false, Aside aside = Aside::no) {
    consumer_ = std::move(consumer);
    routes_ = std::move(routes);
    hold_ = hold;
    aside_ = aside;
    pending_.assign(routes_.size(), {});
  }

  /// Prepares for routes with narrow sums. Unless `squared_norm` is null, the GEMM that finishes such a
  /// sum adds its squares there. `place` gives the memory for a slot's sum, or nothing if that is to come from the
  /// arena.
  void sum_narrowly(SumNoise noise, double* squared_norm, std::function<Tensor<T>(int slot)> place) {
    place_ = std::move(place);
    noise_ = noise;
    squared_norm_ = squared_norm;
  }

  /// In a dry run: has each contribution from now on count as `times` uses of its weight.
  void repeat(Index times) { repeats_ = static_cast<int>(times); }
  int repeats() const { return repeats_; }

  /// Runs `work` on the sink's stream: the side stream if opened with `aside`, and otherwise the current one.
  void on_own_stream(FunctionRef<void()> work, bool is_gemm = false);

  /// Has the current stream wait for the sink's, which frees the memory that it was still reading.
  void catch_up() {
    while (!behind_.empty()) wait_for_oldest();
  }

  void receive(int slot, Gradient gradient);

  /// Ends the backward pass, passing on what was held.
  void release() {
    catch_up();
    for (std::size_t slot = 0; slot < pending_.size(); ++slot) {
      require(pending_[slot].uses == routes_[slot].uses, unlike_dry_run, weights_[static_cast<int>(slot)].name);
      if (pending_[slot].gradient) consume(static_cast<int>(slot));
    }
    open({});
  }

  /// Whether the weight's gradient is complete, so that its values may already have changed.
  bool finished_with(const Parameter& weight) const {
    const auto slot = static_cast<std::size_t>(weight.slot());
    return slot < pending_.size() && pending_[slot].uses > 0 && pending_[slot].uses == routes_[slot].uses;
  }

private:
  static constexpr const char* unlike_dry_run = "the step and its dry run differ in how often they use ";

  struct Behind {
    Fence fence;
    bool is_gemm;
  };

  struct Pending {
    Gradient gradient;
    int uses = 0;
    bool live = false;   ///< some use has really run, and was not muted by a host's branch
    Gradient waiting{};  ///< grouped GEMMs that are not yet part of `gradient`
  };

  void wait_for_oldest() {
    ops_.streams().wait(std::move(behind_.front().fence));
    behind_.pop_front();
  }

  void follow_route(int slot, Gradient gradient) {
    const Route route = routes_[static_cast<std::size_t>(slot)];
    Pending& own = pending_[static_cast<std::size_t>(slot)];
    own.uses += repeats_;
    require(own.uses <= route.uses, unlike_dry_run, weights_[slot].name);
    const bool usable_as_sum = gradient.dense && (route.uses == 1 || gradient.dense.unique());
    if (own.uses == 1 && (route.mode != SinkMode::materialise || usable_as_sum)) {
      own.gradient = std::move(gradient);
      own.live = !ops_.muted();
    } else if (route.narrow) {
      add_to_narrow_sum(slot, gradient, own.uses == route.uses);
    } else if (route.mode == SinkMode::materialise) {
      materialise(own, std::move(gradient), own.uses == route.uses);
    } else {
      require(gradient.fp8 == own.gradient.fp8, unlike_dry_run, weights_[slot].name, " in FP8");
      own.gradient.pairs.push_back(std::move(gradient.pairs.front()));
    }
    gradient = {};
    if (own.uses == route.uses && !hold_) consume(slot);
  }

  /// A grouped GEMM has a small K, so most of its time would go into reading and writing the dense sum. A few of them
  /// therefore wait, and are added in one launch.
  void materialise(Pending& own, Gradient gradient, bool last) {
    const bool waits = !gradient.grouped.empty() && !ops_.conditional();
    if (waits && own.waiting) {
      own.waiting.grouped.push_back(std::move(gradient.grouped.front()));
    } else if (waits) {
      own.waiting = std::move(gradient);
    } else {
      add_to_sum(own, gradient);
    }
    if (own.waiting && (last || own.waiting.grouped.size() == most_grouped_terms)) {
      const auto muting = ops_.mute(false);
      add_to_sum(own, std::exchange(own.waiting, {}));
    }
  }

  void add_to_sum(Pending& own, const Gradient& gradient) {
    if (!own.gradient) {
      own.gradient = Gradient{.rows = gradient.rows,
                              .cols = gradient.cols,
                              .dense = ops_.template allocate<R>(gradient.rows, gradient.cols)};
    }
    gradient.pin(ops_.streams());
    gradient.add_to(ops_, own.gradient.dense.view(), !own.live);
    own.live = own.live || !ops_.muted();
  }

  void add_to_narrow_sum([[maybe_unused]] int slot, [[maybe_unused]] const Gradient& gradient,
                         [[maybe_unused]] bool last) {
    if constexpr (ElementTraits<T>::is_narrow) {
      Pending& own = pending_[static_cast<std::size_t>(slot)];
      if (!own.gradient) {
        own.gradient = Gradient{.rows = gradient.rows, .cols = gradient.cols, .narrow = place_(slot)};
        if (!own.gradient) own.gradient.narrow = ops_.template allocate<T>(gradient.rows, gradient.cols);
      }
      own.gradient.normed = last && squared_norm_ != nullptr && !gradient.pairs.empty() && !ops_.conditional();
      const SumNoise noise{noise_.key.fork(slot).fork(own.uses), noise_.steps};
      gradient.pin(ops_.streams());
      gradient.add_to(ops_, NarrowSum<R>{gradient.cols, own.gradient.narrow.view(), own.live, noise},
                      own.gradient.normed ? squared_norm_ : nullptr);
      own.live = own.live || !ops_.muted();
    }
  }

  void consume(int slot) {
    Pending& own = pending_[static_cast<std::size_t>(slot)];
    const auto muting = ops_.mute(!own.live);
    own.gradient.pin(ops_.streams());
    consumer_(slot, std::exchange(own.gradient, {}));
  }

  Ops& ops_;
  const ParameterTable& weights_;
  Consumer consumer_;
  std::vector<Route> routes_;
  std::vector<Pending> pending_;
  std::deque<Behind> behind_;
  std::function<Tensor<T>(int slot)> place_;
  SumNoise noise_;
  double* squared_norm_ = nullptr;
  int repeats_ = 1;
  bool hold_ = false;
  Aside aside_ = Aside::no;
};

template <Operations Ops, Floating T>
void GradientRouter<Ops, T>::on_own_stream(FunctionRef<void()> work, bool is_gemm) {
  if (aside_ == Aside::no) return work();
  const Index most_gemms = aside_ == Aside::near ? 4 : INT64_MAX;
  const Override inside(aside_, Aside::no);
  behind_.push_back({ops_.streams().fork(Stream::side, work), is_gemm});
  const auto multiplies = [](const Behind& work) { return work.is_gemm; };
  while (behind_.size() > 10 || std::count_if(behind_.begin(), behind_.end(), multiplies) > most_gemms)
    wait_for_oldest();
}

template <Operations Ops, Floating T>
void GradientRouter<Ops, T>::receive(int slot, Gradient gradient) {
  if (routes_.empty()) return consumer_(slot, gradient);
  on_own_stream([&] { follow_route(slot, std::move(gradient)); }, !gradient.pairs.empty());
}

}  // namespace laminate::detail
