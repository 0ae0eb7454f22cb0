#pragma once
/// The squared norm of a gradient, for exact clipping, without storing the gradient.

#include <laminate/ops/gram.hpp>
#include <laminate/optim/gradient.hpp>

namespace laminate::detail {

/// Source: what the pair of uses (i, j) adds to the squared norm, from their two Gram matrices. For i ≠ j that is twice
/// the elementwise product, since it stands for (j, i) too. For i = j the matrices are `symmetric` and only their upper
/// tiles exist, so the tiles above the diagonal count twice and those on it once.
template <std::floating_point R>
struct GramTerms {
  using Element = R;
  SumOfParts<R> a;
  SumOfParts<R> b;
  bool symmetric;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const Index above = symmetric ? at.col / gram_tile - at.row / gram_tile : 1;
    if (above < 0) return {};
    const auto x = a(at);
    const auto y = b(at);
    return lanes<W>([&](int i) { return (above > 0 ? 2 : 1) * x[i] * y[i]; });
  }
};

/// Source: the squares of another source.
template <Source S>
struct Squares {
  using Element = typename S::Element;
  S source;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto x = source(at);
    return times(x, x);
  }
};

/// The time of a weight gradient's GEMM over `k` rows, in FLOPs for each element of the weight.
inline double gemm_cost(Index k, bool fp8) { return 2 * static_cast<double>(k) / (fp8 ? fp8_speed : 1); }

/// What the norm of Σ dYᵢᵀXᵢ costs by either way, in FLOPs for each element of the weight. `k` counts the rows of all
/// the terms. There are no Gram matrices in `fp8`.
struct NormCosts {
  NormCosts(Index rows, Index cols, Index k, Index terms, bool fp8)
      : by_gemm(gemm_cost(k, fp8)),
        by_gram(static_cast<double>(k) * static_cast<double>(k) *
                (1 / static_cast<double>(rows) + 1 / static_cast<double>(cols))),
        // Gram matrices take more memory and more launches, so they have to save at least half.
        takes_gram(!fp8 && terms <= 4 && 2 * by_gram < by_gemm) {}

  double least() const { return takes_gram ? by_gram : by_gemm; }

  double by_gemm;
  double by_gram;
  bool takes_gram;
};

/// ‖Σ dYᵢᵀXᵢ‖² = Σᵢⱼ sum((XᵢXⱼᵀ) ⊙ (dYᵢ dYⱼᵀ)), in which the terms (i, j) and (j, i) are equal.
template <Operations Ops, Floating T>
void add_squared_norm_by_gram(Ops& ops, const Gradient<T>& gradient, double* total) {
  using R = RealOf<T>;
  const auto& pairs = gradient.pairs;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    for (std::size_t j = i; j < pairs.size(); ++j) {
      const auto gram = [&](const Tensor<T>& a, const Tensor<T>& b) {
        if (i == j) return ops.template gram<T>("gram matrix", a);
        PartialSums<R> cross{ops.template allocate<R>(a.rows(), b.rows())};
        const Factors<T> term{a, b};
        ops.template product<Form::abt, T>("gram matrix", {&term, 1}, Store(cross.parts.view()));
        return cross;
      };
      const PartialSums<R> inputs = gram(pairs[i].x, pairs[j].x);
      const PartialSums<R> outputs = gram(pairs[i].dy, pairs[j].dy);
      ops.sum("gradient norm", pairs[i].x.rows(), pairs[j].x.rows(),
              GramTerms<R>{inputs.source(), outputs.source(), i == j}, total);
    }
  }
}

/// Adds the gradient's squared norm to `*total`.
template <Operations Ops, Floating T>
void add_squared_norm(Ops& ops, const Gradient<T>& gradient, double* total) {
  using R = RealOf<T>;
  const auto add_squares = [&]<Source S>(const S& source) {
    ops.sum("gradient norm", gradient.rows, gradient.cols, Squares<S>{source}, total);
  };
  if (gradient.dense) return add_squares(Read<R>{gradient.dense});
  if (gradient.first) return add_squares(gradient.scattered());
  if constexpr (ElementTraits<T>::is_narrow) {
    if (gradient.narrow) return gradient.normed ? void() : add_squares(Read<T>{gradient.narrow});
  }
  if (NormCosts(gradient.rows, gradient.cols, gradient.k(), std::ssize(gradient.pairs), gradient.fp8 != nullptr)
          .takes_gram)
    return add_squared_norm_by_gram(ops, gradient, total);
  gradient.into_summing(ops, "gradient squares", NarrowSum<R>{gradient.cols}, total);
}

}  // namespace laminate::detail
