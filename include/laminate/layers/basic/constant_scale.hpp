#pragma once

#include <laminate/layers/basic/scale.hpp>

namespace laminate {

/// y = factor × x, for a factor that never changes. At the end of a Residual it shares its pass with the sum. Saves
/// nothing.
class ConstantScale : public LayerBase<> {
public:
  /// If `rounded`, the factor is first rounded to the activations' type, as Gemma's √width is.
  explicit ConstantScale(double factor, bool rounded = false) : factor_(factor), rounded_(rounded) {
    require(math::is_finite(factor), "a scale must be finite, but is ", factor);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, const Ending<C>& ending = {}) const {
    using T = typename C::Element;
    if (!ending.wanted) return Forward{Tensor<T>{}, Nothing{}};
    if (!ending.addend) return Forward{detail::scaled(ctx, x, factor<T>()), Nothing{}};
    detail::require_addable(x, ending.addend);
    auto y = ctx.overwrite(x);
    ctx.map("scale + residual", x.rows(), x.cols(), detail::Scaled<T>{x, factor<T>()},
            StoreSum<T>(y.view(), ending.addend));
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    return detail::scaled(ctx, dy, factor<typename C::Element>());
  }

private:
  template <Floating T>
  ScalarValue factor() const {
    return {rounded_ ? convert<double>(convert<T>(static_cast<RealOf<T>>(factor_))) : factor_};
  }

  double factor_;
  bool rounded_;
};

}  // namespace laminate
