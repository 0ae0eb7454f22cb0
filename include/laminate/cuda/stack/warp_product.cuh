#pragma once
/// A product for matrices so small that one warp takes 16 × 16 of the result straight from the cache.

#include <laminate/core/product.hpp>
#include <laminate/cuda/fragment.cuh>

namespace laminate::detail::gpu {

/// Of the square, lane l holds rows 2(l / 4) and the next, from column 4(l % 4). mma.sync lays it out otherwise,
/// but permuting the factors' indices comes to the same and allows wider loads.
template <Form F, Floating T>
class WarpProduct {
public:
  static constexpr int side = 16;

  /// The result ends at row `rows`, and the square's corner is (top, left).
  __device__ WarpProduct(const Factors<T>& term, int rows, int top, int left)
      : a_{term.a, rows},
        b_{term.b, static_cast<int>(b_along_depth ? term.b.rows : term.b.cols)},
        depth_(static_cast<int>(a_along_depth ? term.a.cols : term.a.rows)),
        top_(top),
        left_(left) {}

  /// Adds every `parts`-th stretch of the depth, from number `part`. If `strict`, no factor is rounded to TF32.
  __device__ void add(int part, int parts, bool strict) {
    for (int first = part * stretch; first < depth_; first += parts * stretch) {
      strict ? add_strictly(first) : add_on_tensor_cores(first);
    }
  }

  /// Where row `half` of this lane's sums lies, and whether that is inside the result.
  __device__ Cell<4> cell(int half) const { return {top_ + lane_id() / 4 * 2 + half, left_ + lane_id() % 4 * 4}; }
  __device__ bool inside(int half) const { return cell(half).row < a_.extent && cell(half).col < b_.extent; }

  Pack<float, 4> sums[2]{};

private:
  static constexpr bool a_along_depth = Product<F, T>::a_along_depth;
  static constexpr bool b_along_depth = Product<F, T>::b_along_depth;
  static constexpr int stretch = 64;  // of the depth, whose loads all start together

  struct Operand {
    View<const T> view;
    int extent;
  };

  /// Two adjacent indices of an operand, at four adjacent depths.
  struct Values {
    Pack<float, 4> at[2];
  };

  template <bool AlongDepth>
  __device__ Values fetch(const Operand& operand, int index, int k) const {
    Values values{};
#pragma unroll
    for (int i = 0; i < (AlongDepth ? 2 : 4); ++i) {
      if constexpr (AlongDepth) {
        if (index + i < operand.extent && k < depth_) values.at[i] = load(operand.view, Cell<4>{index + i, k});
      } else if (index < operand.extent && k + i < depth_) {
        const auto pair = load(operand.view, Cell<2>{k + i, index});
        values.at[0][i] = pair[0];
        values.at[1][i] = pair[1];
      }
    }
    return values;
  }

  /// The value at depth `k` as TF32, or zero for padding.
  __device__ std::uint32_t rounded(float value, int k) const {
    std::uint32_t bits = bits_of(value);
    if constexpr (sizeof(T) == 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return k < depth_ ? bits : 0;
  }

  __device__ void add_on_tensor_cores(int first) {
    constexpr int steps = stretch / 16;
    Values a[steps];
    Values b[steps];
    const int k = first + lane_id() % 4 * 4;
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      a[step] = fetch<a_along_depth>(a_, top_ + lane_id() / 4 * 2, k + 16 * step);
      b[step] = fetch<b_along_depth>(b_, left_ + lane_id() / 4 * 2, k + 16 * step);
    }
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if (first + 16 * step >= depth_) break;
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const auto value = [&](const Values& values, int i, int next) {
          return rounded(values.at[i][j + next], k + 16 * step + j + next);
        };
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
              : "+f"(sums[0][n]), "+f"(sums[0][n + 2]), "+f"(sums[1][n]), "+f"(sums[1][n + 2])
              : "r"(value(a[step], 0, 0)), "r"(value(a[step], 1, 0)), "r"(value(a[step], 0, 1)),
                "r"(value(a[step], 1, 1)), "r"(value(b[step], n, 0)), "r"(value(b[step], n, 1)));
        }
      }
    }
  }

  __device__ void add_strictly(int first) {
    const auto element = [](const Operand& operand, bool along_depth, Index index, int k) {
      return index < operand.extent ? convert<float>(along_depth ? operand.view(index, k) : operand.view(k, index))
                                    : 0.0F;
    };
#pragma unroll 2
    for (int k = first; k < min(first + stretch, depth_); ++k) {
      const auto b = lanes<4>([&](int i) { return element(b_, b_along_depth, cell(0).col + i, k); });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float a = element(a_, a_along_depth, cell(half).row, k);
        sums[half] = lanes<4>([&](int i) { return fmaf(a, b[i], sums[half][i]); });
      }
    }
  }

  Operand a_, b_;
  int depth_, top_, left_;
};

}  // namespace laminate::detail::gpu
