#pragma once

#include <laminate/layers/image/channel_norm.hpp>

namespace laminate {

namespace detail {

/// For `each` over channels: moves the running statistics towards a batch's, unless those are not finite.
template <Floating Master>
struct TrackStatistics {
  using R = RealOf<Master>;
  View<const R> mean;
  View<const R> variance;
  View<Master> running_mean;
  View<Master> running_var;
  R momentum;
  R unbias;

  LAMINATE_HD void operator()(Index /*row*/, Index channel) const {
    if (!math::is_finite(variance(0, channel))) return;
    const auto move = [&](Master& running, R towards) {
      running = convert<Master>(convert<R>(running) + momentum * (towards - convert<R>(running)));
    };
    move(running_mean(0, channel), mean(0, channel));
    move(running_var(0, channel), unbias * variance(0, channel));
  }
};

}  // namespace detail

/// Normalises each column over all rows of the micro-batch, and so over an image's pixels too. Outside training, or
/// while they are frozen, it uses the running statistics instead. Saves x.
template <Index Width = dynamic>
class BatchNorm : public detail::ChannelNorm<Width, false> {
  using Base = detail::ChannelNorm<Width, false>;

public:
  struct Options {
    Index width = Width;
    double eps = 1e-5;
    double momentum = 0.1;  ///< each micro-batch's share of the running statistics
    bool affine = true;     ///< whether it has a weight and a bias
  };

  Parameter running_mean;
  Parameter running_var;

  BatchNorm() : BatchNorm(Options{}) {}

  explicit BatchNorm(const Options& options)
      : Base(options.width, options.eps, options.affine),
        running_mean(Parameter::statistic(options.width, Init::constant(0))),
        running_var(Parameter::statistic(options.width, Init::constant(1))),
        momentum_(options.momentum) {
    require(momentum_ >= 0 && momentum_ <= 1, "a BatchNorm's momentum must be from 0 to 1, but is ", momentum_);
  }

  void parameters(ParameterVisitor& visitor) {
    Base::parameters(visitor);
    visitor.add("running_mean", running_mean);
    visitor.add("running_var", running_var);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return this->normalise(ctx, statistics(ctx, std::move(x)));
  }

  template <LayerContext C>
  auto statistics(C& ctx, TensorOf<C> x) const {
    require(ctx.frozen(running_mean) == ctx.frozen(running_var), "freeze both of a BatchNorm's statistics, or neither");
    const bool measures = ctx.training() && !ctx.frozen(running_mean);
    return measures ? measure_and_track(ctx, std::move(x)) : recall(ctx, std::move(x));
  }

private:
  template <LayerContext C>
  auto measure_and_track(C& ctx, TensorOf<C> x) const {
    using R = typename C::Real;
    const Index rows = x.rows();
    require(rows > 1, "a BatchNorm cannot train on a micro-batch of one row");
    auto saved = Base::measure(ctx, {rows, 1}, std::move(x));
    if (ctx.statistic(running_mean)) {
      ctx.each("running statistics", 1, this->in(),
               detail::TrackStatistics<typename C::Master>{saved.mean, saved.scale, ctx.statistic(running_mean),
                                                           ctx.statistic(running_var), static_cast<R>(momentum_),
                                                           static_cast<R>(rows) / static_cast<R>(rows - 1)});
    }
    return saved;
  }

  template <LayerContext C>
  auto recall(C& ctx, TensorOf<C> x) const {
    const auto copy = [&](const Parameter& statistic) {
      auto values = ctx.template allocate<typename C::Real>(1, this->in());
      ctx.map("running statistics", 1, values.cols(), Read<typename C::Master>{ctx.master(statistic)},
              Store(values.view()));
      return values;
    };
    const detail::NormBlocks<false> blocks{x.rows(), 1};
    return typename Base::template Saved<typename C::Element>{blocks, std::move(x), copy(running_mean),
                                                              copy(running_var), false};
  }

  double momentum_;
};

/// Normalises each group of channels over one image or sequence, or if the batch has neither over one row. Saves x.
template <Index Width = dynamic, Index Groups = dynamic>
class GroupNorm : public detail::ChannelNorm<Width, true> {
public:
  struct Options {
    Index width = Width;
    Index groups = Groups;
    double eps = 1e-5;
    bool affine = true;
  };

  GroupNorm() : GroupNorm(Options{}) {}

  explicit GroupNorm(const Options& options)
      : detail::ChannelNorm<Width, true>(options.width, options.eps, options.affine),
        groups_(checked_extent("the number of groups", Groups, options.groups)) {
    require(options.width % groups_ == 0, groups_, " groups do not divide ", options.width, " channels");
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return this->normalise(ctx, statistics(ctx, std::move(x)));
  }

  template <LayerContext C>
  auto statistics(C& ctx, TensorOf<C> x) const {
    const Sequences& sequences = ctx.sequences();
    if (sequences.length > 0) detail::require_sequences(sequences, x.rows(), "GroupNorm");
    require(!sequences.positions && !sequences.lengths, "GroupNorm takes neither packed documents nor padding");
    const detail::NormBlocks<true> blocks{std::max<Index>(sequences.length, 1), x.cols() / groups_};
    return this->measure(ctx, blocks, std::move(x));
  }

private:
  Index groups_;
};

template <Index Width, PointwiseFunction F>
struct Fusion<BatchNorm<Width>, Pointwise<F>> : detail::ActivatedNorm<BatchNorm<Width>, F> {
  using detail::ActivatedNorm<BatchNorm<Width>, F>::ActivatedNorm;
};

template <Index Width, Index Groups, PointwiseFunction F>
struct Fusion<GroupNorm<Width, Groups>, Pointwise<F>> : detail::ActivatedNorm<GroupNorm<Width, Groups>, F> {
  using detail::ActivatedNorm<GroupNorm<Width, Groups>, F>::ActivatedNorm;
};

}  // namespace laminate
