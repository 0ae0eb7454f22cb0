#pragma once
/// A weight's gradient, in whichever form its layers produced it.

#include <laminate/core/functor.hpp>
#include <laminate/ops/dispatch.hpp>
#include <laminate/ops/gemm.hpp>
#include <laminate/ops/partial_sums.hpp>
#include <laminate/optim/fp8_products.hpp>
#include <laminate/optim/narrow_sum.hpp>
#include <laminate/runtime/queue.hpp>
#include <vector>

namespace laminate::detail {

/// Source: row i is row first[i] of `sums`, or zeros if that is −1, as for an embedding's gradient from sum_by_id.
template <std::floating_point R>
struct ScatteredRows {
  using Element = R;
  View<const Token> first;
  SumOfParts<R> sums;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const Token row = first(at.row, 0);
    return row < 0 ? Pack<R, W>{} : sums(Cell<W>{row, at.col});
  }
};

/// One element of those rows, or if `first` is empty of `sums` themselves, which must have one part.
template <std::floating_point R>
struct ScatteredElement {
  ScatteredRows<R> rows;

  LAMINATE_HD R operator()(Index row, Index col) const {
    const Index own = rows.first ? rows.first(row, 0) : row;
    return own < 0 ? 0 : rows.sums.parts(own, col);
  }
};

/// For `each` over cells: adds only the rows that were looked up.
template <std::floating_point R, Epilogue Sum>
struct AddScatteredRows {
  ScatteredRows<R> rows;
  Sum total;

  LAMINATE_HD void operator()(Index row, Index cell) const {
    const Cell<row_padding> at{row, cell * row_padding};
    Sum own = total;
    if (rows.first(row, 0) >= 0 && own.begin()) own.finish(at, rows(at), own.fetch(at));
  }
};

/// Holds exactly one of five forms, and keeps alive the tensors that it is made of.
template <Floating T>
struct Gradient {
  using R = RealOf<T>;

  /// dW = dyᵀ x
  struct Pair {
    Tensor<T> dy;
    Tensor<T> x;
    Fp8Matrix dy_codes{};  ///< with `fp8`, the two transposes take their place
    Fp8Matrix x_codes{};
  };

  /// The same for each group of rows, and its block of dW.
  struct GroupedPair : Pair {
    Dispatch dispatch;
  };

  Index rows = 0;
  Index cols = 0;
  std::vector<Pair> pairs{};  ///< the first form: the operands of GEMMs that have not run, to be summed
  Tensor<R> dense{};          ///< the second: the values
  Tensor<Token> first{};      ///< the third, with `sums`: the values, in the rows that ScatteredRows finds
  PartialSums<R> sums{};

  /// The fourth: the operands of grouped GEMMs. They can only be added to a dense gradient, by `add_grouped`. That is a
  /// function pointer, so that a net without grouped GEMMs does not compile their kernels.
  std::vector<GroupedPair> grouped{};
  void (*add_grouped)(Queue& ops, const Gradient& gradient, View<R> total, bool replace) = nullptr;

  Tensor<T> narrow{};   ///< the fifth, only if T is narrow: the values, as NarrowSum leaves them
  bool normed = false;  ///< the GEMM that finished `narrow` has already added its squares to the step's norm

  const Fp8Products<T>* fp8 = nullptr;  ///< unless it is null, the first form's GEMMs run in FP8

  explicit operator bool() const { return !pairs.empty() || dense || first || !grouped.empty() || narrow; }

  ScatteredRows<R> scattered() const { return {first, sums.source()}; }

  /// The summed length of the first form's GEMMs.
  Index k() const {
    Index total = 0;
    for (const Pair& pair : pairs) total += fp8 != nullptr ? pair.x_codes.view().k : pair.x.rows();
    return total;
  }

  std::vector<Factors<T>> terms() const {
    std::vector<Factors<T>> all;
    all.reserve(pairs.size());
    for (const Pair& pair : pairs) all.push_back({pair.dy, pair.x});
    return all;
  }

  std::vector<Fp8Factors> fp8_terms() const {
    std::vector<Fp8Factors> all;
    all.reserve(pairs.size());
    for (const Pair& pair : pairs) all.push_back({pair.dy_codes.view(), pair.x_codes.view()});
    return all;
  }

  /// The gradient of some of the weight's rows. `top` must be a multiple of fp8_block, and the form not the fourth.
  Gradient slice_rows(Index top, Index count) const {
    Gradient slice = *this;
    slice.rows = count;
    for (Pair& pair : slice.pairs) {
      if (pair.dy) pair.dy = pair.dy.slice_cols(top, count);
      if (pair.dy_codes) pair.dy_codes = pair.dy_codes.slice_rows(top, count);
    }
    if (dense) slice.dense = dense.slice_rows(top, count);
    if (first) slice.first = first.slice_rows(top, count);
    if (narrow) slice.narrow = narrow.slice_rows(top, count);
    return slice;
  }

  std::size_t bytes() const {
    std::size_t total = dense.bytes() + first.bytes() + sums.parts.bytes() + narrow.bytes();
    for (const Pair& pair : pairs)
      total += pair.dy.bytes() + pair.x.bytes() + pair.dy_codes.bytes() + pair.x_codes.bytes();
    return total;
  }

  /// Keeps the arena from reusing its memory while work on a side stream reads it.
  void pin(Streams& streams) const {
    for (const Allocation& memory : {dense.memory(), first.memory(), sums.parts.memory(), narrow.memory()})
      streams.pin(memory);
    const auto pin_pair = [&](const Pair& pair) {
      for (const Allocation& memory :
           {pair.dy.memory(), pair.x.memory(), pair.dy_codes.memory(), pair.x_codes.memory()})
        streams.pin(memory);
    };
    for (const Pair& pair : pairs) pin_pair(pair);
    for (const GroupedPair& pair : grouped) {
      pin_pair(pair);
      streams.pin(pair.dispatch.spans.memory());
    }
  }

  /// Passes the gradient's values to `epilogue`. If it is a GEMM, the values never reach memory. Only with `MayBeFp8`
  /// may it be in FP8.
  template <bool MayBeFp8 = false, Operations Ops, Epilogue E>
  void into(Ops& ops, std::string_view name, const E& epilogue) const {
    if (dense) return ops.map(name, rows, cols, Read<R>{dense}, epilogue);
    if (first) return ops.map(name, rows, cols, scattered(), epilogue);
    if constexpr (ElementTraits<T>::is_narrow) {
      if (narrow) return ops.template map_aside<T>(name, narrow, epilogue);
    }
    if constexpr (MayBeFp8) {
      if (fp8 != nullptr) return ops.template fp8_product<Promotion::each_block>(name, fp8_terms(), epilogue);
    }
    ops.template product<Form::atb, T>(name, terms(), epilogue);
  }

  /// The first form's GEMM, which adds the squares that `sum` returns to `*squares`, unless that is null.
  template <Operations Ops>
  void into_summing(Ops& ops, std::string_view name, const NarrowSum<R>& sum, double* squares) const {
    if (fp8 != nullptr) return fp8->into_narrow(ops, name, fp8_terms(), sum, squares);
    ops.template summed_product<Form::atb, T>(name, terms(), sum, squares);
  }

  /// Adds the gradient to `total`, or with `replace` overwrites it.
  template <Operations Ops>
  void add_to(Ops& ops, View<R> total, bool replace) const {
    if (!grouped.empty()) return add_grouped(ops, *this, total, replace);
    if (fp8 != nullptr) return fp8->into_dense(ops, fp8_terms(), {{}, total, !replace});
    if (replace) return into(ops, "gradient", Store(total));
    const StoreSum<R> sum(total, total);
    if (!first) return into(ops, "gradient", sum);
    add_looked_up_rows(ops, sum);
  }

  /// The same for a narrow sum, and the first or the third form. The first also adds the new sum's squares to
  /// `*squared_norm`, unless that is null.
  template <Operations Ops>
  void add_to(Ops& ops, const NarrowSum<R>& sum, double* squared_norm) const {
    if (!first) return into_summing(ops, squared_norm != nullptr ? "gradient + norm" : "gradient", sum, squared_norm);
    if (sum.add) return add_looked_up_rows(ops, sum);
    ops.map("gradient", rows, cols, scattered(), sum);
  }

private:
  template <Operations Ops, Epilogue Sum>
  void add_looked_up_rows(Ops& ops, const Sum& sum) const {
    ops.each("gradient", rows, ceil_div(cols, row_padding), AddScatteredRows<R, Sum>{scattered(), sum});
  }
};

}  // namespace laminate::detail
