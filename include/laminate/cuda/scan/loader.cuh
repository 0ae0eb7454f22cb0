#pragma once
/// Loads a scan's tiles into shared memory with cp.async, and stores its results from there.

#include <cstddef>
#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/view.hpp>
#include <laminate/cuda/arch/async_copy.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/scan/layout.cuh>
#include <type_traits>

namespace laminate::detail::gpu {

/// Moves planes between global and shared memory, in units of 16 bytes. All of a thread's units lie in one column, and
/// it has the same units in every plane, for loads and for stores.
template <AnyScanLayout L>
class PlaneLoader {
public:
  using T = typename L::Element;

  /// The `gate` argument for a plane that has the columns of x, and is not a gate's.
  static constexpr int like_x = -1;

  __device__ explicit PlaneLoader(const ScanBlock<L>& block)
      : block_(block), x_col_(block.x_col(column())), gate_col_(block.problem.gate_col(x_col_, L::gates)) {}

  /// Starts loading a plane. Columns beyond the group, and tokens beyond the sequence, become zeros.
  __device__ void fetch(std::byte* plane, View<const T> from, int first_token, int gate) const {
    each(plane, from, first_token, gate, [&]<int Width>(std::byte* to, const T* source, bool present, Cell<Width>) {
      if constexpr (Width == 1) {
        *reinterpret_cast<T*>(to) = present ? *source : T{};
      } else {
        copy_async(shared_address(to), source, present);
      }
    });
  }

  __device__ void store(std::byte* plane, View<T> to, int first_token, int gate) const {
    each(plane, to, first_token, gate, [&]<int Width>(std::byte* from, T* target, bool present, Cell<Width>) {
      using Unit = std::conditional_t<Width == 1, T, uint4>;
      const Unit value = *reinterpret_cast<const Unit*>(from);
      if (present) *reinterpret_cast<Unit*>(target) = value;
    });
  }

  /// Prefetches the block's columns of a row of states into L2.
  __device__ void prefetch_row(View<const float> states, int row) const {
    prefetch(&element_at(states, row, math::max(x_col_, 0)));
  }

  /// Starts loading a stage's x, gates and controls. The backward pass loads dy itself.
  __device__ void fetch_inputs(std::byte* stage, int first_token) const {
    const ScanProblem<T>& problem = block_.problem;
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
            &element_at(problem.controls, block_.row(first_token + L::token_in(i / per_token)), i % per_token * 4));
      }
    }
  }

private:
  static constexpr int unit = pack_width<T>;
  static constexpr int units = L::columns / unit;
  static constexpr int rows_per_pass = L::threads / units;

  __device__ static int column() { return static_cast<int>(threadIdx.x % units) * unit; }

  __device__ int source_col(int x_col, int gate_col, int gate) const {
    return gate == like_x || x_col < 0 ? x_col : gate_col + gate * static_cast<int>(block_.problem.gate_weights.cols);
  }

  /// Calls `move(shared, global, present, Cell<width>)` on each of this thread's units. If the tensor's columns are not
  /// aligned, it is called on each element instead, with a width of 1.
  template <Floating U, Callable<std::byte*, U*, bool, Cell<1>> Move>
  __device__ void each(std::byte* plane, View<U> tensor, int first_token, int gate, const Move& move) const {
    const int slot = static_cast<int>(threadIdx.x / units);
    plane += L::offset(slot, column());
    first_token += L::token_in(slot);
    const auto down_a_column = [&]<int Width>(std::byte* shared, int col, Cell<Width> width) {
      U* top = &element_at(tensor, block_.sequence * block_.length() + first_token, math::max(col, 0));
      const int left = col < 0 ? 0 : block_.length() - first_token;
#pragma unroll
      for (int down = 0; down < L::tokens; down += rows_per_pass) {
        const int token = L::token_in(down);
        move(shared + down * box_row_bytes, top + std::uint64_t{static_cast<unsigned>(tensor.stride)} * token,
             token < left, width);
      }
    };
    if (L::fuses_gates || L::fuses_controller || block_.grid.aligned) {
      down_a_column(plane, source_col(x_col_, gate_col_, gate), Cell<unit>{});
    } else {
#pragma unroll 1
      for (int i = 0; i < unit; ++i) {
        const int x_col = block_.x_col(column() + i);
        down_a_column(plane + i * sizeof(T), source_col(x_col, block_.problem.gate_col(x_col, L::gates), gate),
                      Cell<1>{});
      }
    }
  }

  const ScanBlock<L>& block_;
  int x_col_;
  int gate_col_;
};

}  // namespace laminate::detail::gpu
