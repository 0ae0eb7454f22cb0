#pragma once
/// Expands a net and its loss into the megakernel's steps, or finds why that cannot be done.

#include <laminate/layers/basic/norm.hpp>
#include <laminate/layers/basic/pointwise.hpp>
#include <laminate/layers/combinators/repeat.hpp>
#include <laminate/layers/combinators/residual.hpp>
#include <laminate/layers/losses/cross_entropy.hpp>
#include <laminate/layers/losses/pointwise_loss.hpp>
#include <laminate/ops/megakernel.hpp>

namespace laminate::detail {

/// Only for decltype: the combinator that a type is, or derives from.
template <Layer... Layers>
Stack<Layers...> as_combinator(const Stack<Layers...>* layer);
template <Layer... Layers>
Residual<Layers...> as_combinator(const Residual<Layers...>* layer);
template <Index Count, Layer Block>
Repeat<Count, Block> as_combinator(const Repeat<Count, Block>* layer);

/// Whether L, which is derived from a combinator, inherits its forward and backward.
template <class L, class Base, class C, class X, class Saved>
concept KeepsPasses =
    (std::same_as<decltype(&L::template forward<C>), decltype(&Base::template forward<C>)> &&
     std::same_as<decltype(&L::template backward<C, Saved>), decltype(&Base::template backward<C, Saved>)>) ||
    (std::same_as<decltype(&L::template forward<C, X>), decltype(&Base::template forward<C, X>)> &&
     std::same_as<decltype(&L::template backward<C, Saved, TensorOf<C>>),
                  decltype(&Base::template backward<C, Saved, TensorOf<C>>)>);

template <class L, class Base, class C, class X>
concept RunsAs =
    std::same_as<L, Base> ||
    KeepsPasses<L, Base, C, X, typename decltype(std::declval<const Base&>().forward(std::declval<C&>(), X()))::Saved>;

template <Index... Widths>
inline constexpr bool narrow_widths = ((Widths > 0 && Widths <= widest_in_megakernel) && ...);

/// A kernel's parameters hold the steps.
inline constexpr std::size_t most_step_bytes = 32'000;

/// A Repeat whose count is dynamic has room for `Capacity` blocks.
template <Device D, PrecisionPolicy P, int Capacity>
class Expansion {
  using C = Context<D, P>;
  using T = typename P::Compute;

public:
  std::string why_not;  ///< the first obstacle

  std::vector<std::string> parts;  ///< if it `lists` them, the layers so far

  explicit Expansion(const Weights<P>& weights, bool lists = false) : weights_(weights), lists_(lists) {
    if (!weights.all_dense()) why_not = "a weight has an adapter or is in NF4";
  }

  template <Layer Net>
  static constexpr bool has_room() {
    return sizeof(decltype(std::declval<Expansion&>().step_of(std::declval<const Net&>()))) <= most_step_bytes;
  }

  /// The result is a RunnableStep unless the type rules that out.
  template <Layer Net>
  auto of_net(const Net& net) {
    using Steps = decltype(step_of(net));
    if constexpr (!has_room<Net>()) {
      return refuse(net, "has too many layers for a kernel's parameters");
    } else if constexpr (RunnableStep<Steps> && !narrow_widths<Net::static_in>) {
      return refuse(net, "has no static width");
    } else {
      return step_of(net);
    }
  }

private:
  template <HasWidths L>
  NoStep refuse(const L& layer, std::string_view clause) {
    const std::string_view name = weights_.layer_names().find(layer);
    if (why_not.empty()) why_not = message(name.empty() ? "the net" : "layer ", name, ' ', clause);
    return {};
  }

  template <HasWidths L>
  NoStep refuse_width(const L& layer) {
    return refuse(layer, message("has a dynamic width, or one above ", widest_in_megakernel));
  }

  template <HasWidths L>
  void list(const L& layer, const char* kind) {
    if (!lists_) return;
    const std::string_view name = weights_.layer_names().find(layer);
    parts.push_back(message(name, name.empty() ? "" : ": ", kind));
  }

  StepWeight<T> weight_of(const Parameter& parameter) const {
    if (!parameter) return {};
    const int slot = parameter.slot();
    return {weights_.handle(slot).dense.compute.view().data, weights_[slot].learns() ? slot : -1};
  }

  template <Index In, Index Out>
  auto step_of(const Linear<In, Out>& layer) {
    if constexpr (narrow_widths<In, Out>) {
      list(layer, "linear");
      return LinearStep<T, In, Out>{weight_of(layer.weight), weight_of(layer.bias)};
    } else {
      return refuse_width(layer);
    }
  }

  template <Index Width, bool Centred, bool Offset>
  auto step_of(const Norm<Width, Centred, Offset>& layer) {
    if constexpr (narrow_widths<Width>) {
      list(layer, "norm");
      return NormStep<T, Width, Centred, Offset>{weight_of(layer.weight), weight_of(layer.bias),
                                                 static_cast<float>(layer.eps)};
    } else {
      return refuse_width(layer);
    }
  }

  template <PointwiseFunction F>
  ActivationStep<F, has_binary_derivative<F>> step_of(const Pointwise<F>& layer) {
    list(layer, "activation");
    return {layer.function};
  }

  template <HasWidths L>
  auto step_of(const L& layer) {
    if constexpr (is_encoding<L>) {
      list(layer, "encoding");
      return encode(layer);
    } else if constexpr (requires { as_combinator(&layer); }) {
      return if_inherited(layer, combine(static_cast<const decltype(as_combinator(&layer))&>(layer)));
    } else {
      return refuse(layer, "is not a Linear, a norm, a Pointwise or an encoding");
    }
  }

  template <HasWidths L>
  auto encode(const L& layer) {
    using F = decltype(layer.encoding());
    if constexpr (!narrow_widths<F::in, F::out>) {
      return refuse_width(layer);
    } else if constexpr (FeatureMap<F>) {
      return FeatureStep<F>{layer.encoding()};
    } else {
      const View<const T> stored = weights_.handle(layer.weight.slot()).dense.compute;
      const auto stride = static_cast<int>(in_own_shape(stored, layer.weight.rows(), layer.weight.cols()).stride);
      return TableStep<T, F>{layer.encoding(), stored, stride, weight_of(layer.weight).slot};
    }
  }

  /// Only a combinator of runnable steps is sure to take floating-point values, so only then can RunsAs be asked.
  template <HasWidths L, NetStep Step>
  auto if_inherited(const L& layer, const Step& step) {
    using X = Tensor<std::conditional_t<Step::traits.encodes, typename P::Real, T>>;
    if constexpr (!RunnableStep<Step>) {
      return NoStep{};
    } else if constexpr (RunsAs<L, decltype(as_combinator(&layer)), C, X>) {
      return step;
    } else {
      return refuse(layer, "has a forward or backward of its own");
    }
  }

  template <bool First, HasWidths L>
  auto inner_step(const L& layer) {
    if constexpr (!First && decltype(step_of(layer))::traits.encodes) {
      return refuse(layer, "has an encoding that does not start the net");
    } else {
      return step_of(layer);
    }
  }

  template <Layer... Layers>
  auto combine(const Stack<Layers...>& stack) {
    return combine<true>(stack, std::index_sequence_for<Layers...>{});
  }

  template <bool Starts, Layer... Layers, std::size_t... Is>
  auto combine(const Stack<Layers...>& stack, std::index_sequence<Is...> indices) {
    return StackStep<decltype(indices), decltype(inner_step<(Starts && Is == 0)>(stack.template layer<Is>()))...>{
        {inner_step<(Starts && Is == 0)>(stack.template layer<Is>())}...};
  }

  template <Layer... Layers>
  auto combine(const Residual<Layers...>& residual) {
    const auto body = combine<false>(residual.body(), std::index_sequence_for<Layers...>{});
    return ResidualStep<std::remove_const_t<decltype(body)>>{body};
  }

  template <Index Count, Layer Block>
  auto combine(const Repeat<Count, Block>& repeat) {
    const std::span<const Block> blocks = repeat.blocks();
    using Step = decltype(inner_step<false>(blocks.front()));
    if constexpr (Count == 1 || !static_widths<Block, Block>().agrees || !RunnableStep<Step>) {
      return inner_step<Count == 1>(blocks.front());
    } else {
      constexpr int capacity = Count == dynamic ? Capacity : Count;
      if (std::ssize(blocks) > capacity) refuse(repeat, message("has a dynamic count above ", capacity));
      RepeatStep<Step, capacity> steps{std::min(static_cast<int>(blocks.size()), capacity), {}};
      for (int index = 0; index < steps.count; ++index) new (steps.bytes[index]) Step(step_of(blocks[index]));
      return steps;
    }
  }

  const Weights<P>& weights_;
  bool lists_;
};

template <Device D, PrecisionPolicy P, Layer Net, int Capacity = 256>
consteval int repeat_capacity() {
  if constexpr (Capacity == 1 || Expansion<D, P, Capacity>::template has_room<Net>()) {
    return Capacity;
  } else {
    return repeat_capacity<D, P, Net, Capacity / 2>();
  }
}

template <Device D, PrecisionPolicy P, Layer Net>
using ExpansionFor = Expansion<D, P, repeat_capacity<D, P, Net>()>;

struct LabelCheck {
  RangeCheck in_range;

  LAMINATE_HD bool operator()(Token label, Index classes) const {
    return in_range(RangeCheck::Of::label, label, classes);
  }
};

template <Loss L>
NoStep loss_step(const L& /*loss*/, BatchRows /*targets*/, RangeCheck /*check*/) {
  return {};
}

template <ErrorFunction F, TargetKind Target>
ErrorStep<F> loss_step(const PointwiseLoss<F, Target>& loss, BatchRows targets, RangeCheck /*check*/) {
  return {loss.function, targets};
}

inline CrossEntropyStep<LabelCheck> loss_step(const CrossEntropy& /*loss*/, BatchRows labels, RangeCheck check) {
  return {labels, ignored_label, {check}};
}

}  // namespace laminate::detail
