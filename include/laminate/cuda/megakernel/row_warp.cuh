#pragma once
/// A warp of the megakernel. It takes 16 rows through the net, in its registers and in the layout of MMA's
/// accumulators. If the net is wide, two or four warps share those rows, and each takes some of the columns.

#include <laminate/cuda/arch/atomic.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/gemm/core_tile.cuh>
#include <laminate/cuda/megakernel/layout.cuh>

namespace laminate::detail::gpu {

enum class MegakernelPass : std::uint8_t {
  train,
  predict,
  embedded,  ///< in a user's kernel, where no warp can wait for another
};

/// All that a megakernel's code depends on, beside its steps.
template <Floating T, StepTraits Net, MegakernelPass Pass, bool Hopper>
struct MegakernelPolicy {
  using Element = T;
  static constexpr bool trains = Pass == MegakernelPass::train;
  static constexpr bool embedded = Pass == MegakernelPass::embedded;
  static constexpr bool hopper = Hopper;
  static constexpr int row_bytes = Net.widest * sizeof(T);

  /// So that eight warps' tile of activations is at most one chunk.
  static constexpr int column_warps = embedded || row_bytes <= 256 ? 1 : row_bytes <= 512 ? 2 : 4;

  /// A long net calls one function for each type of layer. Inlining them all would take the compiler minutes.
  static constexpr bool outlines = Net.length > 32;
  static constexpr bool could_use_wgmma = MmaTraits<T>::mma_exact && column_warps == 1 && !outlines;
  static constexpr int most_blocks = Net.widest <= 64 ? 2 : 1;

  LAMINATE_HD static constexpr int padded(int width) {
    return (width + 16 * column_warps - 1) / (16 * column_warps) * 16 * column_warps;
  }

  /// How many of a layer's values a thread holds.
  LAMINATE_HD static constexpr int count(int width) { return padded(width) / column_warps / 2; }

  static constexpr int widest = padded(Net.widest);
};

template <class P>
concept KernelPolicy = Floating<typename P::Element> && (P::column_warps > 0);

/// A thread's part of 16 rows. Those in the padding are always zero.
template <KernelPolicy P, int Width>
struct RowValues {
  static constexpr int width = Width;
  static constexpr int count = P::count(Width);
  using Rounded = Stored<typename P::Element, count>;

  Pack<float, count> at;

  __device__ Rounded rounded() const { return narrow<typename P::Element>(at); }
};

/// A kernel's arguments, apart from its steps.
struct MegakernelArguments {
  MegakernelLayout layout;
  BatchRows input;
  Index rows;
  float share;       ///< 1 / rows
  bool strict;       ///< fp32 operands are not rounded to TF32
  std::byte* spill;  ///< this and the sums have a part for each block
  float* sums;
};

template <KernelPolicy P>
class RowWarp {
public:
  using T = typename P::Element;

  template <int Width>
  using Values = RowValues<P, Width>;

  template <int Width>
  using Tile = CoreTile<T, P::padded(Width)>;

  const MegakernelArguments& arguments;
  const std::uint32_t shared;
  const int thread, threads, lane, index;
  Index first_row = 0;       ///< of this warp's 16, in the batch
  bool starts_sums = false;  ///< its block's sums in L2 hold nothing yet

  __device__ RowWarp(const MegakernelArguments& given, const std::byte* memory, unsigned own_thread, int all_threads)
      : arguments(given),
        shared(shared_address(memory)),
        thread(static_cast<int>(own_thread)),
        threads(all_threads),
        lane(static_cast<int>(own_thread % warp_size)),
        index(sm90::uniform(static_cast<int>(own_thread / warp_size))) {}

  __device__ const MegakernelLayout& layout() const { return arguments.layout; }
  __device__ int warps() const { return threads / warp_size; }
  __device__ int row_in_tile() const { return index / P::column_warps * 16; }

  /// The rows of the block's tile, up to the last warp's that has any of the batch.
  __device__ int used_rows() const {
    return static_cast<int>(min(Index{layout().tile_rows}, (arguments.rows - first_row + row_in_tile() + 15) & ~15));
  }

  /// The batch's row of a lane's upper (`half` 0) or lower values.
  __device__ Index row(int half) const { return first_row + lane / 4 + 8 * half; }
  __device__ bool has_row(int half) const { return row(half) < arguments.rows; }

  /// A tile that reaches past the batch repeats its last row, which then gets no gradient. Zeros might make a NaN.
  template <Scalar V>
  __device__ const V* row_of(const BatchRows& matrix, int half) const {
    return static_cast<const V*>(matrix.data) + min(row(half), arguments.rows - 1) * matrix.stride;
  }

  template <int Width>
  __device__ int first_col() const {
    return index % P::column_warps * (P::padded(Width) / P::column_warps);
  }

  /// The column of a lane's value number `i`.
  template <int Width>
  __device__ int col(int i) const {
    return first_col<Width>() + lane % 4 * 2 + fragment_col_offset(i);
  }

  template <int Width>
  __device__ bool inside(int i) const {
    return Width == P::padded(Width) || col<Width>(i) < Width;
  }

  /// Value number i is `make(i)`, or in the padding zero.
  template <int Width, Callable<int> Make>
  __device__ Values<Width> values(const Make& make) const {
    Values<Width> all;
#pragma unroll
    for (int i = 0; i < all.count; ++i) all.at[i] = inside<Width>(i) ? static_cast<float>(make(i)) : 0;
    return all;
  }

  /// The lane's columns of two rows in memory. If `paired`, an even column is aligned for two elements.
  template <int Width, Floating V>
  __device__ Values<Width> read(const V* upper, const V* lower, bool paired) const {
    const auto from = [&](int i) { return (half_of(i) == 0 ? upper : lower) + col<Width>(i); };
    if (!paired) return values<Width>([&](int i) { return convert<float>(*from(i)); });
    return values<Width>([&](int i) { return widen(read_aligned<Stored<V, 2>>(from(i & ~1)))[i % 2]; });
  }

  template <int Width>
  __device__ Values<Width> read_vector(const T* vector) const {
    return read<Width>(vector, vector, true);
  }

  /// The lane's values of a matrix of the batch.
  template <int Width, Floating V>
  __device__ Values<Width> read(const BatchRows& matrix) const {
    const bool paired =
        Width % 2 == 0 && (reinterpret_cast<std::uintptr_t>(matrix.data) / sizeof(V) | matrix.stride) % 2 == 0;
    return read<Width>(row_of<V>(matrix, 0), row_of<V>(matrix, 1), paired);
  }

  /// Combines each row's values. The result has the upper row's, and then the lower one's.
  template <int Width, Callable<int> Value, Callable<float, float> Combine>
  __device__ Pack<float, 2> reduce_rows(float start, const Value& value, const Combine& combine) const {
    Pack<float, 2> result{start, start};
#pragma unroll
    for (int i = 0; i < P::count(Width); ++i) {
      if (inside<Width>(i)) result[half_of(i)] = combine(result[half_of(i)], value(i));
    }
    for (int half = 0; half < 2; ++half) result[half] = quad_reduce(result[half], combine);
    if constexpr (P::column_warps > 1) {
      auto* all = reinterpret_cast<Pack<float, 2>*>(block_memory()) + lane / 4;
      __syncthreads();
      if (lane % 4 == 0) all[8 * index] = result;
      __syncthreads();
      result = {start, start};
      for (int i = 0; i < 2 * P::column_warps; ++i)
        result[i % 2] = combine(result[i % 2], all[8 * (index / P::column_warps * P::column_warps + i / 2)][i % 2]);
    }
    return result;
  }

  template <int Width, Callable<int> Value>
  __device__ Pack<float, 2> sum_rows(const Value& value) const {
    return reduce_rows<Width>(0, value, [](float a, float b) { return a + b; });
  }

  /// Waits for the warps that share these rows.
  __device__ void sync_rows() const { P::column_warps > 1 ? __syncthreads() : __syncwarp(); }

  /// Waits for the block, and makes what it has written to shared memory visible to the tensor cores.
  __device__ void publish() const {
    if constexpr (P::hopper) sm90::fence_async_shared();
    __syncthreads();
  }

  __device__ void finish_filling() const {
    commit_copies();
    wait_for_copies<0>();
    publish();
  }

  template <int Width>
  __device__ Tile<Width> tile(Place place) const {
    return {shared + place};
  }

  template <int Width>
  __device__ Tile<Width> own_rows(Place place) const {
    return tile<Width>(place).from(row_in_tile(), 0);
  }

  /// Room for these rows that no other rows' warps use, whichever layer they have reached.
  template <int Width>
  __device__ Tile<Width> private_rows() const {
    return {own_rows<P::widest>(layout().work_tile).address};
  }

  template <int Width>
  __device__ void store(Tile<Width> rows, const typename Values<Width>::Rounded& words) const {
    const Tile<Width> own = rows.from(0, first_col<Width>());
    constexpr int count = P::count(Width);
    if constexpr (P::hopper) {
#pragma unroll
      for (int i = 0; i < count; i += 8) stmatrix(own.from(0, 2 * i).at(lane % 16, lane / 16 * 8), &words[i / 2]);
    } else {
      constexpr int each = 2 / ElementTraits<T>::per_word;
#pragma unroll
      for (int i = 0; i < count; i += 2) {
        *shared_pointer<Stored<T, 2>>(own.from(8 * half_of(i), i / 4 * 8).at(lane / 4, lane % 4 * 2)) =
            lanes<each>([&](int k) { return words[i / 2 * each + k]; });
      }
    }
  }

  /// Keeps some of this thread's registers for backward.
  template <Scalar Word, int Count>
  __device__ void save(Place place, const Pack<Word, Count>& words) const {
    constexpr int each = words_at_once(Count);
    auto* to = reinterpret_cast<Pack<Word, each>*>(pointer(place)) + thread;
#pragma unroll
    for (int i = 0; i < Count / each; ++i) to[i * threads] = lanes<each>([&](int k) { return words[i * each + k]; });
  }

  template <Scalar Word, int Count>
  __device__ void restore(Place place, Pack<Word, Count>& words) const {
    constexpr int each = words_at_once(Count);
    const auto* from = reinterpret_cast<const Pack<Word, each>*>(pointer(place)) + thread;
#pragma unroll
    for (int i = 0; i < Count / each; ++i) {
      const Pack<Word, each> own = from[i * threads];
#pragma unroll
      for (int k = 0; k < each; ++k) words[i * each + k] = own[k];
    }
  }

  /// Adds runs of `Run` floats to the block's sums, `pitch` apart. Unless they are pooled, each sum belongs to
  /// one thread, so even those that are added to atomically have the same bits in every run.
  template <int Run, int Count>
  __device__ void add_to_sums(Place place, int offset, const Pack<float, Count>& terms, int pitch = 0) const {
    using Sums = Pack<float, Run>;
    const auto each_run = [&](auto* first, const auto& visit) {
#pragma unroll
      for (int i = 0; i < Count / Run; ++i)
        visit(*reinterpret_cast<Sums*>(first + i * pitch), lanes<Run>([&](int k) { return terms[i * Run + k]; }));
    };
    if (place < layout().shared_sums_count) {
      each_run(shared_sums() + place + offset, [](Sums& sums, const Sums& own) { sums = plus(Sums(sums), own); });
    } else if (starts_sums) {
      each_run(global_sums() + place + offset, [](Sums& sums, const Sums& own) { sums = own; });
    } else {
      each_run(global_sums() + place + offset, [](Sums& sums, const Sums& own) { atomic_add(sums.values, own); });
    }
  }

  /// Adds each column of the block's tile to the sums. A warp reads a core matrix at once.
  template <int Width>
  __device__ void add_column_sums(Tile<Width> all, Place place) const {
    constexpr int each = ElementTraits<T>::per_word;
#pragma unroll 1
    for (int col = index * all.core_cols; col < P::padded(Width); col += warps() * all.core_cols) {
      Pack<float, each> sums{};
#pragma unroll 2
      for (int row = 0; row < used_rows(); row += 16) {
        const auto* word = shared_pointer<Stored<T, each>>(all.from(row, col).address) + lane;
        sums = plus(sums, plus(widen(word[0]), widen(word[all.pitch / 4])));
      }
      for (int i = 0; i < 3 * each; ++i) sums[i % each] += __shfl_xor_sync(whole_warp, sums[i % each], 4 << i / each);
      if (lane < 4) add_to_sums<each>(place, col + lane * each, sums);
    }
  }

  __device__ float* shared_sums() const { return shared_pointer<float>(shared + layout().shared_sums); }
  __device__ float* global_sums() const {
    return arguments.sums + Index{blockIdx.x & (layout().pools - 1U)} * layout().sums_count;
  }

private:
  __device__ static constexpr int words_at_once(int count) { return count % 4 == 0 ? 4 : count % 2 == 0 ? 2 : 1; }

  __device__ std::byte* pointer(Place place) const {
    if (place < first_spilled) return shared_pointer<std::byte>(shared + place);
    return arguments.spill + Index{blockIdx.x} * layout().spill_bytes + (place - first_spilled);
  }
};

}  // namespace laminate::detail::gpu
