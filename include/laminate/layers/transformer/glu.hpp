#pragma once

#include <laminate/layers/basic/more_activations.hpp>
#include <laminate/layers/transformer/swiglu.hpp>

namespace laminate {

/// y = down(f(gate x) × up x): a SwiGlu with another activation, which may be your own but has no settings.
template <PointwiseFunction F, Index Width = dynamic, Index Hidden = dynamic>
using Glu = detail::GatedMlp<F, Width, Hidden>;

/// Gemma's feed-forward layer.
template <Index Width = dynamic, Index Hidden = dynamic>
using GeGlu = Glu<GeluTanhFunction, Width, Hidden>;

}  // namespace laminate
