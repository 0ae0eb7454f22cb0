#pragma once
/// The Hopper product: persistent blocks in which one thread feeds a ring of shared-memory stages through
/// TMA, while two warpgroups multiply with wgmma and hand their accumulators to an outlet.

#include <algorithm>
#include <laminate/core/functor.hpp>
#include <laminate/core/product.hpp>
#include <laminate/cuda/launch.cuh>
#include <laminate/cuda/sm90/pipeline.cuh>
#include <laminate/cuda/sm90/tiles.cuh>
#include <laminate/cuda/sm90/wgmma.cuh>

namespace laminate::detail::sm90 {

/// Takes sums to an epilogue, its `Function`: a Drain or a Conveyor.
///   Setup                      what the host prepares from the epilogue
///   init(), serve(tiles)       each run by one thread: before the block starts, and beside its work
///   open(corner)               run by a warpgroup before it multiplies a tile
///   finish(sums, turn, last)   and after
template <class O>
concept Outlet = Epilogue<typename O::Function> && Functor<typename O::Setup> && (O::shared_bytes >= 0);

/// How many products one launch can sum.
inline constexpr int most_terms = 8;

template <Tiling Tile>
struct GemmProblem {
  TileWalk<Tile> walk;
  TaskCounter counter;
  int terms = 0;
  int stages_of[most_terms]{};  ///< how many ring stages each term's depth takes
  int stages = 0;               ///< all of them
  CUtensorMap a[most_terms]{};
  CUtensorMap b[most_terms]{};
};

template <Form F, Floating T, Tiling Tile>
class GemmBlock {
  static constexpr int a_boxes = tile_rows<Tile> / box_rows;
  static constexpr int b_boxes = Tile::cols / box_rows;
  static constexpr int stage_bytes = (a_boxes + b_boxes) * box_bytes;

public:
  /// Shared memory holds the barriers, the ring, and then the outlet's share.
  static constexpr int ring_offset = 1024;
  static constexpr int shared_bytes = ring_offset + Tile::stages * stage_bytes;

  const TileQueue<Tile> tiles{block_memory() + 16 * Tile::stages};

  __device__ explicit GemmBlock(const GemmProblem<Tile>& problem)
      : problem_(problem),
        walk_(problem.walk),
        stages_{shared_address(block_memory())},
        ring_(stages_.address + ring_offset) {}

  __device__ void init() const {
    tiles.init();
    for (int stage = 0; stage < Tile::stages; ++stage) {
      stages_[stage].init(4 * Tile::cluster);  // each warp that reads the stage
    }
  }

  /// The work of the one thread that loads.
  __device__ void produce() const {
    RingCursor<Tile::stages> cursor;
    for (int turn = 0, tile = tiles[0]; tile != tiles.end; tile = tiles[++turn]) {
      const bool leads = cluster_rank<Tile>() == 0;
      const auto claim = [&] {
        return problem_.counter.next(static_cast<int>(gridDim.x / Tile::cluster), walk_.count());
      };
      // The ring may hold a whole shallow tile. Claimed ahead of that, the next would be taken long before its turn.
      const bool early = problem_.stages > 2 * Tile::stages;
      int next = leads && early ? claim() : 0;
      const Corner corner = walk_.corner(tile);
      for (int term = 0; term < problem_.terms; ++term) {
        for (int slice = 0; slice < problem_.stages_of[term]; ++slice, cursor.advance()) {
          load_stage(cursor, term, corner, (corner.part * problem_.stages + slice) * box_cols<T>);
        }
      }
      if (leads && !early) {
        next = claim();
      }
      if (leads) tiles.announce(turn + 1, next < walk_.count() ? next : tiles.end);
    }
  }

  /// The work of warpgroup `group`, 0 or 1.
  template <Outlet O>
  __device__ void consume(int group, O& outlet) const {
    RingCursor<Tile::stages> cursor;
    for (int turn = 0, tile = uniform(tiles[0]); tile != tiles.end; ++turn) {
      if (turn % 2 != group) {
        cursor.skip(problem_.stages);
        tile = uniform(tiles[turn + 1]);
        continue;
      }
      const Corner corner = walk_.corner(tile);
      outlet.open({walk_.result_row(corner), corner.col});
      float sums[Tile::slabs][Tile::cols / 2];
      // A barrier's parity tells only adjacent laps apart, so a warpgroup may not look before its turn.
      if (turn > 0) Turns<1>::wait(group);
      const std::uint32_t last = multiply(sums, cursor);
      tile = uniform(tiles[turn + 1]);
      if (tile != tiles.end) Turns<1>::pass(group);
      wgmma_wait<0>();
      release(last);
#pragma unroll
      for (auto& part : sums) pin(part);
      outlet.finish(sums, turn, tile == tiles.end);
    }
  }

private:
  static constexpr bool a_along_depth = Product<F, T>::a_along_depth;
  static constexpr bool b_along_depth = Product<F, T>::b_along_depth;

  __device__ void load_stage(RingCursor<Tile::stages> cursor, int term, Corner corner, int depth) const {
    const std::uint32_t to = ring_ + cursor.stage * stage_bytes;
    const Barrier barrier = stages_[cursor.stage].claim(cursor.parity, stage_bytes);
    load_boxes<a_boxes, 1, a_along_depth>(to, problem_.a[term], corner.row, depth, barrier);
    load_boxes<b_boxes, Tile::cluster, b_along_depth>(to + a_boxes * box_bytes, problem_.b[term], corner.col, depth,
                                                      barrier);
  }

  /// Loads one operand's boxes. If blocks share it, each loads its share for all.
  template <int Boxes, int Sharers, bool AlongDepth>
  __device__ static void load_boxes(std::uint32_t to, const CUtensorMap& map, int first, int depth, Barrier barrier) {
#pragma unroll
    for (int i = 0; i < Boxes; i += Sharers) {
      const int box = i + cluster_rank<Tile>() % Sharers;
      const Corner from = AlongDepth ? Corner{first + box * box_rows, depth} : Corner{depth, first + box * box_rows};
      if constexpr (Sharers > 1) {
        broadcast_box(to + box * box_bytes, map, from.row, from.col, barrier, (1U << Sharers) - 1);
      } else {
        copy_box(to + box * box_bytes, map, from.row, from.col, barrier);
      }
    }
  }

  /// Tells every block that writes to the stage that this warp has finished with it.
  __device__ void release(std::uint32_t stage) const {
    const unsigned lane = threadIdx.x % 32;
    if constexpr (Tile::cluster > 1) {
      if (lane < Tile::cluster) stages_[stage].empty().arrive_in(lane);
    } else {
      if (lane == 0) stages_[stage].empty().arrive();
    }
  }

  /// Starts all of a tile's products. Returns the last stage, which is still being read.
  __device__ std::uint32_t multiply(float (&sums)[Tile::slabs][Tile::cols / 2],
                                    RingCursor<Tile::stages>& cursor) const {
    std::uint32_t previous = 0;
#pragma unroll 1
    for (int slice = 0; slice < problem_.stages; ++slice, cursor.advance()) {
      const std::uint32_t stage = ring_ + cursor.stage * stage_bytes;
      const SharedTile<b_along_depth> b{stage + a_boxes * box_bytes};
      stages_[cursor.stage].full().wait(cursor.parity);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps_per_box; ++step) {
#pragma unroll
        for (int i = 0; i < Tile::slabs; ++i) {
          wgmma<T>(sums[i], SharedTile<a_along_depth>{stage + i * box_bytes}, b, step, slice > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (slice > 0) release(previous);
      previous = cursor.stage;
    }
    return previous;
  }

  const GemmProblem<Tile>& problem_;
  const TileWalk<Tile>& walk_;
  Handover stages_;
  std::uint32_t ring_;
};

template <Form F, Floating T, Tiling Tile, Outlet O>
__global__ void __launch_bounds__(3 * warpgroup_size, 1)
    gemm_kernel([[maybe_unused]] const __grid_constant__ GemmProblem<Tile> problem,
                [[maybe_unused]] const __grid_constant__ typename O::Setup setup,
                [[maybe_unused]] typename O::Function epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (!epilogue.begin()) return;
  const GemmBlock<F, T, Tile> block(problem);
  O outlet(setup, epilogue, problem.walk, block_memory() + block.shared_bytes);
  if (threadIdx.x == 0) {
    block.init();
    outlet.init();
    fence_barrier_init();
  }
  __syncthreads();
  if (Tile::cluster > 1) cluster_sync();
  const int warp = uniform_warp();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) block.produce();
    if (warp == 1 && elect_one()) outlet.serve(block.tiles);
    __syncwarp();
  } else {
    grow_registers<232>();
    block.consume(warp / 4 - 1, outlet);
  }
  if (Tile::cluster > 1) cluster_sync();  // a block's barriers must outlive its neighbours' arrivals
#else
  __trap();
#endif
}

/// How many columns of B to keep in L2 while the rows of A pass.
template <Form F, Floating T>
Index band_cols(const Product<F, T>& product) {
  constexpr Index band_bytes = 4 << 20;
  return std::max<Index>(2048, band_bytes / (product.depth() * Index{sizeof(T)}));
}

/// Only a product of one term can have its depth split by the walk.
template <Tiling Tile, Outlet O, Form F, Floating T>
void gemm(const Persistent& where, const Product<F, T>& product, const TileWalk<Tile>& walk,
          const typename O::Function& epilogue) {
  GemmProblem<Tile> problem{walk, where.counter};
  for (const auto& term : product.terms) {
    problem.a[problem.terms] = tensor_map(term.a, {.tf32 = true});
    problem.b[problem.terms] = tensor_map(term.b, {.tf32 = true});
    problem.stages_of[problem.terms] =
        static_cast<int>(ceil_div<Index>(product.depth_of(term), walk.parts * box_cols<T>));
    problem.stages += problem.stages_of[problem.terms++];
  }
  constexpr int shared_bytes = GemmBlock<F, T, Tile>::shared_bytes + O::shared_bytes;
  static_assert(shared_bytes <= most_shared_bytes);
  const int blocks = std::min(walk.count(), where.multiprocessors / Tile::cluster) * Tile::cluster;
  gpu::launch_kernel(gemm_kernel<F, T, Tile, O>,
                     {where.stream, dim3(blocks), dim3(3 * warpgroup_size), shared_bytes, Tile::cluster}, problem,
                     typename O::Setup(epilogue), epilogue);
}

template <Tiling Tile, Outlet O, Form F, Floating T>
void gemm(const Persistent& where, const Product<F, T>& product, const typename O::Function& epilogue) {
  gemm<Tile, O>(where, product, {product.rows(), product.cols(), band_cols(product)}, epilogue);
}

}  // namespace laminate::detail::sm90
