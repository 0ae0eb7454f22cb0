#pragma once
/// What Hopper's flash attention kernels share: the tile scheduler, the TMA loads and stores, and the warps' roles.
///
///   warp 0       producer    one thread takes tasks from the scheduler, and loads their tiles by TMA
///   warps 4-11   consumers   two warpgroups, which mostly have 64 of the task's 128 rows each
///
/// A kernel's HeadDim is 64, 128 or 256. It serves any narrower head too, which TMA pads with zeros.

#include <algorithm>
#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/attention/statistics.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/persistent.cuh>

namespace laminate::detail::sm90 {

/// The rows of a task: 64 for each consumer warpgroup.
inline constexpr int flash_rows = gpu::attention_tile;

/// A block's unit of work: the tile of rows from `top`, for one query head or several. Other tiles stream past it, one
/// in each step: of keys in the forward pass, and of queries in the backward pass. The first starts at row `first`. A
/// task with no steps tells the consumers to stop.
struct FlashTask {
  int top;
  int head;
  int first;
  int steps;

  __device__ FlashTask for_warp() const { return {uniform(top), uniform(head), uniform(first), uniform(steps)}; }
};

/// For the producer: waits until the consumers have released the last task's tiles, and puts the next task in `slot`.
/// Returns the barrier for the loads of its own tiles, which have `bytes` in all.
__device__ inline Mbarrier begin_task(StageBarriers barriers, PipelineState<1>& tasks, FlashTask& slot, FlashTask task,
                                      int bytes) {
  barriers.empty().wait(tasks.phase ^ 1U);
  slot = task;
  barriers.full().arrive_expect_tx(bytes);
  tasks.advance();
  return barriers.full();
}

/// For a consumer: calls `work` on each task, once its tiles have arrived. Every consumer thread reads `slot`, so every
/// one must arrive on the empty barrier.
template <Callable<FlashTask> Work>
__device__ void each_task(StageBarriers barriers, const FlashTask& slot, const Work& work) {
  for (PipelineState<1> tasks;; tasks.advance()) {
    barriers.full().wait(tasks.phase);
    const FlashTask task = slot.for_warp();
    if (task.steps == 0) return;
    work(task);
  }
}

/// A dynamic tile scheduler: persistent blocks take tasks from a global counter. The heads are divided into sections
/// whose data fits L2. Within a section the longest tasks come first, so that the blocks finish together.
class FlashScheduler {
public:
  /// `head_row_bytes` is how many bytes of L2 one row of one head occupies. Each task takes `task_heads` heads.
  FlashScheduler(const AttentionShape& shape, Index head_row_bytes, const gpu::PersistentLaunch& where,
                 int task_rows = flash_rows, int task_heads = 1)
      : task_rows_(task_rows),
        task_heads_(task_heads),
        tiles_(static_cast<int>(shape.length % task_rows == 0 ? shape.length / task_rows
                                                              : ceil_div<Index>(shape.rows, task_rows))),
        heads_(shape.heads / task_heads),
        batch_heads_(static_cast<int>(ceil_div<Index>(shape.rows, task_rows)) / tiles_ * heads_),
        section_(static_cast<int>(std::clamp<Index>(
            section_bytes / (Index{tiles_} * task_rows * task_heads * head_row_bytes), 1, batch_heads_))),
        counter_(where.counter) {
    // Tasks of several heads are long, so the last section needs two for each block to even them out.
    const int least = std::max(section_, task_heads > 1 ? ceil_div(2 * where.multiprocessors, tiles_) : 0);
    last_section_ = std::max(0, batch_heads_ - least) / section_ * section_;
  }

  LAMINATE_HD int task_heads() const { return task_heads_; }

  gpu::LaunchShape launch(const gpu::PersistentLaunch& where, int shared_bytes) const {
    return {where.stream, dim3(std::min(tiles_ * batch_heads_, where.multiprocessors)), dim3(3 * warpgroup_size),
            shared_bytes};
  }

  /// Calls `work(top, head)` on each task that this block takes, with its first head.
  template <Callable<int, int> Work>
  __device__ void each(bool last_tile_first, const Work& work) const {
    for (int index = static_cast<int>(blockIdx.x); index < tiles_ * batch_heads_;
         index = counter_.next(static_cast<int>(gridDim.x), tiles_ * batch_heads_)) {
      const int first = min(index / (section_ * tiles_) * section_, last_section_);
      const int size = first == last_section_ ? batch_heads_ - first : section_;
      const int rank = (index - first * tiles_) / size;
      const int batch_head = first + (index - first * tiles_) % size;
      work((batch_head / heads_ * tiles_ + (last_tile_first ? tiles_ - 1 - rank : rank)) * task_rows_,
           batch_head % heads_ * task_heads_);
    }
  }

private:
  static constexpr Index section_bytes = 16 << 20;

  int task_rows_;
  int task_heads_;
  int tiles_;  // in one head of one sequence, or of the whole batch if tiles straddle sequences
  int heads_;
  int batch_heads_;  // heads × sequences, or only heads if tiles straddle sequences
  int section_;      // batch heads in each section; the last section takes the remainder too
  gpu::TaskCounter counter_;
  int last_section_ = 0;  // its first batch head
};

/// Starts loading `Rows` rows of a head. The boxes of the head_map must have `Rows` rows.
template <int Rows, int HeadDim>
__device__ void load_head(std::uint32_t to, const CUtensorMap& map, int top, int head, Mbarrier barrier) {
#pragma unroll
  for (int box = 0; box < HeadDim / 64; ++box)
    tma_load(to + box * Rows * box_row_bytes, map, top, head, 64 * box, barrier);
}

/// Writes a warp's fragment of 16 × `Cols`, as bf16 pairs, into a matrix of `Rows` rows in shared memory. `to` is the
/// address of the first of the 16.
template <int Rows, int Cols>
__device__ void write_operand(std::uint32_t to, const std::uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < Cols / 16; ++i) gpu::stmatrix(to + gpu::ldmatrix_offset<Rows>(i), pairs + 4 * i);
}

/// A warp's store through shared memory. Once its previous TMA store has read the staging memory, all lanes `fill` that
/// memory, and then one lane calls `send` to issue the next store.
template <Callable Fill, Callable Send>
__device__ void staged_store(const Fill& fill, const Send& send) {
  tma_store_wait();
  __syncwarp();
  fill();
  fence_async_shared();
  __syncwarp();
  if (elect_one()) {
    send();
    tma_store_commit();
  }
}

/// Stores a warp's fragment as bf16, to the 16 rows of a head from `top` on. `staging` has room for `Staged` of its
/// columns, and the boxes of the head_map have 16 rows.
template <int Staged, int Count>
__device__ void store_head(const CUtensorMap& map, const float (&fragment)[Count], int top, int head,
                           std::uint32_t staging) {
  std::uint32_t pairs[Count / 2];
  gpu::to_operand(fragment, pairs);
#pragma unroll
  for (int col = 0; col < 2 * Count; col += Staged) {
    staged_store([&] { write_operand<16, Staged>(staging, pairs + col / 4); },
                 [&] {
                   for (int box = 0; box < Staged / 64; ++box)
                     tma_store(map, top, head, col + 64 * box, staging + box * 16 * box_row_bytes);
                 });
  }
}

/// A flash attention kernel: the work of one producer thread and two consumer warpgroups.
template <class B>
concept FlashBlock = Functor<typename B::Problem> && (B::shared_bytes <= most_shared_bytes);

template <FlashBlock Block>
__global__ void __launch_bounds__(3 * warpgroup_size, 1)
    flash_kernel([[maybe_unused]] const __grid_constant__ typename Block::Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Block block(problem);
  if (threadIdx.x == 0) {
    block.init();
    fence_barrier_init();
  }
  __syncthreads();
  const int warp = uniform_warp();
  if (warp < 4) {
    warpgroup_reg_dealloc<24>();
    if (warp == 0 && elect_one()) block.produce();
  } else {
    warpgroup_reg_alloc<240>();
    block.consume(warp - 4);
    tma_store_wait();
  }
#else
  __trap();
#endif
}

}  // namespace laminate::detail::sm90
