#pragma once
/// GEMMs in FP8. Tensor cores take FP8 operands only if they are K-major, so every form becomes A Bᵀ as its operands
/// are cast into scratch. The terms of a sum are joined along K.
///
/// The Hopper kernel has a scale for each block. cuBLASLt takes only one for an operand, which a further pass finds.
/// Scales are powers of two, so the codes differ only in their exponents, except where the one scale makes them
/// subnormal.

#include <laminate/cuda/elementwise/fp8_cast.cuh>
#include <laminate/cuda/gemm/runner.cuh>

namespace laminate::detail::gpu {

inline void require_fp8(const Card& card) {
  require(card.capability >= 89, "FP8 needs a GPU of compute capability 8.9 or later, but ", card.name, " has ",
          card.capability / 10, '.', card.capability % 10);
}

/// A K-major operand in FP8.
class Fp8Operand {
public:
  /// `parts` has the operand of each term.
  template <bool Transposes>
  Fp8Operand(CudaQueue& queue, const std::vector<View<const bf16>>& parts, std::bool_constant<Transposes> /*layout*/) {
    require_fp8(queue.device().card());
    const auto blocks_of = [](View<const bf16> part) {
      return ceil_div(Transposes ? part.rows : part.cols, fp8_block);
    };
    const Index rows = Transposes ? parts.front().cols : parts.front().rows;
    const bool by_block = has_sm90_gemm(queue.device());
    Index blocks = 0;
    for (const auto& part : parts) blocks += blocks_of(part);
    require(by_block || rows * blocks * fp8_block <= INT32_MAX,
            "cuBLASLt takes FP8 operands of less than 2^31 elements; use smaller micro-batches");
    codes_ = queue.allocate<std::uint8_t>(rows, blocks * fp8_block);
    scales_ = queue.allocate<float>(ceil_div(rows, fp8_block), blocks);
    const auto peak = by_block ? Tensor<std::uint32_t>{} : queue.allocate<std::uint32_t>(1, 1);
    const auto cast = [&](std::string_view name, const Fp8Cast& work) {
      queue.launch(name, [&](cudaStream_t stream) { fp8_cast<Transposes>(stream, work); });
    };
    if (peak) {
      const Assign<std::uint32_t> clear{peak.view().data, 0};
      queue.launch("largest value", [&](cudaStream_t stream) { each(stream, 1, 1, clear); });
      for (const auto& part : parts) cast("largest value", {part, {}, {}, clear.to});
    }
    for (Index first = 0; const auto& part : parts) {
      const Index count = blocks_of(part);
      cast("cast to fp8", {part, codes_.view().slice_cols(first * fp8_block, count * fp8_block),
                           scales_.view().slice_cols(first, count), peak.view().data});
      first += count;
    }
  }

  /// The codes, with two to an element. TMA and the slicing of GEMMs move them as if they were bf16.
  View<const bf16> pairs() const {
    return {reinterpret_cast<const bf16*>(codes_.view().data), codes_.rows(), codes_.cols() / 2, codes_.cols() / 2};
  }

  View<const float> scales() const { return scales_; }

private:
  Tensor<std::uint8_t> codes_;
  Tensor<float> scales_;
};

/// A GEMM with its operands cast.
class Fp8Gemm {
public:
  template <Form F>
  Fp8Gemm(CudaQueue& queue, const Gemm<F, bf16>& gemm)
      : a_(queue, side(gemm.terms, &Factors<bf16>::a), std::bool_constant<!Gemm<F, bf16>::a_k_major>{}),
        b_(queue, side(gemm.terms, &Factors<bf16>::b), std::bool_constant<!Gemm<F, bf16>::b_k_major>{}),
        term_{a_.pairs(), b_.pairs()} {}

  Gemm<Form::abt, bf16> of_pairs() const { return {{&term_, 1}}; }
  Factors<float> scales() const { return {a_.scales(), b_.scales()}; }

private:
  static std::vector<View<const bf16>> side(std::span<const Factors<bf16>> terms,
                                            View<const bf16> Factors<bf16>::* which) {
    std::vector<View<const bf16>> all;
    all.reserve(terms.size());
    for (const auto& term : terms) all.push_back(term.*which);
    return all;
  }

  Fp8Operand a_;
  Fp8Operand b_;
  Factors<bf16> term_;
};

template <Epilogue E>
void fp8_gemm_on_sm90(CudaQueue& queue, std::string_view name, const Fp8Gemm& gemm, const E& epilogue) {
  if constexpr (std::same_as<E, Store<bf16>> || std::same_as<E, StoreSum<bf16>>) {
    fp8_gemm_on_sm90(queue, name, gemm, AddBias<E>{{}, epilogue});  // one kernel serves with a bias and without
  } else {
    queue.run_persistent(
        name, [&](const PersistentLaunch& where) { sm90::fp8_gemm(where, gemm.of_pairs(), gemm.scales(), epilogue); });
  }
}

template <Epilogue E>
void fp8_gemm_on_blas(CudaQueue& queue, std::string_view name, const Fp8Gemm& gemm, const E& epilogue) {
  const Fp8Scales scales{gemm.scales().a.data, gemm.scales().b.data};
  if constexpr (std::same_as<E, Store<bf16>>) {
    gemm_on_blas<Form::abt, bf16, bf16>(queue, name, Path::vendor, gemm.of_pairs(), epilogue.out, {}, scales);
  } else if constexpr (std::same_as<E, StoreSum<bf16>>) {
    gemm_on_blas(queue, name, Path::vendor, gemm.of_pairs(), epilogue.out, epilogue.addend, scales);
  } else {
    gemm_on_fallback(queue, name, gemm.of_pairs(), epilogue, scales);
  }
}

/// `total` is for a SummingEpilogue.
template <std::derived_from<CudaQueue> Ops, Epilogue E>
void run_fp8_gemm(Ops& queue, std::string_view name, const Fp8Gemm& gemm, const E& epilogue,
                  [[maybe_unused]] double* total) {
  const auto on_sm90 = [&](const auto& own) { fp8_gemm_on_sm90(queue, name, gemm, own); };
  const auto on_blas = [&](const auto& own) { fp8_gemm_on_blas(queue, name, gemm, own); };
  if constexpr (!SummingEpilogue<E>) {
    has_sm90_gemm(queue.device()) ? on_sm90(epilogue) : on_blas(epilogue);
  } else if (has_sm90_gemm(queue.device())) {
    sum_through_warps(queue, sm90::warp_sums_shape(gemm.of_pairs(), /*wide=*/true), epilogue, total, on_sm90);
  } else {
    sum_through_cells(queue, name, gemm.of_pairs().rows(), gemm.of_pairs().cols(), epilogue, total, on_blas);
  }
}

}  // namespace laminate::detail::gpu
