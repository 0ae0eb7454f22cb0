#pragma once
/// Runs GEMMs in FP8: on Hopper by our kernel, which takes a scale for each block, and elsewhere by cuBLASLt, which
/// takes one for each operand.

#include <laminate/cuda/gemm/fp8_join.cuh>
#include <laminate/cuda/gemm/runner.cuh>

namespace laminate::detail::gpu {

inline void require_fp8(const Card& card) {
  require(card.capability >= 89, "FP8 needs a GPU of compute capability 8.9 or later, but ", card.name, " has ",
          card.capability / 10, '.', card.capability % 10);
}

template <Promotion When, Epilogue E>
void fp8_gemm_on_sm90(CudaQueue& queue, std::string_view name, std::span<const Fp8Factors> terms, const E& epilogue) {
  if constexpr (std::same_as<E, Store<bf16>> || std::same_as<E, StoreSum<bf16>>) {
    fp8_gemm_on_sm90<When>(queue, name, terms, AddBias<E>{{}, epilogue});  // one kernel serves with a bias and without
  } else {
    const auto a = terms.size() > 1 ? join_blocks(queue, terms, &Fp8Factors::a) : Fp8Matrix{};
    const auto b = terms.size() > 1 ? join_blocks(queue, terms, &Fp8Factors::b) : Fp8Matrix{};
    const Fp8Factors term = a ? Fp8Factors{a.view(), b.view()} : terms[0];
    queue.run_persistent(name, [&](const PersistentLaunch& where) { sm90::fp8_gemm<When>(where, term, epilogue); });
  }
}

template <Epilogue E>
void fp8_gemm_on_blas(CudaQueue& queue, std::string_view name, std::span<const Fp8Factors> terms, const E& epilogue) {
  const OneScaleOperand a(queue, terms, &Fp8Factors::a);
  const OneScaleOperand b(queue, terms, &Fp8Factors::b);
  const Factors<bf16> own[] = {{a.pairs(), b.pairs()}, terms[0].tail};
  const bool has_tail = static_cast<bool>(terms[0].tail.a);
  const Gemm<Form::abt, bf16> gemm{{own, has_tail ? 2U : 1U}};
  const Fp8Scales scales{a.scale(), b.scale()};
  if constexpr (std::same_as<E, Store<bf16>>) {
    if (!has_tail)
      return gemm_on_blas<Form::abt, bf16, bf16>(queue, name, Path::vendor, gemm, epilogue.out, {}, scales);
  } else if constexpr (std::same_as<E, StoreSum<bf16>>) {
    if (!has_tail) return gemm_on_blas(queue, name, Path::vendor, gemm, epilogue.out, epilogue.addend, scales);
  }
  gemm_on_fallback(queue, name, gemm, epilogue, scales);
}

/// `total` is for a SummingEpilogue.
template <Promotion When, std::derived_from<CudaQueue> Ops, Epilogue E>
void run_fp8_gemm(Ops& queue, std::string_view name, std::span<const Fp8Factors> terms, const E& epilogue,
                  [[maybe_unused]] double* total) {
  const auto on_sm90 = [&](const auto& own) { fp8_gemm_on_sm90<When>(queue, name, terms, own); };
  const auto on_blas = [&](const auto& own) { fp8_gemm_on_blas(queue, name, terms, own); };
  if constexpr (!SummingEpilogue<E>) {
    has_sm90_gemm(queue.device()) ? on_sm90(epilogue) : on_blas(epilogue);
  } else if (const auto& [a, b, tail] = terms[0]; has_sm90_gemm(queue.device())) {
    sum_through_warps(queue, sm90::warp_sums_shape(a.rows, b.rows, /*wide=*/true), epilogue, total, on_sm90);
  } else {
    sum_through_cells(queue, name, a.rows, b.rows, epilogue, total, on_blas);
  }
}

}  // namespace laminate::detail::gpu
