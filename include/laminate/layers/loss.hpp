#pragma once
/// What makes a type a loss, and how one joins a stack as its last layer.
///
/// A loss is a mean over the rows that count, and each row's share depends on that row alone. That is what
/// lets micro-batches add up exactly, and a head work in chunks. It has:
///
///   Target                                   Token, float (held in the real type) or Nothing
///   count(ctx, target, rows)                 adds the rows that count to *ctx.target_count()
///   Tensor score(ctx, prediction, target)    calls ctx.add_loss with these rows' losses, and returns their
///                                            gradient if ctx.wants_input_gradient(); both over that count

#include <laminate/layers/linear.hpp>

namespace laminate {

template <class L>
concept Loss =
    std::copy_constructible<L> && (std::same_as<typename L::Target, Token> || std::same_as<typename L::Target, float> ||
                                   std::same_as<typename L::Target, Nothing>);

/// The targets of loss L as it receives them. Where it takes none, the tensor is empty.
template <Loss L, LayerContext C>
using TargetOf = Tensor<std::conditional_t<std::same_as<typename L::Target, Token>, Token, typename C::Real>>;

/// 1 over the count that `targets` points to, or 0 if nothing counts.
template <std::floating_point R>
LAMINATE_HD R share_of(const double* targets) {
  return *targets > 0 ? 1 / static_cast<R>(*targets) : 0;
}

namespace detail {

struct AddCount {
  double* total;
  Index count;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const { *total += static_cast<double>(count); }
};

}  // namespace detail

/// Gives a loss its Target, and the `count` in which every row counts.
template <class TargetType = float>
  requires Functor<TargetType>
struct LossBase {
  using Target = TargetType;

  template <LayerContext C, Scalar T>
  void count(C& ctx, const Tensor<T>& /*target*/, Index rows) const {
    ctx.each("count targets", 1, 1, detail::AddCount{ctx.target_count(), rows});
  }
};

namespace detail {

/// A loss and its targets, as a layer. Forward already finds the gradient; the output is empty.
template <Loss L, Scalar Target>
struct Scored : LayerBase<any_width, unknown_width> {
  const L& loss;
  Tensor<Target> target;
  std::size_t prediction_budget;  ///< the bytes of prediction that a fused head may hold at once

  Scored(const L& function, Tensor<Target> targets, std::size_t budget)
      : loss(function), target(std::move(targets)), prediction_budget(budget) {}

  void expect_rows(Index rows) const {
    require(!target || target.rows() == rows, "there are ", target.rows(), " targets for ", rows,
            " rows of predictions");
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> prediction) const {
    expect_rows(prediction.rows());
    return Forward{TensorOf<C>{}, loss.score(ctx, std::move(prediction), target)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& /*ctx*/, TensorOf<C> gradient, TensorOf<C> /*none*/) const {
    return gradient;
  }
};

}  // namespace detail

/// A head and its loss. Predictions beyond the budget are formed, scored and taken backward in chunks of
/// rows, all during forward, so that only one chunk exists at a time.
template <Index In, Index Out, Loss L, Scalar Target>
struct Fusion<Linear<In, Out>, detail::Scored<L, Target>> : LayerBase<In, Out> {
  static constexpr bool enabled = true;
  const Linear<In, Out>& head;
  const detail::Scored<L, Target>& scored;

  Fusion(const Linear<In, Out>& first, const detail::Scored<L, Target>& second)
      : LayerBase<In, Out>(first), head(first), scored(second) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    scored.expect_rows(x.rows());
    auto dx = ctx.wants_input_gradient() ? ctx.tensor(x.rows(), x.cols()) : Tensor<T>{};
    const Index chunk = chunk_rows<T>(x.rows());
    for (Index first = 0; first < x.rows(); first += chunk) {
      const Index count = std::min(chunk, x.rows() - first);
      const auto rows_of = [&](const auto& tensor) { return tensor ? tensor.slice_rows(first, count) : tensor; };
      auto prediction = head.project(ctx, rows_of(x));
      prediction.track(dx || ctx.learns(head.weight) || ctx.learns(head.bias));
      auto trace =
          ctx.forward(detail::Scored<L, Target>(scored.loss, rows_of(scored.target), 0), std::move(prediction)).saved;
      if (!trace.saved) continue;
      if (dx)
        ctx.template multiply<Form::ab>("input gradient", *trace.saved, ctx.weight(head.weight),
                                        Store(rows_of(dx).view()));
      head.learn(ctx, rows_of(x), std::move(*trace.saved));
    }
    return Forward{Tensor<T>{}, std::move(dx)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& /*ctx*/, TensorOf<C> dx, TensorOf<C> /*none*/) const {
    return dx;
  }

private:
  /// Chunks of nearly equal size, in whole tiles of 128 rows where the budget allows.
  template <Floating T>
  Index chunk_rows(Index rows) const {
    const std::size_t fit =
        scored.prediction_budget / (static_cast<std::size_t>(padded_stride<T>(head.out())) * sizeof(T));
    if (fit >= static_cast<std::size_t>(rows)) return rows;
    const Index tile = fit >= 128 ? 128 : 1;
    const Index most = std::max<Index>(1, static_cast<Index>(fit) / tile * tile);
    return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
  }
};

}  // namespace laminate
