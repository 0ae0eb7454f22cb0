#pragma once
/// Takes a warp's accumulators to an epilogue.

#include <laminate/core/functor.hpp>
#include <laminate/cuda/pointwise.cuh>

namespace laminate::detail::sm90 {

/// The shared memory that one warp drains through.
inline constexpr int drain_bytes = 8 * 128 * sizeof(float);

/// wgmma scatters a row over lanes in pairs of columns. Passing the sums through shared memory, eight rows
/// by sixteen cells at a time, gives each lane whole cells and each half-warp 256 contiguous bytes.
///
/// The epilogue's reads run one such part ahead, and those of the first start before the main loop does.
template <Epilogue E, int Slabs, int Cols, int Mode>
class Drain {
public:
  /// `top` is the first row of the warpgroup's tile, and `rows` × `cols` the whole result.
  __device__ Drain(const E& epilogue, int top, int left, int rows, int cols)
      : epilogue_(epilogue),
        row_(top + static_cast<int>(threadIdx.x / 32 % 4) * 16 + lane() / 16),
        col_(left + lane() % 16 * width),
        rows_(rows),
        cols_(cols) {
#pragma unroll
    for (int i = 0; i < cells; ++i) fetch(0, i);
#ifdef LAMINATE_LAB
    if constexpr (Mode & 2) {
      if (lane() % 4 == 0) {
#pragma unroll 1
        for (int part = 1; part < parts; ++part)
#pragma unroll
          for (int i = 0; i < cells; ++i)
            if (inside(cell(part, i))) lab_prefetch(epilogue_, cell(part, i));
      }
    }
#endif
  }

  __device__ void run(const float (&sums)[Slabs][Cols / 2], float* staging) {
#pragma unroll 1  // the epilogue may be long, and one copy of it stays in the instruction cache
    for (int part = 0; part < parts; ++part) {
#pragma unroll
      for (int candidate = 0; candidate < parts; ++candidate) {
        if (candidate == part) stage(sums, candidate, staging);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < cells; ++i) {
        const auto values = staged(i, staging);
        if (const Cell<width> at = cell(part, i); inside(at)) epilogue_.finish(at, values, fetched_[i]);
        if ((Mode & 1) == 0 && part + 1 < parts) fetch(part + 1, i);
      }
      if ((Mode & 1) == 1 && part + 1 < parts) {
#pragma unroll
        for (int i = 0; i < cells; ++i) fetch(part + 1, i);
      }
      __syncwarp();
    }
  }

private:
  static constexpr int width = gpu::pack_width<typename E::Element>;
  static constexpr int part_cols = 16 * width;
  static constexpr int across = Cols / part_cols;
  static constexpr int parts = Slabs * 2 * across;
  static constexpr int cells = 4;  // for each lane, in one part

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  __device__ Cell<width> cell(int part, int i) const {
    const int band = part / across;
    return {row_ + band / 2 * 64 + band % 2 * 8 + 2 * i, col_ + part % across * part_cols};
  }

  __device__ bool inside(Cell<width> at) const {
    return static_cast<int>(at.row) < rows_ && static_cast<int>(at.col) < cols_;
  }

  __device__ void fetch(int part, int i) {
    if (const Cell<width> at = cell(part, i); inside(at)) fetched_[i] = epilogue_.fetch(at);
  }

  /// Where four floats of a part lie. The swizzle spares both sides any bank conflict.
  __device__ static int offset(int row, int quad) {
    return row * part_cols + 4 * (quad ^ (row % 4 * 2) ^ (quad / 8 % 2));
  }

  __device__ static void stage(const float (&sums)[Slabs][Cols / 2], int part, float* staging) {
    const int band = part / across;
#pragma unroll
    for (int group = 0; group < part_cols / 8; ++group) {
      const int first = 4 * (part % across * (part_cols / 8) + group) + band % 2 * 2;
      float* to = staging + offset(lane() / 4, 2 * group + lane() % 4 / 2) + lane() % 2 * 2;
      *reinterpret_cast<float2*>(to) = {sums[band / 2][first], sums[band / 2][first + 1]};
    }
  }

  __device__ static Pack<float, width> staged(int i, const float* staging) {
    Pack<float, 4> quads[width / 4];
#pragma unroll
    for (int q = 0; q < width / 4; ++q) {
      quads[q] = *reinterpret_cast<const Pack<float, 4>*>(staging +
                                                          offset(2 * i + lane() / 16, lane() % 16 * (width / 4) + q));
    }
    return lanes<width>([&](int j) { return quads[j / 4][j % 4]; });
  }

  const E& epilogue_;
  int row_, col_, rows_, cols_;
  decltype(std::declval<E>().fetch(Cell<width>{})) fetched_[cells];
};

}  // namespace laminate::detail::sm90
