#pragma once
/// Joins the operands of several FP8 terms along K, so that one GEMM sums them.

#include <laminate/cuda/elementwise/map.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/ops/fp8.hpp>

namespace laminate::detail::gpu {

/// Which operand of each term.
using Fp8Side = Fp8View Fp8Factors::*;

/// For `each` over the rows of `from` and their runs of 16 codes: copies them into `to`, from column `first` on.
struct CopyCodes {
  Fp8View from;
  Fp8View to;
  Index first;

  __device__ void operator()(Index row, Index run) const {
    const Index col = 16 * run;
    *reinterpret_cast<uint4*>(&to.code(row, first + col)) = *reinterpret_cast<const uint4*>(&from.code(row, col));
    if ((row | col) % fp8_block == 0) to.scale(row, first + col) = from.scale(row, col);
  }
};

/// For `each` over blocks. Scales are compared by their bits, so that NaN is the largest.
struct FindLargestScale {
  const float* scales;
  float* largest;

  __device__ void operator()(Index /*row*/, Index block) const {
    atomicMax(reinterpret_cast<unsigned*>(largest), bits_of(scales[block]));
  }
};

/// As CopyCodes, but into plain rows under one scale. Scales are powers of two, so only codes that become subnormal
/// lose anything.
struct RescaleCodes {
  Fp8View from;
  View<std::uint8_t> to;
  const float* scale;

  __device__ void operator()([[maybe_unused]] Index row, [[maybe_unused]] Index run) const {
#if __CUDA_ARCH__ >= 890
    using Pairs = Pack<std::uint16_t, 8>;
    Pairs pairs = *reinterpret_cast<const Pairs*>(&from.code(row, 16 * run));
    const float factor = from.scale(row, 16 * run) / *scale;
    for (std::uint16_t& pair : pairs.values) {
      asm("{ .reg .b32 values, factors; cvt.rn.f16x2.e4m3x2 values, %0; cvt.rn.f16x2.f32 factors, %1, %1;"
          "  mul.f16x2 values, values, factors; cvt.rn.satfinite.e4m3x2.f16x2 %0, values; }"
          : "+h"(pair)
          : "f"(factor));
    }
    *reinterpret_cast<Pairs*>(&to(row, 16 * run)) = pairs;
#endif
  }
};

/// The terms' K, with each filled up to whole blocks.
inline Index joined_k(std::span<const Fp8Factors> terms) {
  Index k = 0;
  for (const Fp8Factors& term : terms) k += round_up(term.a.k, fp8_block);
  return k;
}

inline Fp8Matrix join_blocks(CudaQueue& queue, std::span<const Fp8Factors> terms, Fp8Side side) {
  Fp8Matrix joined(queue, (terms[0].*side).rows, joined_k(terms));
  for (Index first = 0; const Fp8Factors& term : terms) {
    const Index k = round_up(term.a.k, fp8_block);
    const CopyCodes copy{term.*side, joined.view(), first};
    queue.launch("join terms",
                 [&](cudaStream_t stream) { each(stream, round_up(copy.from.rows, fp8_block), k / 16, copy); });
    first += k;
  }
  return joined;
}

/// An operand as cuBLASLt takes it.
class OneScaleOperand {
public:
  OneScaleOperand(CudaQueue& queue, std::span<const Fp8Factors> terms, Fp8Side side)
      : codes_(queue.allocate<std::uint8_t>((terms[0].*side).rows, joined_k(terms))),
        scale_(queue.allocate<float>(1, 1)) {
    require(codes_.rows() * codes_.cols() <= INT32_MAX,
            "cuBLASLt takes FP8 operands of less than 2^31 elements; use smaller micro-batches");
    const auto run = [&](std::string_view name, Index rows, Index cols, const auto& functor) {
      queue.launch(name, [&](cudaStream_t stream) { each(stream, rows, cols, functor); });
    };
    run("largest scale", 1, 1, Assign<float>{scale(), 0});
    for (const Fp8Factors& term : terms)
      run("largest scale", 1, (term.*side).blocks(), FindLargestScale{(term.*side).scales, scale()});
    for (Index first = 0; const Fp8Factors& term : terms) {
      const Index k = round_up(term.a.k, fp8_block);
      run("rescale", codes_.rows(), k / 16, RescaleCodes{term.*side, codes_.view().slice_cols(first, k), scale()});
      first += k;
    }
  }

  /// The codes, with two to an element, so that a GEMM can be sliced as if they were bf16.
  View<const bf16> pairs() const {
    return {reinterpret_cast<const bf16*>(codes_.view().data), codes_.rows(), codes_.cols() / 2, codes_.cols() / 2};
  }

  float* scale() const { return scale_.view().data; }

private:
  Tensor<std::uint8_t> codes_;
  Tensor<float> scale_;
};

}  // namespace laminate::detail::gpu
