#pragma once
/// Chooses the tiling and the outlet of a Hopper product. docs/kernels.md gives the reasons.

#include <laminate/cuda/sm90/conveyor.cuh>
#include <laminate/cuda/sm90/drain.cuh>
#include <laminate/cuda/sm90/gemm.cuh>

namespace laminate::detail::sm90 {

template <int Stages, int Cluster = 2>
struct Alternating {
  static constexpr int slabs = 2, cols = 128, cluster = Cluster, stages = Stages;
  static constexpr bool alternate = true;
};

struct Together {
  static constexpr int slabs = 1, cols = 256, cluster = 2, stages = 4;
  static constexpr bool alternate = false;
};

template <class E>
concept Conveyable = Rewriter<E> && E::planes <= 4;

template <Form F, Floating T, Epilogue E>
void product(const Persistent& where, const Product<F, T>& problem, const E& epilogue) {
  if constexpr (Conveyable<E>) {
    constexpr int slots = std::min(4, 8 / E::planes);
    if (knob("UPD") == 0) gemm<Alternating<5>, Conveyor<E, Alternating<5>, slots>>(where, problem, epilogue);
    if (knob("UPD") == 1) gemm<Alternating<5,4>, Conveyor<E, Alternating<5,4>, slots>>(where, problem, epilogue);
    if (knob("UPD") == 2) gemm<Alternating<4,4>, Conveyor<E, Alternating<4,4>, 4>>(where, problem, epilogue);
  } else {
    if (knob("FWD") == 0) gemm<Alternating<6>, Drain<E, Alternating<6>>>(where, problem, epilogue);
    if (knob("FWD") == 1) gemm<Alternating<6,4>, Drain<E, Alternating<6,4>>>(where, problem, epilogue);
    if (knob("FWD") == 2) gemm<Together, Drain<E, Together>>(where, problem, epilogue);
  }
}

/// Into how many parts to split the depth of a Gram matrix, whose tiles alone would not fill the card.
inline int gram_parts(int multiprocessors, Index size, Index depth) {
  const Index across = ceil_div<Index>(size, 128);
  const Index tiles = across * (across + 1) / 2;
  const Index rounds = depth >= 8192 ? 2 : 1;
  return static_cast<int>(std::clamp<Index>(rounds * multiprocessors / tiles, 1, ceil_div<Index>(depth, 512)));
}

template <Floating T>
void gram(const Persistent& where, const Product<Form::abt, T>& problem, int parts, View<float> stacked) {
  using Tile = Alternating<6, 1>;
  gemm<Tile, Drain<Store<float>, Tile>>(where, problem, TileWalk<Tile>::triangle(problem.rows(), parts), Store(stacked));
}

}  // namespace laminate::detail::sm90
