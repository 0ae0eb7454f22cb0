#pragma once
/// Fuses a norm with the Attention or SwiGlu after it, so that the normalised input is never saved.

#include <laminate/layers/basic/norm.hpp>
#include <laminate/layers/basic/projection.hpp>

namespace laminate {

namespace detail {

/// True for a layer that uses its input only in one projection, and saves it as `x`. It has:
///   opening()                         that projection
///   back_to_opening(ctx, saved&, dy)  the rest of backward; it returns the gradient of the projection's output
template <class>
inline constexpr bool opens_with_projection = false;

}  // namespace detail

/// The projection's weight gradient needs the norm's output. The norm's backward pass has its input at hand
/// anyway, and writes the output again. In FP8, the output is formed both times by the pass that casts it.
template <Index Width, bool Centred, bool Offset, HasWidths Next>
  requires detail::opens_with_projection<Next>
struct Fusion<Norm<Width, Centred, Offset>, Next> : LayerBase<Width, Width> {
  static constexpr bool enabled = true;
  const Norm<Width, Centred, Offset>& norm;
  const Next& next;

  Fusion(const Norm<Width, Centred, Offset>& first, const Next& second)
      : LayerBase<Width, Width>(first), norm(first), next(second) {}

  template <LayerContext C>
  struct Saved {
    typename Norm<Width, Centred, Offset>::template Saved<typename C::Element> norm;
    typename Next::template Saved<typename C::Element, detail::OperandOf<C>> next;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x, const Ending<C>& ending) const {
    const bool fp8 = opens_in_fp8(ctx, x.rows());
    auto normed = norm.normalise(ctx, std::move(x), !fp8);
    detail::OperandOf<C> input = std::move(normed.output);
    if constexpr (C::has_fp8) {
      if (fp8) input = norm.output_in_fp8(ctx, normed.saved, {.plain = true});
    }
    const auto scope = ctx.within(next);
    auto result = next.forward(ctx, std::move(input), ending);
    result.saved.x = detail::with_term_of(result.saved.x);
    return Forward{std::move(result.output), Saved<C>{std::move(normed.saved), std::move(result.saved)}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<C> saved, TensorOf<C> dy, const TensorOf<C>& addend) const {
    const Projection& opening = next.opening();
    const auto scope = ctx.within(next);
    auto gradient = next.back_to_opening(ctx, saved.next, std::move(dy));
    const bool fp8 = opens_in_fp8(ctx, gradient.rows());
    auto again = ctx.learns(opening.weight) && !fp8 ? ctx.tensor(gradient.rows(), this->in()) : TensorOf<C>{};
    detail::OperandOf<C> normed;
    if constexpr (C::has_fp8) {
      if (ctx.learns(opening.weight) && fp8) normed = norm.output_in_fp8(ctx, saved.norm, {.transposed = true});
    }
    TensorOf<C> dx;
    if (ctx.wants_input_gradient() || ctx.learns(norm.weight) || ctx.learns(norm.bias)) {
      gradient = opening.for_backward(ctx, std::move(gradient), saved.next.x);
      auto d_normed = opening.input_gradient(ctx, gradient);
      const auto inner = ctx.within(norm);
      dx = norm.backward(ctx, std::move(saved.norm), std::move(d_normed), addend, again.view());
    } else if (again) {
      again = norm.forward(ctx, saved.norm.x).output;
    }
    if (again) normed = std::move(again);
    opening.learn(ctx, detail::with_term_of(saved.next.x, std::move(normed)), std::move(gradient));
    return dx;
  }

private:
  template <LayerContext C>
  bool opens_in_fp8([[maybe_unused]] C& ctx, [[maybe_unused]] Index rows) const {
    if constexpr (C::has_fp8) return !ctx.adapted(next.opening().weight) && ctx.in_fp8(next.opening().weight, rows);
    return false;
  }
};

}  // namespace laminate
