#pragma once

#include <laminate/layers/context.hpp>

namespace laminate {

namespace detail {

/// Source: each sequence of x, which has `length` rows, after one row of `token`.
template <Floating T>
struct AfterToken {
  using Element = T;
  View<const T> x;
  View<const T> token;
  Index length;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const Index sequence = at.row / (length + 1);
    return at.row == sequence * (length + 1) ? load_vector(token, at) : load(x, Cell<W>{at.row - sequence - 1, at.col});
  }
};

/// Source: the reverse, y without the first row of each sequence.
template <Floating T>
struct WithoutToken {
  using Element = T;
  View<const T> y;
  Index length;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return load(y, Cell<W>{at.row + at.row / length + 1, at.col});
  }
};

}  // namespace detail

/// Puts a learned row in front of each sequence or image, as a vision transformer does. Saves nothing.
template <Index Width = dynamic>
struct ClassToken : LayerBase<Width, Width> {
  struct Options {
    Index width = Width;
    Init init = Init::normal(0.02);
  };

  Parameter weight;

  ClassToken() : ClassToken(Options{}) {}

  explicit ClassToken(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width), weight(Parameter::vector(options.width, options.init)) {}

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const Sequences& sequences = ctx.sequences();
    detail::require_sequences(sequences, x.rows(), "ClassToken");
    require(!sequences.positions && !sequences.lengths,
            "ClassToken takes neither packed documents nor padding: begin each with a token of the vocabulary instead");
    auto y = ctx.tensor(x.rows() + x.rows() / sequences.length, x.cols());
    ctx.map("class token", y.rows(), y.cols(),
            detail::AfterToken<typename C::Element>{x, ctx.weight(weight), sequences.length}, Store(y.view()));
    y.set_grid({1, sequences.length + 1});
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    using T = typename C::Element;
    const Index length = ctx.sequences().length;
    const Index count = dy.rows() / (length + 1);
    auto dx = ctx.wants_input_gradient() ? ctx.tensor(count * length, dy.cols()) : Tensor<T>{};
    if (dx)
      ctx.map("class token gradient", dx.rows(), dx.cols(), detail::WithoutToken<T>{dy, length}, Store(dx.view()));
    if (ctx.learns(weight)) {
      const View<const T> firsts{dy.view().data, count, dy.cols(), (length + 1) * dy.view().stride};
      ctx.sink().add_dense(weight, ctx.column_sums("class token gradient", count, dy.cols(), Read<T>{firsts}));
    }
    return dx;
  }
};

}  // namespace laminate
