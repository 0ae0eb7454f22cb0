#pragma once
/// The operands of FP8 GEMMs, in the format of core/fp8.hpp. Tensor cores take them only with K along their rows, so
/// every such GEMM is A Bᵀ, and a matrix whose columns are summed over is cast as its transpose.

#include <laminate/core/fp8.hpp>
#include <laminate/core/functor.hpp>
#include <laminate/ops/gemm.hpp>
#include <laminate/runtime/queue.hpp>
#include <span>

namespace laminate::detail {

/// A matrix of [rows, k] codes. It is stored block by block, and each block row by row, so that one is written and
/// read as a single piece of memory. Blocks are filled up with zeros.
struct Fp8View {
  static constexpr Index block_bytes = fp8_block * fp8_block;

  std::uint8_t* codes = nullptr;
  float* scales = nullptr;
  Index rows = 0;
  Index k = 0;

  LAMINATE_HD explicit operator bool() const { return rows != 0; }

  LAMINATE_HD Index k_blocks() const { return ceil_div(k, fp8_block); }
  LAMINATE_HD Index blocks() const { return ceil_div(rows, fp8_block) * k_blocks(); }

  /// The number of the block that holds an element.
  LAMINATE_HD Index block(Index row, Index col) const { return row / fp8_block * k_blocks() + col / fp8_block; }

  LAMINATE_HD float& scale(Index row, Index col) const { return scales[block(row, col)]; }
  LAMINATE_HD std::uint8_t& code(Index row, Index col) const {
    return codes[block(row, col) * block_bytes + row % fp8_block * fp8_block + col % fp8_block];
  }
};

/// A shared handle to such a matrix.
class Fp8Matrix {
public:
  Fp8Matrix() = default;

  Fp8Matrix(Queue& ops, Index rows, Index k) : view_{.rows = rows, .k = k} {
    memory_ = TensorMemory(ops.allocate_bytes(bytes()));
    view_.codes = reinterpret_cast<std::uint8_t*>(memory().get());
    view_.scales = reinterpret_cast<float*>(view_.codes + view_.blocks() * Fp8View::block_bytes);
  }

  explicit operator bool() const { return memory() != nullptr; }
  Fp8View view() const { return *this ? view_ : Fp8View{}; }
  const Allocation& memory() const { return memory_.get(); }
  std::size_t bytes() const {
    return static_cast<std::size_t>(view_.blocks()) * (Fp8View::block_bytes + sizeof(float));
  }

  Fp8Matrix slice_rows(Index first, Index count) const {
    require(first % fp8_block == 0, "an FP8 matrix cannot be cut inside a block");
    Fp8Matrix slice = *this;
    slice.view_ = {&view_.code(first, 0), &view_.scale(first, 0), count, view_.k};
    return slice;
  }

private:
  Fp8View view_;
  TensorMemory memory_;
};

/// Casts the values of a source, rounded to bf16, in either layout or in both. `cols` must be a multiple of 8.
template <Source S>
struct Fp8Cast {
  S source;
  Index cols;
  Fp8View plain;
  Fp8View transposed;
};

/// The two operands of A Bᵀ.
struct Fp8Factors {
  Fp8View a;
  Fp8View b;
  Factors<bf16> tail{};  ///< unless it is empty, a further A Bᵀ in bf16, for a GEMM of one term that promotes seldom
};

/// How often the tensor cores' short sums are added to wider totals. They are rounded towards zero, so a long sum of
/// one sign comes out too small.
enum class Promotion : std::uint8_t {
  each_block,  ///< after each 128 of K, into fp32: for a weight's gradient, whose rows often agree in sign
  seldom,      ///< at least after each 1024, into bf16
};

/// The speed of an FP8 GEMM with its casts, as a multiple of a bf16 one's. It is for planning.
inline constexpr double fp8_speed = 1.5;

inline void check_fp8_terms(std::span<const Fp8Factors> terms) {
  require(!terms.empty(), "product: there are no terms");
  for (const auto& [a, b, tail] : terms) {
    require(a.k == b.k && a.rows == terms[0].a.rows && b.rows == terms[0].b.rows, "product: factors of [", a.rows, ", ",
            a.k, "] and [", b.rows, ", ", b.k, "] do not make a result of [", terms[0].a.rows, ", ", terms[0].b.rows,
            "]");
  }
}

}  // namespace laminate::detail
