#pragma once
/// The building blocks of the portable flash attention kernels: a tile in shared memory that cp.async fills, and its
/// GEMMs through ldmatrix and mma.sync, in bf16 or TF32. All of these exist from sm_80 on.

#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/arch/mma.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>

namespace laminate::detail::gpu {

/// Calls `use(step, stage)` for each step in turn, once the copies that `fetch(step, stage)` started have arrived. With
/// two stages, those of the next step are in flight meanwhile.
template <int Stages, Callable<int, int> Fetch, Callable<int, int> Use>
  requires(Stages == 1 || Stages == 2)
__device__ void pipelined(int steps, const Fetch& fetch, const Use& use) {
  fetch(0, 0);
  for (int step = 0; step < steps; ++step) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if (Stages == 2 && step + 1 < steps) fetch(step + 1, (step + 1) % 2);
    use(step, step % Stages);
    if (Stages == 1 && step + 1 < steps) {
      __syncthreads();
      fetch(step + 1, 0);
    }
  }
}

/// The first of the 16 rows that this warp works on.
__device__ inline int warp_top() { return static_cast<int>(threadIdx.x / warp_size) * 16; }

/// `Rows` rows of one head, padded with zeros to `HeadDim` columns, in the shared memory of a block of `Threads`.
template <Floating T, int HeadDim, int Rows, int Threads>
class HeadTile {
public:
  static constexpr int rows = Rows;
  static constexpr int bytes = Rows * HeadDim * sizeof(T);

  /// The tile that starts `offset` bytes into the block's shared memory.
  __device__ explicit HeadTile(int offset) : offset_(offset) {}

  /// Starts loading the tile from row `top` of one of `from`'s heads. Rows beyond the end of `from` become zeros.
  __device__ void fetch(View<const T> from, int top, int head, int head_dim) const {
    constexpr int units = HeadDim / pack_width<T>;
    const int unit = static_cast<int>(threadIdx.x % units);
    const bool in_head = unit * pack_width<T> < head_dim;
    const int col = head * head_dim + (in_head ? unit * pack_width<T> : 0);
#pragma unroll
    for (int first = 0; first < Rows; first += Threads / units) {
      const int row = first + static_cast<int>(threadIdx.x / units);
      const bool present = in_head && top + row < from.rows;
      copy_async(address() + swizzled_in<Rows>(row, unit), &from(present ? top + row : 0, col), present);
    }
  }

  /// acc = this warp's 16 rows × `other`ᵀ, as in S = Q Kᵀ.
  template <int OtherRows>
  __device__ void multiply_transposed(const HeadTile<T, HeadDim, OtherRows, Threads>& other,
                                      float (&acc)[OtherRows / 2]) const {
#pragma unroll
    for (float& value : acc) value = 0;
#pragma unroll
    for (int step = 0; step < HeadDim / MmaTraits<T>::mma_k; ++step) {
      const auto a = load_matrices<false>(warp_top(), step);
#pragma unroll
      for (int group = 0; group < OtherRows / 16; ++group) {
        const auto b = other.template load_matrices<false>(16 * group, step);
        mma(acc + 8 * group, a.values, b[0], b[2]);
        mma(acc + 8 * group + 4, a.values, b[1], b[3]);
      }
    }
  }

  /// acc += left × this tile, as in O += P V. `left` is a warp's fragment of 16 × Rows, which is rounded for the MMA.
  __device__ void left_multiply_add(const float (&left)[Rows / 2], float (&acc)[HeadDim / 2]) const {
    if constexpr (MmaTraits<T>::has_ldmatrix) {
      std::uint32_t a[Rows / 4];
      to_operand(left, a);
#pragma unroll
      for (int step = 0; step < Rows / 16; ++step) {
#pragma unroll
        for (int group = 0; group < HeadDim / 16; ++group) {
          const auto b = load_matrices<true>(16 * step, group);
          mma(acc + 8 * group, a + 4 * step, b[0], b[1]);
          mma(acc + 8 * group + 4, a + 4 * step, b[2], b[3]);
        }
      }
    } else {
      // A lane holds two adjacent columns of `left`, where the instruction expects two that lie four apart. The order
      // of a sum is free, so the lane reads the two adjacent rows of this tile to match.
#pragma unroll
      for (int step = 0; step < Rows / 8; ++step) {
        const auto a = lanes<4>([&](int i) { return for_mma(bits_of(left[4 * step + i % 2 * 2 + i / 2])); });
#pragma unroll
        for (int group = 0; group < HeadDim / 8; ++group) {
          const auto b = [&](int i) { return word(8 * step + fragment_col() + i, 8 * group + fragment_row(0)); };
          mma(acc + 4 * group, a.values, b(0), b(1));
        }
      }
    }
  }

  /// Writes scale × `acc` to this warp's 16 rows of the tile from row `top` of one of `to`'s heads.
  __device__ static void write(const float (&acc)[HeadDim / 2], float scale, View<T> to, int top, int head,
                               int head_dim) {
#pragma unroll
    for (int i = 0; i < HeadDim / 2; i += 2) {
      const Cell<2> at{top + warp_top() + fragment_row(half_of(i)),
                       head * head_dim + fragment_col() + fragment_col_offset(i)};
      if (at.row < to.rows && fragment_col_offset(i) < head_dim)
        store(to, at, Pack<float, 2>{scale * acc[i], scale * acc[i + 1]});
    }
  }

  /// The `group`-th 32 bytes of 16 rows from `top`, as four matrices of 8 rows × 16 bytes: first down, then across.
  template <bool Transposed>
  __device__ Pack<std::uint32_t, 4> load_matrices(int top, int group) const {
    Pack<std::uint32_t, 4> m;
    ldmatrix<Transposed>(address() + ldmatrix_offset<Rows>(group) + top * box_row_bytes, m.values);
    return lanes<4>([&](int i) { return for_mma(m[i]); });
  }

private:
  __device__ std::uint32_t address() const { return shared_address(block_memory()) + offset_; }

  /// The tensor cores drop the low 13 bits of an fp32 operand. Adding half of what they span makes that a rounding. A
  /// NaN that it would wrap around stays as it is.
  __device__ static std::uint32_t for_mma(std::uint32_t word) {
    if constexpr (MmaTraits<T>::mma_exact) return word;
    return __viaddmax_s32(static_cast<int>(word), 0x1000, static_cast<int>(word));
  }

  /// One fp32 element.
  __device__ std::uint32_t word(int row, int col) const {
    const std::byte* unit = block_memory() + offset_ + swizzled_in<Rows>(row, col / 4);
    return for_mma(reinterpret_cast<const std::uint32_t*>(unit)[col % 4]);
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes to them
  __device__ static void mma(float* acc, const std::uint32_t* a, std::uint32_t b0, std::uint32_t b1) {
    if constexpr (MmaTraits<T>::mma_k == 16) {
      mma_bf16(acc, a, b0, b1);
    } else {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
  }

  int offset_;
};

}  // namespace laminate::detail::gpu
