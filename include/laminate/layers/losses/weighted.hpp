#pragma once
/// Losses whose rows have weights. Such a loss is Σ weight × loss / Σ weight, over the whole batch.

#include <laminate/layers/basic/constants.hpp>
#include <laminate/layers/losses/cross_entropy.hpp>
#include <vector>

namespace laminate {

namespace detail {

/// Each row's weight: its sample's times its class's, or 0 if its label is ignored. Any of the three may be empty.
template <std::floating_point R>
struct RowWeights {
  View<const Token> labels;
  View<const R> of_classes;
  View<const R> of_samples;

  LAMINATE_HD R of_sample(Index row) const { return of_samples ? of_samples(row, 0) : 1; }

  /// A label that is out of range is reported when it is scored.
  LAMINATE_HD R operator()(Index row) const {
    const Token label = labels ? labels(row, 0) : 0;
    if (label == ignored_label) return 0;
    return of_sample(row) * (label >= 0 && label < of_classes.cols ? of_classes(0, label) : 1);
  }
};

/// Source: one row, with each row's weight, or if it `counts` with a 1 for each that has any.
template <std::floating_point R>
struct ListWeights {
  using Element = R;
  RowWeights<R> weights;
  Index rows;
  bool counts;
  RangeCheck check;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    return lanes<W>([&](int i) {
      const R weight = at.col + i < rows ? weights(at.col + i) : 0;
      if (weight < 0 || !math::is_finite(weight))
        check.fail(RangeCheck::Of::weight, static_cast<Token>(at.col + i), rows);
      return counts && weight != 0 ? R{1} : weight;
    });
  }
};

template <LayerContext C>
void count_weights(C& ctx, const RowWeights<typename C::Real>& weights, Index rows) {
  ctx.sum("count targets", 1, rows, ListWeights<typename C::Real>{weights, rows, true, ctx.range_check()},
          ctx.target_count());
  ctx.sum("sum weights", 1, rows, ListWeights<typename C::Real>{weights, rows, false, ctx.range_check()},
          ctx.target_weight());
}

/// Cross-entropy against t, which is `smoothing` spread over the classes and the rest on the label, each class's times
/// its weight. The loss is Σ t (log Σ exp logits − logit), and the gradient softmax × Σ t − t.
template <Floating T>
struct SoftCrossEntropyRows {
  using Element = T;
  using R = RealOf<T>;
  View<const T> logits;
  RowWeights<R> weights;
  R smoothing;
  View<R> losses;    ///< one row
  View<T> gradient;  ///< may be the logits, or empty
  const double* total_weight;
  RangeCheck in_range;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    constexpr int width = Group::width;
    using At = Cell<width>;
    const Token label = weights.labels(team.row(), 0);
    if (label == ignored_label || !in_range(RangeCheck::Of::label, label, logits.cols) ||
        weights.of_sample(team.row()) == 0) {
      if (team.leads()) losses(0, team.row()) = 0;
      if (gradient) team.each([&](At at) { store(gradient, at, Pack<R, width>{}); });
      return;
    }
    const auto wanted = [&](At at) {
      const auto own = lanes<width>(
          [&](int i) { return smoothing / static_cast<R>(logits.cols) + (at.col + i == label ? 1 - smoothing : 0); });
      return weights.of_classes ? times(own, load_vector(weights.of_classes, at)) : own;
    };
    const R log_sum = team.log_sum_exp(Read<T>{logits});
    const R mass = team.sum(wanted);
    const R loss = team.sum([&](At at) {
      const auto values = load(logits, at);
      const auto t = wanted(at);
      return lanes<width>([&](int i) { return t[i] == 0 ? 0 : t[i] * (log_sum - values[i]); });
    });
    const R share = share_of<R>(total_weight) * weights.of_sample(team.row());
    if (team.leads()) losses(0, team.row()) = share * loss;
    if (!gradient) return;
    team.each([&](At at) {
      const auto values = load(logits, at);
      const auto t = wanted(at);
      store(gradient, at, lanes<width>([&](int i) { return share * (mass * math::exp(values[i] - log_sum) - t[i]); }));
    });
  }
};

}  // namespace detail

/// CrossEntropy with label smoothing and a weight for each class, both as in PyTorch.
struct CrossEntropyWith {
  using Target = Token;

  double label_smoothing = 0;
  std::vector<double> class_weights{};  ///< by default, all 1

  /// The last arguments of these two are for SampleWeighted.
  template <LayerContext C>
  void count(C& ctx, const Tensor<Token>& labels, Index rows, const Tensor<typename C::Real>& weights = {}) const {
    require(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be from 0 to 1, but is ",
            label_smoothing);
    for (const double weight : class_weights) detail::require_non_negative("a class's weight", weight);
    const auto of_classes = detail::constant_row(ctx, class_weights);
    detail::count_weights(ctx, {labels, of_classes, weights}, rows);
  }

  template <LayerContext C>
  TensorOf<C> score(C& ctx, TensorOf<C> logits, const Tensor<Token>& labels,
                    const Tensor<typename C::Real>& weights = {}) const {
    using R = typename C::Real;
    require(class_weights.empty() || std::ssize(class_weights) == logits.cols(), "there are ", class_weights.size(),
            " class weights for ", logits.cols(), " classes");
    const auto of_classes = detail::constant_row(ctx, class_weights);
    const auto losses = ctx.template allocate<R>(1, logits.rows());
    auto gradient = ctx.wants_input_gradient() ? ctx.overwrite(logits) : TensorOf<C>{};
    ctx.rows("cross-entropy", logits.rows(), logits.cols(),
             detail::SoftCrossEntropyRows<typename C::Element>{logits,
                                                               {labels, of_classes, weights},
                                                               static_cast<R>(label_smoothing),
                                                               losses.view(),
                                                               gradient.view(),
                                                               ctx.target_weight(),
                                                               ctx.range_check()});
    ctx.add_loss(1, losses.cols(), Read<R>{losses});
    return gradient;
  }
};

/// Gives each row of a cross-entropy or a PointwiseLoss its own weight. The target is a tuple: the loss's own, and a
/// column of weights that are not negative. A row with a weight of 0 does not count.
template <Loss L>
class SampleWeighted {
  using Inner = std::conditional_t<std::same_as<L, CrossEntropy>, CrossEntropyWith, L>;

public:
  using Target = std::tuple<typename L::Target, float>;

  explicit SampleWeighted([[maybe_unused]] L loss = {}) {
    if constexpr (std::same_as<L, Inner>) loss_ = std::move(loss);
  }

  template <LayerContext C>
  void count(C& ctx, const TargetOf<C, Target>& target, Index rows) const {
    const auto& [own, weights] = target;
    require(weights.cols() == 1 && (!own || own.rows() == rows), "the samples' weights are [", weights.rows(), ", ",
            weights.cols(), "], but must be one column, with a row for each target");
    if constexpr (std::same_as<Inner, CrossEntropyWith>) {
      loss_.count(ctx, own, rows, weights);
    } else {
      detail::count_weights(ctx, {{}, {}, weights}, rows);
    }
  }

  template <LayerContext C>
  TensorOf<C> score(C& ctx, TensorOf<C> prediction, const TargetOf<C, Target>& target) const {
    return loss_.score(ctx, std::move(prediction), std::get<0>(target), std::get<1>(target));
  }

private:
  Inner loss_;
};

}  // namespace laminate
