#pragma once
/// The Hopper GEMM's TMA epilogue, for a functor that works in place, such as the optimizer's update.
///
/// The functor rewrites a few tensors shaped like the result, its planes. They pass through a ring of shared-memory
/// stages. A stage holds one chunk of a tile: a box of 64 rows from every plane.
///
///   epilogue producer   TMA load --full--+                     +--empty--> TMA store, then the next load
///   consumer warpgroup                   +-> rewrite in place -+
///
/// Memory therefore stays busy whatever the consumers are doing, and they need neither global addresses nor bounds
/// checks.
///
/// With one ring, the two consumer warpgroups take turns. A long functor keeps a warpgroup for longer than a mainloop
/// does, so for that each has a ring and a producer of its own, and their epilogues overlap.

#include <cstddef>
#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/gemm/sm90_tiles.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>

namespace laminate::detail::sm90 {

/// Runs an epilogue functor, its `Function`, on a chunk in shared memory. It is a PlainChunk or a CodedChunk.
///   offset(plane)                                  of a plane's box in a stage; `offset(planes)` is the stage's size
///   present(epilogue, plane), map(epilogue, plane)  an absent plane has the map of some matrix with as many rows
///   begin_tile, end_tile(epilogue, corner, rows)   before a tile's mainloop, and after its last chunk
///   rewrite(epilogue, stage, chunk, corner, acc)   changes a chunk, in the layout of the accumulators
template <class C>
concept ChunkRewriter = Epilogue<typename C::Function> && (C::offset(C::planes) > 0);

template <ChunkRewriter Chunk, Tiling Tile, int Stages, int Rings>
class TmaEpilogue {
  using E = typename Chunk::Function;
  using T = typename E::Element;
  static constexpr int planes = Chunk::planes;
  static constexpr int chunk_bytes = Chunk::offset(planes);

public:
  using Function = E;
  static constexpr int shared_bytes = Rings * Stages * (chunk_bytes + 16);
  static constexpr int producer_registers = 40;

  struct Setup {
    CUtensorMap maps[planes]{};
    bool present[planes]{};

    explicit Setup(const E& epilogue) {
      for (int p = 0; p < planes; ++p) {
        present[p] = Chunk::present(epilogue, p);
        maps[p] = Chunk::map(epilogue, p);
      }
    }
  };

  __device__ TmaEpilogue(const Setup& setup, const E& epilogue, const TileOrder<Tile>& order, std::byte* shared)
      : setup_(setup),
        epilogue_(epilogue),
        order_(order),
        ring_(Rings == 1 ? 0 : ring_of(uniform_warp())),
        shared_(shared + ring_ * Stages * chunk_bytes),
        barriers_{shared_address(shared) + Rings * Stages * chunk_bytes + ring_ * Stages * 16} {}

  __device__ void init() const {
    for (int stage = 0; stage < Rings * Stages; ++stage) barriers_[stage].init(4);
  }

  __device__ void assist(int warp, const TileScheduler<Tile>& scheduler) const {
    if (warp < Rings && elect_one()) produce(scheduler);
  }

  /// The work of a ring's producer thread.
  __device__ void produce(const TileScheduler<Tile>& scheduler) const {
    ChunkIterator loads{scheduler, order_, ring_};
    ChunkIterator stores{scheduler, order_, ring_};
    for (int stage = 0; stage < Stages; ++stage) load_chunk(loads, stage);
    for (PipelineState<Stages> state; stores.next(); state.advance()) {
      const TileCoord at = stores.coord();
      barriers_[state.stage].empty().wait(state.phase);
#pragma unroll
      for (int p = 0; p < planes; ++p) {
        if (setup_.present[p]) tma_store(setup_.maps[p], at.row, at.col, box(state.stage, p));
      }
      tma_store_commit();
      tma_store_wait();
      load_chunk(loads, state.stage);
    }
  }

  __device__ void begin_tile(TileCoord coord, int /*end_row*/) {
    coord_ = coord;
    chunk_.begin_tile(epilogue_, coord, order_.rows);
  }

  __device__ void finish_tile(float (&acc)[Tile::m_atoms][Tile::cols / 2], int iteration, bool last) {
    if (Rings == 1 && iteration > 0) {
      PingPong<3>::wait(iteration % 2);
      state_.skip(chunks);
    }
    // Registers cannot be indexed at run time, and four unrolled copies of a long optimizer rule would overflow the
    // instruction cache. So the loop always works on the first quarter of the accumulators, and shifts the next quarter
    // into its place.
    const auto flat = [&](int i) -> float& { return acc[i / (Tile::cols / 2)][i % (Tile::cols / 2)]; };
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
#pragma unroll 1
      for (int quarter = 2 * half; quarter < 2 * half + 2; ++quarter) {
#pragma unroll
        for (int i = 0; i < chunks / 4; ++i) rewrite(quarter * (chunks / 4) + i, &flat(i * box_cols<T> / 2));
#pragma unroll
        for (int i = 0; i < 32; ++i) flat(i) = flat(i + 32);
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) flat(i) = flat(i + 64);
    }
    if (Rings == 1 && !last) PingPong<3>::pass(iteration % 2);
    chunk_.end_tile(epilogue_, coord_, order_.rows);
  }

private:
  static constexpr int across = Tile::cols / box_cols<T>;
  static constexpr int chunks = Tile::m_atoms * across;  // in a tile

  /// Warp 2 produces for the second consumer warpgroup.
  __device__ static int ring_of(int warp) { return warp == 2 || warp >= 8 ? 1 : 0; }

  __device__ static TileCoord chunk_coord(TileCoord tile, unsigned chunk) {
    return {tile.row + static_cast<int>(chunk / across) * box_rows,
            tile.col + static_cast<int>(chunk % across) * box_cols<T>};
  }

  /// Iterates over the chunks that pass through a ring.
  struct ChunkIterator {
    const TileScheduler<Tile>& scheduler;
    const TileOrder<Tile>& order;
    int ring;
    int chunk = -1;
    bool done = false;
    TileCoord tile{};

    __device__ bool next() {
      if (!done && ++chunk % chunks == 0) {
        const int iteration = chunk / chunks * Rings + ring;
        // Nothing is published after the end, which may fall to the other ring.
        const bool ended = Rings > 1 && iteration > 0 && scheduler[iteration - 1] == scheduler.end;
        const int index = ended ? scheduler.end : scheduler[iteration];
        done = index == scheduler.end;
        if (!done) tile = order.coord(index);
      }
      return !done;
    }

    __device__ TileCoord coord() const { return chunk_coord(tile, chunk % chunks); }
  };

  __device__ std::uint32_t box(std::uint32_t stage, int plane) const {
    return shared_address(shared_) + stage * chunk_bytes + Chunk::offset(plane);
  }

  __device__ void load_chunk(ChunkIterator& iterator, std::uint32_t stage) const {
    if (!iterator.next()) return;
    const TileCoord at = iterator.coord();
    const Mbarrier full = barriers_[stage].full();
    full.arrive_expect_tx(chunk_bytes);
    // For an absent plane, the load points below the last row, where TMA fills the box with zeros.
#pragma unroll
    for (int p = 0; p < planes; ++p)
      tma_load(box(stage, p), setup_.maps[p], setup_.present[p] ? at.row : order_.rows, at.col, full);
  }

  __device__ void rewrite(int chunk, const float* acc) {
    barriers_[state_.stage].full().wait(state_.phase);
    chunk_.rewrite(epilogue_, shared_ + state_.stage * chunk_bytes, chunk, chunk_coord(coord_, chunk), acc);
    fence_async_shared();
    barriers_[state_.stage].empty().arrive_as_warp();
    state_.advance();
  }

  const Setup& setup_;
  const E& epilogue_;
  const TileOrder<Tile>& order_;
  int ring_;
  std::byte* shared_;
  StageBarriers barriers_;
  PipelineState<Stages> state_;
  TileCoord coord_{};
  Chunk chunk_;
};

}  // namespace laminate::detail::sm90
