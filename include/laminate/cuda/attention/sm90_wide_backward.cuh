#pragma once
/// Flash attention's backward pass on Hopper, for heads of more than 128. One gradient of 64 rows × 256 fills a
/// warpgroup's registers, so the pass is two kernels, which both compute the scores.
///
///   kernel     a task keeps     and streams   warpgroup 0                 warpgroup 1
///   WideDkv    64 rows of K, V  Q, dO         Sᵀ = K Qᵀ, dV += Pᵀ dO      dPᵀ = V dOᵀ, dK += dSᵀ Q
///   WideDq     128 of Q, dO     K, V          dP, S and dQ += dS K, each for 64 of the queries
///
/// In WideDkv, Pᵀ passes from each thread of warpgroup 0 to its counterpart in warpgroup 1, through shared memory.

#include <cstdint>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/attention/sm90_backward_problem.cuh>

namespace laminate::detail::sm90 {

/// Both kernels' steps take tiles of this many rows.
inline constexpr int wide_rows = 64;

template <int HeadDim, bool Drops>
class WideDkv {
  static constexpr int tile_bytes = wide_rows * HeadDim * sizeof(bf16);
  static constexpr int stages = 2;
  static constexpr int statistic_bytes = wide_rows * sizeof(float);
  static constexpr int p_bytes = wide_rows * wide_rows * sizeof(bf16);

  static constexpr int stages_at = 2 * tile_bytes;
  static constexpr int p_at = stages_at + stages * 2 * tile_bytes;
  static constexpr int statistics_at = p_at + stages * p_bytes;
  static constexpr int barriers_at = statistics_at + stages * 2 * statistic_bytes;
  static constexpr int task_at = barriers_at + 16 * (1 + 2 * stages);

public:
  static constexpr int shared_bytes = task_at + sizeof(FlashTask);
  using Problem = BackwardProblem;

  __device__ explicit WideDkv(const Problem& problem) : problem_(problem), shared_(shared_address(block_memory())) {}

  __device__ void init() const {
    kv_barriers().init(2 * warpgroup_size);
    for (int stage = 0; stage < stages; ++stage) {
      stage_barriers(stage).init(2 * warpgroup_size);
      p_written(stage).init(warpgroup_size);
    }
  }

  __device__ void produce() const {
    const AttentionShape& shape = problem_.shape;
    PipelineState<1> tasks;
    PipelineState<stages> state;
    problem_.scheduler.each(false, [&](int top, int head) {
      const auto fetch = [&](int query) {
        const Mbarrier full =
            stage_barriers(state.stage).producer_acquire(state.phase, 2 * (tile_bytes + statistic_bytes));
        problem_.load_queries<wide_rows, HeadDim>(queries_in(state.stage), query, head, full);
        problem_.load_statistics<wide_rows>(shared_address(statistics_in(state.stage)), query, head, full);
        state.advance();
      };
      const gpu::TileRange tiles = gpu::query_tiles<wide_rows>(shape, top, top + wide_rows);
      fetch(tiles.first);
      const Mbarrier full =
          begin_task(kv_barriers(), tasks, task(), {top, head, tiles.first, tiles.count}, 2 * tile_bytes);
      load_head<wide_rows, HeadDim>(shared_, problem_.keys, top, shape.key_head(head), full);
      load_head<wide_rows, HeadDim>(shared_ + tile_bytes, problem_.keys, top, shape.value_head(head), full);
      for (int step = 1; step < tiles.count; ++step) fetch(tiles.first + step * wide_rows);
    });
    begin_task(kv_barriers(), tasks, task(), {}, 0);
  }

  /// The work of one of the eight consumer warps.
  __device__ void consume(int warp) const {
    const int group = warp / 4;
    PipelineState<stages> state;
    each_task(kv_barriers(), task(), [&](FlashTask work) {
      const int top = work.top + 16 * (warp % 4);
      const auto mask = gpu::Mask::of_keys(problem_.shape, top);
      float acc[HeadDim / 2] = {};  // dV or dK
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, state.advance()) {
        // A stage is Q and then dO. Each warpgroup takes one for its first GEMM, and the other for its second.
        const std::uint32_t stage = queries_in(state.stage);
        float values[wide_rows / 2] = {};  // Sᵀ or dPᵀ
        std::uint32_t operand[wide_rows / 4];
        stage_barriers(state.stage).full().wait(state.phase);
        start_gemm<HeadDim>(values, SharedTile<Major::k>{shared_ + group * tile_bytes},
                            SharedTile<Major::k>{stage + group * tile_bytes}, false);
        wgmma_wait<0>();
        fence_operand(values);
        if (step == work.steps - 1) kv_barriers().empty().arrive();
        const gpu::FragmentPlace<Drops> place{problem_.shape, work.head, top, work.first + step * wide_rows};
        if (group == 0) {
          mask.apply(values, place.left);
          send_probabilities(values, operand, state);
          if constexpr (Drops) {
            place.template drop<true>(values);
            gpu::to_operand(values, operand);
          }
        } else {
          form_score_gradient(values, operand, state, place);
        }
        fence_operand(operand);
        start_gemm<wide_rows>(acc, operand, SharedTile<Major::mn>{stage + (1 - group) * tile_bytes}, true);
        wgmma_wait<0>();
        fence_operand(acc);
        stage_barriers(state.stage).empty().arrive();
      }
      const AttentionShape& shape = problem_.shape;
      problem_.sums.add(acc, top, group == 0 ? shape.value_head(work.head) : shape.key_head(work.head));
    });
  }

private:
  using Words = Pack<std::uint32_t, 4>;

  __device__ FlashTask& task() const { return *reinterpret_cast<FlashTask*>(block_memory() + task_at); }
  __device__ StageBarriers kv_barriers() const { return {shared_ + barriers_at}; }
  __device__ StageBarriers stage_barriers(std::uint32_t stage) const { return kv_barriers()[1 + stage]; }

  /// Each stage has its own room for Pᵀ, which is free once the stage has been released and filled again.
  __device__ Mbarrier p_written(std::uint32_t stage) const { return stage_barriers(stages + stage).full(); }

  __device__ std::uint32_t queries_in(std::uint32_t stage) const {
    return shared_ + stages_at + stage * 2 * tile_bytes;
  }

  __device__ static const float* statistics_in(std::uint32_t stage) {
    return reinterpret_cast<const float*>(block_memory() + statistics_at) + stage * 2 * wide_rows;
  }

  /// This thread's `index`-th eight probabilities.
  __device__ static Words& p_in(std::uint32_t stage, int index) {
    auto* all = reinterpret_cast<Words*>(block_memory() + p_at + stage * p_bytes);
    return all[index * warpgroup_size + threadIdx.x % warpgroup_size];
  }

  __device__ void send_probabilities(float (&scores)[wide_rows / 2], std::uint32_t (&p)[wide_rows / 4],
                                     PipelineState<stages> at) const {
    gpu::to_probabilities(scores, statistics_in(at.stage), problem_.log2_scale);
    gpu::to_operand(scores, p);
#pragma unroll
    for (int i = 0; i < wide_rows / 16; ++i) p_in(at.stage, i) = lanes<4>([&](int j) { return p[4 * i + j]; });
    p_written(at.stage).arrive();
  }

  __device__ void form_score_gradient(float (&gradient)[wide_rows / 2], std::uint32_t (&ds)[wide_rows / 4],
                                      PipelineState<stages> at, gpu::FragmentPlace<Drops> place) const {
    float p[wide_rows / 2];
    p_written(at.stage).wait(at.phase);
#pragma unroll
    for (int i = 0; i < wide_rows / 16; ++i) {
      const auto eight = widen(Words{p_in(at.stage, i)});
#pragma unroll
      for (int j = 0; j < 8; ++j) p[8 * i + j] = eight[j];
    }
    gpu::to_score_gradient(gradient, p, statistics_in(at.stage) + wide_rows, place);
    gpu::to_operand(gradient, ds);
  }

  const Problem& problem_;
  std::uint32_t shared_;
};

template <int HeadDim, bool Drops>
class WideDq {
  static constexpr int tile_bytes = wide_rows * HeadDim * sizeof(bf16);

  /// Each stage holds one tile, of V and of K in turn. V is released early in a step, so three are enough.
  static constexpr int stages = 3;
  static constexpr int query_bytes = flash_rows * HeadDim * sizeof(bf16);  // of Q, and again of dO

  static constexpr int stages_at = 2 * query_bytes;
  static constexpr int barriers_at = stages_at + stages * tile_bytes;
  static constexpr int task_at = barriers_at + 16 * (1 + stages);

public:
  static constexpr int shared_bytes = task_at + sizeof(FlashTask);
  using Problem = BackwardProblem;

  __device__ explicit WideDq(const Problem& problem) : problem_(problem), shared_(shared_address(block_memory())) {}

  __device__ void init() const {
    query_barriers().init(2 * warpgroup_size);
    for (int stage = 0; stage < stages; ++stage) stage_barriers(stage).init(8);
  }

  __device__ void produce() const {
    const AttentionShape& shape = problem_.shape;
    PipelineState<1> tasks;
    PipelineState<stages> state;
    problem_.scheduler.each(true, [&](int top, int head) {
      const gpu::TileRange tiles = gpu::key_tiles<wide_rows>(shape, top, top + flash_rows);
      const auto fetch = [&](int step) {
        for (const int from : {shape.value_head(head), shape.key_head(head)}) {
          const Mbarrier full = stage_barriers(state.stage).producer_acquire(state.phase, tile_bytes);
          load_head<wide_rows, HeadDim>(tile(state), problem_.keys, tiles.first - step * wide_rows, from, full);
          state.advance();
        }
      };
      const int steps = tiles.count;
      fetch(0);
      const Mbarrier full =
          begin_task(query_barriers(), tasks, task(), {top, head, tiles.first, steps}, 2 * query_bytes);
      problem_.load_queries<flash_rows, HeadDim>(shared_, top, head, full);
      for (int step = 1; step < steps; ++step) fetch(step);
    });
    begin_task(query_barriers(), tasks, task(), {}, 0);
  }

  /// The work of one of the eight consumer warps.
  __device__ void consume(int warp) const {
    const std::uint32_t queries = shared_ + warp / 4 * box_bytes;
    PipelineState<stages> state;
    const auto next_tile = [&] {
      const PipelineState<stages> at = state;
      state.advance();
      stage_barriers(at.stage).full().wait(at.phase);
      return at;
    };
    each_task(query_barriers(), task(), [&](FlashTask work) {
      const int top = work.top + 16 * warp;
      const auto mask = gpu::Mask::of_queries(problem_.shape, top);
      const gpu::RowStatistics statistics(problem_.statistics, work.head, top);
      float dq[HeadDim / 2] = {};
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        float gradient[wide_rows / 2] = {};
        float scores[wide_rows / 2] = {};
        const PipelineState<stages> values = next_tile();
        start_gemm<HeadDim>(gradient, SharedTile<Major::k, flash_rows>{queries + query_bytes},
                            SharedTile<Major::k>{tile(values)}, false);
        const PipelineState<stages> keys = next_tile();
        start_gemm<HeadDim>(scores, SharedTile<Major::k, flash_rows>{queries}, SharedTile<Major::k>{tile(keys)}, false);
        wgmma_wait<1>();
        stage_barriers(values.stage).empty().arrive_as_warp();
        wgmma_wait<0>();
        fence_operand(gradient);
        fence_operand(scores);
        if (step == work.steps - 1) query_barriers().empty().arrive();
        const gpu::FragmentPlace<Drops> place{problem_.shape, work.head, top, work.first - step * wide_rows};
        mask.apply(scores, place.left);
        place.drop(gradient);
        statistics.to_score_gradient(gradient, scores, problem_.log2_scale);
        std::uint32_t ds[wide_rows / 4];
        gpu::to_operand(gradient, ds);
        fence_operand(ds);
        start_gemm<wide_rows>(dq, ds, SharedTile<Major::mn>{tile(keys)}, true);
        wgmma_wait<0>();
        fence_operand(dq);
        stage_barriers(keys.stage).empty().arrive_as_warp();
      }
      problem_.sums.add(dq, top, work.head);
    });
  }

private:
  __device__ FlashTask& task() const { return *reinterpret_cast<FlashTask*>(block_memory() + task_at); }
  __device__ StageBarriers query_barriers() const { return {shared_ + barriers_at}; }
  __device__ StageBarriers stage_barriers(std::uint32_t stage) const { return query_barriers()[1 + stage]; }
  __device__ std::uint32_t tile(PipelineState<stages> at) const { return shared_ + stages_at + at.stage * tile_bytes; }

  const Problem& problem_;
  std::uint32_t shared_;
};

template <int HeadDim, bool Drops>
  requires(HeadDim > 128)
void flash_attention_backward(const gpu::PersistentLaunch& where, const AttentionShape& shape,
                              const AttentionGradient<bf16>& io, gpu::QueryStatistics statistics,
                              const GradientSums& sums) {
  constexpr Index pair_bytes = 2 * HeadDim * sizeof(bf16);
  const FlashScheduler by_keys(shape, pair_bytes, where, wide_rows);
  gpu::launch_kernel(flash_kernel<WideDkv<HeadDim, Drops>>,
                     by_keys.launch(where, WideDkv<HeadDim, Drops>::shared_bytes),
                     BackwardProblem(shape, io, statistics, sums, by_keys, wide_rows, wide_rows));
  const FlashScheduler by_queries(shape, ceil_div<Index>(pair_bytes, shape.group()), where);
  gpu::launch_kernel(flash_kernel<WideDq<HeadDim, Drops>>,
                     by_queries.launch(where, WideDq<HeadDim, Drops>::shared_bytes),
                     BackwardProblem(shape, io, statistics, sums, by_queries, wide_rows, flash_rows));
}

}  // namespace laminate::detail::sm90
