#pragma once

/// Type erasure for nets. The step engine sees a net and its loss only through Objective and Inference, so it is
/// compiled once for all nets.

#include <laminate/layers/combinators/stack.hpp>
#include <laminate/layers/losses/chunked_head.hpp>
#include <laminate/train/staged_batch.hpp>
#include <vector>

namespace laminate::detail {

/// Only for decltype: the Stack that a type derives from.
template <Layer... Layers>
Stack<Layers...> as_stack(const Stack<Layers...>& stack);

/// A Stack, or a type derived from one that keeps its forward.
template <class Net, class C, class X>
concept RunsAsStack = requires(const Net& net) {
  requires std::same_as<decltype(&Net::template forward<C, X>),
                        decltype(&decltype(as_stack(net))::template forward<C, X>)>;
};

/// The net with `last` appended. A Stack is flattened, so that its final layer can fuse with `last`.
template <LayerContext C, Value X, Layer Net, HasWidths Last>
auto appended(const Net& net, const Last& last) {
  if constexpr (RunsAsStack<Net, C, X>) {
    return net.followed_by(last);
  } else {
    return Chain<Net, Last>(net, last);
  }
}

template <LayerContext C>
using BatchOf = Batch<typename C::Element>;

template <LayerContext C>
using Tensors = std::vector<TensorOf<C>>;

/// A net with a loss.
template <LayerContext C>
class Objective {
public:
  /// Adds to Totals::targets the number of rows that count towards the loss.
  virtual void count_targets(C& ctx, const BatchOf<C>& batch) const = 0;

  /// Runs one micro-batch through the net and the loss, and in training runs backward too. Returns the gradients of the
  /// floating-point inputs, which are empty unless those are tracked.
  virtual Tensors<C> forward_backward(C& ctx, BatchOf<C>& part) const = 0;

  /// Zero for a trainer's own net and loss. Anything else that takes their place in a step has a number of its own, and
  /// so its own plans and graphs.
  virtual Index identity() const { return 0; }

protected:
  ~Objective() = default;
};

/// X is the tensor or tuple that the net takes.
template <LayerContext C, Layer Net, Loss L, Value X>
class TypedObjective final : public Objective<C> {
public:
  TypedObjective(const Net& net, const L& loss, std::size_t prediction_budget)
      : net_(net), loss_(loss), prediction_budget_(prediction_budget) {}

  void count_targets(C& ctx, const BatchOf<C>& batch) const override {
    auto targets = batch.targets;
    detail::count_targets(ctx, loss_, take<Target>(targets), batch.rows);
  }

  Tensors<C> forward_backward(C& ctx, BatchOf<C>& part) const override {
    const Scored<L, Target> scored(loss_, take<Target>(part.targets), part.rows, prediction_budget_);
    const auto whole = appended<C, X>(net_, scored);
    auto result = ctx.forward(whole, take<X>(part.inputs));
    return flatten(ctx, ctx.backward(whole, std::move(result.saved), std::move(result.output)));
  }

private:
  using Target = TargetOf<C, typename L::Target>;

  const Net& net_;
  const L& loss_;
  std::size_t prediction_budget_;
};

/// Stands in for a net and a loss that have failed a static_assert, so that no more errors follow from it.
template <LayerContext C>
struct Unfit final : Objective<C> {
  void count_targets(C& /*ctx*/, const BatchOf<C>& /*batch*/) const override {}
  Tensors<C> forward_backward(C& /*ctx*/, BatchOf<C>& /*part*/) const override { return {}; }
  Tensors<C> operator()(C& /*ctx*/, BatchOf<C>& /*batch*/) const { return {}; }
};

template <Layer Net, LayerContext C, Value X>
constexpr bool check_input() {
  constexpr bool fits = Takes<Net, C, X>;
  static_assert(fits,
                "the net cannot take this input: an Embedding takes integers, other layers floating-point values or "
                "uint8, and a Parallel one of those or a tuple with an item for each branch");
  return fits;
}

template <Layer Net, Loss L, LayerContext C, Value X>
constexpr bool check_heads() {
  if constexpr (check_input<Net, C, X>()) {
    using Y = typename ForwardOf<Net, C, X>::Output;
    if constexpr (!is_tensor<Y>) {
      constexpr bool fits =
          requires(const L& loss, C& ctx, Y y, TargetOf<C, typename L::Target> target) { loss.score(ctx, y, target); };
      static_assert(fits, "the net has several heads, so the loss must be a LossSum with a term for each");
      return fits;
    }
    return true;
  }
  return false;
}

/// A net without a loss: takes the batch's inputs, and returns the outputs.
template <LayerContext C>
using Inference = FunctionRef<Tensors<C>(C&, BatchOf<C>&)>;

template <LayerContext C, Layer Net, Value X>
struct TypedInference {
  const Net& net;

  Tensors<C> operator()(C& ctx, BatchOf<C>& batch) const {
    return flatten(ctx, ctx.forward(net, take<X>(batch.inputs)).output);
  }
};

}  // namespace laminate::detail
