#pragma once
/// What the kernels of flash attention's backward pass on Hopper are given, and the sums that they add their results
/// to.

#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/attention/sm90_common.cuh>
#include <laminate/cuda/runtime/tensor_map.cuh>

namespace laminate::detail::sm90 {

/// The fp32 sums of d_qkv, or only of dQ, in global memory, and the Source that reads all of d_qkv. Each head is stored
/// in strips of 64 columns, so that a warp's 16 rows of a strip are contiguous and take one bulk reduction. Within a
/// row, groups of eight columns keep the swizzle of the warp's staging memory.
struct GradientSums {
  using Element = float;
  static constexpr int strip = 64;

  float* data;
  Index rows;    ///< rounded up to whole tiles
  Index scaled;  ///< how many columns of d_qkv belong to dQ and dK, which have yet to be multiplied by `scale`
  float scale;
  unsigned head_dim;
  View<const bf16> stored;  ///< d_qkv, which has its own columns from `summed` on
  Index summed;
  int strips = ceil_div(static_cast<int>(head_dim), strip);  ///< of each head

  LAMINATE_HD bool holds_keys() const { return summed == stored.cols; }

  /// A row of the strip that has column `col` of a head.
  LAMINATE_HD float* row_of(Index row, int head, int col) const {
    return data + ((head * strips + col / strip) * rows + row) * strip;
  }

  LAMINATE_HD static int swizzled_col(int row, int col) { return col ^ (row & 3) * 8; }

  template <int W>
  LAMINATE_HD Pack<float, W> operator()(Cell<W> at) const {
    if (at.col >= summed) return load(stored, at);
    const auto head = static_cast<int>(static_cast<unsigned>(at.col) / head_dim);
    const auto col = static_cast<int>(static_cast<unsigned>(at.col) % head_dim);
    const View<const float> row{row_of(at.row, head, col), 1, strip, strip};
    const auto sums = load(row, Cell<W>{0, swizzled_col(static_cast<int>(at.row), col & (strip - 1))});
    return lanes<W>([&](int i) { return sums[i] * (at.col < scaled ? scale : 1); });
  }

  /// Adds a warp's fragment to the 16 rows of a head from `top` on, straight from its registers.
  template <int Count>
  __device__ void add(const float (&fragment)[Count], int top, int head) const {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const int row = gpu::fragment_row(gpu::half_of(i));
      const int col = gpu::fragment_col_offset(i);
      if (col / strip >= strips) continue;
      const float* to = row_of(top + row, head, col) + swizzled_col(row, col % strip) + gpu::fragment_col();
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(fragment[i]), "f"(fragment[i + 1])
                   : "memory");
    }
  }
};

/// Whether a task should take all the query heads that share its keys, and so need no sums of dK and dV. Tasks are then
/// fewer and longer, and several groups' Q, dO and sums of dQ have to fit L2.
inline bool takes_whole_groups(const AttentionShape& shape, int multiprocessors) {
  const Index tasks = ceil_div<Index>(shape.rows, flash_rows) * shape.kv_heads;
  const Index group_bytes = shape.length * shape.group() * shape.head_dim * 8;
  return shape.head_dim <= 128 &&
         (shape.group() == 1 || (tasks >= Index{4} * multiprocessors && group_bytes <= 4 << 20));
}

struct BackwardProblem {
  /// The boxes of K and V have `key_rows` rows, and those of Q and dO have `query_rows`.
  BackwardProblem(const AttentionShape& sizes, const AttentionGradient<bf16>& io, gpu::QueryStatistics table,
                  const GradientSums& results, const FlashScheduler& tasks, int key_rows, int query_rows)
      : keys(head_map(io.qkv, sizes.head_dim, key_rows)),
        queries(head_map(io.qkv, sizes.head_dim, query_rows)),
        d_out(head_map(io.d_out, sizes.head_dim, query_rows)),
        d_qkv(head_map<bf16>(io.d_qkv, sizes.head_dim, 16)),
        shape(sizes),
        statistics(table),
        sums(results),
        scheduler(tasks),
        log2_scale(gpu::log2_e * sizes.scale<float>()) {}

  /// Starts loading `Rows` rows of Q, and right after them the same of dO.
  template <int Rows, int HeadDim>
  __device__ void load_queries(std::uint32_t to, int top, int head, Mbarrier barrier) const {
    load_head<Rows, HeadDim>(to, queries, top, head, barrier);
    load_head<Rows, HeadDim>(to + Rows * HeadDim * sizeof(bf16), d_out, top, head, barrier);
  }

  /// The same for those queries' log-sum-exp, and then their delta.
  template <int Rows>
  __device__ void load_statistics(std::uint32_t to, int top, int head, Mbarrier barrier) const {
    constexpr int bytes = Rows * sizeof(float);
    bulk_load(to, statistics.log_sums(head) + top, bytes, barrier);
    bulk_load(to + bytes, statistics.deltas(head) + top, bytes, barrier);
  }

  CUtensorMap keys;
  CUtensorMap queries;
  CUtensorMap d_out;
  CUtensorMap d_qkv;
  AttentionShape shape;
  gpu::QueryStatistics statistics;
  GradientSums sums;
  FlashScheduler scheduler;
  float log2_scale;
};

}  // namespace laminate::detail::sm90
