#pragma once

#include <functional>
#include <laminate/layers/losses/loss.hpp>

namespace laminate {

/// The loss of one prediction against one target, and its derivative by the prediction.
template <class F>
concept ErrorFunction = Functor<F> && requires(const F function, float x) {
  { function(x, x) } -> std::convertible_to<float>;
  { function.derivative(x, x) } -> std::convertible_to<float>;
};

namespace detail {

/// Source: each element's share of the loss, or with Derivative of its gradient.
template <ErrorFunction F, Floating T, bool Derivative>
struct ElementErrors {
  using Element = T;
  using R = RealOf<T>;
  F function;
  View<const T> prediction;
  View<const R> target;  ///< if empty, zeros
  const double* targets;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const auto y = load(prediction, at);
    const auto t = target ? load(target, at) : Pack<R, W>{};
    const R share = share_of<R>(targets) / static_cast<R>(prediction.cols);
    return lanes<W>([&](int i) {
      return share * static_cast<R>(Derivative ? function.derivative(y[i], t[i]) : function(y[i], t[i]));
    });
  }
};

struct SquaredError {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R y, R target) const {
    return (y - target) * (y - target);
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R y, R target) const {
    return 2 * (y - target);
  }
};

/// The library's own functions overload this, to refuse settings that make no sense.
template <ErrorFunction F>
void check_settings(const F& /*function*/) {}

/// Source: each row of another source, times that row's weight.
template <Source S>
struct WeightedRows {
  using Element = typename S::Element;
  S source;
  View<const RealOf<Element>> weights;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = source(at);
    const auto weight = weights(at.row, 0);
    return lanes<W>([&](int i) { return weight == 0 ? 0 : weight * values[i]; });
  }
};

struct PlainValue {
  template <std::floating_point R>
  LAMINATE_HD R operator()(R y, R /*target*/) const {
    return y;
  }

  template <std::floating_point R>
  LAMINATE_HD R derivative(R /*y*/, R /*target*/) const {
    return 1;
  }
};

}  // namespace detail

/// The mean of F over all elements. Targets have the prediction's shape.
template <ErrorFunction F, TargetKind Target = float>
struct PointwiseLoss : LossBase<Target> {
  F function{};

  PointwiseLoss() = default;
  explicit PointwiseLoss(const F& settings) : function(settings) {
    using detail::check_settings;
    check_settings(settings);
  }

  template <LayerContext C>
  TensorOf<C> score(C& ctx, TensorOf<C> y, const Tensor<typename C::Real>& target) const {
    return score_through(ctx, y, target, ctx.target_count(), std::identity{});
  }

  /// For SampleWeighted.
  template <LayerContext C>
  TensorOf<C> score(C& ctx, TensorOf<C> y, const Tensor<typename C::Real>& target,
                    const Tensor<typename C::Real>& weights) const {
    return score_through(ctx, y, target, ctx.target_weight(),
                         [&]<Source S>(const S& source) { return detail::WeightedRows<S>{source, weights}; });
  }

private:
  /// `wrap` makes a source around each of the two that it is given.
  template <LayerContext C, std::copy_constructible Wrap>
  TensorOf<C> score_through(C& ctx, const TensorOf<C>& y, const Tensor<typename C::Real>& target, const double* divisor,
                            const Wrap& wrap) const {
    using T = typename C::Element;
    require(!target || target.cols() == y.cols(), "the targets have width ", target.cols(),
            ", but the predictions have width ", y.cols());
    ctx.add_loss(y.rows(), y.cols(), wrap(detail::ElementErrors<F, T, false>{function, y, target, divisor}));
    if (!ctx.wants_input_gradient()) return {};
    auto gradient = ctx.overwrite(y);
    ctx.map("loss gradient", y.rows(), y.cols(), wrap(detail::ElementErrors<F, T, true>{function, y, target, divisor}),
            Store(gradient.view()));
    return gradient;
  }
};

/// The mean of (prediction − target)².
using MeanSquaredError = PointwiseLoss<detail::SquaredError>;

/// The mean of the predictions. It takes no target.
using Mean = PointwiseLoss<detail::PlainValue, Nothing>;

}  // namespace laminate
