#pragma once
/// The Hopper GEMM's asynchronous epilogue, which hides any functor behind a cooperative mainloop.
///
/// Each consumer warp leaves its band of the tile, 16 rows of 256 columns, in shared memory in bf16, and goes on to the
/// next tile. The three warps beside the producer take the bands in turn. They run the functor on a row at a time, with
/// one cell for each lane.
///
///   consumer warps   | mainloop 0 || mainloop 1 || mainloop 2 | epilogue 2 |
///   epilogue warps                 | epilogue 0 |  | epilogue 1 |
///
/// The consumers have nothing else to do after their last tile, and are more, so they finish that one themselves.

#include <algorithm>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/arch/tma.cuh>
#include <laminate/cuda/arch/warpgroup.cuh>
#include <laminate/cuda/gemm/sm90_shared_epilogue.cuh>
#include <laminate/ops/whole_heads.hpp>

namespace laminate::detail::sm90 {

/// The tensors that an epilogue is known to read at the result's own cells, so that they can be brought into L2 ahead.
class Prefetches {
public:
  template <Epilogue E>
  explicit Prefetches([[maybe_unused]] const E& epilogue) {
    const auto add_plane = [&](View<const bf16> plane) {
      if (plane) add(plane.data, plane.stride * 2, 2 * group_size);
    };
    if constexpr (InPlaceEpilogue<E>) {
      for (int k = 0; k < E::planes; ++k) add_plane(epilogue.plane(k));
    } else if constexpr (TallyingEpilogue<E>) {
      for (const auto& plane : epilogue.reads) add_plane(plane);
    } else if constexpr (InPlaceGroupEpilogue<E>) {
      add_plane(epilogue.plane(0));
      for (int k = 0; k < E::coded_planes; ++k) {
        if (const CodedView plane = epilogue.coded_plane(k)) {
          add(plane.code(0, 0), plane.stride, group_size);
          add(plane.scale(0, 0), plane.stride, 2);
        }
      }
    }
  }

  /// A lane fetches `cols` columns of one row from every other tensor, and the other half of its warp from the rest.
  __device__ void start(int row, int col, int cols) const {
#pragma unroll 1
    for (int k = gpu::lane_id() / 16; k < count_; k += 2) {
      const Plane& plane = planes_[k];
      prefetch_to_l2(plane.data + row * plane.row_bytes + col / group_size * plane.group_bytes,
                     round_up(ceil_div(cols * plane.group_bytes, group_size), 16));
    }
  }

private:
  struct Plane {
    const std::byte* data;
    Index row_bytes;
    int group_bytes;  ///< of group_size columns
  };

  void add(const void* data, Index row_bytes, int group_bytes) {
    if (count_ < std::ssize(planes_)) planes_[count_++] = {static_cast<const std::byte*>(data), row_bytes, group_bytes};
  }

  Plane planes_[6]{};
  int count_ = 0;
};

/// The epilogue warps have `Registers` for each thread.
template <Epilogue E, Tiling Tile, int Registers>
  requires std::same_as<typename E::Element, bf16> && (Tile::sharers == 2)
class AsyncEpilogue {
  static constexpr int bands = 8;
  static constexpr int band_rows = 16;
  static constexpr int band_bytes = band_rows * Tile::cols * sizeof(bf16);
  static constexpr int warps = 3;

public:
  using Function = E;
  static constexpr int shared_bytes = bands * (band_bytes + 8 * (warps + 1));
  static constexpr int producer_registers = Registers;
  static constexpr bool holds_little = true;

  struct Setup {
    E epilogue;  ///< before its `begin`, whose results would otherwise keep registers through the mainloop
    Prefetches prefetches;

    explicit Setup(const E& function) : epilogue(function), prefetches(function) {}
  };

  __device__ AsyncEpilogue(const Setup& setup, const E& /*epilogue*/, const TileOrder<Tile>& order, std::byte* shared)
      : setup_(setup), order_(order), shared_(shared) {}

  __device__ void init() const {
    for (int index = 0; index < bands * (warps + 1); ++index) barrier(index).init(1);
  }

  __device__ void assist(int warp, const TileScheduler<Tile>& scheduler) const {
    E epilogue = setup_.epilogue;
    epilogue.begin();
    for (int turn = warp; scheduler[turn / bands + 1] != scheduler.end; turn += warps) {
      const int iteration = turn / bands;
      finish_band(epilogue, order_.coord(uniform(scheduler[iteration])), turn % bands,
                  [&] { full(turn).wait(iteration / warps % 2); });
      empty(turn % bands).arrive_as_warp();
    }
  }

  __device__ void begin_tile(TileCoord coord, int /*end_row*/) { coord_ = coord; }

  __device__ void finish_tile(const float (&acc)[1][Tile::cols / 2], int iteration, bool last) const {
    const int band = uniform_warp() - 4;
    if (iteration > 0) empty(band).wait((iteration - 1) % 2);
    std::uint32_t pairs[Tile::cols / 4];
    gpu::to_operand(acc[0], pairs);
#pragma unroll
    for (int i = 0; i < Tile::cols / 16; ++i)
      gpu::stmatrix(shared_address(shared_) + band * band_bytes + gpu::ldmatrix_offset<band_rows>(i), pairs + 4 * i);
    if (!last) full(iteration * bands + band).arrive_as_warp();
  }

  __device__ void end() const {
    const int band = uniform_warp() - 4;
    E epilogue = setup_.epilogue;
    epilogue.begin();
    finish_band(epilogue, {coord_.row - band / 4 * box_rows, coord_.col}, band, [] { __syncwarp(); });
  }

private:
  using At = Cell<row_padding>;
  using Fetched = decltype(std::declval<E>().fetch(At{}));

  static constexpr bool takes_squares = sums_heads<E> && !TallyingEpilogue<E>;

  /// The rows whose reads are started together, while those before them are finished.
  static constexpr int batch = sizeof(Fetched) <= 16 ? 4 : sizeof(Fetched) <= Registers / 3 ? 2 : 1;

  __device__ Mbarrier barrier(int index) const { return {shared_address(shared_) + bands * band_bytes + 8 * index}; }
  __device__ Mbarrier empty(int band) const { return barrier(band); }

  /// For the block's band number `turn`. Each of these barriers belongs to one epilogue warp, which sees all its
  /// phases.
  __device__ Mbarrier full(int turn) const { return barrier(bands + turn % (bands * warps)); }

  /// `await` returns once the band is in shared memory.
  template <Callable Await>
  __device__ void finish_band(const E& epilogue, TileCoord tile, int band, const Await& await) const {
    const int lane = gpu::lane_id();
    const int top = tile.row + band * band_rows;
    const int col = tile.col + lane * int{row_padding};
    const int rows = min(band_rows, order_.rows - top);
    const int elements = order_.cols - col;
    if (lane % 16 < rows) setup_.prefetches.start(top + lane % 16, tile.col, min(Tile::cols, order_.cols - tile.col));
    Stored<bf16, row_padding> bias{};
    if constexpr (adds_bias<E>) {
      if (epilogue.bias && elements > 0) bias = load_stored(epilogue.bias, At{0, col});
    }
    Fetched fetched[batch]{};
    const auto fetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i < rows && elements > 0) fetched[i] = epilogue.fetch(At{top + first + i, col});
      }
    };
    fetch(0);
    await();
    float sum = 0;
    [[maybe_unused]] Pack<float, row_padding> tally{};
#pragma unroll 1
    for (int first = 0; first < rows; first += batch) {
      Fetched ready[batch];
      Stored<bf16, row_padding> cells[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        ready[i] = fetched[i];
        cells[i] = *reinterpret_cast<const Stored<bf16, row_padding>*>(shared_ + band * band_bytes +
                                                                       gpu::swizzled_in<band_rows>(first + i, lane));
      }
      fetch(first + batch);
      // The rows' shuffles overlap here, where inside `finish` each would wait for the one before.
      [[maybe_unused]] Pack<float, batch> squares;
      if constexpr (takes_squares) {
        squares = head_sums(lanes<batch>([&](int i) {
                              const auto values = plus(widen(cells[i]), widen(bias));
                              return sum_of_lanes(times(values, values));
                            }),
                            epilogue.next.cells());
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const At at{top + first + i, col};
        const int inside = first + i < rows ? elements : 0;
        if constexpr (TallyingEpilogue<E>) {
          if (inside > 0) tally = plus(tally, epilogue.finish(at, widen(cells[i]), ready[i]));
        } else if constexpr (takes_squares) {
          if (inside > 0) epilogue.next.finish(at, plus(widen(cells[i]), widen(bias)), ready[i], squares[i]);
        } else if constexpr (adds_bias<E>) {
          finish_cell(epilogue.next, at, inside, plus(widen(cells[i]), widen(bias)), ready[i], sum);
        } else {
          finish_cell(epilogue, at, inside, widen(cells[i]), ready[i], sum);
        }
      }
    }
    if constexpr (SummingEpilogue<E>) epilogue.keep(top / band_rows, tile.col / Tile::cols, sum);
    if constexpr (TallyingEpilogue<E>) {
      static_assert(E::rows_in_strip == band_rows);
      if (rows > 0 && elements > 0) epilogue.keep(top / band_rows, col, tally);
    }
  }

  const Setup& setup_;
  const TileOrder<Tile>& order_;
  std::byte* shared_;
  TileCoord coord_{};  // of this warpgroup's half of the tile
};

}  // namespace laminate::detail::sm90
