#pragma once
/// What makes a type a loss, and how one joins a stack as its last layer.
///
/// A loss is a mean over the rows that count, and each row's share depends on that row alone. That is what
/// lets micro-batches add up exactly, and a head work in chunks. It has:
///
///   Target                                   Token, float (held in the real type), Nothing, or a tuple of these
///   count(ctx, target, rows)                 adds the rows that count to *ctx.target_count()
///   Tensor score(ctx, prediction, target)    calls ctx.add_loss with these rows' losses, and returns their
///                                            gradient if ctx.wants_input_gradient(); both over that count
///
/// Each tensor of the target has a row for each row of the prediction. The prediction and its gradient may be tuples.

#include <laminate/layers/context.hpp>

namespace laminate {

namespace detail {

template <class T>
inline constexpr bool is_target_kind = std::same_as<T, Token> || std::same_as<T, float> || std::same_as<T, Nothing>;
template <class... Items>
inline constexpr bool is_target_kind<std::tuple<Items...>> = (is_target_kind<Items> && ...);

}  // namespace detail

template <class T>
concept TargetKind = detail::is_target_kind<T>;

template <class L>
concept Loss = std::copy_constructible<L> && TargetKind<typename L::Target>;

/// 1 over the count that `targets` points to, or 0 if nothing counts.
template <std::floating_point R>
LAMINATE_HD R share_of(const double* targets) {
  return *targets > 0 ? 1 / static_cast<R>(*targets) : 0;
}

namespace detail {

template <std::floating_point R, TargetKind Kind>
struct TargetValue : std::type_identity<Tensor<std::conditional_t<std::same_as<Kind, Token>, Token, R>>> {};

template <std::floating_point R, TargetKind... Kinds>
struct TargetValue<R, std::tuple<Kinds...>> : std::type_identity<std::tuple<typename TargetValue<R, Kinds>::type...>> {
};

struct AddCount {
  double* total;
  Index count;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const { *total += static_cast<double>(count); }
};

}  // namespace detail

/// What a loss is given for its Target: a tensor of tokens or of reals for each item, which for Nothing is empty.
template <LayerContext C, TargetKind Kind>
using TargetOf = typename detail::TargetValue<typename C::Real, Kind>::type;

/// Gives a loss its Target, and the `count` in which every row counts.
template <TargetKind TargetType = float>
struct LossBase {
  using Target = TargetType;

  template <LayerContext C, Value V>
  void count(C& ctx, const V& /*target*/, Index rows) const {
    ctx.each("count targets", 1, 1, detail::AddCount{ctx.target_count(), rows});
  }
};

namespace detail {

struct LossSumBase {};

/// A loss that is made of others, each with rows of its own.
template <class L>
concept HasTerms = Loss<L> && std::derived_from<L, LossSumBase>;

/// Has a loss count its rows: those of its target or, if it has none, the batch's.
template <LayerContext C, Loss L, Value Target>
void count_targets(C& ctx, const L& loss, const Target& target, Index batch_rows) {
  Index rows = batch_rows;
  if constexpr (!HasTerms<L>) for_each_tensor(target, [&](const auto& own) { rows = own ? own.rows() : rows; });
  loss.count(ctx, target, rows);
}

/// A loss and its targets, as a layer. Forward already finds the gradient; the output is empty.
template <Loss L, Value Target>
struct Scored : LayerBase<any_width, unknown_width> {
  const L& loss;
  Target target;
  Index rows;                     ///< that have been counted, if there is no target
  std::size_t prediction_budget;  ///< the bytes of prediction that a fused head may hold at once

  Scored(const L& function, Target targets, Index counted, std::size_t budget)
      : loss(function), target(std::move(targets)), rows(counted), prediction_budget(budget) {}

  void expect_rows(Index predicted) const {
    for_each_tensor(target, [&](const auto& own) {
      require(!own || own.rows() == predicted, "there are ", own.rows(), " targets for ", predicted, " rows of output");
      require(own || rows == predicted, "a loss without a target needs a prediction for each of the batch's ", rows,
              " rows, but there are ", predicted);
    });
  }

  template <LayerContext C, Value Y>
  auto forward(C& ctx, Y prediction) const {
    if constexpr (is_tensor<Y> || !HasTerms<L>)
      for_each_tensor(prediction, [&](const auto& own) { expect_rows(own.rows()); });
    return Forward{TensorOf<C>{}, Y(loss.score(ctx, std::move(prediction), target))};
  }

  template <LayerContext C, Value Y>
  Y backward(C& /*ctx*/, Y gradient, TensorOf<C> /*none*/) const {
    return gradient;
  }
};

}  // namespace detail

}  // namespace laminate
