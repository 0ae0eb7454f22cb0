#pragma once
/// Chooses the tiling and the collective epilogue of a Hopper GEMM. docs/kernels.md gives the reasons.

#include <algorithm>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/gemm/sm90_async_epilogue.cuh>
#include <laminate/cuda/gemm/sm90_coded_chunk.cuh>
#include <laminate/cuda/gemm/sm90_kernel.cuh>
#include <laminate/cuda/gemm/sm90_shared_epilogue.cuh>
#include <laminate/cuda/gemm/sm90_tma_epilogue.cuh>
#include <laminate/cuda/runtime/persistent.cuh>
#include <laminate/ops/whole_heads.hpp>

namespace laminate::detail::sm90 {

/// Ping-pong: each warpgroup has a tile of 128 × 128, and runs its epilogue while the other multiplies.
template <int Stages, int Cluster>
struct SquareTiling {
  static constexpr int m_atoms = 2, cols = 128, cluster = Cluster, stages = Stages, sharers = 1;
};

/// Cooperative: the warpgroups share a tile of 128 × 256. It loads a third less from L2, but waits for a
/// SharedEpilogue.
struct WideTiling {
  static constexpr int m_atoms = 1, cols = 256, cluster = 2, stages = 4, sharers = 2;
};

/// The same, with a stage less to make room for an AsyncEpilogue.
struct AsyncTiling : WideTiling {
  static constexpr int stages = 3;
};

/// A TmaEpilogue has room for eight boxes, and needs at least two stages with a box of each plane. A
/// CodedChunk has registers for two quantised planes.
template <class E>
concept SuitsPlainChunks = InPlaceEpilogue<E> && E::planes <= 4;
template <class E>
concept SuitsCodedChunks = InPlaceGroupEpilogue<E> && std::same_as<typename E::Element, bf16> && E::coded_planes <= 2;

/// An epilogue's rounded_cost, if its cooperative kernel is the asynchronous one, and otherwise 0.
template <Floating T, Epilogue E>
inline constexpr int async_cost =
    std::same_as<T, bf16> && std::same_as<typename E::Element, bf16> ? rounded_cost<E> : 0;
template <Floating T, SummingEpilogue E>
inline constexpr int async_cost<T, WithWarpSums<E>> = async_cost<T, E>;

template <Floating T, Epilogue E>
inline constexpr bool runs_async = async_cost<T, E> > 0;

template <Floating T, Epilogue E>
inline constexpr bool has_wide_tiles =
    runs_async<T, E> || (gpu::MmaTraits<T>::mma_exact && !SuitsPlainChunks<E> && !GroupEpilogue<E>);

/// How many tiles of 128 × `cols` each multiprocessor takes. `multiprocessors` is 0 if other kernels will fill what the
/// last wave leaves idle, and then this is all the tiles.
template <Form F, Floating T>
double waves(const Gemm<F, T>& problem, Index cols, int multiprocessors) {
  const Index tiles = ceil_div<Index>(problem.rows(), 256) * 2 * ceil_div(problem.cols(), cols);
  return static_cast<double>(multiprocessors > 0 ? ceil_div<Index>(tiles, multiprocessors) : tiles);
}

/// Whether the cooperative schedule is the faster.
template <Epilogue E, Form F, Floating T>
bool takes_wide_tiles(const Gemm<F, T>& problem, int multiprocessors) {
  if (!has_wide_tiles<T, E>) return false;
  // TMA takes twice as long over a row that straddles two cache lines, and square tiles then wait for their operands.
  const bool aligned = std::all_of(problem.terms.begin(), problem.terms.end(), [](const Factors<T>& term) {
    return (term.a.stride | term.b.stride) % box_cols<T> == 0;
  });
  // Times are in steps of K. A card at its power limit runs the wide mainloop about 6% faster. An asynchronous
  // epilogue has only three warps, so a short mainloop waits for it.
  constexpr std::size_t fetched = sizeof(std::declval<E>().fetch(Cell<row_padding>{}));
  constexpr double shared_epilogue = fetched <= 16 ? 180 : 20.0 * fetched;
  const auto k = static_cast<double>(problem.k());
  const double wide = runs_async<T, E> ? std::max(0.94 * k + 50, 52.0 * async_cost<T, E>) : 0.94 * k + shared_epilogue;
  return 2 * waves(problem, 256, multiprocessors) * wide <
         waves(problem, 128, multiprocessors) * (aligned ? k : 1.4 * k);
}

/// Whether a GEMM with nothing to fuse is faster here than in cuBLASLt, which hides no epilogue behind tiles of this
/// size, but has other sizes for a result that these would not cover well.
template <Form F>
bool beats_blas(const Gemm<F, bf16>& problem, int multiprocessors) {
  const double covered = waves(problem, 256, multiprocessors) * multiprocessors * 128 * 256;
  return problem.k() >= 1536 && static_cast<double>(problem.rows() * problem.cols()) >= 0.92 * covered;
}

/// The rows and columns of a WithWarpSums' sums.
inline std::pair<Index, Index> warp_sums_shape(Index rows, Index cols, bool wide) {
  return {ceil_div<Index>(rows, 256) * (wide ? 16 : 8), ceil_div<Index>(cols, wide ? 256 : 128)};
}

template <Form F, Floating T, Epilogue E>
void fused_gemm(const gpu::PersistentLaunch& where, const Gemm<F, T>& problem, const E& epilogue,
                [[maybe_unused]] bool wide) {
  if constexpr (runs_async<T, E>) {
    if (wide || sums_heads<E>) return gemm<AsyncTiling, AsyncEpilogue<E, AsyncTiling, 152>>(where, problem, epilogue);
  } else if constexpr (has_wide_tiles<T, E>) {
    if (wide) return gemm<WideTiling, SharedEpilogue<E, WideTiling>>(where, problem, epilogue);
  }
  if constexpr (sums_heads<E>) {
    static_assert(runs_async<T, E>, "only the asynchronous epilogue gives a head's cells to one warp");
  } else if constexpr (SuitsPlainChunks<E>) {
    constexpr int stages = std::min(4, 8 / E::planes);
    gemm<SquareTiling<5, 2>, TmaEpilogue<PlainChunk<E>, SquareTiling<5, 2>, stages, 1>>(where, problem, epilogue);
  } else if constexpr (SuitsCodedChunks<E>) {
    gemm<SquareTiling<5, 2>, TmaEpilogue<CodedChunk<E>, SquareTiling<5, 2>, 2, 2>>(where, problem, epilogue);
  } else {
    gemm<SquareTiling<6, 2>, SharedEpilogue<E, SquareTiling<6, 2>>>(where, problem, epilogue);
  }
}

template <Promotion When, Tiling Tile, CollectiveEpilogue Collective>
void launch_fp8_gemm(const gpu::PersistentLaunch& where, const Fp8Factors& term,
                     const typename Collective::Function& epilogue) {
  const TileOrder<Tile> order(term.a.rows, term.b.rows, band_cols(term.a.k));
  const auto k_tiles = static_cast<int>(term.a.k_blocks());
  const auto map = [](Fp8View operand) { return tensor_map(column_of_blocks(operand)); };
  ScaledProblem<Tile, When> problem{{order, where.counter, 1, {k_tiles}, k_tiles, {map(term.a)}, {map(term.b)}}, term};
  if (term.tail.a) add_term(problem, term.tail, term.tail.a.cols);
  launch_gemm<Form::abt, bf16, Collective>(where, problem, order.count(), epilogue);
}

/// Beside FP8's own rounding, that of the result to bf16 is nothing, so any epilogue that stores bf16 runs
/// asynchronously.
template <Promotion When, Epilogue E>
void fp8_gemm(const gpu::PersistentLaunch& where, const Fp8Factors& term, const E& epilogue) {
  if constexpr (std::same_as<typename E::Element, bf16>) {
    launch_fp8_gemm<When, AsyncTiling, AsyncEpilogue<E, AsyncTiling, 72>>(where, term, epilogue);
  } else {
    launch_fp8_gemm<When, WideTiling, SharedEpilogue<E, WideTiling>>(where, term, epilogue);
  }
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
