#pragma once
/// Chooses the tiling and the collective epilogue of a Hopper GEMM. docs/kernels.md gives the reasons.

#include <algorithm>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/gemm/sm90_coded_chunk.cuh>
#include <laminate/cuda/gemm/sm90_kernel.cuh>
#include <laminate/cuda/gemm/sm90_shared_epilogue.cuh>
#include <laminate/cuda/gemm/sm90_tma_epilogue.cuh>
#include <laminate/cuda/runtime/persistent.cuh>

namespace laminate::detail::sm90 {

/// Ping-pong: each warpgroup has a tile of 128 × 128, and runs its epilogue while the other multiplies.
template <int Stages, int Cluster>
struct SquareTiling {
  static constexpr int m_atoms = 2, cols = 128, cluster = Cluster, stages = Stages, sharers = 1;
};

/// Cooperative: the warpgroups share a tile of 128 × 256. It loads a third less from L2, but hides no epilogue.
struct WideTiling {
  static constexpr int m_atoms = 1, cols = 256, cluster = 2, stages = 4, sharers = 2;
};

/// A TmaEpilogue has room for eight boxes, and needs at least two stages with a box of each plane. A
/// CodedChunk has registers for two quantised planes.
template <class E>
concept SuitsPlainChunks = InPlaceEpilogue<E> && E::planes <= 4;
template <class E>
concept SuitsCodedChunks = InPlaceGroupEpilogue<E> && std::same_as<typename E::Element, bf16> && E::coded_planes <= 2;

template <Floating T, Epilogue E>
inline constexpr bool has_wide_tiles = gpu::MmaTraits<T>::mma_exact && !SuitsPlainChunks<E> && !GroupEpilogue<E>;

/// Whether WideTiling is the faster. `multiprocessors` is 0 if other kernels will fill what the last wave leaves idle.
template <Epilogue E, Form F, Floating T>
bool takes_wide_tiles(const Gemm<F, T>& problem, int multiprocessors) {
  if (!has_wide_tiles<T, E>) return false;
  const auto waves = [&](Index cols) {
    const Index tiles = ceil_div<Index>(problem.rows(), 256) * 2 * ceil_div(problem.cols(), cols);
    return static_cast<double>(multiprocessors > 0 ? ceil_div<Index>(tiles, multiprocessors) : tiles);
  };
  // TMA takes twice as long over a row that straddles two cache lines, and square tiles then wait for their operands.
  const bool aligned = std::ranges::all_of(
      problem.terms, [](const Factors<T>& term) { return (term.a.stride | term.b.stride) % box_cols<T> == 0; });
  // Times are in steps of K. A card at its power limit runs the wide mainloop about 6% faster.
  constexpr std::size_t fetched = sizeof(std::declval<E>().fetch(Cell<row_padding>{}));
  constexpr double epilogue = fetched <= 16 ? 180 : 20.0 * fetched;
  const auto k = static_cast<double>(problem.k());
  return 2 * waves(256) * (0.94 * k + epilogue) < waves(128) * (aligned ? k : 1.4 * k);
}

/// The rows and columns of a WithWarpSums' sums.
template <Form F, Floating T>
std::pair<Index, Index> warp_sums_shape(const Gemm<F, T>& problem, bool wide) {
  return {ceil_div<Index>(problem.rows(), 256) * (wide ? 16 : 8), ceil_div<Index>(problem.cols(), wide ? 256 : 128)};
}

template <Form F, Floating T, Epilogue E>
void fused_gemm(const gpu::PersistentLaunch& where, const Gemm<F, T>& problem, const E& epilogue,
                [[maybe_unused]] bool wide) {
  if constexpr (has_wide_tiles<T, E>) {
    if (wide) return gemm<WideTiling, SharedEpilogue<E, WideTiling>>(where, problem, epilogue);
  }
  if constexpr (SuitsPlainChunks<E>) {
    constexpr int stages = std::min(4, 8 / E::planes);
    gemm<SquareTiling<5, 2>, TmaEpilogue<PlainChunk<E>, SquareTiling<5, 2>, stages, 1>>(where, problem, epilogue);
  } else if constexpr (SuitsCodedChunks<E>) {
    gemm<SquareTiling<5, 2>, TmaEpilogue<CodedChunk<E>, SquareTiling<5, 2>, 2, 2>>(where, problem, epilogue);
  } else {
    gemm<SquareTiling<6, 2>, SharedEpilogue<E, SquareTiling<6, 2>>>(where, problem, epilogue);
  }
}

/// Each element of `pairs` is two FP8 codes.
template <Epilogue E>
void fp8_gemm(const gpu::PersistentLaunch& where, const Gemm<Form::abt, bf16>& pairs, const Factors<float>& scales,
              const E& epilogue) {
  const TileOrder<WideTiling> order(pairs.rows(), pairs.cols(), band_cols(pairs));
  const ScaledProblem<WideTiling> problem{problem_of(where, pairs, order), scales};
  launch_gemm<Form::abt, bf16, SharedEpilogue<E, WideTiling>>(where, problem, order.count(), epilogue);
}

/// The split-K factor of a Gram matrix, whose tiles alone would not fill the card.
inline int gram_parts(int multiprocessors, Index size, Index k) {
  const auto across = ceil_div<Index>(size, 128);
  const Index tiles = across * (across + 1) / 2;
  const Index waves = k >= 8192 ? 2 : 1;
  return static_cast<int>(std::clamp<Index>(waves * multiprocessors / tiles, 1, ceil_div<Index>(k, 512)));
}

/// Forms the tiles of a Gram matrix on and above its diagonal. `stacked` gets one matrix for each of the `parts` slices
/// of K.
template <Floating T>
void gram(const gpu::PersistentLaunch& where, const Gemm<Form::abt, T>& problem, int parts, View<float> stacked) {
  using Tile = SquareTiling<6, 1>;
  gemm<Tile, SharedEpilogue<Store<float>, Tile>>(where, problem, TileOrder<Tile>::triangle(problem.rows(), parts),
                                                 Store(stacked));
}

}  // namespace laminate::detail::sm90
