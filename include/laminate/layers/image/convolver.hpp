#pragma once
/// The three products of a convolution. Each first gathers patches under a part of the window, and then multiplies:
///
///   gathered             multiplied by        when
///   nothing              cuDNN                channels come in multiples of 8, as its tensor-core kernels need
///   the window's width   cuDNN, down columns  all but the input's do, as in a first layer: 7 × 3 channels become 24
///   the whole window     a GEMM               otherwise, or there is no cuDNN, or windows do not overlap
///
/// The second way takes no groups.

#include <laminate/layers/image/patches.hpp>
#include <optional>

namespace laminate::detail {

template <LayerContext C>
class Convolver {
  using T = typename C::Element;
  using R = typename C::Real;

public:
  /// `window` is placed on the input.
  Convolver(C& ctx, const SlidingWindow& window, Index in, Index out, Index groups)
      : ctx_(ctx),
        gathered_(window),
        output_rows_(window.output_rows()),
        in_(in),
        out_(out),
        groups_(static_cast<int>(groups)),
        layout_{window.down().kernel, window.across().kernel, static_cast<int>(in / groups),
                static_cast<int>(window.across().kernel * in / groups)},
        patch_cols_(in * window.taps()) {
    const bool aligned = in % row_padding == 0;
    if (!ctx.convolves() || !window.overlaps() || out % row_padding != 0 || (!aligned && groups > 1)) return;
    std::tie(gathered_, rest_) = aligned ? std::pair(window.identity(), window) : window.separated();
    patch_cols_ = round_up(in * gathered_.taps(), row_padding);
    if (!aligned) layout_.line = static_cast<int>(patch_cols_);
  }

  Tensor<T> forward(const Tensor<T>& x, View<const T> weight, View<const T> bias) const {
    const auto patches = gather(x);
    const auto filter = filter_of(weight);
    auto y = ctx_.tensor(output_rows_, out_);
    const AddBias<Store<T>> biased{bias, Store(y.view())};
    if (bias && !rest_ && groups_ == 1) {
      ctx_.template multiply<Form::abt>("convolution + bias", patches, filter, biased);
      return y;
    }
    multiply<Form::abt>("convolution", {patches, view_of(filter)}, y.view());
    if (bias) ctx_.map("bias", y.rows(), y.cols(), Read<T>{y}, biased);
    return y;
  }

  Tensor<T> input_gradient(const Tensor<T>& dy, View<const T> weight) const {
    const auto filter = filter_of(weight);
    auto patches = ctx_.tensor(gathered_.output_rows(), patch_cols_);
    multiply<Form::ab>("input gradient", {dy, view_of(filter)}, patches.view());
    if (gathered_.is_identity()) return patches.slice_cols(0, in_);
    auto dx = ctx_.tensor(gathered_.input_rows(), in_);
    ctx_.map("patches gradient", dx.rows(), dx.cols(), SumPatches<T>{gathered_, patches, layout_.channels, groups_},
             Store(dx.view()));
    return dx;
  }

  /// cuDNN rounds it to T.
  Tensor<R> weight_gradient(const Tensor<T>& dy, const Tensor<T>& x) const {
    const auto patches = gather(x);
    if (rest_) {
      const auto filter = ctx_.tensor(out_, layout_.cols());
      convolve("weight gradient", *rest_, Form::atb, {dy, patches}, view_of(filter));
      return as_weight(view_of(filter));
    }
    const auto filter = ctx_.template allocate<R>(out_, layout_.cols());
    gemm<Form::atb>("weight gradient", {dy, patches}, filter.view());
    return as_weight(filter.view());
  }

  /// x or dy, or a copy if it is a slice of columns that cuDNN is to read.
  Tensor<T> packed(Tensor<T> values) const {
    if (!rest_ || values.view().stride == values.cols()) return values;
    auto copy = ctx_.tensor(values.rows(), values.cols());
    ctx_.map("pack", copy.rows(), copy.cols(), Read<T>{values}, Store(copy.view()));
    return copy;
  }

private:
  Tensor<T> gather(Tensor<T> x) const {
    if (gathered_.is_identity() && patch_cols_ == in_) return packed(std::move(x));
    auto patches = ctx_.tensor(gathered_.output_rows(), patch_cols_);
    ctx_.map("patches", patches.rows(), patches.cols(), GatherPatches<T>{gathered_, x, layout_.channels},
             Store(patches.view()));
    return patches;
  }

  /// For cuDNN, a filter's rows have no padding.
  View<T> view_of(const Tensor<T>& filter) const {
    View<T> view = filter.view();
    if (rest_) view.stride = view.cols;
    return view;
  }

  Tensor<T> filter_of(View<const T> weight) const {
    auto filter = ctx_.tensor(out_, layout_.cols());
    ctx_.each("filter", filter.rows(), filter.cols(), WeightToFilter<T>{layout_, weight, view_of(filter)});
    return filter;
  }

  template <Floating V>
  Tensor<R> as_weight(View<V> filter) const {
    auto weight = ctx_.template allocate<R>(out_, Index{layout_.height} * layout_.width * layout_.channels);
    ctx_.each("filter gradient", filter.rows, filter.cols, FilterToWeight<V>{layout_, filter, weight.view()});
    return weight;
  }

  template <Form F>
  void multiply(std::string_view name, const Factors<T>& operands, View<T> out) const {
    rest_ ? convolve(name, *rest_, F, operands, out) : gemm<F>(name, operands, out);
  }

  void convolve(std::string_view name, const SlidingWindow& window, Form form, const Factors<T>& operands,
                View<T> out) const {
    ctx_.convolve(name, Convolution<T>{form, operands, out, window.down(), window.across(), groups_});
  }

  template <Form F>
  void gemm(std::string_view name, const Factors<T>& operands, View<typename BlockGemm<F, T>::Out> out) const {
    if (groups_ > 1) return ctx_.block_product(name, BlockGemm<F, T>{operands, out, groups_});
    ctx_.template multiply<F>(name, operands.a, operands.b, Store(out));
  }

  C& ctx_;
  SlidingWindow gathered_;
  std::optional<SlidingWindow> rest_;  // what cuDNN does, if anything
  Index output_rows_;
  Index in_;
  Index out_;
  int groups_;
  FilterLayout layout_;
  Index patch_cols_;
};

}  // namespace laminate::detail
