#pragma once
/// Flash attention's forward pass on Hopper, scheduled as in FlashAttention-3 (Shah et al., 2024).
///
/// A task is a tile of 128 queries of one head. The producer thread loads Q once, and streams tiles of keys and
/// values through two rings of stages, from the last backwards. Each consumer warpgroup takes 64 of the queries. In
/// step j, its softmax overlaps the previous step's second GEMM:
///
///   tensor cores   | S(j) = Q K(j)ᵀ | O += P(j-1) V(j-1)   |
///   other units                     | P(j) = softmax(S(j)) | rescale O |
///
/// The two warpgroups issue their GEMMs in ping-pong order. O leaves through shared memory, by TMA stores.

#include <cstdint>
#include <laminate/core/view.hpp>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/mbarrier.cuh>
#include <laminate/cuda/arch/pipeline.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/attention/sm90_common.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/persistent.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>

namespace laminate::detail::sm90 {

template <int HeadDim, bool Drops>
class FlashForward {
public:
  /// The keys in each step. The widest heads leave neither registers nor shared memory for more.
  static constexpr int key_rows = HeadDim == 256 ? 64 : 128;

private:
  static constexpr int stages = HeadDim == 64 ? 4 : 2;
  static constexpr int query_bytes = flash_rows * HeadDim * sizeof(bf16);
  static constexpr int tile_bytes = key_rows * HeadDim * sizeof(bf16);  // of a stage's K, and again of its V
  static constexpr int staged_cols = std::min(HeadDim, 128);            // of O, at a time
  static constexpr int staging_bytes = 16 * staged_cols * sizeof(bf16);

  static constexpr int stages_at = query_bytes + 8 * staging_bytes;
  static constexpr int barriers_at = stages_at + 2 * stages * tile_bytes;

public:
  static constexpr int shared_bytes = barriers_at + 1024;

  struct Problem {
    CUtensorMap queries;
    CUtensorMap keys;
    CUtensorMap out;
    AttentionShape shape;
    View<float> log_sums;
    FlashScheduler scheduler;
  };

  __device__ explicit FlashForward(const Problem& problem)
      : problem_(problem), shared_(shared_address(block_memory())) {}

  __device__ void init() const {
    query_barriers().init(2 * warpgroup_size);
    for (int i = 1; i <= 2 * stages; ++i) query_barriers()[i].init(8);
  }

  __device__ void produce() const {
    const AttentionShape& shape = problem_.shape;
    PipelineState<1> tasks;
    PipelineState<stages> states[2];
    problem_.scheduler.each(true, [&](int top, int head) {
      const gpu::TileRange tiles = gpu::key_tiles<key_rows>(shape, top, top + flash_rows);
      const auto fetch = [&](Operand operand, int step) {
        auto& state = states[operand];
        const int from = operand == keys ? shape.key_head(head) : shape.value_head(head);
        const Mbarrier full = barriers(operand, state).producer_acquire(state.phase, tile_bytes);
        load_head<key_rows, HeadDim>(tile(operand, state), problem_.keys, tiles.first - step * key_rows, from, full);
        state.advance();
      };
      const int steps = tiles.count;
      fetch(keys, 0);
      const Mbarrier full = begin_task(query_barriers(), tasks, task(), {top, head, tiles.first, steps}, query_bytes);
      load_head<flash_rows, HeadDim>(shared_, problem_.queries, top, head, full);
      for (int step = 1; step < steps; ++step) {
        fetch(keys, step);
        fetch(values, step - 1);
      }
      fetch(values, steps - 1);
    });
    begin_task(query_barriers(), tasks, task(), {}, 0);
  }

  /// The work of one of the eight consumer warps.
  __device__ void consume(int warp) const {
    if (warp >= 4) PingPong<1>::pass(1);
    PipelineState<stages> state;
    each_task(query_barriers(), task(), [&](FlashTask work) { attend(work, warp, state); });
    if (warp < 4) PingPong<1>::wait(0);  // takes the last pass, so that the named barrier ends with no arrival pending
  }

private:
  enum Operand : std::uint8_t { keys, values };

  __device__ FlashTask& task() const { return *reinterpret_cast<FlashTask*>(block_memory() + barriers_at + 512); }
  __device__ StageBarriers query_barriers() const { return {shared_ + barriers_at}; }
  __device__ StageBarriers barriers(Operand operand, PipelineState<stages> at) const {
    return query_barriers()[1 + operand * stages + at.stage];
  }
  __device__ std::uint32_t tile(Operand operand, PipelineState<stages> at) const {
    return shared_ + stages_at + (operand * stages + at.stage) * tile_bytes;
  }

  __device__ void attend(FlashTask work, int warp, PipelineState<stages>& state) const {
    const int group = warp / 4;
    const SharedTile<Major::k, flash_rows> queries{shared_ + group * box_bytes};
    float scores[key_rows / 2] = {};
    float acc_o[HeadDim / 2] = {};
    std::uint32_t p[key_rows / 4];
    const auto start_qk = [&](PipelineState<stages> at) {
      start_gemm<HeadDim>(scores, queries, SharedTile<Major::k, key_rows>{tile(keys, at)}, false);
    };
    const auto start_pv = [&](PipelineState<stages> at) {
      barriers(values, at).full().wait(at.phase);
      start_gemm<key_rows>(acc_o, p, SharedTile<Major::mn, key_rows>{tile(values, at)}, true);
    };
    const auto finish_pv = [&](PipelineState<stages> at) {
      wgmma_wait<0>();
      fence_operand(acc_o);
      barriers(values, at).empty().arrive_as_warp();
    };

    barriers(keys, state).full().wait(state.phase);
    start_qk(state);
    const auto mask = gpu::Mask::of_queries(problem_.shape, work.top + 16 * warp);
    gpu::OnlineSoftmax softmax(problem_.shape);
    const auto softmax_step = [&](int step) {
      fence_operand(scores);
      barriers(keys, state).empty().arrive_as_warp();
      if (step == work.steps - 1) query_barriers().empty().arrive();
      const gpu::FragmentPlace<Drops> at{problem_.shape, work.head, work.top + 16 * warp, work.first - step * key_rows};
      mask.apply(scores, at.left);
      softmax.update(scores);
      at.drop(scores);
    };
    wgmma_wait<0>();
    softmax_step(0);
    gpu::to_operand(scores, p);
#pragma unroll 1
    for (int step = 1; step < work.steps; ++step) {
      const PipelineState<stages> previous = state;
      state.advance();
      barriers(keys, state).full().wait(state.phase);
      PingPong<1>::wait(group);
      start_qk(state);
      start_pv(previous);
      PingPong<1>::pass(group);
      wgmma_wait<1>();
      softmax_step(step);
      fence_operand(scores);
      finish_pv(previous);
      softmax.rescale(acc_o);
      gpu::to_operand(scores, p);
    }
    start_pv(state);
    finish_pv(state);
    state.advance();
    softmax.finish(acc_o, problem_.log_sums, work.head, work.top + 16 * warp);
    store_head<staged_cols>(problem_.out, acc_o, work.top + 16 * warp, work.head,
                            shared_ + query_bytes + warp * staging_bytes);
  }

  const Problem& problem_;
  std::uint32_t shared_;
};

template <int HeadDim, bool Drops>
void flash_attention(const gpu::PersistentLaunch& where, const AttentionShape& shape, View<const bf16> qkv,
                     View<bf16> out, View<float> log_sums) {
  using Block = FlashForward<HeadDim, Drops>;
  const FlashScheduler scheduler(shape, ceil_div<Index>(2 * HeadDim * sizeof(bf16), shape.group()), where);
  gpu::launch_kernel(flash_kernel<Block>, scheduler.launch(where, Block::shared_bytes),
                     {head_map(qkv, shape.head_dim, flash_rows), head_map(qkv, shape.head_dim, Block::key_rows),
                      head_map<bf16>(out, shape.head_dim, 16), shape, log_sums, scheduler});
}

}  // namespace laminate::detail::sm90
