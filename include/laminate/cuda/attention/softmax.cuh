#pragma once
/// The arithmetic of flash attention (Dao et al., 2022) on a warp's fragment of scores. The Hopper and the portable
/// kernels share it.
///
/// Tiles run over the rows of the whole batch. The bounds of sequences, packed documents and sliding windows are all
/// expressed as one mask.

#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/view.hpp>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/ops/attention.hpp>

namespace laminate::detail::gpu {

using math::log2_e;

/// The tiles that stream past a block's own: `count` of them, the first of which starts at row `first`.
struct TileRange {
  int first;
  int count;
};

/// The tiles of `Rows` keys that the queries from `top` to before `bottom` see. They are taken from the last backwards.
template <int Rows>
__device__ TileRange key_tiles(const AttentionShape& shape, int top, int bottom) {
  const auto last = static_cast<unsigned>(shape.key_end(math::min<Index>(bottom, shape.rows) - 1) - 1) / Rows;
  return {static_cast<int>(last * Rows),
          static_cast<int>(last - static_cast<unsigned>(shape.first_key(top)) / Rows + 1)};
}

/// The tiles of `Rows` queries that see the keys from `top` to before `bottom`. There is one even if none does.
template <int Rows>
__device__ TileRange query_tiles(const AttentionShape& shape, int top, int bottom) {
  const auto last = static_cast<unsigned>(shape.query_end(math::min<Index>(bottom, shape.rows) - 1) - 1) / Rows;
  const unsigned first = min(static_cast<unsigned>(shape.first_query(top)) / Rows, last);
  return {static_cast<int>(first * Rows), static_cast<int>(last - first + 1)};
}

/// Dropout's factors for a warp's fragment, as AttentionShape::kept gives them. The fragment's rows, from `top` on, are
/// queries, or if it is `Transposed` keys. Its columns start at `left`.
template <bool Transposed>
class FragmentDropout {
public:
  __device__ FragmentDropout(const AttentionShape& shape, int head, int top, int left)
      : mask_(shape.dropout), heads_(shape.heads), head_(head), first_pair_((left + fragment_col()) / 2U) {
    mask_.begin();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned row = top + fragment_row(half);
      rows_[half] = number(!Transposed, row / 2, row % 2 != 0);
    }
  }

  __device__ float operator[](int i) const {
    return mask_.factor<float>(rows_[half_of(i)] *
                               number(Transposed, first_pair_ + fragment_col_offset(i) / 2, i % 2 != 0));
  }

private:
  __device__ std::uint32_t number(bool of_query, unsigned pair, bool odd) const {
    return of_query ? mask_.row_number(pair * heads_ + head_, odd) : mask_.col_number(pair, odd);
  }

  DropMask mask_;
  int heads_;
  int head_;
  unsigned first_pair_;
  std::uint32_t rows_[2]{};
};

/// Where a warp's fragment of scores lies. Kernels with dropout are compiled apart, since it takes many registers.
template <bool Drops>
struct FragmentPlace {
  const AttentionShape& shape;
  int head;
  int top;
  int left;

  /// Multiplies the fragment by dropout's factors.
  template <bool Transposed = false, int Count>
  __device__ void drop([[maybe_unused]] float (&values)[Count]) const {
    if constexpr (Drops) {
      const FragmentDropout<Transposed> factors(shape, head, top, left);
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] *= factors[i];
    }
  }
};

/// Which columns each of a warp's 16 rows of scores may see.
class Mask {
public:
  /// For scores whose rows are the queries from `top` on. A row beyond the batch gets the mask of the batch's last row.
  __device__ static Mask of_queries(const AttentionShape& shape, int top) {
    return Mask([&](int half) {
      const auto query = math::min<Index>(top + fragment_row(half), shape.rows - 1);
      return int2{static_cast<int>(shape.first_key(query)), static_cast<int>(shape.key_end(query))};
    });
  }

  /// For transposed scores, whose rows are the keys from `top` on. A row beyond the batch is masked entirely.
  __device__ static Mask of_keys(const AttentionShape& shape, int top) {
    return Mask([&](int half) {
      const int key = top + fragment_row(half);
      if (key >= shape.rows) return int2{key, key};
      return int2{static_cast<int>(shape.first_query(key)), static_cast<int>(shape.query_end(key))};
    });
  }

  /// Sets the masked scores to −∞. The fragment's columns start at `left`.
  template <int Count>
  __device__ void apply(float (&scores)[Count], int left) const {
    if (left >= common_.x && left + 2 * Count <= common_.y) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int2 seen = seen_[half_of(i)];
      const int col = left + fragment_col() + fragment_col_offset(i);
      if (static_cast<unsigned>(col - seen.x) >= static_cast<unsigned>(seen.y - seen.x)) scores[i] = -INFINITY;
    }
  }

private:
  template <Callable<int> Range>
  __device__ explicit Mask(const Range& range)
      : seen_{range(0), range(1)},
        common_{__reduce_max_sync(whole_warp, seen_[1].x), __reduce_min_sync(whole_warp, seen_[0].y)} {}

  int2 seen_[2];  // the columns [x, y) that each of the lane's two rows sees
  int2 common_;   // the columns that all 16 rows see, where nothing needs masking
};

/// The online softmax: it takes the keys one tile at a time, and keeps each row's running maximum and sum.
class OnlineSoftmax {
public:
  __device__ explicit OnlineSoftmax(const AttentionShape& shape) : scale_(shape.scale<float>() * log2_e) {}

  /// Turns a tile's scores into unnormalised probabilities, relative to each row's new maximum.
  template <int Count>
  __device__ void update(float (&scores)[Count]) {
    float new_max[2] = {row_max_[0], row_max_[1]};
#pragma unroll
    for (int i = 0; i < Count; ++i) new_max[half_of(i)] = fmaxf(new_max[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      new_max[half] = quad_reduce(new_max[half], [](float a, float b) { return fmaxf(a, b); });
      rescale_[half] = math::exp2((row_max_[half] - new_max[half]) * scale_);
      row_max_[half] = new_max[half];
      row_sum_[half] *= rescale_[half];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      scores[i] = math::exp2(fmaf(scores[i], scale_, -row_max_[half_of(i)] * scale_));
      row_sum_[half_of(i)] += scores[i];
    }
  }

  /// Rescales the output accumulators from the previous row maxima to those of the last `update`.
  template <int Count>
  __device__ void rescale(float (&acc_o)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc_o[i] *= rescale_[half_of(i)];
  }

  /// Divides the output accumulators by the row sums, and writes the log-sum-exp of the queries from `top` on.
  template <int Count>
  __device__ void finish(float (&acc_o)[Count], View<float> log_sums, int head, int top) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_reduce(row_sum_[half], [](float a, float b) { return a + b; });
      const int query = top + fragment_row(half);
      if (fragment_col() == 0 && query < log_sums.cols)
        log_sums(head, query) = fmaf(row_max_[half], scale_, __log2f(total)) * (1 / log2_e);
      rescale_[half] = math::divide(1.0F, total);
    }
    rescale(acc_o);
  }

private:
  float scale_;
  float row_max_[2] = {math::lowest, math::lowest};
  float row_sum_[2] = {};  // over this lane's columns only, until `finish`
  float rescale_[2] = {};
};

/// For the backward pass's transposed fragments, whose columns are queries. Calls `change(value&, i, statistic)` on
/// each value, with its query's entry in `statistics`.
template <int Count, Callable<float&, int, float> Change>
__device__ void with_each_query(float (&values)[Count], const float* statistics, const Change& change) {
#pragma unroll
  for (int first = 0; first < Count; first += 4) {
    const float2 pair = *reinterpret_cast<const float2*>(statistics + fragment_col() + fragment_col_offset(first));
#pragma unroll
    for (int i = first; i < first + 4; ++i) change(values[i], i, i % 2 == 0 ? pair.x : pair.y);
  }
}

/// Turns transposed scores into probabilities, given each query's log-sum-exp in base 2.
template <int Count>
__device__ void to_probabilities(float (&scores)[Count], const float* log_sums, float scale) {
  with_each_query(scores, log_sums,
                  [&](float& score, int, float log_sum) { score = math::exp2(fmaf(score, scale, -log_sum)); });
}

/// Turns the transposed dP into dS = P × (dP − delta), the gradient of the scaled scores. With dropout, dP is first
/// multiplied by its factors, and P afterwards.
template <int Count, bool Drops>
__device__ void to_score_gradient(float (&gradient)[Count], float (&probabilities)[Count], const float* deltas,
                                  [[maybe_unused]] FragmentPlace<Drops> at) {
  if constexpr (Drops) {
    const FragmentDropout<true> factors(at.shape, at.head, at.top, at.left);
    with_each_query(gradient, deltas, [&](float& value, int i, float delta) {
      value = probabilities[i] * (value * factors[i] - delta);
      probabilities[i] *= factors[i];
    });
  } else {
    with_each_query(gradient, deltas,
                    [&](float& value, int i, float delta) { value = probabilities[i] * (value - delta); });
  }
}

}  // namespace laminate::detail::gpu
