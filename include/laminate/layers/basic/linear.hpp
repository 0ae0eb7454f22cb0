#pragma once

#include <laminate/layers/basic/projection.hpp>

namespace laminate {

/// y = x Wᵀ + b, with x [rows, In] and W [Out, In]. Saves x unless W is frozen.
template <Index In = dynamic, Index Out = dynamic>
struct Linear : Projection, LayerBase<In, Out> {
  struct Options {
    Index in = In;
    Index out = Out;
    bool bias = true;
    std::optional<Init> init{};  ///< of the weight; by default, PyTorch's
  };

  Linear() : Linear(Options{}) {}

  explicit Linear(const Options& options) : Linear(LayerBase<In, Out>(options.in, options.out), options) {}

  using Projection::backward;
  using Projection::parameters;

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, const Ending<C>& ending = {}) const {
    auto input = for_forward(ctx, std::move(x));
    auto y = project(ctx, input, ending);
    return Forward{std::move(y), keep(ctx, std::move(input))};
  }

private:
  Linear(const LayerBase<In, Out>& widths, const Options& options)
      : Projection(widths.in(), widths.out(), options.bias, options.init), LayerBase<In, Out>(widths) {}
};

}  // namespace laminate
