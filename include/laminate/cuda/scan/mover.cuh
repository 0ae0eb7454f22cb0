#pragma once

#include <laminate/cuda/async_copy.cuh>
#include <laminate/cuda/scan/layout.cuh>

namespace laminate::detail::gpu {

/// Moves a scan's planes between global and shared memory. A thread keeps to one column of 16-byte units.
template <AnyScanLayout L>
class PlaneMover {
public:
  using T = typename L::Element;

  /// For a plane that is not a gate's.
  static constexpr int like_x = -1;

  __device__ explicit PlaneMover(const ScanPlace<L>& place)
      : place_(place), x_col_(place.x_col(column())), gate_col_(place.problem.gate_col(x_col_, L::gates)) {}

  /// Starts filling a plane. Columns beyond the group are zeros, and with `zeros` so are tokens beyond the end.
  __device__ void fetch(std::byte* plane, View<const T> from, int first_token, int gate, bool zeros = false) const {
    each(plane, first_token, gate, [&]<int Width>(std::byte* to, int token, int col, Cell<Width> /*unit*/) {
      const bool present = col >= 0 && (!zeros || token < place_.length());
      const T* source = &element_at(from, place_.row(token), math::max(col, 0));
      if constexpr (Width == 1) {
        *reinterpret_cast<T*>(to) = present ? *source : T{};
      } else {
        copy_async(shared_address(to), source, present);
      }
    });
  }

  __device__ void store(std::byte* plane, View<T> to, int first_token, int gate) const {
    each(plane, first_token, gate, [&]<int Width>(std::byte* from, int token, int col, Cell<Width> /*unit*/) {
      using Unit = std::conditional_t<Width == 1, T, uint4>;
      if (col >= 0 && token < place_.length())
        *reinterpret_cast<Unit*>(&element_at(to, place_.row(token), col)) = *reinterpret_cast<const Unit*>(from);
    });
  }

  /// Starts filling all of a stage but dy.
  __device__ void fetch_inputs(std::byte* stage, int first_token) const {
    const ScanProblem<T>& problem = place_.problem;
    fetch(stage, problem.x, first_token, like_x);
#pragma unroll
    for (int plane = L::first_gate_plane; plane < L::planes; ++plane)
      fetch(stage + plane * L::plane_bytes, problem.gates, first_token, plane - L::first_gate_plane);
    if constexpr (L::controls > 0) {
      constexpr unsigned per_token = L::control_words / 4;
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < L::tokens * per_token; i += L::threads) {
        copy_async(
            shared_address(stage + L::planes * L::plane_bytes) + 16 * i,
            &element_at(problem.controls, place_.row(first_token + L::token_in(i / per_token)), i % per_token * 4));
      }
    }
  }

private:
  static constexpr int unit = pack_width<T>;
  static constexpr int units = L::columns / unit;
  static constexpr int sweep = L::threads / units;

  __device__ static int column() { return static_cast<int>(threadIdx.x % units) * unit; }

  __device__ int source_col(int x_col, int gate_col, int gate) const {
    return gate == like_x || x_col < 0 ? x_col : gate_col + gate * static_cast<int>(place_.problem.gate_weights.cols);
  }

  /// Calls `move(shared, token, column, Cell<width>)` on this thread's units, or on their elements one by one.
  template <std::invocable<std::byte*, int, int, Cell<1>> Move>
  __device__ void each(std::byte* plane, int first_token, int gate, const Move& move) const {
    const int slot = static_cast<int>(threadIdx.x / units);
    plane += L::offset(slot, column());
    first_token += L::token_in(slot);
    if (L::fuses_gates || L::fuses_controller || place_.grid.aligned) {
      const int col = source_col(x_col_, gate_col_, gate);
#pragma unroll
      for (int down = 0; down < L::tokens; down += sweep)
        move(plane + down * box_row_bytes, first_token + L::token_in(down), col, Cell<unit>{});
    } else {
#pragma unroll 1
      for (int i = 0; i < unit; ++i) {
        const int x_col = place_.x_col(column() + i);
        const int col = source_col(x_col, place_.problem.gate_col(x_col, L::gates), gate);
#pragma unroll 1
        for (int down = 0; down < L::tokens; down += sweep)
          move(plane + down * box_row_bytes + i * sizeof(T), first_token + L::token_in(down), col, Cell<1>{});
      }
    }
  }

  const ScanPlace<L>& place_;
  int x_col_;
  int gate_col_;
};

/// Calls `use(tile, stage)` on each of the block's tiles, while the copies that `fetch` starts for the next are
/// under way. `publish` runs in each thread once its copies are in, and before the block meets.
template <AnyScanLayout L, std::invocable<int, std::byte*> Fetch, std::invocable Publish,
          std::invocable<int, std::byte*> Use>
__device__ void for_each_tile(const ScanPlace<L>& place, const Fetch& fetch, const Publish& publish, const Use& use) {
  constexpr int ahead = L::stages - 1;
  const int phases = place.grid.phases;
  const auto start = [&](int tile, int stage) {
    if (tile < place.grid.tiles) fetch(tile, block_memory() + stage * L::stage_bytes);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) start(place.phase + stage * phases, stage);
#pragma unroll 1
  for (int tile = place.phase, stage = 0; tile < place.grid.tiles; tile += phases) {
    wait_for_copies<ahead - 1>();
    publish();
    __syncthreads();
    start(tile + ahead * phases, stage == 0 ? ahead : stage - 1);
    use(tile, block_memory() + stage * L::stage_bytes);
    stage = stage == ahead ? 0 : stage + 1;
  }
}

}  // namespace laminate::detail::gpu
