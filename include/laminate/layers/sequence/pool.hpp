#pragma once

#include <laminate/layers/context.hpp>

namespace laminate {

enum class PoolKind : std::uint8_t { mean, max, first, last };

namespace detail {

/// For `each` over sequences: finds the rows of each document, and the document of each row.
struct FindDocuments {
  Index length;
  Index documents;              ///< the most in a sequence
  View<const Token> positions;  ///< or empty
  View<const Token> lengths;    ///< or empty
  View<Token> spans;            ///< for each row of the output: the first row that it pools, and how many
  View<Token> owners;           ///< for each row of the input: its row of the output, or −1 in the padding
  RangeCheck check;

  LAMINATE_HD void operator()(Index sequence, Index /*col*/) const {
    for (Index own = 0; own < documents; ++own) spans(sequence * documents + own, 1) = 0;
    const Index end = lengths ? lengths(sequence, 0) : length;
    Token found = 0;
    for (Index t = 0; t < length; ++t) {
      const Index row = sequence * length + t;
      const bool starts = t < end && (t == 0 || (positions && positions(row, 0) == 0));
      found += starts ? 1 : 0;
      const Index owner = t < end && found <= documents ? sequence * documents + found - 1 : -1;
      owners(row, 0) = static_cast<Token>(owner);
      if (owner >= 0 && starts) spans(owner, 0) = static_cast<Token>(row);
      if (owner >= 0) spans(owner, 1) += 1;
    }
    if (found > documents) check.fail(RangeCheck::Of::documents, found, documents);
  }
};

/// For `each` over the output. Unless it takes the mean, it notes in `chosen` which row each element came from.
template <PoolKind Kind, Floating T>
struct PoolRows {
  using R = RealOf<T>;
  View<const T> x;
  View<const Token> spans;
  View<T> y;
  View<Token> chosen;

  LAMINATE_HD void operator()(Index row, Index col) const {
    const Token count = spans(row, 1);
    if (count == 0) {
      y(row, col) = convert<T>(R{0});
      return;
    }
    const Token first = spans(row, 0);
    Token best = Kind == PoolKind::last ? first + count - 1 : first;
    R result = convert<R>(x(best, col));
    for (Token own = first + 1; (Kind == PoolKind::mean || Kind == PoolKind::max) && own < first + count; ++own) {
      const R value = convert<R>(x(own, col));
      if (Kind == PoolKind::mean) {
        result += value;
      } else if (math::exceeds(value, result)) {
        result = value;
        best = own;
      }
    }
    y(row, col) = convert<T>(Kind == PoolKind::mean ? result / static_cast<R>(count) : result);
    if (chosen) chosen(row, col) = best;
  }
};

/// For `each` over dx. `chosen` is empty for a mean.
template <Floating T>
struct SpreadPooled {
  using R = RealOf<T>;
  View<const T> dy;
  View<const Token> spans;
  View<const Token> owners;
  View<const Token> chosen;
  View<T> dx;

  LAMINATE_HD void operator()(Index row, Index col) const {
    const Token owner = owners(row, 0);
    const R gradient = owner >= 0 && (!chosen || chosen(owner, col) == row) ? convert<R>(dy(owner, col)) : 0;
    dx(row, col) = convert<T>(owner >= 0 && !chosen ? gradient / static_cast<R>(spans(owner, 1)) : gradient);
  }
};

}  // namespace detail

/// Reduces each sequence, or each image, to one row, and leaves out its padding. Packed documents get a row each,
/// BatchOptions::documents of them for every sequence, with zeros for those that it lacks. Saves only indices.
template <PoolKind Kind>
struct SequencePool : LayerBase<> {
  struct Saved {
    Tensor<Token> spans;
    Tensor<Token> owners;
    Tensor<Token> chosen;
  };

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const Sequences& sequences = ctx.sequences();
    detail::require_sequences(sequences, x.rows(), "pooling");
    const Index count = x.rows() / sequences.length;
    auto y = ctx.tensor(count * sequences.documents, x.cols());
    Saved saved{ctx.template allocate<Token>(y.rows(), 2), ctx.template allocate<Token>(x.rows(), 1), {}};
    if (Kind != PoolKind::mean && ctx.saves()) saved.chosen = ctx.template allocate<Token>(y.rows(), y.cols());
    ctx.each("find documents", count, 1,
             detail::FindDocuments{sequences.length, sequences.documents, sequences.positions, sequences.lengths,
                                   saved.spans.view(), saved.owners.view(), ctx.range_check()});
    ctx.each("pool", y.rows(), y.cols(),
             detail::PoolRows<Kind, typename C::Element>{x, saved.spans, y.view(), saved.chosen.view()});
    y.set_grid({1, sequences.documents});
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    auto dx = ctx.tensor(saved.owners.rows(), dy.cols());
    ctx.each("pool gradient", dx.rows(), dx.cols(),
             detail::SpreadPooled<typename C::Element>{dy, saved.spans, saved.owners, saved.chosen, dx.view()});
    return dx;
  }
};

using MeanPool = SequencePool<PoolKind::mean>;
using MaxPool = SequencePool<PoolKind::max>;
using FirstTokenPool = SequencePool<PoolKind::first>;
using LastTokenPool = SequencePool<PoolKind::last>;

}  // namespace laminate
