#pragma once

#include <laminate/distributed/shards.hpp>
#include <laminate/optim/norm.hpp>
#include <laminate/optim/offload.hpp>
#include <laminate/optim/optimizer.hpp>
#include <laminate/train/engine.hpp>
#include <laminate/train/trainer_options.hpp>

namespace laminate::detail {

/// What a dry run shows of a step's updates.
struct UpdateOrder {
  std::vector<MomentUse> moments;
  double flops_before = 0;  ///< of the GEMMs ahead of the first update
  double flops_beside = 0;  ///< of those beside the last step's lagged updates
};

/// Takes one step's finished gradients from the router to the weights: it sums them over the ranks, adds them to the
/// norm when clipping, and updates from them, with any offloaded moments brought in.
template <Device D, PrecisionPolicy P>
class Updater {
public:
  using Gradient = detail::Gradient<typename P::Compute>;

  /// What a backward pass computes: the gradient norm, the update, or both. With `both`, the gradients are kept until
  /// the norm is known.
  enum class Aim : std::uint8_t { norm, update, both };

  /// `begin` runs once the loss and the norm are known, before the first update. See Optimizer::begin.
  Updater(StepEngine<D, P>& engine, Driver<D, P>& run, const Optimizer<D, P>& optimizer, const OffloadPlan& offload,
          const LagPlan& lag, const TrainerOptions& options, std::function<void()> begin)
      : ops_(run.ops()),
        totals_(run.totals()),
        optimizer_(optimizer),
        pager_(ops_, optimizer.moments(), offload),
        lag_(lag),
        begin_(std::move(begin)) {
    if (options.ranks == nullptr) return;
    shards_ = std::make_unique<Shards<D, P>>(engine.device(), ops_, engine.weights(), *options.ranks, options.exchange,
                                             [this](int slot, const Gradient& shard) { use(slot, shard); });
    shards_->sum_targets(totals_);
  }
  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  /// Starts a round of backward, and returns the router's consumer for it. A pass is one round, unless ranks sum their
  /// shards over one for each micro-batch.
  std::function<void(int, const Gradient&)> begin_round(Aim aim, bool first, bool last) {
    aim_ = aim;
    if (shards_) shards_->begin_round(first, last);
    return [this](int slot, const Gradient& gradient) {
      shards_ ? shards_->scatter(slot, gradient) : use(slot, gradient);
    };
  }

  void end_round() {
    if (shards_) shards_->end_round();
  }

  /// Ends a backward pass, and applies the gradients that were kept for clipping. With `aside`, small weights are
  /// updated on the side stream, and so out of order.
  void end_pass(bool aside) {
    if (aim_ == Aim::norm) return;
    begin();
    const auto update_kept = [&](bool small) {
      for (Kept& kept : kept_) {
        if (small != (aside && kept.gradient.rows * kept.gradient.cols < small_weight)) continue;
        const auto muting = ops_.mute(kept.muted);
        kept.gradient.pin(ops_.streams());
        update(kept.slot, kept.gradient);
        kept.gradient = {.rows = kept.gradient.rows, .cols = kept.gradient.cols};
      }
    };
    Fence small = aside ? ops_.streams().fork(Stream::side, [&] { update_kept(true); }) : Fence{};
    update_kept(false);
    ops_.streams().wait(std::move(small));
    if (shards_) shards_->finish_gathers();
    pager_.finish();
  }

  UpdateOrder order() const { return order_; }

private:
  static constexpr Index small_weight = Index{1} << 20;

  struct Kept {
    int slot;
    Gradient gradient;
    bool muted;
  };

  void use(int slot, const Gradient& gradient) {
    if (aim_ != Aim::norm)
      order_.moments.push_back(
          {slot, optimizer_.moments_needed(slot), optimizer_.moments().row_bytes(slot), gradient.rows});
    if (aim_ == Aim::update) return update(slot, gradient);
    if (gradient.rows > 0) add_squared_norm(ops_, gradient, &totals_->squared_norm);
    if (aim_ == Aim::both) kept_.push_back({slot, gradient, ops_.muted()});
  }

  /// Runs ahead of the first update. No gradient is complete before the last micro-batch has been scored, so the loss
  /// is complete by then.
  void begin() {
    if (!begin_) return;
    order_.flops_before = ops_.log().flops();
    if (shards_) shards_->sum_loss_and_norm(totals_);
    std::exchange(begin_, nullptr)();
  }

  void update(int slot, const Gradient& gradient) {
    begin();
    if (gradient.rows > 0 && !lag_.has(slot)) {
      pager_.with_moments(slot, [&](Index rows, StagedMoments staged) {
        optimizer_.update(ops_, slot, gradient.slice_rows(staged.first_row, rows), staged);
      });
    }
    if (shards_) shards_->gather(slot);
  }

  typename D::Operations& ops_;
  Totals* totals_;
  const Optimizer<D, P>& optimizer_;
  MomentPager<typename D::Operations, P> pager_;
  const LagPlan& lag_;
  std::function<void()> begin_;
  std::unique_ptr<Shards<D, P>> shards_;
  Aim aim_ = Aim::update;
  std::vector<Kept> kept_;
  UpdateOrder order_;
};

}  // namespace laminate::detail
