#pragma once

#include <cmath>
#include <laminate/layers/context.hpp>
#include <optional>

namespace laminate {

/// The weight, the bias and the arithmetic of y = x Wᵀ + b: the part that Linear and larger layers share.
struct Projection {
  Parameter weight;  ///< [out, in]
  Parameter bias;    ///< [out], or absent

  /// Without `init`, weight and bias start uniform within ±1/√in, as in PyTorch. With it, the bias starts at 0.
  Projection(Index in, Index out, bool biased, std::optional<Init> init, const std::vector<Part>& parts = {}) {
    const Init fallback = Init::uniform(1 / std::sqrt(static_cast<double>(in)));
    weight = Parameter::matrix(out, in, init.value_or(fallback), parts);
    if (biased) bias = Parameter::vector(out, init ? Init::constant(0) : fallback, parts);
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", weight);
    visitor.add("bias", bias);
  }

  /// Passes x Wᵀ + b to `epilogue`.
  template <LayerContext C, Epilogue E>
  void project(C& ctx, std::string_view name, const detail::OperandOf<C>& x, const E& epilogue) const {
    ctx.linear(weight, x, AddBias<E>{ctx.weight(bias), epilogue}, name);
  }

  template <LayerContext C>
  TensorOf<C> project(C& ctx, const detail::OperandOf<C>& x, const Ending<C>& ending = {}) const {
    ctx.depends_on(weight);
    ctx.depends_on(bias);
    if (!ending.wanted) return {};
    auto y = ctx.tensor(x.rows(), weight.rows());
    const auto run = [&]<Epilogue E>(std::string_view plain, std::string_view biased, const E& store) {
      if (!bias) return ctx.linear(weight, x, store, plain);
      project(ctx, biased, x, store);
    };
    if (ending.addend) {
      detail::require_addable(y, ending.addend);
      run("linear + residual", "linear + bias + residual", StoreSum<typename C::Element>(y.view(), ending.addend));
    } else {
      run("linear", "linear + bias", Store(y.view()));
    }
    return y;
  }

  /// x, for `project` and then `keep`. In FP8, one pass casts it for both, unless its values are kept elsewhere anyway.
  template <LayerContext C>
  detail::OperandOf<C> for_forward(C& ctx, detail::OperandOf<C> x) const {
    if constexpr (C::has_fp8) {
      if (x.values.unique() && ctx.saves()) x = in_both_layouts(ctx, std::move(x));
    }
    return ctx.with_term(Form::abt, weight, std::move(x));
  }

  /// dy, for `input_gradient` and then `learn`. Of `x`, which is what forward has kept, it uses only the adapter's
  /// term.
  template <LayerContext C>
  detail::OperandOf<C> for_backward(C& ctx, detail::OperandOf<C> dy, const detail::OperandOf<C>& x = {}) const {
    if constexpr (C::has_fp8) {
      auto values = ctx.learns(bias) ? dy.values : TensorOf<C>{};
      dy = in_both_layouts(ctx, std::move(dy));
      if (values) dy.values = std::move(values);
    }
    return ctx.with_term(Form::ab, weight, std::move(dy), x.term);
  }

  /// `x` if `learn` will need it, else nothing.
  template <LayerContext C>
  TensorOf<C> keep(C& ctx, TensorOf<C> x) const {
    return ctx.learns(weight) ? std::move(x) : TensorOf<C>{};
  }

  template <LayerContext C, detail::AnyOperand X>
  X keep(C& ctx, X x) const {
    if constexpr (C::has_fp8) x.plain = {};
    x.term.factor = {};
    return ctx.learns(weight) ? std::move(x) : X{};
  }

  /// dx = dy W.
  template <LayerContext C>
  TensorOf<C> input_gradient(C& ctx, const detail::OperandOf<C>& dy) const {
    auto dx = ctx.tensor(dy.rows(), weight.cols());
    ctx.linear_input_gradient(weight, dy, Store(dx.view()));
    return dx;
  }

  /// Stores dy from a source. The same pass may sum it for the bias: give what this returns to `backward_with`.
  template <LayerContext C, Source S>
  Tensor<typename C::Real> store_gradient(C& ctx, std::string_view name, const S& source, const TensorOf<C>& dy) const {
    if (ctx.learns(bias)) return ctx.store_and_sum(name, source, dy.view());
    ctx.map(name, dy.rows(), dy.cols(), source, Store(dy.view()));
    return {};
  }

  /// Hands both gradients to the sink. That may update W, so dx has to be computed first.
  template <LayerContext C>
  void learn(C& ctx, detail::OperandOf<C> x, detail::OperandOf<C> dy, const Tensor<typename C::Real>& sums = {}) const {
    if (sums) {
      ctx.sink().add_column_sums(bias, sums);
    } else if (bias) {
      ctx.sink().add_column_sums(bias, detail::values_of(dy));
    }
    ctx.linear_weight_gradient(weight, std::move(dy), std::move(x));
  }

  /// Both, in that order, for a projection that takes its layer's input.
  template <LayerContext C>
  TensorOf<C> backward_with(C& ctx, detail::OperandOf<C> x, detail::OperandOf<C> dy,
                            const Tensor<typename C::Real>& sums) const {
    TensorOf<C> dx;
    if (ctx.wants_input_gradient()) {
      dy = for_backward(ctx, std::move(dy), x);
      dx = input_gradient(ctx, dy);
    }
    learn(ctx, std::move(x), std::move(dy), sums);
    return dx;
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, detail::OperandOf<C> x, detail::OperandOf<C> dy) const {
    return backward_with(ctx, std::move(x), std::move(dy), {});
  }

private:
  template <LayerContext C>
  detail::Fp8Operand in_both_layouts(C& ctx, detail::Fp8Operand x) const {
    if (x.plain || !ctx.learns(weight) || ctx.adapted(weight) || !ctx.in_fp8(weight, x.rows())) return x;
    return ctx.cast(x.values, {.plain = true, .transposed = true});
  }
};

}  // namespace laminate
