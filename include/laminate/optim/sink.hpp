#pragma once

#include <functional>
#include <laminate/optim/gradient.hpp>
#include <laminate/optim/routes.hpp>
#include <laminate/optim/weights.hpp>
#include <optional>
#include <vector>

namespace laminate {

/// Where layers hand their weights' gradients. A weight may be updated as soon as its last contribution
/// arrives, so a layer must read it for the last time, in computing dx, before it calls the sink.
/// Contributions to frozen weights are dropped.
template <Operations Ops, PrecisionPolicy P>
class GradientSink {
public:
  using T = typename P::Compute;
  using R = typename P::Real;
  using Gradient = detail::Gradient<T>;
  using Consumer = std::function<void(int slot, const Gradient&)>;

  GradientSink(Ops& ops, const detail::Weights<P>& weights) : ops_(ops), weights_(weights) {}

  /// dW += dyᵀ x. The sink may keep both tensors until backward ends: do not write to them again.
  void add_product(const Parameter& weight, Tensor<T> dy, Tensor<T> x) {
    if (frozen(weight)) return;
    check_shape(weight, dy.cols(), x.cols());
    Gradient gradient{weight.rows(), weight.cols()};
    gradient.pairs.push_back({std::move(dy), std::move(x)});
    receive(weight.slot(), std::move(gradient));
  }

  /// dW += values.
  void add_dense(const Parameter& weight, Tensor<R> values) {
    if (frozen(weight)) return;
    check_shape(weight, values.rows(), values.cols());
    receive(weight.slot(), Gradient{.rows = weight.rows(), .cols = weight.cols(), .dense = std::move(values)});
  }

  /// dW[ids[i]] += dy[i], for each row i whose id is not `except`.
  void add_rows(const Parameter& weight, const Tensor<Token>& ids, const Tensor<T>& dy,
                std::optional<Token> except = {}) {
    if (frozen(weight)) return;
    check_shape(weight, weight.rows(), dy.cols());
    Gradient gradient{.rows = weight.rows(),
                      .cols = weight.cols(),
                      .first = ops_.template allocate<Token>(weight.rows(), 1),
                      .sums = ops_.template allocate<R>(dy.rows(), dy.cols())};
    ops_.template sum_by_id<T>(ids, dy, gradient.first.view(), gradient.sums.view());
    if (except) ops_.each("drop padding", 1, 1, detail::Assign<Token>{&gradient.first.view()(*except, 0), -1});
    receive(weight.slot(), std::move(gradient));
  }

  /// Starts a backward pass. Without routes, `consumer` gets each contribution as it comes. With them it gets
  /// each weight's whole gradient: at once, or if `hold` from `release`.
  void open(Consumer consumer, std::vector<detail::Route> routes = {}, bool hold = false) {
    consumer_ = std::move(consumer);
    routes_ = std::move(routes);
    hold_ = hold;
    pending_.assign(routes_.size(), {});
  }

  /// Shows `visit` each gradient that is being held.
  void inspect(const Consumer& visit) const {
    for (std::size_t slot = 0; slot < pending_.size(); ++slot) {
      const auto muting = ops_.mute(!pending_[slot].live);
      if (pending_[slot].gradient) visit(static_cast<int>(slot), pending_[slot].gradient);
    }
  }

  /// Ends the backward pass, passing on what was held.
  void release() {
    for (std::size_t slot = 0; slot < pending_.size(); ++slot) {
      require(pending_[slot].uses == routes_[slot].uses, unlike_rehearsal, weights_[static_cast<int>(slot)].name);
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
  static constexpr const char* unlike_rehearsal = "the step and its rehearsal differ in how often they use ";

  struct Pending {
    Gradient gradient;
    int uses = 0;
    bool live = false;  ///< some use was not on a side of a branch that the host left out
  };

  bool frozen(const Parameter& weight) const { return weights_[weight.slot()].frozen; }

  void check_shape(const Parameter& weight, Index rows, Index cols) const {
    require(rows == weight.rows() && cols == weight.cols(), weights_[weight.slot()].name, " is [", weight.rows(), ", ",
            weight.cols(), "], but was given a gradient of [", rows, ", ", cols, "]");
  }

  void receive(int slot, Gradient gradient) {
    if (routes_.empty()) return consumer_(slot, gradient);
    const detail::Route route = routes_[static_cast<std::size_t>(slot)];
    auto& [held, uses, live] = pending_[static_cast<std::size_t>(slot)];
    require(++uses <= route.uses, unlike_rehearsal, weights_[slot].name);
    const bool usable_as_sum = gradient.dense && (route.uses == 1 || gradient.dense.unique());
    if (uses == 1 && (route.mode != SinkMode::materialise || usable_as_sum)) {
      held = std::move(gradient);
    } else if (route.mode == SinkMode::materialise) {
      if (uses == 1)
        held = Gradient{.rows = gradient.rows,
                        .cols = gradient.cols,
                        .dense = ops_.template allocate<R>(gradient.rows, gradient.cols)};
      gradient.add_to(ops_, held.dense.view(), !live);
    } else {
      held.pairs.push_back(std::move(gradient.pairs.front()));
    }
    gradient = {};
    live = live || !ops_.muted();
    if (uses == route.uses && !hold_) consume(slot);
  }

  void consume(int slot) {
    Pending& own = pending_[static_cast<std::size_t>(slot)];
    const auto muting = ops_.mute(!own.live);
    consumer_(slot, std::exchange(own.gradient, {}));
  }

  Ops& ops_;
  const detail::Weights<P>& weights_;
  Consumer consumer_;
  std::vector<detail::Route> routes_;
  std::vector<Pending> pending_;
  bool hold_ = false;
};

}  // namespace laminate
