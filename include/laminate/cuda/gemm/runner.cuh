#pragma once

/// Chooses who runs a GEMM: cuBLASLt alone, the Hopper kernel or its fallback, or the kernel for few rows. The rules
/// look at shapes and the card, never at a clock, so a dry run chooses as the real one does.

#include <laminate/cuda/elementwise/map.cuh>
#include <laminate/cuda/elementwise/transpose.cuh>
#include <laminate/cuda/gemm/fallback.cuh>
#include <laminate/cuda/gemm/few_rows.cuh>
#include <laminate/cuda/gemm/sm90_launch.cuh>
#include <laminate/cuda/reduce/add_up.cuh>
#include <laminate/ops/gram.hpp>

namespace laminate::detail::gpu {

inline bool has_sm90_gemm(const Cuda& device) {
  const CardTraits traits = device.traits();
  return traits.wgmma && traits.tma && traits.clusters && traits.large_shared_memory;
}

template <Floating T>
bool suits_sm90_gemm(const Cuda& device, Index rows, Index cols, Index k) {
  if (!has_sm90_gemm(device) || !(MmaTraits<T>::mma_exact || device.options().tf32)) return false;
  // A few tiles with a large K would leave much of the card idle for long, where cuBLASLt splits K.
  const auto tiles = static_cast<double>(ceil_div<Index>(rows, 128) * ceil_div<Index>(cols, 128));
  const double filled = tiles / device.card().multiprocessors;
  return filled >= 1 || k <= (filled >= 0.5 ? 12288 : 4096);
}

template <Form F, Floating T>
bool suits_sm90_gemm(const Cuda& device, const Gemm<F, T>& gemm) {
  return gemm.terms.size() <= sm90::most_terms && suits_sm90_gemm<T>(device, gemm.rows(), gemm.cols(), gemm.k());
}

/// For a GEMM with an epilogue that takes the fallback: says so if the card could have done much better.
template <Floating T>
void note_slow_gemm(CudaQueue& queue) {
  const Cuda& device = queue.device();
  if (!MmaTraits<T>::mma_exact && !device.options().tf32) {
    queue.log().note_slow_path("GEMMs run without tensor cores, since they are in fp32 and TF32 is off");
  } else if (device.card().capability == 90 && !has_sm90_gemm(device)) {
    queue.log().note_slow_path(
        device.card().runs_hopper_kernels
            ? "epilogues run apart from their GEMMs, since the portable kernels were asked for"
            : "epilogues run apart from their GEMMs, since this program was not built for sm_90a");
  }
}

/// The tiling decides how a SummingEpilogue's numbers are grouped, and whether an update's gradient is rounded. For
/// those two it depends on the shape alone, and not on the stream, which offloading changes.
template <Epilogue E, Form F, Floating T>
bool takes_wide_tiles(CudaQueue& queue, const Gemm<F, T>& gemm) {
  constexpr bool by_shape = SummingEpilogue<E> || InPlaceEpilogue<E> || GroupEpilogue<E>;
  const bool counts_waves = queue.streams().current() == Stream::main && !by_shape;
  return sm90::takes_wide_tiles<E>(gemm, counts_waves ? queue.multiprocessors() : 0);
}

/// Where wgmma takes only K-major operands, those of a weight gradient are transposed first.
template <Form F, Floating T, Epilogue E>
void gemm_on_sm90(CudaQueue& queue, std::string_view name, const Gemm<F, T>& gemm, const E& epilogue) {
  if constexpr (!MmaTraits<T>::mma_transposes && F == Form::atb) {
    std::vector<Tensor<T>> copies;
    std::vector<Factors<T>> terms;
    const auto transposed = [&](View<const T> view) {
      copies.push_back(queue.allocate<T>(view.cols, view.rows));
      queue.launch("transpose", [&](cudaStream_t stream) { transpose(stream, view, copies.back().view()); });
      return copies.back().view();
    };
    for (const auto& term : gemm.terms) terms.push_back({transposed(term.a), transposed(term.b)});
    gemm_on_sm90(queue, name, Gemm<Form::abt, T>{terms}, epilogue);
  } else {
    const bool wide = takes_wide_tiles<E>(queue, gemm);
    queue.run_persistent(name, [&](const PersistentLaunch& where) { sm90::fused_gemm(where, gemm, epilogue, wide); });
  }
}

/// Each consumer warp keeps one sum for each tile, so their order does not depend on which block took it.
/// `run` passes a GEMM to the epilogue that it is given, and `shape` is its warp_sums_shape.
template <SummingEpilogue E, Callable<const sm90::WithWarpSums<E>&> Run>
void sum_through_warps(CudaQueue& queue, std::pair<Index, Index> shape, const E& epilogue, double* total,
                       const Run& run) {
  const auto [down, across] = shape;
  const auto memory = total != nullptr ? queue.allocate<float>(1, down * across) : Tensor<float>{};
  const View<float> sums{memory.view().data, memory ? down : 0, across, across};
  run(sm90::WithWarpSums<E>{epilogue, sums});
  if (sums)
    queue.launch("gradient norm",
                 [&](cudaStream_t stream) { add_up(stream, sums.data, sums.rows * sums.cols, total); });
}

template <Form F, Floating T, SummingEpilogue E>
void summed_gemm_on_sm90(CudaQueue& queue, std::string_view name, const Gemm<F, T>& gemm, const E& epilogue,
                         double* total) {
  sum_through_warps(
      queue, sm90::warp_sums_shape(gemm.rows(), gemm.cols(), takes_wide_tiles<sm90::WithWarpSums<E>>(queue, gemm)),
      epilogue, total, [&](const auto& summing) { gemm_on_sm90(queue, name, gemm, summing); });
}

template <Form F, Floating T, Epilogue E>
void gemm_on_fallback(CudaQueue& queue, std::string_view name, const Gemm<F, T>& gemm, const E& epilogue,
                      Fp8Scales fp8 = {}) {
  note_slow_gemm<T>(queue);
  const auto finish = [&](cudaStream_t stream, View<const float> block, Index row, Index col) {
    map(stream, block.rows, block.cols, Read<float>{block}, Shifted<E>{epilogue, row, col});
  };
  gemm_through_scratch(queue, name, gemm, finish, fp8);
}

template <Form F, Floating T, Epilogue E>
void run_gemm(CudaQueue& queue, std::string_view name, const Gemm<F, T>& gemm, const E& epilogue) {
  using Out = typename E::Element;
  constexpr bool only_stores = std::same_as<E, Store<Out>> || std::same_as<E, StoreSum<Out>>;
  if constexpr (F == Form::abt && std::same_as<T, bf16> && std::same_as<Out, bf16> && !GroupEpilogue<E> &&
                !sums_heads<E>) {
    if (has_few_rows(gemm)) return few_rows_gemm(queue, name, gemm, epilogue);
  }
  if constexpr (only_stores) {
    if constexpr (std::same_as<T, bf16> && std::same_as<Out, bf16> && F != Form::atb) {
      if ((gemm.terms.size() > 1 || has_slow_remainder(gemm) || sm90::beats_blas(gemm, queue.multiprocessors())) &&
          suits_sm90_gemm(queue.device(), gemm)) {
        // A forward GEMM shares the kernel of those with a bias.
        if constexpr (F == Form::abt) {
          return gemm_on_sm90(queue, name, gemm, AddBias<E>{{}, epilogue});
        } else {
          return gemm_on_sm90(queue, name, gemm, epilogue);
        }
      }
    }
    // cuBLASLt sums several terms in the output, which would round a narrow one more than once.
    if (!(ElementTraits<Out>::is_narrow && blas_terms(gemm).size() > 1) && !is_ragged(gemm)) {
      View<const Out> addend;
      if constexpr (std::same_as<E, StoreSum<Out>>) addend = epilogue.addend;
      const PaddedGemm padded(queue, gemm, sizeof(Out));
      return gemm_on_blas(queue, name, Path::vendor, padded.gemm(), padded.widen(epilogue.out), padded.widen(addend));
    }
  } else if constexpr (MmaTraits<T>::mma_transposes || F != Form::ab) {
    // Transposing dY and X is cheap beside the update that follows, but transposing W for an input gradient is not.
    if (suits_sm90_gemm(queue.device(), gemm)) return gemm_on_sm90(queue, name, gemm, epilogue);
  }
  gemm_on_fallback(queue, name, gemm, epilogue);
}

template <Floating T>
PartialSums<float> run_gram(CudaQueue& queue, std::string_view name, View<const T> a) {
  const Factors<T> term{a, a};
  const Gemm<Form::abt, T> gemm{{&term, 1}};
  if constexpr (MmaTraits<T>::mma_exact) {
    if (has_sm90_gemm(queue.device())) {
      const int parts = sm90::gram_parts(queue.device().card().multiprocessors, a.rows, a.cols);
      const auto stacked = queue.allocate<float>(parts * round_up(a.rows, gram_tile), a.rows);
      queue.run_persistent(name,
                           [&](const PersistentLaunch& where) { sm90::gram(where, gemm, parts, stacked.view()); });
      return {stacked, parts};
    }
  }
  const auto whole = queue.allocate<float>(a.rows, a.rows);
  run_gemm(queue, name, gemm, Store(whole.view()));
  return {whole};
}

}  // namespace laminate::detail::gpu
