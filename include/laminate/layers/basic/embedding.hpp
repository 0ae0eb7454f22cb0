#pragma once

#include <laminate/layers/context.hpp>

namespace laminate {

namespace detail {

/// Source: the table's row for each id, or zeros for an id that has none.
template <Floating T, RangeCheck::Of Kind = RangeCheck::Of::token>
struct LookUp {
  using Element = T;
  View<const T> table;
  View<const Token> ids;
  RangeCheck in_range;

  template <int W>
  LAMINATE_HD Pack<RealOf<T>, W> operator()(Cell<W> at) const {
    const Token id = ids(at.row, 0);
    if (!in_range(Kind, id, table.rows)) return {};
    const Cell<W> own{id, at.col};
    return table.stride % row_padding == 0 ? load(table, own) : load_unpadded(table, own);
  }
};

}  // namespace detail

/// y[i] = W[ids[i]], with W [Vocabulary, Width]. Saves the ids. To share W with the head, use Tied.
template <Index Vocabulary = dynamic, Index Width = dynamic>
struct Embedding : LayerBase<1, Width> {
  struct Options {
    Index vocabulary = Vocabulary;
    Index width = Width;
    Init init = Init::normal(0.02);
    std::optional<Token> padding{};  ///< a token whose row gets no gradient from being looked up
  };

  Parameter weight;
  std::optional<Token> padding;

  Embedding() : Embedding(Options{}) {}

  explicit Embedding(const Options& options)
      : LayerBase<1, Width>(1, options.width),
        weight(Parameter::table(checked_extent("the vocabulary", Vocabulary, options.vocabulary), options.width,
                                options.init)),
        padding(options.padding) {
    require(padding.value_or(0) >= 0 && padding.value_or(0) < weight.rows(), "the padding token ", padding.value_or(0),
            " is outside the vocabulary of ", weight.rows());
  }

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <LayerContext C>
  auto forward(C& ctx, Tensor<Token> ids) const {
    auto y = ctx.tensor(ids.rows(), this->out());
    ctx.map("embedding", y.rows(), y.cols(),
            detail::LookUp<typename C::Element>{ctx.table(weight), ids, ctx.range_check()}, Store(y.view()));
    ctx.add_adapted_rows(weight, ids, y.view());
    return Forward{std::move(y), std::move(ids)};
  }

  template <LayerContext C>
  Tensor<Token> backward(C& ctx, Tensor<Token> ids, TensorOf<C> dy) const {
    ctx.table_gradient(weight, ids, dy, padding);
    return {};
  }
};

}  // namespace laminate
