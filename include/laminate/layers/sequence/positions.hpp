#pragma once

#include <laminate/layers/basic/embedding.hpp>

namespace laminate {

namespace detail {

/// For `each` over rows: a row's place in its sequence.
struct NumberRows {
  View<Token> positions;
  Index length;

  LAMINATE_HD void operator()(Index row, Index /*col*/) const { positions(row, 0) = static_cast<Token>(row % length); }
};

}  // namespace detail

/// y = x + W[position], with W [Count, Width]. A position is the batch's, or else the row's place in its sequence or
/// image. Saves the positions.
template <Index Count = dynamic, Index Width = dynamic>
struct LearnedPositions : LayerBase<Width, Width> {
  struct Options {
    Index count = Count;
    Index width = Width;
    Init init = Init::normal(0.02);
  };

  Parameter weight;

  LearnedPositions() : LearnedPositions(Options{}) {}

  explicit LearnedPositions(const Options& options)
      : LayerBase<Width, Width>(options.width, options.width),
        weight(Parameter::table(checked_extent("the number of positions", Count, options.count), options.width,
                                options.init)) {}

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    using T = typename C::Element;
    const Sequences& sequences = ctx.sequences();
    detail::require_continued_sequences(sequences, x.rows(), "LearnedPositions");
    Tensor<Token> positions = sequences.positions;
    if (!positions) {
      require(sequences.length <= weight.rows(), "sequences of ", sequences.length, " are longer than the ",
              weight.rows(), " learned positions");
      positions = ctx.template allocate<Token>(x.rows(), 1);
      ctx.each("number rows", x.rows(), 1, detail::NumberRows{positions.view(), sequences.length});
    }
    auto y = ctx.overwrite(x);
    ctx.map("positions", x.rows(), x.cols(),
            detail::LookUp<T, RangeCheck::Of::position>{ctx.table(weight), positions, ctx.range_check()},
            StoreSum<T>(y.view(), x));
    ctx.add_adapted_rows(weight, positions, y.view());
    return Forward{std::move(y), std::move(positions)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Tensor<Token> positions, TensorOf<C> dy) const {
    ctx.table_gradient(weight, positions, dy, {});
    return dy;
  }
};

}  // namespace laminate
