#pragma once

#include <laminate/optim/router.hpp>
#include <laminate/params/folded.hpp>
#include <optional>

namespace laminate {

/// Where layers hand their weights' gradients. A weight may be updated as soon as its last contribution arrives, so a
/// layer must read it for the last time, in computing dx, before it calls the sink. Contributions to frozen weights
/// are dropped.
template <Operations Ops, Floating T>
class GradientSink {
public:
  using R = RealOf<T>;
  using Gradient = detail::Gradient<T>;

  GradientSink(Ops& ops, const detail::ParameterTable& weights, detail::GradientRouter<Ops, T>& router)
      : ops_(ops), weights_(weights), router_(router) {}

  /// dW += dyᵀ x. The sink may keep both tensors until backward ends: do not write to them again.
  void add_product(const Parameter& weight, Tensor<T> dy, Tensor<T> x);

  /// For ctx.linear_weight_gradient: the same from dyᵀ and xᵀ in FP8.
  void add_fp8_product(const Parameter& weight, detail::Fp8Matrix dy, detail::Fp8Matrix x,
                       const detail::Fp8Products<T>* products) {
    check_shape(weight, dy.view().rows, x.view().rows);
    Gradient gradient{.rows = weight.rows(), .cols = weight.cols(), .fp8 = products};
    gradient.pairs.push_back({{}, {}, std::move(dy), std::move(x)});
    hand_over(weight, std::move(gradient));
  }

  /// The same for each group of `dispatch`, and that group's block of the weight's rows.
  void add_grouped_product(const Parameter& weight, Tensor<T> dy, Tensor<T> x, const Dispatch& dispatch);

  /// dW += values.
  void add_dense(const Parameter& weight, Tensor<R> values);

  /// dW(row, col) += element(row, col).
  template <detail::ElementFunction<R> F>
  void add_elements(const Parameter& weight, const F& element) {
    if (frozen(weight)) return;
    const Parameter& stored = weights_[weight.slot()].parameter;
    Gradient gradient{stored.rows(), stored.cols(), {}, ops_.template allocate<R>(stored.rows(), stored.cols())};
    ops_.each("gradient", stored.rows(), stored.cols(),
              detail::Fold<R, F>{element, weight.rows(), static_cast<int>(weight.cols()), gradient.dense.view()});
    router_.receive(weight.slot(), std::move(gradient));
  }

  /// dW[i] += values[picks[i]].
  void add_picked_rows(const Parameter& weight, detail::PartialSums<R> values, Tensor<Token> picks) {
    if (frozen(weight)) return;
    check_shape(weight, picks.rows(), values.parts.cols());
    router_.receive(
        weight.slot(),
        Gradient{.rows = weight.rows(), .cols = weight.cols(), .first = std::move(picks), .sums = std::move(values)});
  }

  /// dW += the sum of the rows of `values`, for a vector.
  template <Floating V>
  void add_column_sums(const Parameter& weight, const Tensor<V>& values) {
    if (frozen(weight)) return;
    router_.on_own_stream([&] {
      ops_.streams().pin(values.memory());
      add_dense(weight, ops_.column_sums("bias gradient", values.rows(), values.cols(), Read<V>{values}));
    });
  }

  /// dW[ids[i]] += dy[i], for each row i whose id is not `except`.
  void add_rows(const Parameter& weight, const Tensor<Token>& ids, const Tensor<T>& dy,
                std::optional<Token> except = {});

  /// Waits for the contributions that the sink is still working on beside backward, so that their memory is free again.
  void catch_up() { router_.catch_up(); }

private:
  bool frozen(const Parameter& weight) const { return !weights_[weight.slot()].learns(); }

  void hand_over(const Parameter& weight, Gradient gradient);

  void check_shape(const Parameter& weight, Index rows, Index cols) const {
    require(rows == weight.rows() && cols == weight.cols(), weights_[weight.slot()].name, " is [", weight.rows(), ", ",
            weight.cols(), "], but was given a gradient of [", rows, ", ", cols, "]");
  }

  Ops& ops_;
  const detail::ParameterTable& weights_;
  detail::GradientRouter<Ops, T>& router_;
};

template <Operations Ops, Floating T>
void GradientSink<Ops, T>::hand_over(const Parameter& weight, Gradient gradient) {
  if (weights_[weight.slot()].parameter.cols() == weight.cols())
    return router_.receive(weight.slot(), std::move(gradient));
  if (!gradient.first) {
    gradient.sums = {ops_.template allocate<R>(weight.rows(), weight.cols())};
    gradient.add_to(ops_, gradient.sums.parts.view(), /*replace=*/true);
  }
  add_elements(weight, detail::ScatteredElement<R>{gradient.scattered()});
}

template <Operations Ops, Floating T>
void GradientSink<Ops, T>::add_product(const Parameter& weight, Tensor<T> dy, Tensor<T> x) {
  if (frozen(weight)) return;
  check_shape(weight, dy.cols(), x.cols());
  Gradient gradient{.rows = weight.rows(), .cols = weight.cols()};
  gradient.pairs.push_back({std::move(dy), std::move(x)});
  hand_over(weight, std::move(gradient));
}

template <Operations Ops, Floating T>
void GradientSink<Ops, T>::add_grouped_product(const Parameter& weight, Tensor<T> dy, Tensor<T> x,
                                               const Dispatch& dispatch) {
  if (frozen(weight)) return;
  check_shape(weight, dispatch.groups().count() * dy.cols(), x.cols());
  Gradient gradient{weight.rows(), weight.cols()};
  gradient.grouped.push_back({{std::move(dy), std::move(x)}, dispatch});
  gradient.add_grouped = [](Queue& ops, const Gradient& own, View<R> total, bool replace) {
    std::vector<GroupedFactors<T>> terms;
    terms.reserve(own.grouped.size());
    for (const auto& pair : own.grouped) terms.push_back({{pair.dy, pair.x}, pair.dispatch.groups()});
    static_cast<Ops&>(ops).template grouped_gradient<T>("grouped gradient", terms, total, !replace);
  };
  hand_over(weight, std::move(gradient));
}

template <Operations Ops, Floating T>
void GradientSink<Ops, T>::add_dense(const Parameter& weight, Tensor<R> values) {
  if (frozen(weight)) return;
  check_shape(weight, values.rows(), values.cols());
  hand_over(weight, Gradient{.rows = weight.rows(), .cols = weight.cols(), .dense = std::move(values)});
}

template <Operations Ops, Floating T>
void GradientSink<Ops, T>::add_rows(const Parameter& weight, const Tensor<Token>& ids, const Tensor<T>& dy,
                                    std::optional<Token> except) {
  if (frozen(weight)) return;
  check_shape(weight, weight.rows(), dy.cols());
  Gradient gradient{.rows = weight.rows(),
                    .cols = weight.cols(),
                    .first = ops_.template allocate<Token>(weight.rows(), 1),
                    .sums = {ops_.template allocate<R>(dy.rows(), dy.cols())}};
  ops_.template sum_by_id<T>(ids, dy, gradient.first.view(), gradient.sums.parts.view());
  if (except) ops_.each("drop padding", 1, 1, detail::Assign<Token>{&gradient.first.view()(*except, 0), -1});
  hand_over(weight, std::move(gradient));
}

}  // namespace laminate
