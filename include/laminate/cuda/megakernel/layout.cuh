#pragma once
/// Divides a block's shared memory among a net's weights, what it saves for backward, and its gradients' sums. Whatever
/// does not fit goes through L2: weights are streamed, and the rest lies in the block's own part of a scratch tensor.

#include <laminate/core/linkage.hpp>
#include <laminate/ops/megakernel.hpp>
#include <vector>

namespace laminate::detail::gpu {

inline constexpr int most_megakernel_threads = 256;

/// A weight is streamed in chunks of at most this size, and no tile of activations is larger.
inline constexpr int most_chunk_bytes = 32 * 1024;

/// Shared memory starts with this much room for reductions across warps.
inline constexpr int reduction_bytes = 512;

/// A Place is a byte offset in shared memory or, from this on, in the block's scratch. The Place of a gradient's sums
/// is instead the index of its first float among all the sums.
inline constexpr Place first_spilled = 1 << 20;

struct MegakernelNeeds {
  struct Need {
    int size;
    Place* place;
  };

  int column_warps;
  int tile_bytes;        ///< for each thread, of the widest activation
  int most_blocks;       ///< on one multiprocessor, by their registers
  bool streams = false;  ///< some weight has several chunks
  bool deterministic = false;
  bool strict = false;  ///< its GEMMs cannot use the tensor cores
  std::size_t matrix_bytes = 0;
  std::vector<Need> weights{};  ///< in bytes
  std::vector<Need> inputs{};   ///< of linear layers, in bytes for each thread
  std::vector<Need> saved{};    ///< by other layers, likewise
  std::vector<Need> sums{};     ///< in floats
};

struct MegakernelLayout {
  int blocks, threads, tile_rows;
  Place work_tile;    ///< x in forward, unless it stays in shared memory, and dy in backward
  Place input_tile;   ///< in backward, an x that was spilled
  Place chunk;        ///< of a streamed weight
  Place shared_sums;  ///< the first `shared_sums_count` of the sums
  int shared_sums_count;
  int sums_count, spill_bytes, shared_bytes;  ///< for each block

  /// How many copies of the sums the blocks share in L2, and add to atomically: a power of two, or 0 if each has its
  /// own.
  int pools;
};

/// Fills in each need's place. A block may have `room` bytes of shared memory.
LAMINATE_CUDA_INLINE MegakernelLayout lay_out(const MegakernelNeeds& needs, Index rows, int multiprocessors, int room);

/// Empty unless the layers' own kernels would be faster.
LAMINATE_CUDA_INLINE std::string_view why_slower(const MegakernelNeeds& needs, const MegakernelLayout& layout,
                                                 Index rows);

}  // namespace laminate::detail::gpu

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/megakernel/layout-inl.cuh>
#endif
