#pragma once
/// The Hopper GEMM: a persistent, warp-specialized kernel, here with its ping-pong schedule.
///
///   warp 0       producer           one thread loads A and B by TMA, and takes tiles from the scheduler
///   warps 1-3    assistants         move a TmaEpilogue's tensors, or run an AsyncEpilogue
///   warps 4-7    consumer 0         | mainloop 0 | epilogue 0 | mainloop 2 | epilogue 2 |
///   warps 8-11   consumer 1                      | mainloop 1 | epilogue 1 | mainloop 3 |
///
/// Each consumer warpgroup accumulates a whole 128 × 128 tile with wgmma, so one uses the tensor cores while the other
/// runs its epilogue. The operands pass through a ring of shared-memory stages, each with a full and an empty mbarrier.
/// A stage holds one K tile: 128 bytes of K, of both A and B. In a cluster of two blocks, each loads half of the
/// operand that they share, and multicasts it.
///
/// In the cooperative schedule, the warpgroups instead take the upper and lower half of every tile of 128 × 256.
/// sm90_async_epilogue.cuh shows how its epilogue is hidden.

#include <algorithm>
#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/gemm/sm90_fp8.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/persistent.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>
#include <laminate/ops/gemm.hpp>

namespace laminate::detail::sm90 {

/// Passes a tile's accumulators to an epilogue functor, its `Function`. It is a SharedEpilogue, a TmaEpilogue or
/// an AsyncEpilogue.
///   Setup                              what the host prepares from the functor
///   producer_registers                 for each thread of the first warpgroup. The consumers get the rest
///   init()                             run by one thread, before the warps take up their roles
///   assist(warp, scheduler)            the work of the three warps beside the producer's
///   begin_tile(coord, end_row)         run by a consumer warpgroup before a tile's mainloop
///   finish_tile(acc, iteration, last)  run by that warpgroup after the mainloop
///   end()                              if there is one, run by the consumers after their last tile
template <class Collective>
concept CollectiveEpilogue =
    Epilogue<typename Collective::Function> && Functor<typename Collective::Setup> && (Collective::shared_bytes >= 0);

/// How many terms one launch can sum. Each term is a GEMM with its own A, B and K.
inline constexpr int most_terms = 8;

/// How many K tiles one term adds to an output tile, and the index along K at which they start in A and in B.
struct KRange {
  int k_tiles;
  int a_first_k;
  int b_first_k;
};

/// Says which tiles there are, and where their operands lie. It is a GemmProblem or a GroupedProblem.
///   order                 has count(), coord(tile), result_row(coord), end_row(coord) and cols
///   k_tiles(tile)         the length of the tile's mainloop, at least 1
///   k_range(term, coord)  one term's share of those K tiles
///   b_first(coord)        the index along N at which the tile starts in B
///   multicasts_a          whether a cluster's blocks lie side by side and share A. Otherwise they share B
template <class P>
concept Problem = Functor<P> && Tiling<typename P::Tile> && requires { P::multicasts_a; };

template <Floating T, Tiling TileType>
struct GemmProblem {
  using Tile = TileType;
  static constexpr bool multicasts_a = false;

  TileOrder<Tile> order;
  gpu::TaskCounter counter;
  int terms = 0;
  int k_tiles_of[most_terms]{};
  int total_k_tiles = 0;
  CUtensorMap a[most_terms]{};
  CUtensorMap b[most_terms]{};

  __device__ int k_tiles(int /*tile*/) const { return total_k_tiles; }
  __device__ int b_first(TileCoord coord) const { return coord.col; }

  __device__ KRange k_range(int term, TileCoord coord) const {
    const int k = coord.part * total_k_tiles * box_cols<T>;
    return {k_tiles_of[term], k, k};
  }
};

/// Its first term is in FP8. A second is the tail, in bf16, whose K tiles are as large and share the stages.
template <Tiling Tile, Promotion When>
struct ScaledProblem : GemmProblem<bf16, Tile> {
  static constexpr bool may_have_tail = When == Promotion::seldom;
  using Sums = Fp8Sums<When>;
  Fp8Factors codes;
};

/// One block's operand pipeline, with the work of its producer and its consumers.
template <Form F, Floating T, Problem P>
class GemmBlock {
  using Tile = typename P::Tile;
  static constexpr int a_boxes = tile_rows<Tile> / box_rows;
  static constexpr int b_boxes = Tile::cols / box_rows;
  static constexpr int stage_bytes = (a_boxes + b_boxes) * box_bytes;

public:
  /// Shared memory holds the barriers, the scheduler and any FP8 scales, then the ring of stages, and then the
  /// epilogue's storage.
  static constexpr int ring_offset = 1024;
  static constexpr int shared_bytes = ring_offset + Tile::stages * stage_bytes;
  static constexpr int scales_offset = 16 * Tile::stages + TileScheduler<Tile>::shared_bytes;
  static_assert(scales_offset + 8 * Tile::stages <= ring_offset);

  const TileScheduler<Tile> scheduler{block_memory() + 16 * Tile::stages};

  __device__ explicit GemmBlock(const P& problem)
      : problem_(problem), barriers_{first_address()}, ring_(barriers_.address + ring_offset) {}

  __device__ void init() const {
    scheduler.init();
    for (int stage = 0; stage < Tile::stages; ++stage) {
      barriers_[stage].init(4 * Tile::sharers *
                            Tile::cluster);  // one arrival from each consumer warp that reads the stage
    }
  }

  /// The work of the producer thread.
  __device__ void produce() const {
    PipelineState<Tile::stages> state;
    const int count = problem_.order.count();
    for (int iteration = 0, tile = scheduler[0]; tile != scheduler.end; tile = scheduler[++iteration]) {
      const bool leads = cluster_rank<Tile>() == 0;
      const auto claim = [&] { return problem_.counter.next(static_cast<int>(gridDim.x / Tile::cluster), count); };
      // Claiming the next tile before this one's loads hides the atomic's latency. But the ring may hold all of a short
      // mainloop, and the next tile would then be claimed long before the cluster can start it.
      const bool early = problem_.k_tiles(tile) > 2 * Tile::stages;
      int next = leads && early ? claim() : 0;
      const TileCoord coord = problem_.order.coord(tile);
      for (int term = 0; term < problem_.terms; ++term) {
        const KRange range = problem_.k_range(term, coord);
        for (int k_tile = 0; k_tile < range.k_tiles; ++k_tile, state.advance()) {
          load_stage(state, term, coord, range, k_tile * box_cols<T>);
        }
      }
      if (leads && !early) {
        next = claim();
      }
      if (leads) scheduler.publish(iteration + 1, next < count ? next : scheduler.end);
    }
  }

  /// The work of consumer warpgroup `group`, 0 or 1, which takes every other tile or half of each.
  template <CollectiveEpilogue Collective>
  __device__ void consume(int group, Collective& collective) const {
    constexpr bool takes_turns = Tile::sharers == 1;
    const int first_box = takes_turns ? 0 : group * Tile::m_atoms;  // of A
    PipelineState<Tile::stages> state;
    for (int iteration = 0, tile = uniform(scheduler[0]); tile != scheduler.end; ++iteration) {
      const int k_tiles = problem_.k_tiles(tile);
      if (takes_turns && iteration % 2 != group) {
        state.skip(k_tiles);
        tile = uniform(scheduler[iteration + 1]);
        continue;
      }
      const TileCoord coord = problem_.order.coord(tile);
      const auto begin_tile = [&] {
        collective.begin_tile({problem_.order.result_row(coord) + first_box * box_rows, coord.col},
                              problem_.order.end_row(coord));
      };
      if constexpr (Fp8Problem<P>) {
        // The mainloop leaves few registers for what an epilogue reads ahead.
        if (Collective::holds_little) begin_tile();
        float acc[1][Tile::cols / 2]{};
        fp8_mainloop(acc[0], group, problem_.k_tiles_of[0], state);
        if constexpr (P::may_have_tail) {
          if (problem_.terms > 1) {
            fence_operand(acc[0]);
            const std::uint32_t last = mainloop(acc, first_box, problem_.k_tiles_of[1], state, /*adds=*/true);
            wgmma_wait<0>();
            release(last);
            fence_operand(acc[0]);
          }
        }
        if (!Collective::holds_little) begin_tile();
        tile = uniform(scheduler[iteration + 1]);
        collective.finish_tile(acc, iteration, tile == scheduler.end);
      } else {
        begin_tile();
#if __CUDACC_VER_MAJOR__ < 13  // whose ptxas serialises every wgmma if the accumulators start undefined
        float acc[Tile::m_atoms][Tile::cols / 2]{};
#else
        float acc[Tile::m_atoms][Tile::cols / 2];
#endif
        // A phase bit tells only consecutive phases of an mbarrier apart. A warpgroup therefore may not wait on its
        // stages until the other warpgroup has passed all the earlier ones.
        if (takes_turns && iteration > 0) PingPong<1>::wait(group);
        const std::uint32_t last = mainloop(acc, first_box, k_tiles, state);
        tile = uniform(scheduler[iteration + 1]);
        if (takes_turns && tile != scheduler.end) PingPong<1>::pass(group);
        wgmma_wait<0>();
        release(last);
#pragma unroll
        for (auto& atom : acc) fence_operand(atom);
        collective.finish_tile(acc, iteration, tile == scheduler.end);
      }
    }
  }

private:
  static constexpr Major a_major = Gemm<F, T>::a_k_major ? Major::k : Major::mn;
  static constexpr Major b_major = Gemm<F, T>::b_k_major ? Major::k : Major::mn;

  __device__ void load_stage(PipelineState<Tile::stages> state, int term, TileCoord coord, KRange from, int k) const {
    const std::uint32_t to = ring_ + state.stage * stage_bytes;
    if constexpr (Fp8Problem<P>) {
      const float2 scales = tile_scales(problem_.codes, coord, term == 0 ? k / box_cols<T> : 0);
      barriers_[state.stage].empty().wait(state.phase ^ 1U);
      scales_of(state.stage) = scales;
    }
    const Mbarrier barrier = barriers_[state.stage].producer_acquire(state.phase, stage_bytes);
    constexpr int a_sharers = P::multicasts_a ? Tile::cluster : 1;
    load_boxes<a_boxes, a_sharers, a_major>(to, problem_.a[term], term, coord.row, from.a_first_k + k, barrier);
    load_boxes<b_boxes, Tile::cluster / a_sharers, b_major>(to + a_boxes * box_bytes, problem_.b[term], term,
                                                            problem_.b_first(coord), from.b_first_k + k, barrier);
  }

  /// Loads one operand's boxes of a K tile. If `Sharers` blocks use the same boxes, each loads a part of them and
  /// multicasts it.
  template <int Boxes, int Sharers, Major Layout>
  __device__ void load_boxes(std::uint32_t to, const CUtensorMap& map, [[maybe_unused]] int term, int first, int k,
                             Mbarrier barrier) const {
#pragma unroll
    for (int i = 0; i < Boxes; i += Sharers) {
      const int box = i + cluster_rank<Tile>() % Sharers;
      const int top = first + box * box_rows;
      TileCoord from = Layout == Major::k ? TileCoord{top, k} : TileCoord{k, top};
      if constexpr (Fp8Problem<P>) {
        if (term == 0) from = box_of_codes(top, k / box_cols<T>, problem_.k_tiles_of[0]);
      }
      if constexpr (Sharers > 1) {
        tma_load_multicast(to + box * box_bytes, map, from.row, from.col, barrier, (1U << Sharers) - 1);
      } else {
        tma_load(to + box * box_bytes, map, from.row, from.col, barrier);
      }
    }
  }

  /// Tells the producer of every block in the cluster that this warp has finished reading the stage.
  __device__ void release(std::uint32_t stage) const {
    const unsigned lane = threadIdx.x % 32;
    if constexpr (Tile::cluster > 1) {
      if (lane < Tile::cluster) barriers_[stage].empty().arrive_remote(lane);
    } else {
      if (lane == 0) barriers_[stage].empty().arrive();
    }
  }

  /// Issues all of a tile's wgmma instructions. Returns the last stage, which they are still reading, for the caller to
  /// release. Unless it `adds`, it overwrites `acc`.
  __device__ std::uint32_t mainloop(float (&acc)[Tile::m_atoms][Tile::cols / 2], int first_box, int k_tiles,
                                    PipelineState<Tile::stages>& state, bool adds = false) const {
    std::uint32_t previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
      const std::uint32_t stage = ring_ + state.stage * stage_bytes;
      const SharedTile<b_major> b{stage + a_boxes * box_bytes};
      barriers_[state.stage].full().wait(state.phase);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < k_steps_per_box; ++step) {
#pragma unroll
        for (int i = 0; i < Tile::m_atoms; ++i) {
          wgmma<T>(acc[i], SharedTile<a_major>{stage + (first_box + i) * box_bytes}, b, step,
                   adds || k_tile > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) release(previous);
      previous = state.stage;
    }
    return previous;
  }

  /// The compiler would work this out anew for each K tile, from a special register that is slow to read. The FP8
  /// mainloop has no wgmma in flight to hide that.
  __device__ static std::uint32_t first_address() {
    const std::uint32_t address = shared_address(block_memory());
    return Fp8Problem<P> ? uniform(static_cast<int>(address)) : address;
  }

  __device__ float2& scales_of(std::uint32_t stage) const {
    return shared_pointer<float2>(barriers_.address + scales_offset)[stage];
  }

  __device__ void fp8_mainloop(float (&acc)[128], int group, int k_tiles, PipelineState<Tile::stages>& state) const {
    typename P::Sums sums;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
      const std::uint32_t stage = ring_ + state.stage * stage_bytes;
      barriers_[state.stage].full().wait(state.phase);
      const Fp8Tile tile{stage + group * box_bytes, stage + a_boxes * box_bytes, scales_of(state.stage)};
      sums.add(acc, tile, k_tile, [&] { release(state.stage); });
    }
    sums.finish(acc);
  }

  const P& problem_;
  StageBarriers barriers_;
  std::uint32_t ring_;
};

template <Form F, Floating T, Problem P, CollectiveEpilogue Collective>
__global__ void __launch_bounds__(3 * warpgroup_size, 1)
    gemm_kernel([[maybe_unused]] const __grid_constant__ P problem,
                [[maybe_unused]] const __grid_constant__ typename Collective::Setup setup,
                [[maybe_unused]] typename Collective::Function epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tile = typename P::Tile;
  if (!epilogue.begin() || static_cast<int>(blockIdx.x / Tile::cluster) >= problem.order.count()) return;
  const GemmBlock<F, T, P> block(problem);
  Collective collective(setup, epilogue, problem.order, block_memory() + block.shared_bytes);
  if (threadIdx.x == 0) {
    block.init();
    collective.init();
    fence_barrier_init();
  }
  __syncthreads();
  if (Tile::cluster > 1) cluster_sync();
  const int warp = uniform_warp();
  if (warp < 4) {
    warpgroup_reg_dealloc<Collective::producer_registers>();
    if (warp == 0 && elect_one()) block.produce();
    if (warp > 0) collective.assist(warp - 1, block.scheduler);
    __syncwarp();
  } else {
    warpgroup_reg_alloc<(3 * 168 - Collective::producer_registers) / 2>();  // each thread starts with 168
    block.consume(warp / 4 - 1, collective);
    if constexpr (requires { collective.end(); }) collective.end();
  }
  if (Tile::cluster > 1) cluster_sync();  // a block must not exit while another may still arrive on its barriers
#else
  __trap();
#endif
}

/// `tiles` is an upper bound on the problem's tile count, which may be known only on the device.
template <Form F, Floating T, CollectiveEpilogue Collective, Problem P>
void launch_gemm(const gpu::PersistentLaunch& where, const P& problem, Index tiles,
                 const typename Collective::Function& epilogue) {
  constexpr int cluster = P::Tile::cluster;
  constexpr int shared_bytes = GemmBlock<F, T, P>::shared_bytes + Collective::shared_bytes;
  static_assert(shared_bytes <= most_shared_bytes);
  const Index blocks = std::min<Index>(tiles, where.multiprocessors / cluster) * cluster;
  gpu::launch_kernel(gemm_kernel<F, T, P, Collective>,
                     {where.stream, dim3(blocks), dim3(3 * warpgroup_size), shared_bytes, cluster}, problem,
                     typename Collective::Setup(epilogue), epilogue);
}

/// How many columns of B to keep in L2 while the rows of A pass.
inline Index band_cols(Index k_bytes) {
  constexpr Index band_bytes = 4 << 20;
  return std::max<Index>(2048, band_bytes / k_bytes);
}

template <Floating T, Tiling Tile>
void add_term(GemmProblem<T, Tile>& problem, const Factors<T>& term, Index k) {
  problem.a[problem.terms] = tensor_map(term.a, {.mma_operand = true});
  problem.b[problem.terms] = tensor_map(term.b, {.mma_operand = true});
  problem.k_tiles_of[problem.terms] = static_cast<int>(ceil_div<Index>(k, problem.order.parts * box_cols<T>));
  problem.total_k_tiles += problem.k_tiles_of[problem.terms++];
}

/// `order` may split K only if the GEMM has a single term.
template <Tiling Tile, Form F, Floating T>
GemmProblem<T, Tile> problem_of(const gpu::PersistentLaunch& where, const Gemm<F, T>& args,
                                const TileOrder<Tile>& order) {
  GemmProblem<T, Tile> problem{order, where.counter};
  for (const auto& term : args.terms) add_term(problem, term, args.k_of(term));
  return problem;
}

template <Tiling Tile, CollectiveEpilogue Collective, Form F, Floating T>
void gemm(const gpu::PersistentLaunch& where, const Gemm<F, T>& args, const TileOrder<Tile>& order,
          const typename Collective::Function& epilogue) {
  launch_gemm<F, T, Collective>(where, problem_of(where, args, order), order.count(), epilogue);
}

template <Tiling Tile, CollectiveEpilogue Collective, Form F, Floating T>
void gemm(const gpu::PersistentLaunch& where, const Gemm<F, T>& args, const typename Collective::Function& epilogue) {
  gemm<Tile, Collective>(where, args, {args.rows(), args.cols(), band_cols(args.k() * Index{sizeof(T)})}, epilogue);
}

}  // namespace laminate::detail::sm90
