#pragma once
/// The Hopper product: persistent blocks in which one thread feeds a ring of shared-memory stages through
/// TMA, while two warpgroups multiply with wgmma and hand their accumulators to an epilogue.

#include <algorithm>
#include <laminate/core/product.hpp>
#include <laminate/cuda/sm90/drain.cuh>
#include <laminate/cuda/sm90/pipeline.cuh>
#include <laminate/cuda/sm90/wgmma.cuh>

namespace laminate::detail::sm90 {

/// How a block divides its work:
///   slabs      a warpgroup's tile has 64 rows for each
///   cols       and this many columns
///   alternate  the warpgroups take turns, one multiplying while the other runs its epilogue; otherwise they
///              work together, one above the other
///   cluster    how many blocks, one above the other, share each load of B
///   stages     the length of the ring
template <class T>
concept Tiling = (T::slabs * T::cols <= 256) && (T::cols / box_rows % T::cluster == 0) && (T::stages >= 2);

struct Alternating {
  static constexpr int slabs = 2, cols = 128, cluster = 2, stages = 4, mode = 0;
  static constexpr bool alternate = true;
};

template <Tiling Tile>
inline constexpr int tile_rows = Tile::slabs * box_rows * (Tile::alternate ? 1 : 2);

/// The ring, each warp's staging, the barriers, and slack to align the ring to its swizzle pattern.
template <Tiling Tile>
inline constexpr int shared_bytes =
    Tile::stages * ((tile_rows<Tile> + Tile::cols) * box_row_bytes + 16) + 8 * drain_bytes + 1024;

/// How many products one launch can sum.
inline constexpr int most_terms = 8;

struct GemmProblem {
  CUtensorMap a[most_terms];
  CUtensorMap b[most_terms];
  int stages_of[most_terms];  ///< how many ring stages each term's depth takes
  int terms;
  int stages;  ///< all of them
  int rows, cols;
  int down, across;  ///< how many cluster tiles cover the result
  int band;          ///< tiles go row by row through bands this many tiles wide, so that factors stay in L2
};

template <Form F, Floating T, Tiling Tile>
class GemmBlock {
public:
  static constexpr bool a_along_depth = F != Form::atb;
  static constexpr bool b_along_depth = F == Form::abt;

  __device__ GemmBlock(const GemmProblem& problem, std::byte* shared)
      : problem_(problem),
        shared_(shared + (1024 - shared_address(shared) % 1024) % 1024),
        ring_(shared_address(shared_)) {}

  __device__ void init_barriers() const {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < Tile::stages; ++stage) {
        full(stage).init(1);
        empty(stage).init((Tile::alternate ? 4 : 8) * Tile::cluster);  // each warp that reads the stage
      }
      fence_barrier_init();
    }
    sync();
  }

  __device__ static void sync() {
    if constexpr (Tile::cluster > 1) {
      cluster_sync();
    } else {
      __syncthreads();
    }
  }

  /// The work of the one thread that loads.
  __device__ void produce() const {
    RingCursor<Tile::stages> cursor;
    for (int tile = first_tile(); tile < tiles(); tile += tile_step()) {
      const Corner corner = corner_of(tile);
      for (int term = 0; term < problem_.terms; ++term) {
        for (int slice = 0; slice < problem_.stages_of[term]; ++slice, cursor.advance()) {
          empty(cursor.stage).wait(cursor.parity ^ 1U);
          load_stage(cursor.stage, term, corner, slice * box_cols<T>);
        }
      }
    }
  }

  /// The work of warpgroup `group`, 0 or 1.
  template <Epilogue E>
  __device__ void consume(int group, const E& epilogue) const {
    auto* staging = reinterpret_cast<float*>(shared_ + ring_bytes + (threadIdx.x / 32 - 4) * drain_bytes);
    const int turns = Tile::alternate ? 2 : 1;
    const int slab = Tile::alternate ? 0 : group * Tile::slabs;
    RingCursor<Tile::stages> cursor;
    if (Tile::alternate && group == 1) cursor.skip(problem_.stages);

    for (int tile = first_tile() + (turns - 1) * group * tile_step(); tile < tiles(); tile += turns * tile_step()) {
      const Corner corner = corner_of(tile);
      Drain<E, Tile::slabs, Tile::cols, Tile::mode> drain(epilogue, corner.row + slab * box_rows, corner.col,
                                                          problem_.rows, problem_.cols);
      float sums[Tile::slabs][Tile::cols / 2];
      // A barrier's parity tells only adjacent laps apart, so a warpgroup may not look before its turn.
      if (Tile::alternate && tile != first_tile()) named_wait<2 * warpgroup_size>(1 + group);
      const std::uint32_t last = multiply(sums, slab, cursor);
      if (Tile::alternate && tile + tile_step() < tiles()) named_signal<2 * warpgroup_size>(2 - group);
      wgmma_wait<0>();
      release(last);
#pragma unroll
      for (auto& part : sums) pin(part);
      drain.run(sums, staging);
      if (Tile::alternate) cursor.skip(problem_.stages);
    }
  }

private:
  static constexpr int a_boxes = tile_rows<Tile> / box_rows;
  static constexpr int b_boxes = Tile::cols / box_rows;
  static constexpr int stage_bytes = (a_boxes + b_boxes) * box_bytes;
  static constexpr int ring_bytes = Tile::stages * stage_bytes;

  struct Corner {
    int row, col;
  };

  __device__ Barrier full(std::uint32_t stage) const { return {ring_ + ring_bytes + 8 * drain_bytes + 16 * stage}; }
  __device__ Barrier empty(std::uint32_t stage) const { return {full(stage).address + 8}; }

  __device__ static int rank() { return static_cast<int>(blockIdx.x % Tile::cluster); }
  __device__ static int first_tile() { return static_cast<int>(blockIdx.x / Tile::cluster); }
  __device__ static int tile_step() { return static_cast<int>(gridDim.x / Tile::cluster); }
  __device__ int tiles() const { return problem_.down * problem_.across; }

  __device__ Corner corner_of(int tile) const {
    const int left = tile / (problem_.band * problem_.down) * problem_.band;
    const int width = min(problem_.band, problem_.across - left);
    const int index = tile - left * problem_.down;
    return {(index / width * Tile::cluster + rank()) * (a_boxes * box_rows), (left + index % width) * Tile::cols};
  }

  __device__ void load_stage(std::uint32_t stage, int term, Corner corner, int depth) const {
    const std::uint32_t to = ring_ + stage * stage_bytes;
    const Barrier barrier = full(stage);
    barrier.arrive_expecting(stage_bytes);
#pragma unroll
    for (int box = 0; box < a_boxes; ++box) {
      const int row = corner.row + box * box_rows;
      copy_box(to + box * box_bytes, problem_.a[term], a_along_depth ? row : depth, a_along_depth ? depth : row,
               barrier);
    }
#pragma unroll
    for (int i = 0; i < b_boxes / Tile::cluster; ++i) {
      const int box = i * Tile::cluster + rank();
      const int col = corner.col + box * box_rows;
      const Corner from{b_along_depth ? col : depth, b_along_depth ? depth : col};
      if constexpr (Tile::cluster > 1) {
        broadcast_box<Tile::cluster>(to + (a_boxes + box) * box_bytes, problem_.b[term], from.row, from.col, barrier);
      } else {
        copy_box(to + (a_boxes + box) * box_bytes, problem_.b[term], from.row, from.col, barrier);
      }
    }
  }

  /// Tells every block that writes to the stage that this warp has finished with it.
  __device__ void release(std::uint32_t stage) const {
    const unsigned lane = threadIdx.x % 32;
    if constexpr (Tile::cluster > 1) {
      if (lane < Tile::cluster) empty(stage).arrive_in(lane);
    } else {
      if (lane == 0) empty(stage).arrive();
    }
  }

  /// Starts all of a tile's products. Returns the last stage, which is still being read.
  __device__ std::uint32_t multiply(float (&sums)[Tile::slabs][Tile::cols / 2], int slab,
                                    RingCursor<Tile::stages>& cursor) const {
    std::uint32_t previous = 0;
#pragma unroll 1
    for (int slice = 0; slice < problem_.stages; ++slice, cursor.advance()) {
      const std::uint32_t stage = ring_ + cursor.stage * stage_bytes;
      const SharedTile<b_along_depth> b{stage + a_boxes * box_bytes};
      full(cursor.stage).wait(cursor.parity);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps_per_box; ++step) {
#pragma unroll
        for (int i = 0; i < Tile::slabs; ++i) {
          wgmma<T>(sums[i], SharedTile<a_along_depth>{stage + (slab + i) * box_bytes}, b, step, slice > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (slice > 0) release(previous);
      previous = cursor.stage;
    }
    return previous;
  }

  const GemmProblem& problem_;
  std::byte* shared_;
  std::uint32_t ring_;
};

template <Form F, Floating T, Tiling Tile, Epilogue E>
__global__ void __launch_bounds__(3 * warpgroup_size, 1)
    gemm_kernel([[maybe_unused]] const __grid_constant__ GemmProblem problem, [[maybe_unused]] E epilogue) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ std::byte shared[];
  if (!epilogue.begin()) return;
  const GemmBlock<F, T, Tile> block(problem, shared);
  block.init_barriers();
  const int warp = uniform_warp();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) block.produce();
    __syncwarp();
  } else {
    grow_registers<232>();
    block.consume(warp / 4 - 1, epilogue);
  }
  if (Tile::cluster > 1) cluster_sync();  // a block's barriers must outlive its neighbours' arrivals
#else
  __trap();
#endif
}

template <Tiling Tile, Form F, Floating T, Epilogue E>
void gemm(cudaStream_t stream, int multiprocessors, const Product<F, T>& product, const E& epilogue, int band = 2048) {
  GemmProblem problem{};
  for (const auto& term : product.terms) {
    problem.a[problem.terms] = tensor_map(term.a);
    problem.b[problem.terms] = tensor_map(term.b);
    problem.stages_of[problem.terms] = static_cast<int>(ceil_div<Index>(product.depth_of(term), box_cols<T>));
    problem.stages += problem.stages_of[problem.terms++];
  }
  problem.rows = static_cast<int>(product.rows());
  problem.cols = static_cast<int>(product.cols());
  problem.down = ceil_div(problem.rows, tile_rows<Tile> * Tile::cluster);
  problem.across = ceil_div(problem.cols, Tile::cols);
  problem.band = band / Tile::cols;

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(Tile::cluster), 1, 1};
  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(std::min(problem.down * problem.across, multiprocessors / Tile::cluster) * Tile::cluster);
  launch.blockDim = dim3(3 * warpgroup_size);
  launch.dynamicSmemBytes = shared_bytes<Tile>;
  launch.stream = stream;
  launch.attrs = &cluster;
  launch.numAttrs = Tile::cluster > 1 ? 1 : 0;
  const auto kernel = gemm_kernel<F, T, Tile, E>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes<Tile>),
        "a Hopper product");
  check(cudaLaunchKernelEx(&launch, kernel, problem, epilogue), "a Hopper product");
}

}  // namespace laminate::detail::sm90
