#pragma once

#include <laminate/layers/basic/linear.hpp>
#include <laminate/layers/losses/head_cross_entropy.hpp>
#include <laminate/layers/losses/loss.hpp>

namespace laminate {

namespace detail {

/// A head and its loss. Predictions beyond the budget are formed, scored and taken backward in chunks of
/// rows, all during forward, so that only one chunk exists at a time.
template <Layer Head, Loss L, Value Target>
struct ChunkedHead : LayerBase<Head::static_in, Head::static_out> {
  static constexpr bool enabled = true;
  const Head& head;
  const Scored<L, Target>& scored;

  ChunkedHead(const Head& first, const Scored<L, Target>& second)
      : LayerBase<Head::static_in, Head::static_out>(first), head(first), scored(second) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    scored.expect_rows(x.rows());
    const auto scope = ctx.without_fp8("it is the head");
    auto dx = ctx.wants_input_gradient() ? ctx.tensor(x.rows(), x.cols()) : Tensor<T>{};
    const bool fused = fuses_loss(ctx);
    const Index chunk = chunk_rows<T>(x.rows(), fused);
    for (Index first = 0; first < x.rows(); first += chunk) {
      const Index count = std::min(chunk, x.rows() - first);
      const auto rows_of = [&]<Value V>(V value) {
        for_each_tensor(value, [&](auto& tensor) { tensor = tensor ? tensor.slice_rows(first, count) : tensor; });
        return value;
      };
      if constexpr (may_fuse_loss<T>) {
        if (fused) score_in_head(ctx, head.weight, rows_of(x), rows_of(scored.target), rows_of(dx));
      }
      if (!fused) score(ctx, rows_of(x), rows_of(scored.target), rows_of(dx));
      if (chunk < x.rows()) ctx.sink().catch_up();
    }
    return Forward{Tensor<T>{}, std::move(dx)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& /*ctx*/, TensorOf<C> dx, TensorOf<C> /*none*/) const {
    return dx;
  }

private:
  static constexpr Index least_fused_classes = 1024;

  template <Floating T>
  static constexpr bool may_fuse_loss = std::same_as<L, CrossEntropy> && ElementTraits<T>::is_narrow &&
                                        (Head::static_out == dynamic || Head::static_out >= least_fused_classes);

  static constexpr bool may_be_capped = requires(const Head own) { own.soft_cap(); };

  bool is_capped() const {
    if constexpr (may_be_capped) return head.cap > 0;
    return false;
  }

  /// Whether the loss goes into the head's GEMM, as head_cross_entropy.hpp describes.
  template <LayerContext C>
  bool fuses_loss(const C& ctx) const {
    return may_fuse_loss<typename C::Element> && !head.bias && !is_capped() && ctx.dense(head.weight) &&
           head.out() >= least_fused_classes && ctx.template fuses_epilogue<typename C::Element>(head.out(), head.in());
  }

  template <LayerContext C>
  void score(C& ctx, const TensorOf<C>& x, const Target& target, const TensorOf<C>& dx) const {
    auto prediction = head.project(ctx, x);
    TensorOf<C> uncapped;
    if constexpr (may_be_capped) {
      if (is_capped()) prediction = head.soft_cap().forward(ctx, uncapped = prediction).output;
    }
    prediction.track(dx || ctx.learns(head.weight) || ctx.learns(head.bias));
    auto trace = ctx.forward(Scored<L, Target>(scored.loss, target, x.rows(), 0), std::move(prediction)).saved;
    if (!trace.saved) return;
    if constexpr (may_be_capped) {
      if (uncapped) *trace.saved = head.soft_cap().backward(ctx, std::move(uncapped), std::move(*trace.saved));
    }
    if (dx) ctx.linear_input_gradient(head.weight, *trace.saved, Store(dx.view()));
    head.learn(ctx, x, std::move(*trace.saved));
  }

  /// Chunks of nearly equal size, where the budget allows in whole tiles of 128 rows, or in the pairs of them that a
  /// cluster takes.
  template <Floating T>
  Index chunk_rows(Index rows, bool fused) const {
    const auto stride = static_cast<std::size_t>(padded_stride<T>(head.out()));
    const std::size_t fit = scored.prediction_budget / (stride * sizeof(T) * (is_capped() ? 2 : 1) +
                                                        (fused ? stride / row_padding * sizeof(float) : 0));
    if (fit >= static_cast<std::size_t>(rows)) return rows;
    const Index tile = fit >= 1024 ? 256 : fit >= 128 ? 128 : 1;
    const Index most = std::max<Index>(1, static_cast<Index>(fit) / tile * tile);
    return round_up(ceil_div(rows, ceil_div(rows, most)), tile);
  }
};

}  // namespace detail

template <Index In, Index Out, Loss L, Value Target>
struct Fusion<Linear<In, Out>, detail::Scored<L, Target>> : detail::ChunkedHead<Linear<In, Out>, L, Target> {
  using detail::ChunkedHead<Linear<In, Out>, L, Target>::ChunkedHead;
};

}  // namespace laminate
