#pragma once
/// Flash attention's backward pass on Hopper, for heads of up to 128.
///
/// A task is a tile of 128 keys, for one query head. The producer thread loads K and V once, and streams Q, dO and the
/// queries' statistics through a ring of stages. Each consumer warpgroup takes 64 of the keys. In each step it computes
///
///   Sᵀ = K Qᵀ,  dPᵀ = V dOᵀ      transposed, so that Pᵀ and dSᵀ are A operands that stay in registers
///   dV += Pᵀ dO,  dK += dSᵀ Q
///   dQ = dS K                    of the previous step, with dS from shared memory
///
/// dQ needs the dS of both warpgroups. It runs one step behind, through two buffers, so that neither waits for the
/// other. It is added atomically to fp32 sums in global memory, in whatever order the blocks finish. So are dK and dV,
/// unless a task takes all the query heads that share its keys, one in each step: then it stores the two itself.

#include <cstdint>
#include <laminate/core/math.hpp>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/attention/sm90_backward_problem.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/persistent.cuh>

namespace laminate::detail::sm90 {

template <int HeadDim, bool Drops>
class FlashBackward {
public:
  /// The queries in each step, chosen so that dQ has one 64 × 64 tile for each warpgroup.
  static constexpr int step_rows = 2 * 64 * 64 / HeadDim;

private:
  static constexpr int stages = HeadDim == 128 ? 3 : 2;                  // as many as fit
  static constexpr int kv_bytes = flash_rows * HeadDim * sizeof(bf16);   // of K, and again of V
  static constexpr int step_bytes = step_rows * HeadDim * sizeof(bf16);  // of a stage's Q, and again of its dO
  static constexpr int ds_bytes = flash_rows * step_rows * sizeof(bf16);
  static constexpr int staging_bytes = 16 * GradientSums::strip * sizeof(float);
  static constexpr int statistic_bytes = step_rows * sizeof(float);

  static constexpr int stages_at = 2 * kv_bytes;
  static constexpr int ds_at = stages_at + stages * 2 * step_bytes;
  static constexpr int staging_at = ds_at + 2 * ds_bytes;
  static constexpr int statistics_at = staging_at + 8 * staging_bytes;
  static constexpr int barriers_at = statistics_at + stages * 2 * statistic_bytes;
  static constexpr int task_at = barriers_at + 16 * (3 + stages);

public:
  static constexpr int shared_bytes = task_at + sizeof(FlashTask);

  using Problem = BackwardProblem;

  __device__ explicit FlashBackward(const Problem& problem)
      : problem_(problem), shared_(shared_address(block_memory())) {}

  __device__ void init() const {
    // Every consumer thread reads the task and the statistics, so every one arrives to release them.
    kv_barriers().init(2 * warpgroup_size);
    for (int stage = 0; stage < stages; ++stage) stage_barriers(stage).init(2 * warpgroup_size);
    for (int buffer = 0; buffer < 2; ++buffer) ds_barriers(buffer).init(8, 8);
  }

  __device__ void produce() const {
    const AttentionShape& shape = problem_.shape;
    PipelineState<1> tasks;
    PipelineState<stages> state;
    problem_.scheduler.each(false, [&](int top, int head) {
      const gpu::TileRange tiles = gpu::query_tiles<step_rows>(shape, top, top + flash_rows);
      const FlashTask work{top, head, tiles.first, tiles.count * problem_.scheduler.task_heads()};
      Queries at{work.first, head};
      fetch_step(state, at);
      const Mbarrier full = begin_task(kv_barriers(), tasks, task(), work, 2 * kv_bytes);
      load_head<flash_rows, HeadDim>(shared_, problem_.keys, top, shape.key_head(head), full);
      load_head<flash_rows, HeadDim>(shared_ + kv_bytes, problem_.keys, top, shape.value_head(head), full);
      for (int step = 1; step < work.steps; ++step) fetch_step(state, at = after(at, head));
    });
    begin_task(kv_barriers(), tasks, task(), {}, 0);
  }

  /// The work of one of the eight consumer warps.
  __device__ void consume(int warp) const {
    PipelineStates states;
    each_task(kv_barriers(), task(), [&](FlashTask work) {
      const auto mask = gpu::Mask::of_keys(problem_.shape, work.top + 16 * warp);
      float dk[HeadDim / 2] = {};
      float dv[HeadDim / 2] = {};
      const int top = work.top + 16 * warp;
      Queries at{work.first, work.head};
      take_step<true>(top, at, at, warp, mask, states, dk, dv);
#pragma unroll 1
      for (int step = 1; step < work.steps; ++step) {
        const Queries previous = at;
        at = after(at, work.head);
        take_step<false>(top, at, previous, warp, mask, states, dk, dv);
      }
      float dq[32] = {};
      start_dq(dq, warp, states.read);
      wgmma_wait<0>();
      kv_barriers().empty().arrive();
      finish_dq(dq, at, warp, states.read);
      write(dk, problem_.sums.scale, top, problem_.shape.key_head(at.head), warp);
      write(dv, 1, top, problem_.shape.value_head(at.head), warp);
    });
  }

private:
  /// The tile of queries that a step takes.
  struct Queries {
    int top;
    int head;
  };

  __device__ Queries after(Queries at, int first_head) const {
    const bool wraps = at.head + 1 == first_head + problem_.scheduler.task_heads();
    return wraps ? Queries{at.top + step_rows, first_head} : Queries{at.top, at.head + 1};
  }

  struct PipelineStates {
    PipelineState<stages> stage;
    PipelineState<2> written;  ///< the next dS buffer to write
    PipelineState<2> read;     ///< the next dS buffer to read
  };

  __device__ FlashTask& task() const { return *reinterpret_cast<FlashTask*>(block_memory() + task_at); }
  __device__ StageBarriers kv_barriers() const { return {shared_ + barriers_at}; }
  __device__ StageBarriers ds_barriers(std::uint32_t buffer) const { return kv_barriers()[1 + buffer]; }
  __device__ StageBarriers stage_barriers(std::uint32_t stage) const { return kv_barriers()[3 + stage]; }
  __device__ std::uint32_t queries_in(std::uint32_t stage) const {
    return shared_ + stages_at + stage * 2 * step_bytes;
  }
  __device__ std::uint32_t ds_in(std::uint32_t buffer) const { return shared_ + ds_at + buffer * ds_bytes; }

  __device__ static const float* statistics_in(std::uint32_t stage) {
    return reinterpret_cast<const float*>(block_memory() + statistics_at) + stage * 2 * step_rows;
  }

  __device__ void fetch_step(PipelineState<stages>& state, Queries at) const {
    const Mbarrier full = stage_barriers(state.stage).producer_acquire(state.phase, 2 * (step_bytes + statistic_bytes));
    problem_.load_queries<step_rows, HeadDim>(queries_in(state.stage), at.top, at.head, full);
    problem_.load_statistics<step_rows>(shared_address(statistics_in(state.stage)), at.top, at.head, full);
    state.advance();
  }

  template <bool First>
  __device__ void take_step(int top, Queries at, Queries previous, int warp, const gpu::Mask& mask,
                            PipelineStates& states, float (&dk)[HeadDim / 2], float (&dv)[HeadDim / 2]) const {
    const std::uint32_t stage = states.stage.stage;
    const std::uint32_t keys = shared_ + warp / 4 * box_bytes;
    const std::uint32_t queries = queries_in(stage);
    const std::uint32_t d_out = queries + step_bytes;
    float scores[step_rows / 2] = {};
    float gradient[step_rows / 2] = {};
    stage_barriers(stage).full().wait(states.stage.phase);
    start_gemm<HeadDim>(scores, SharedTile<Major::k, flash_rows>{keys}, SharedTile<Major::k, step_rows>{queries},
                        false);
    start_gemm<HeadDim>(gradient, SharedTile<Major::k, flash_rows>{keys + kv_bytes},
                        SharedTile<Major::k, step_rows>{d_out}, false);
    wgmma_wait<1>();
    fence_operand(scores);
    mask.apply(scores, at.top);
    gpu::to_probabilities(scores, statistics_in(stage), problem_.log2_scale);
    fence_operand(scores);
    wgmma_wait<0>();
    fence_operand(gradient);
    gpu::to_score_gradient(gradient, scores, statistics_in(stage) + step_rows,
                           gpu::FragmentPlace<Drops>{problem_.shape, at.head, top, at.top});
    std::uint32_t p[step_rows / 4];
    std::uint32_t ds[step_rows / 4];
    gpu::to_operand(scores, p);
    gpu::to_operand(gradient, ds);
    fence_operand(p);
    fence_operand(ds);

    float dq[32] = {};
    if (!First) start_dq(dq, warp, states.read);
    start_gemm<step_rows>(dv, p, SharedTile<Major::mn, step_rows>{d_out}, !First);
    start_gemm<step_rows>(dk, ds, SharedTile<Major::mn, step_rows>{queries}, !First);
    store_ds(ds, warp, states.written);
    if (!First) {
      wgmma_wait<2>();
      finish_dq(dq, previous, warp, states.read);
    }
    wgmma_wait<0>();
    fence_operand(dk);
    fence_operand(dv);
    stage_barriers(stage).empty().arrive();
    states.stage.advance();
  }

  /// Writes this warp's rows of dSᵀ to shared memory, for the dQ of both warpgroups.
  __device__ void store_ds(const std::uint32_t (&ds)[step_rows / 4], int warp, PipelineState<2>& at) const {
    ds_barriers(at.stage).empty().wait(at.phase ^ 1U);
    write_operand<flash_rows, step_rows>(ds_in(at.stage) + 16 * warp * box_row_bytes, ds);
    fence_async_shared();
    ds_barriers(at.stage).full().arrive_as_warp();
    at.advance();
  }

  /// The row (x) and column (y) of this warpgroup's 64 × 64 tile within a step's dQ, counted in tiles.
  __device__ static int2 dq_tile(int warp) { return HeadDim == 64 ? int2{warp / 4, 0} : int2{0, warp / 4}; }

  __device__ void start_dq(float (&dq)[32], int warp, PipelineState<2> at) const {
    constexpr int box = flash_rows * box_row_bytes;
    ds_barriers(at.stage).full().wait(at.phase);
    start_gemm<flash_rows>(dq, SharedTile<Major::mn, flash_rows>{ds_in(at.stage) + dq_tile(warp).x * box},
                           SharedTile<Major::mn, flash_rows>{shared_ + dq_tile(warp).y * box}, false);
  }

  __device__ void finish_dq(float (&dq)[32], Queries of, int warp, PipelineState<2>& at) const {
    fence_operand(dq);
    ds_barriers(at.stage).empty().arrive_as_warp();
    at.advance();
    add_to_sums(dq, of.top + dq_tile(warp).x * 64 + warp % 4 * 16, of.head, dq_tile(warp).y * 64, warp);
  }

  /// Stores a warp's dK or dV times `scale`, or adds it to the sums, which are scaled later.
  __device__ void write(float (&fragment)[HeadDim / 2], float scale, int top, int head, int warp) const {
    if (problem_.sums.holds_keys()) {
#pragma unroll
      for (int col = 0; col < HeadDim; col += GradientSums::strip)
        add_to_sums(fragment + col / 2, top, head, col, warp);
    } else {
#pragma unroll
      for (float& value : fragment) value *= scale;
      store_head<HeadDim>(problem_.d_qkv, fragment, top, head, shared_ + staging_at + warp * staging_bytes);
    }
  }

  /// Adds a warp's fragment of 16 × 64 to the sums in global memory, from row `top` and column `col` of a head.
  __device__ void add_to_sums(const float* fragment, int top, int head, int col, int warp) const {
    auto* staging = reinterpret_cast<float*>(block_memory() + staging_at + warp * staging_bytes);
    const auto fill = [&] {
#pragma unroll
      for (int i = 0; i < 32; i += 2) {
        const int offset = GradientSums::swizzled_col(gpu::fragment_row(0), gpu::fragment_col_offset(i) % 32) +
                           gpu::fragment_col_offset(i) / 32 * 32;
        float* to = staging + gpu::fragment_row(gpu::half_of(i)) * GradientSums::strip + offset + gpu::fragment_col();
        *reinterpret_cast<float2*>(to) = {fragment[i], fragment[i + 1]};
      }
    };
    staged_store(
        fill, [&] { bulk_reduce_add(problem_.sums.row_of(top, head, col), shared_address(staging), staging_bytes); });
  }

  const Problem& problem_;
  std::uint32_t shared_;
};

template <int HeadDim, bool Drops>
  requires(HeadDim <= 128)
void flash_attention_backward(const gpu::PersistentLaunch& where, const AttentionShape& shape,
                              const AttentionGradient<bf16>& io, gpu::QueryStatistics statistics,
                              const GradientSums& sums) {
  using Block = FlashBackward<HeadDim, Drops>;
  const FlashScheduler scheduler(shape, HeadDim * (2 * sizeof(bf16) + sizeof(float)), where, flash_rows,
                                 sums.holds_keys() ? 1 : shape.group());
  gpu::launch_kernel(flash_kernel<Block>, scheduler.launch(where, Block::shared_bytes),
                     BackwardProblem(shape, io, statistics, sums, scheduler, flash_rows, Block::step_rows));
}

}  // namespace laminate::detail::sm90
