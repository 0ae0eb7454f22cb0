#pragma once

/// GEMMs that cuBLASLt runs: alone where there is nothing to fuse, and otherwise into fp32 scratch, a block at a time,
/// for an elementwise kernel to run the epilogue on.

#include <laminate/cuda/gemm/blas.cuh>
#include <laminate/cuda/gemm/odd_sizes.cuh>
#include <vector>

namespace laminate::detail::gpu {

/// Where the block of an `extent` that starts at `first` ends. Blocks have at most `most`, a multiple of row_padding or
/// the whole extent. With `whole_cells`, what is left beyond the last whole cell is a block of its own.
inline Index block_end(Index first, Index extent, Index most, bool whole_cells) {
  const Index even = whole_cells ? extent / row_padding * row_padding : extent;
  return first < even ? std::min(even, first + most) : extent;
}

/// The terms, split along K wherever an operand would have too many rows for cuBLASLt.
template <Form F, Floating T>
std::vector<Factors<T>> blas_terms(const Gemm<F, T>& gemm) {
  if constexpr (F == Form::abt) return {gemm.terms.begin(), gemm.terms.end()};
  std::vector<Factors<T>> parts;
  for (const auto& [a, b] : gemm.terms) {
    const Index most = most_blas_rows(std::max(b.stride, F == Form::atb ? a.stride : 0));
    for (Index first = 0; first < b.rows; first += most)
      parts.push_back(gemm.slice_k({a, b}, first, std::min(most, b.rows - first)));
  }
  return parts;
}

/// out = the GEMM + addend, unless that is empty. It is formed in blocks if a matrix would have too many rows. `fp8`
/// applies only to the first term.
template <Form F, Floating T, Floating Out>
void gemm_on_blas(CudaQueue& queue, std::string_view name, Path path, const Gemm<F, T>& gemm, View<Out> out,
                  View<const Out> addend, Fp8Scales fp8 = {}) {
  const std::size_t bytes = blas_workspace_bytes(out.rows, out.cols);
  const Allocation workspace = queue.allocate_bytes(bytes);
  const bool splits = has_slow_remainder(gemm);
  const auto add_term = [&](const Factors<T>& term) {
    const Index height = most_blas_rows(std::max(out.stride, F == Form::atb ? 0 : term.a.stride));
    const Index width = F == Form::abt ? most_blas_rows(term.b.stride) : out.cols;
    for (Index row = 0; row < out.rows; row += height) {
      for (Index col = 0, end = 0; col < out.cols; col = end) {
        end = block_end(col, out.cols, width, splits);
        const Index rows = std::min(height, out.rows - row);
        const auto block = [&](auto view) {
          return view ? view.slice_rows(row, rows).slice_cols(col, end - col) : view;
        };
        const auto [a, b] = gemm.block_of(term, row, rows, col, end - col);
        blas_gemm(queue, name, path, {F, a, b, block(out), block(addend), {}, fp8}, {workspace.get(), bytes});
      }
    }
    addend = out;
  };
  for (const auto& term : blas_terms(gemm)) {
    // K's remainder goes first. It is a small part of the result, so rounding it on the way loses next to nothing.
    const Index k = gemm.k_of(term);
    const Index even = block_end(0, k, k, splits);
    if (even < k) add_term(gemm.slice_k(term, even, k - even));
    add_term(gemm.slice_k(term, 0, even));
    fp8 = {};
  }
}

/// Launches the epilogue on a block of accumulators, whose first is at (row, col) of the result.
using BlockEpilogue = FunctionRef<void(cudaStream_t, View<const float> block, Index row, Index col)>;

template <Form F, Floating T>
void gemm_through_scratch(CudaQueue& queue, std::string_view name, const Gemm<F, T>& gemm, BlockEpilogue epilogue,
                          Fp8Scales fp8 = {}) {
  const auto even_part = [](Index extent, Index most) {
    return std::min(extent, round_up<Index>(ceil_div(extent, ceil_div(extent, most)), 256));
  };
  const Index width = even_part(gemm.cols(), std::max<Index>(4096, scratch_elements / gemm.rows()));
  const Index height = even_part(gemm.rows(), std::max<Index>(1, scratch_elements / width));
  const PaddedGemm padded(queue, gemm, sizeof(float));
  const auto formed = [&](Index extent, bool even) { return even ? round_up(extent, row_padding) : extent; };
  const bool even_rows = is_ragged(gemm);
  const bool even_cols = even_rows || padded.gemm().cols() % row_padding == 0;
  const auto scratch = queue.allocate<float>(formed(height, even_rows), width);
  std::vector<Factors<T>> terms(gemm.terms.size());
  for (Index row = 0; row < gemm.rows(); row += height) {
    for (Index col = 0; col < gemm.cols(); col += width) {
      const auto block = scratch.view()
                             .slice_rows(0, std::min(height, gemm.rows() - row))
                             .slice_cols(0, std::min(width, gemm.cols() - col));
      const View<float> whole{block.data, formed(block.rows, even_rows), formed(block.cols, even_cols), block.stride};
      for (std::size_t i = 0; i < terms.size(); ++i)
        terms[i] = gemm.block_of(padded.gemm().terms[i], row, whole.rows, col, whole.cols);
      gemm_on_blas<F, T, float>(queue, name, Path::portable, {terms}, whole, {}, fp8);
      queue.launch(name, [&](cudaStream_t stream) { epilogue(stream, block, row, col); });
    }
  }
}

}  // namespace laminate::detail::gpu
