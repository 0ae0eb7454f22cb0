#pragma once
/// Runs layers one after another, fusing neighbours. Everything here folds over a flat pack: nothing
/// recurses, so a long stack meets no limit of the compiler's.

#include <array>
#include <laminate/layers/context.hpp>
#include <utility>

namespace laminate::detail {

template <std::size_t I, Movable T>
struct Item {
  T value;
};

template <class Indices, Movable... Ts>
struct ItemList;

template <std::size_t... Is, Movable... Ts>
struct ItemList<std::index_sequence<Is...>, Ts...> : Item<Is, Ts>... {};

/// A tuple without the nested bases of std::tuple.
template <Movable... Ts>
using Items = ItemList<std::index_sequence_for<Ts...>, Ts...>;

template <std::size_t I, Movable T>
T& item(Item<I, T>& holder) {
  return holder.value;
}

template <std::size_t I, Movable T>
const T& item(const Item<I, T>& holder) {
  return holder.value;
}

template <std::size_t I, Movable... Ts>
using TypeAt = std::remove_reference_t<decltype(item<I>(std::declval<Items<Ts...>&>()))>;

/// `Piped{x} >> f >> g` gives Piped{g(f(x))}. Each value is dropped as soon as the next exists.
template <Value V>
struct Piped {
  V value;

  template <Callable<V> Next>
  auto operator>>(const Next& next) && {
    return Piped<decltype(next(std::move(value)))>{next(std::move(value))};
  }
};

/// The widths along a stack, at compile time or at construction.
struct WidthWalk {
  Index in = any_width;
  Index out = any_width;
  std::size_t layers = 0;
  bool agrees = true;
  Index expected = 0;  ///< unless it agrees: what layer number `layers` wants in place of `out`

  constexpr WidthWalk& then(Index next_in, Index next_out) {
    if (!agrees) return *this;
    if (out > 0 && next_in > 0 && out != next_in) {
      agrees = false;
      expected = next_in;
      return *this;
    }
    if (out == any_width) in = next_in;
    if (next_out != any_width) out = next_out;
    ++layers;
    return *this;
  }
};

template <HasWidths... Layers>
constexpr WidthWalk static_widths() {
  WidthWalk walk;
  (walk.then(Layers::static_in, Layers::static_out), ...);
  return walk;
}

template <std::size_t LayerIndex, Index Receives, Index Expects>
inline constexpr bool widths_agree = false;

/// Layers that belong to someone else, run as one.
template <HasWidths... Layers>
class Chain : public LayerBase<any_width, unknown_width> {
  static constexpr std::size_t size = sizeof...(Layers);

  template <std::size_t I>
  using LayerAt = TypeAt<I, Layers...>;

  template <std::size_t I>
  using PairAt = Fusion<LayerAt<I>, LayerAt<I + 1>>;

  /// How many layers fuse, from number I on: 1, 2 or 3.
  template <std::size_t I>
  static constexpr std::size_t fused_from() {
    if constexpr (I + 1 < size) {
      if constexpr (PairAt<I>::enabled && I + 2 < size) {
        return Fusion<PairAt<I>, LayerAt<I + 2>>::enabled ? 3 : 2;
      }
      return PairAt<I>::enabled ? 2 : 1;
    }
    return 1;
  }

  /// A stage is one layer, or some that fuse. They are taken from the front.
  struct Stages {
    std::array<std::size_t, size> first{};
    std::size_t count = 0;
  };

  template <std::size_t... Is>
  static constexpr Stages find_stages(std::index_sequence<Is...> /*layers*/) {
    const std::array<std::size_t, size> fused{fused_from<Is>()...};
    Stages found;
    for (std::size_t i = 0; i < size; i += fused[i]) found.first[found.count++] = i;
    return found;
  }

  static constexpr Stages stages = find_stages(std::index_sequence_for<Layers...>{});

  template <std::size_t I, std::size_t Count = fused_from<I>()>
  struct StageAt {
    using Front = StageAt<I, Count - 1>;
    using type = Fusion<typename Front::type, LayerAt<I + Count - 1>>;
    static type of(const Chain& chain) { return type(Front::of(chain), *item<I + Count - 1>(chain.layers_)); }
  };

  template <std::size_t I>
  struct StageAt<I, 1> {
    using type = LayerAt<I>;
    static const type& of(const Chain& chain) { return *item<I>(chain.layers_); }
  };

  template <std::size_t S>
  struct Stage : StageAt<stages.first[S]> {};

  /// What stage S returns. Asked for in order, each finds the one before it already worked out.
  template <LayerContext C, Value X, std::size_t S>
  struct Flow {
    using Result = ForwardOf<typename Stage<S>::type, C, typename Flow<C, X, S - 1>::Result::Output>;
  };

  template <LayerContext C, Value X>
  struct Flow<C, X, 0> {
    using Result = ForwardOf<typename Stage<0>::type, C, X>;
  };

  template <LayerContext C, std::size_t S, Movable Traces>
  struct StepForward {
    const Chain& chain;
    C& ctx;
    Traces& traces;
    Ending<C>& ending;

    template <Value X>
    auto operator()(X x) const {
      const auto scope = ctx.within(*item<stages.first[S]>(chain.layers_));  // a fusion has no name of its own
      auto result =
          ctx.forward(Stage<S>::of(chain), std::move(x), S + 1 == stages.count ? std::move(ending) : Ending<C>{});
      item<S>(traces) = std::move(result.saved);
      return std::move(result.output);
    }
  };

  template <LayerContext C, std::size_t S, Movable Traces>
  struct StepBackward {
    const Chain& chain;
    C& ctx;
    Traces& traces;
    TensorOf<C>& addend;

    template <Value Y>
    auto operator()(Y dy) const {
      const auto scope = ctx.within(*item<stages.first[S]>(chain.layers_));
      return ctx.backward(Stage<S>::of(chain), std::move(item<S>(traces)), std::move(dy),
                          S == 0 ? std::move(addend) : TensorOf<C>{});
    }
  };

  template <LayerContext C, Value X, std::size_t... Ss>
  auto forward_stages(C& ctx, X x, Ending<C>& ending, std::index_sequence<Ss...> /*stages*/) const {
    using Traces = Items<typename Flow<C, X, Ss>::Result::Saved...>;
    Traces traces;
    auto y = (Piped<X>{std::move(x)} >> ... >> StepForward<C, Ss, Traces>{*this, ctx, traces, ending}).value;
    return Forward{std::move(y), std::move(traces)};
  }

  template <LayerContext C, Movable Traces, Value Y, std::size_t... Ss>
  auto backward_stages(C& ctx, Traces& traces, Y dy, TensorOf<C>& addend, std::index_sequence<Ss...> /*stages*/) const {
    return (Piped<Y>{std::move(dy)} >> ... >>
            StepBackward<C, stages.count - 1 - Ss, Traces>{*this, ctx, traces, addend})
        .value;
  }

public:
  using FirstStage = typename Stage<0>::type;

  explicit Chain(const Layers&... layers) : layers_{{&layers}...} {}

  template <LayerContext C, Value X>
  auto forward(C& ctx, X x, Ending<C> ending) const {
    return forward_stages(ctx, std::move(x), ending, std::make_index_sequence<stages.count>{});
  }

  template <LayerContext C, Movable Traces, Value Y>
  auto backward(C& ctx, Traces traces, Y dy, TensorOf<C> addend) const {
    return backward_stages(ctx, traces, std::move(dy), addend, std::make_index_sequence<stages.count>{});
  }

private:
  Items<const Layers*...> layers_;
};

}  // namespace laminate::detail
