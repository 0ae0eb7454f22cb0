#pragma once
/// Small matrices in shared memory, and GEMMs on them. A matrix is cut into core matrices of 8 rows × 16
/// bytes, which are stored whole and in reading order. That is wgmma's layout without a swizzle. It suits any width,
/// and both wgmma and ldmatrix read it, or its transpose, with no bank conflict.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/arch/mma.cuh>
#include <laminate/cuda/arch/wgmma.cuh>

namespace laminate::detail::gpu {

using sm90::Major;

inline constexpr int core_bytes = 128;

/// It may be a part of a matrix that is `Cols` wide, from the corner of any core matrix on.
template <Floating T, int Cols>
struct CoreTile {
  using Element = T;
  static constexpr int core_cols = pack_width<T>;
  static constexpr int pitch = Cols / core_cols * core_bytes;  ///< from eight rows to the next

  std::uint32_t address;

  __device__ std::uint32_t at(unsigned row, unsigned col) const {
    return address + row / 8 * pitch + col / core_cols * core_bytes + row % 8 * 16 + col % core_cols * sizeof(T);
  }

  __device__ CoreTile from(unsigned row, unsigned col) const {
    return {address + row / 8 * pitch + col / core_cols * core_bytes};
  }

  template <Major Layout>
  __device__ std::uint64_t descriptor(int step) const {
    constexpr std::uint64_t along_k = Layout == Major::k ? core_bytes : pitch;
    constexpr std::uint64_t along_mn = Layout == Major::k ? pitch : core_bytes;
    const std::uint32_t low = ((address & 0x3ffffU) >> 4U) + step * (2 * along_k >> 4U) + (along_k >> 4U << 16U);
    return along_mn >> 4U << 32U | low;
  }

  /// A block's threads start to fill `Rows` rows from `source`, with zeros beyond its extents.
  template <int Rows>
  __device__ void start_filling(const T* source, int rows, int cols, int stride, int thread, int threads) const {
    constexpr int across = Cols / core_cols;
#pragma unroll 2
    for (unsigned cell = thread; cell < Rows * across; cell += threads) {
      const auto row = static_cast<int>(cell / (8 * across) * 8 + cell % 8);
      const auto col = static_cast<int>(cell / 8 % across * core_cols);
      const int count = row < rows ? max(min(cols - col, core_cols), 0) : 0;
      copy_some_async(address + 16 * cell, source + (count > 0 ? row * stride + col : 0), count * int{sizeof(T)});
    }
  }
};

/// 64 rows in swizzled boxes. Unlike a CoreTile, it can be filled a whole cache line at a time with no bank conflict.
/// A part of it starts at a multiple of eight rows, and either at a box's edge or so that it stays within that box.
struct SwizzledTile {
  using Element = bf16;

  std::uint32_t address;

  __device__ std::uint32_t at(unsigned row, unsigned col) const { return from(row, col).address ^ row % 8 * 16; }

  __device__ SwizzledTile from(unsigned row, unsigned col) const {
    return {address + row * box_row_bytes + col / box_cols<bf16> * box_bytes + col % box_cols<bf16> * 2};
  }

  template <Major Layout>
  __device__ std::uint64_t descriptor(int step) const {
    return sm90::SharedTile<Layout>{address}.descriptor(step);
  }
};

template <class Tile>
concept OperandTile = Floating<typename Tile::Element> && requires(const Tile tile) {
  { tile.from(0, 0).at(0, 0) } -> std::same_as<std::uint32_t>;
};

/// A tile as an operand. If it is K-major, its rows are those of A or of Bᵀ, and otherwise its columns are.
template <Major Layout, OperandTile Tile>
struct TileOperand {
  using Element = typename Tile::Element;
  using T = Element;
  static constexpr Major major = Layout;
  static constexpr int step_k = MmaTraits<T>::mma_k;

  Tile tile;

  __device__ TileOperand from(int mn, int k) const { return {major == Major::k ? tile.from(mn, k) : tile.from(k, mn)}; }

  __device__ float operator()(int mn, int k) const {
    return convert<float>(*shared_pointer<T>(major == Major::k ? tile.at(mn, k) : tile.at(k, mn)));
  }

  __device__ std::uint64_t descriptor(int step) const { return tile.template descriptor<major>(step); }

  /// The first 16 × step_k, in the order of mma.sync's A. As B, words 0 and 2 are the first eight columns.
  __device__ void load(unsigned lane, std::uint32_t (&words)[4]) const {
    const unsigned mn = lane / 8 % 2 * 8;
    const unsigned k = lane / 16 * (step_k / 2);
    if constexpr (major == Major::k) {
      ldmatrix(tile.at(mn + lane % 8, k), words);
    } else if constexpr (MmaTraits<T>::has_ldmatrix) {
      ldmatrix<true>(tile.at(k + lane % 8, mn), words);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = *shared_pointer<std::uint32_t>(tile.from(0, i % 2 * 8).at(lane % 4, lane / 4) + i / 2 * 4 * 16);
    }
    if constexpr (!MmaTraits<T>::mma_exact) {
#pragma unroll
      for (std::uint32_t& word : words) word = to_tf32(word);
    }
  }
};

template <Major Layout, OperandTile Tile>
__device__ TileOperand<Layout, Tile> as_operand(Tile tile) {
  return {tile};
}

/// acc += A Bᵀ in fp32, without tensor cores.
template <int Down, int Count, sm90::SharedOperand A, sm90::SharedOperand B>
__device__ void strict_warp_gemm(Pack<float, Count> (&acc)[Down], A a, B b, int k_end, int lane) {
#pragma unroll 1
  for (int k = 0; k < k_end; ++k) {
#pragma unroll
    for (int i = 0; i < Down * Count; ++i) {
      acc[i / Count][i % Count] += a.from(i / Count * 16 + 8 * half_of(i), 0)(lane / 4, k) *
                                   b.from(i % Count / 4 * 8, 0)(lane % 4 * 2 + i % 2, k);
    }
  }
}

/// acc += A Bᵀ by one warp, for `Down` fragments one below the other. If `strict`, no operand is rounded to TF32.
template <int Down, int Count, sm90::SharedOperand A, sm90::SharedOperand B>
__device__ void warp_gemm(Pack<float, Count> (&acc)[Down], A a, B b, int k_end, int lane, bool strict) {
  constexpr bool exact = MmaTraits<typename A::Element>::mma_exact;
  if constexpr (!exact) {
    if (strict) return strict_warp_gemm(acc, a, b, k_end, lane);
  }
#pragma unroll 2
  for (int k = 0; k < k_end; k += 16) {
#pragma unroll
    for (int own = 0; own < 16; own += A::step_k) {
      std::uint32_t left[Down][4];
#pragma unroll
      for (int m = 0; m < Down; ++m) a.from(16 * m, k).from(0, own).load(lane, left[m]);
#pragma unroll
      for (int n = 0; n < Count / 8; ++n) {
        std::uint32_t right[4];
        b.from(16 * n, k).from(0, own).load(lane, right);
#pragma unroll
        for (int i = 0; i < 2 * Down; ++i) {
          float* to = &acc[i / 2][8 * n + i % 2 * 4];
          exact ? mma_bf16(to, left[i / 2], right[i % 2], right[i % 2 + 2])
                : mma_tf32(to, left[i / 2], right[i % 2], right[i % 2 + 2]);
        }
      }
    }
  }
}

/// The same in bf16 for an A in registers, as a rounded fragment is.
template <int Count, int Pairs, sm90::SharedOperand B>
__device__ void warp_gemm_from_registers(Pack<float, Count>& acc, const Pack<std::uint32_t, Pairs>& a, B b, int lane) {
#pragma unroll
  for (int i = 0; i < Pairs / 4 * (Count / 8); ++i) {
    const int step = i / (Count / 8);
    const int n = i % (Count / 8);
    std::uint32_t right[4];
    b.from(16 * n, 16 * step).load(lane, right);
    for (int half = 0; half < 2; ++half) mma_bf16(&acc[8 * n + 4 * half], &a[4 * step], right[half], right[half + 2]);
  }
}

/// Issues acc += A Bᵀ for a warpgroup and one step of K, as the fewest instructions that wgmma has wrappers for.
template <int First = 0, int Count, std::copyable A, sm90::SharedOperand B>
__device__ void issue_wgmma(Pack<float, Count>& acc, const A& a, B b, int step, bool adds) {
  constexpr int own = Count - First >= 64 ? 64 : Count - First >= 32 ? 32 : Count - First >= 16 ? 16 : 8;
  auto& part = reinterpret_cast<float (&)[own]>(acc[First]);
  if constexpr (sm90::SharedOperand<A>) {
    sm90::wgmma<bf16>(part, a, b.from(2 * First, 0), step, adds);
  } else {
    sm90::wgmma<bf16>(part, a.values, b.from(2 * First, 0), step, adds);
  }
  if constexpr (First + own < Count) issue_wgmma<First + own>(acc, a, b, step, adds);
}

/// Starts acc += A Bᵀ by a warpgroup, as one group of wgmma. A is in shared memory or in registers. Unless it
/// `adds`, acc is overwritten.
template <int K, int Count, std::copyable A, sm90::SharedOperand B>
__device__ void start_warpgroup_gemm(Pack<float, Count>& acc, A a, B b, bool adds) {
  if constexpr (!sm90::SharedOperand<A>) sm90::fence_operand(a.values);
  sm90::fence_operand(acc.values);
  sm90::wgmma_fence();
#pragma unroll
  for (int step = 0; step < K / 16; ++step) issue_wgmma(acc, a, b, step, adds || step > 0);
  sm90::wgmma_commit();
}

/// Waits for all but the latest `Pending` of those. `accs` are their results.
template <int Pending = 0, int... Counts>
__device__ void finish_warpgroup_gemms(Pack<float, Counts>&... accs) {
  sm90::wgmma_wait<Pending>();
  (sm90::fence_operand(accs.values), ...);
}

}  // namespace laminate::detail::gpu
