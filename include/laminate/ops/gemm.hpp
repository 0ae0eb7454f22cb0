#pragma once
/// Describes a GEMM to either back end.

#include <laminate/core/view.hpp>
#include <span>

namespace laminate {

/// Which operand is transposed. These three are all that training needs.
enum class Form : std::uint8_t {
  abt,  ///< A Bᵀ: a forward pass, x Wᵀ
  ab,   ///< A B: an input gradient, dy W
  atb,  ///< Aᵀ B: a weight gradient, dyᵀ x
};

/// The two operands of a GEMM.
template <Floating T>
struct Factors {
  View<const T> a;
  View<const T> b;
};

template <Floating T>
using Operands = Factors<T>;

namespace detail {

/// A sum of GEMMs of one form and one result shape, whose K may differ.
template <Form F, Floating T>
struct Gemm {
  /// Whether an operand is K-major: its rows, in memory, run along the summed index.
  static constexpr bool a_k_major = F != Form::atb;
  static constexpr bool b_k_major = F == Form::abt;

  std::span<const Factors<T>> terms;

  static Index k_of(const Factors<T>& term) { return a_k_major ? term.a.cols : term.a.rows; }

  Index rows() const { return a_k_major ? terms[0].a.rows : terms[0].a.cols; }
  Index cols() const { return b_k_major ? terms[0].b.rows : terms[0].b.cols; }

  Index k() const {
    Index total = 0;
    for (const auto& term : terms) total += k_of(term);
    return total;
  }

  /// The parts of a term that make one block of the result.
  static Factors<T> block_of(const Factors<T>& term, Index row, Index height, Index col, Index width) {
    return {a_k_major ? term.a.slice_rows(row, height) : term.a.slice_cols(row, height),
            b_k_major ? term.b.slice_rows(col, width) : term.b.slice_cols(col, width)};
  }

  /// The part of a term that sums over `count` of its K, from `first` on.
  static Factors<T> slice_k(const Factors<T>& term, Index first, Index count) {
    return {a_k_major ? term.a.slice_cols(first, count) : term.a.slice_rows(first, count),
            b_k_major ? term.b.slice_cols(first, count) : term.b.slice_rows(first, count)};
  }

  void check() const {
    require(!terms.empty(), "product: there are no terms");
    for (const auto& term : terms) {
      const Gemm one{{&term, 1}};
      require(k_of(term) == (b_k_major ? term.b.cols : term.b.rows) && one.rows() == rows() && one.cols() == cols(),
              "product: factors of [", term.a.rows, ", ", term.a.cols, "] and [", term.b.rows, ", ", term.b.cols,
              "] do not make a result of [", rows(), ", ", cols(), "]");
    }
  }
};

/// `count` GEMMs of one shape, as a block-diagonal weight needs. A matrix with a row for each token is cut into
/// blocks by columns, and the weight and its gradient by rows. Blocks need no alignment.
template <Form F, Floating T>
struct BlockGemm {
  using Out = std::conditional_t<F == Form::atb, RealOf<T>, T>;

  Factors<T> whole;
  View<Out> out;
  Index count;

  Factors<T> term(Index block) const {
    return {by_cols(whole.a, block), F == Form::atb ? by_cols(whole.b, block) : by_rows(whole.b, block)};
  }

  View<Out> result(Index block) const { return F == Form::atb ? by_rows(out, block) : by_cols(out, block); }

private:
  template <Floating V>
  View<V> by_rows(View<V> view, Index block) const {
    return view.slice_rows(block * (view.rows / count), view.rows / count);
  }

  template <Floating V>
  View<V> by_cols(View<V> view, Index block) const {
    return view.slice_cols(block * (view.cols / count), view.cols / count);
  }
};

}  // namespace detail
}  // namespace laminate
