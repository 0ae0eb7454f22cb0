#pragma once
/// Computes a scan's gates inside its kernel on Hopper, so that they never reach global memory.
///
/// The gates' weights are block-diagonal. A thread block's group of channels is one diagonal block, which stays in
/// shared memory. The GEMMs are transposed, gatesᵀ = W xᵀ, and each warpgroup takes 64 channels. wgmma then leaves each
/// gate in the lane that scans its channel and token.

#include <cstddef>
#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/sm90.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/arch/wgmma.cuh>
#include <laminate/cuda/scan/lane.cuh>

namespace laminate::detail::sm90 {

template <gpu::AnyScanLayout L>
class FusedGates {
public:
  using Layout = L;

  /// Starts loading the weights, padded with zeros.
  __device__ explicit FusedGates(const gpu::ScanBlock<L>& block) : group_(uniform_warp() / 4) {
    constexpr int units = L::columns / 8;
    const int width = block.grid.span;
    const int unit = static_cast<int>(threadIdx.x % units);
#pragma unroll 1
    for (int gate = 0; gate < L::gates; ++gate) {
#pragma unroll 4
      for (int row = static_cast<int>(threadIdx.x / units); row < L::columns; row += L::threads / units) {
        const bool present = row < width && 8 * unit < width;
        const int from = (block.group * L::gates + gate) * width + row;
        gpu::copy_async(weights(gate) + gpu::swizzled_in<L::columns>(row, unit),
                        &block.problem.gate_weights(present ? from : 0, present ? 8 * unit : 0), present);
      }
    }
  }

  __device__ static void fence() {
    if constexpr (built_for_hopper) fence_async_shared();
  }

  __device__ void prepare([[maybe_unused]] std::byte* stage) {
    if constexpr (built_for_hopper) {
#pragma unroll
      for (int gate = 0; gate < L::gates; ++gate) {
        const SharedTile<Major::k, L::columns> own{weights(gate) + group_ * box_bytes};
        start_gemm<L::columns>(acc_[gate], own, SharedTile<Major::k, L::tokens>{shared_address(stage)}, false);
      }
      wgmma_wait<0>();
#pragma unroll
      for (auto& acc : acc_) fence_operand(acc);
    }
  }

  __device__ gpu::TwoReals operator()(int gate, int t) const { return {acc_[gate][at(t, 0)], acc_[gate][at(t, 1)]}; }

  /// The plane that receives a gate's gradient. All stages share it.
  __device__ static std::byte* plane(std::byte* /*stage*/, int gate) {
    return block_memory() + L::d_gates_at + gate * L::plane_bytes;
  }

  /// dx += d_gates W. Each thread calls this after writing its gates' gradients to their planes. `meanwhile` runs while
  /// the GEMMs are in flight, and may read those planes.
  template <Callable Meanwhile>
  __device__ void backpropagate(gpu::TwoReals (&dx)[L::run], const Meanwhile& meanwhile) const {
    if constexpr (built_for_hopper) {
      float acc[2 * L::run];
#pragma unroll
      for (int i = 0; i < 2 * L::run; ++i) acc[at(i / 2, i % 2)] = part_of(dx[i / 2], i % 2);
      fence_operand(acc);
      fence();
      __syncthreads();
#pragma unroll
      for (int gate = 0; gate < L::gates; ++gate) {
        const SharedTile<Major::mn> own{weights(gate) + group_ * L::columns * box_row_bytes};
        start_gemm<L::columns>(acc, own, SharedTile<Major::k, L::tokens>{shared_address(plane(nullptr, gate))}, true);
      }
      meanwhile();
      wgmma_wait<0>();
      fence_operand(acc);
#pragma unroll
      for (int t = 0; t < L::run; ++t) dx[t] = {acc[at(t, 0)], acc[at(t, 1)]};
    }
  }

private:
  /// The index in the accumulators of token `t` of the lane's channel `c`.
  __device__ static constexpr int at(int t, int c) { return t / 2 * 4 + 2 * c + t % 2; }

  __device__ static std::uint32_t weights(int gate) {
    return shared_address(block_memory()) + L::weights_at + gate * L::weight_bytes;
  }

  int group_;
  float acc_[L::gates][2 * L::run];
};

}  // namespace laminate::detail::sm90
