#pragma once
/// What makes a type a layer. docs/extending.md walks through writing one.
///
/// A layer names neither a device nor a precision. Beside its widths, it has:
///
///   void parameters(ParameterVisitor&)       declares its parameters and inner layers
///   auto forward(C& ctx, X x) const          returns Forward{y, saved}
///   X backward(C& ctx, Saved saved, Y dy) const   returns dx, and hands its weights' gradients to ctx.sink()
///
/// Either may take one more argument, to save a pass over memory: `forward` an Ending, and `backward` a tensor
/// to add to dx, which may be empty. For a layer that does not, the context adds them.
///
/// X and Y are tensors of [rows, width], or std::tuples of them. Run inner layers through ctx.forward and
/// ctx.backward. What a layer allocates and launches may depend on shapes, but not on values.

#include <concepts>
#include <laminate/core/functor.hpp>
#include <laminate/memory/tensor.hpp>
#include <laminate/params/visitor.hpp>
#include <tuple>
#include <type_traits>

namespace laminate {

/// As an input width: any will do. As an output width: the same as the input.
inline constexpr Index any_width = -2;

/// As an output width: a tuple, or a width that depends on the input. It is checked once there is an input.
inline constexpr Index unknown_width = -3;

/// Gives a layer its widths, as template arguments or `dynamic`, and an empty list of parameters.
template <Index In = any_width, Index Out = In>
class LayerBase {
public:
  static constexpr Index static_in = In;
  static constexpr Index static_out = Out;

  LayerBase() : LayerBase(In, Out) {}

  LayerBase(Index in, Index out)
      : in_(checked("the input width", In, in)), out_(checked("the output width", Out, out)) {}

  Index in() const { return in_; }
  Index out() const { return out_; }

  void parameters(ParameterVisitor& /*visitor*/) {}

private:
  static Index checked(const char* name, Index declared, Index given) {
    return declared < dynamic ? declared : checked_extent(name, declared, given);
  }

  Index in_;
  Index out_;
};

template <class L>
concept HasWidths = requires(const L& layer) {
  { L::static_in } -> std::convertible_to<Index>;
  { L::static_out } -> std::convertible_to<Index>;
  { layer.in() } -> std::same_as<Index>;
  { layer.out() } -> std::same_as<Index>;
};

template <class L>
concept Layer = HasWidths<L> && std::move_constructible<L> &&
                requires(L& layer, ParameterVisitor& visitor) { layer.parameters(visitor); };

namespace detail {

template <class>
inline constexpr bool is_tensor = false;
template <Scalar T>
inline constexpr bool is_tensor<Tensor<T>> = true;

template <class V>
inline constexpr bool is_value = is_tensor<V>;
template <class... Items>
inline constexpr bool is_value<std::tuple<Items...>> = (is_value<Items> && ...);

template <class Visit, class V>
inline constexpr bool visits = Callable<const Visit&, V&>;
template <class Visit, class... Items>
inline constexpr bool visits<Visit, std::tuple<Items...>> = (visits<Visit, std::remove_reference_t<Items>> && ...);
template <class Visit, class... Items>
inline constexpr bool visits<Visit, const std::tuple<Items...>> = visits<Visit, std::tuple<const Items...>>;

/// It can be called on a V, or if that is a tuple on each of its items.
template <class Visit, class V>
concept VisitorOf = visits<Visit, std::remove_reference_t<V>>;

}  // namespace detail

/// What flows between layers: a tensor, or a tuple of values. Its gradient has the same type.
template <class V>
concept Value = detail::is_value<V>;

/// Calls `visit` on each tensor of a value, in order.
template <class V, detail::VisitorOf<V> Visit>
  requires Value<std::remove_const_t<V>>
void for_each_tensor(V& value, const Visit& visit) {
  if constexpr (detail::is_tensor<std::remove_const_t<V>>) {
    visit(value);
  } else {
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  }
}

namespace detail {

/// The grid of a value's first tensor that has one.
template <Value V>
std::optional<SampleGrid> grid_of(const V& value) {
  std::optional<SampleGrid> grid;
  for_each_tensor(value, [&](const auto& tensor) { grid = grid ? grid : tensor.grid(); });
  return grid;
}

}  // namespace detail

/// What `forward` returns: the output, and what `backward` will need.
template <Value Y, detail::Movable S>
struct Forward {
  using Output = Y;
  using Saved = S;
  Y output;
  S saved;
};

template <Value Y, detail::Movable S>
Forward(Y, S) -> Forward<Y, S>;

/// A Context, of any device and precision.
template <class C>
concept LayerContext = Floating<typename C::Element> && requires(C& context) { context.sink(); };

/// The activations of context C.
template <LayerContext C>
using TensorOf = Tensor<typename C::Element>;

/// What becomes of a layer's output.
template <LayerContext C>
struct Ending {
  TensorOf<C> addend{};  ///< unless it is empty, the layer returns y + addend: a Residual's input
  bool wanted = true;    ///< if false, the layer may return an empty y: a Checkpoint only needs what it saves
};

namespace detail {

/// The x or dy of a linear map in context C: a TensorOf<C>, unless its precision has FP8.
template <LayerContext C>
using OperandOf = typename C::Operand;

template <class L, class C, class X>
concept TakesEnding = requires(const L& layer, C& ctx, X x, Ending<C> ending) { layer.forward(ctx, x, ending); };

/// Whether a layer can be given X. A combinator asks its first layers, so a wrong input is found without an error
/// from deep inside the net.
template <class L, class C, class X>
concept Takes = TakesEnding<L, C, X> || requires(const L& layer, C& ctx, X x) { layer.forward(ctx, std::move(x)); };

template <class L, class C, class Saved, class Y>
concept TakesAddend = requires(const L& layer, C& ctx, Saved saved, Y dy, TensorOf<C> addend) {
  layer.backward(ctx, std::move(saved), dy, addend);
};

}  // namespace detail

/// The specialisations of this trait fuse two neighbours in a stack. Each has `enabled = true`, widths,
/// `forward` and `backward`, and is made from references to the two. The parameters stay with their layers. A fusion
/// may be the `First` of another, which must then keep a copy of it.
template <HasWidths First, HasWidths Second>
struct Fusion {
  static constexpr bool enabled = false;
};

}  // namespace laminate
