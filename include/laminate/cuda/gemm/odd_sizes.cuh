#pragma once
/// Keeps cuBLASLt away from sizes that are not whole cells, on which it is slow.

#include <laminate/cuda/elementwise/map.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/gemm.hpp>
#include <vector>

namespace laminate::detail::gpu {

/// Unless both operands' rows are whole cells, cuBLASLt gives a weight gradient with a large K to a kernel that is
/// hundreds of times slower. Such a one goes through scratch, which has room for what the padding adds to the result.
template <Form F, Floating T>
bool is_ragged(const Gemm<F, T>& gemm) {
  return F == Form::atb && gemm.k() >= 256 && (gemm.rows() | gemm.cols()) % row_padding != 0;
}

/// In the other forms, cuBLASLt is several times slower unless the result's columns and K are whole cells. Where that
/// would cost more than a launch, the operands are padded, or else the remainder is split off.
template <Form F, Floating T>
bool has_slow_remainder(const Gemm<F, T>& gemm) {
  return F != Form::atb && (gemm.cols() | gemm.k()) % row_padding != 0 &&
         static_cast<double>(gemm.rows() * gemm.cols()) * static_cast<double>(gemm.k()) >= 0x1p28;
}

/// Source: a matrix, with zeros in its padding and beyond.
template <Floating T>
struct ZeroExtended {
  using Element = T;
  View<const T> in;

  template <int W>
  LAMINATE_HD Pack<RealOf<T>, W> operator()(Cell<W> at) const {
    if (at.row >= in.rows || at.col >= in.cols) return {};
    return without_padding(load(in, at), at, in.cols);
  }
};

/// A GEMM with a slow remainder, made even where copying its operands costs less than splitting the remainder off.
/// Splitting K takes two slow passes over the result, and splitting the columns takes one over A. The columns that are
/// added fall in the result's padding.
template <Form F, Floating T>
class PaddedGemm {
public:
  PaddedGemm(CudaQueue& queue, const Gemm<F, T>& gemm, Index result_element_bytes)
      : terms_(gemm.terms.begin(), gemm.terms.end()) {
    if (!has_slow_remainder(gemm)) return;
    const Index rows = gemm.rows();
    const Index operand_bytes = (rows + gemm.cols()) * gemm.k() * Index{sizeof(T)};
    const bool pads_k = gemm.k() % row_padding != 0 && operand_bytes <= 2 * rows * gemm.cols() * result_element_bytes;
    const bool pads_cols = F == Form::ab || pads_k || gemm.cols() <= 2 * rows;
    const Index cols = pads_cols ? round_up(gemm.cols(), row_padding) : gemm.cols();
    for (Factors<T>& term : terms_) {
      const Index k = pads_k ? round_up<Index>(term.a.cols, 64) : term.a.cols;
      if (pads_k) term.a = extended(queue, term.a, rows, k);
      if (F == Form::abt && (pads_k || cols > term.b.rows)) term.b = extended(queue, term.b, cols, k);
      if (F == Form::ab && pads_k) term.b = extended(queue, term.b, k, term.b.cols);
      if (F == Form::ab) term.b.cols = cols;
    }
  }

  Gemm<F, T> gemm() const { return {terms_}; }

  /// Widens a view of the unpadded result to the padded columns.
  template <Floating Out>
  View<Out> widen(View<Out> view) const {
    return view.slice_cols(0, gemm().cols());
  }

private:
  View<const T> extended(CudaQueue& queue, View<const T> in, Index rows, Index cols) {
    const View<T> copy = copies_.emplace_back(queue.allocate<T>(rows, cols)).view();
    queue.launch("pad operand",
                 [&](cudaStream_t stream) { map(stream, rows, cols, ZeroExtended<T>{in}, Store(copy)); });
    return copy;
  }

  std::vector<Factors<T>> terms_;
  std::vector<Tensor<T>> copies_;
};

}  // namespace laminate::detail::gpu
