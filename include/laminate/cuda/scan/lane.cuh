#pragma once
/// One lane's share of a scan: a run of tokens in two columns, which are two real channels or one complex channel.

#include <cstddef>
#include <cstdint>
#include <laminate/core/concepts.hpp>
#include <laminate/core/math.hpp>
#include <laminate/core/pack.hpp>
#include <laminate/cuda/arch/element.cuh>
#include <laminate/cuda/arch/fragment.cuh>
#include <laminate/cuda/arch/ldmatrix.cuh>
#include <laminate/cuda/arch/shared.cuh>
#include <laminate/cuda/arch/sizes.cuh>
#include <laminate/cuda/scan/layout.cuh>
#include <type_traits>

namespace laminate::detail::gpu {

struct TwoReals {
  float first;
  float second;

  friend LAMINATE_HD TwoReals operator+(TwoReals a, TwoReals b) { return {a.first + b.first, a.second + b.second}; }
  friend LAMINATE_HD TwoReals operator*(TwoReals a, TwoReals b) { return {a.first * b.first, a.second * b.second}; }
  friend LAMINATE_HD TwoReals operator*(float a, TwoReals b) { return {a * b.first, a * b.second}; }
  friend LAMINATE_HD TwoReals multiply_add(TwoReals a, TwoReals b, TwoReals c) { return a * b + c; }
  friend LAMINATE_HD TwoReals conj(TwoReals a) { return a; }
};

using detail::part_of;
__device__ inline float part_of(TwoReals pair, int i) { return i == 0 ? pair.first : pair.second; }

template <AnyScanLayout L>
using PairOf = std::conditional_t<L::parts == 1, TwoReals, Complex<float>>;

/// Reads and writes a lane's run in a plane of shared memory. In bf16, one transposing ldmatrix or stmatrix moves four
/// tokens.
template <AnyScanLayout L>
class PlaneRun {
public:
  using T = typename L::Element;
  using Pair = PairOf<L>;

  __device__ explicit PlaneRun(std::byte* plane) : plane_(plane) {}

  /// Reads token `t`. The tokens of each group of four must be read consecutively: in ascending order, or with
  /// `Reverse` in descending order.
  template <bool Reverse = false>
  __device__ Pair read(int t) {
    if constexpr (MmaTraits<T>::has_ldmatrix) {
      if (t % 4 == (Reverse ? 3 : 0)) ldmatrix<true>(ldmatrix_address(t), four_.values);
      const auto values = widen(four_);
      return {values[t % 4 / 2 * 4 + t % 2], values[t % 4 / 2 * 4 + 2 + t % 2]};
    } else {
      return {*element(t, 0), *element(t, 1)};
    }
  }

  /// Writes `value(t)` for each token in turn.
  template <Callable<int> Value>
  __device__ void write(const Value& value) const {
#pragma unroll
    for (int first = 0; first < L::run; first += 4) {
      const Pair four[] = {value(first), value(first + 1), value(first + 2), value(first + 3)};
#if __CUDA_ARCH__ >= 900
      if constexpr (MmaTraits<T>::has_ldmatrix) {
        const auto pairs = narrow<T>(lanes<8>([&](int i) { return part_of(four[i / 4 * 2 + i % 2], half_of(i)); }));
        stmatrix<true>(ldmatrix_address(first), pairs.values);
      } else
#endif
      {
#pragma unroll
        for (int i = 0; i < 8; ++i) *element(first + i / 2, i % 2) = convert<T>(part_of(four[i / 2], i % 2));
      }
    }
  }

private:
  __device__ T* element(int t, int i) const {
    const int near = L::offset(L::slot(quad_lane(), t % 2), ScanBlock<L>::column(i));
    return reinterpret_cast<T*>(plane_ + near + L::slot(0, t / 2 * 2) * box_row_bytes);
  }

  /// This lane's ldmatrix address for the group of four tokens that includes `t`. The four matrices hold the quad's two
  /// columns for the first two tokens, and then for the other two.
  __device__ std::uint32_t ldmatrix_address(int t) const {
    const int near = L::offset(lane_id() / 16 * 8 + lane_id() % 8, ScanBlock<L>::column(lane_id() / 8 % 2, 0));
    return shared_address(plane_) + near + L::slot(0, t / 4 * 4) * box_row_bytes;
  }

  std::byte* plane_;
  Pack<std::uint32_t, 4> four_{};
};

/// Where a kernel gets its gates: GivenGates or sm90::FusedGates.
template <class G>
concept GateSource = AnyScanLayout<typename G::Layout> && requires {
  &G::prepare;
  &G::plane;
  &G::fence;
};

/// Applies the recurrence's functor to a lane's channels.
template <AnyScanLayout L>
class ScanLane {
public:
  using C = typename L::Cell;
  using Pair = PairOf<L>;
  static constexpr int channels = 2 / L::parts;

  __device__ ScanLane(const C& cell, const ScanBlock<L>& block) : cell_(cell), block_(block) {
#pragma unroll
    for (int c = 0; c < channels; ++c) constants_[c] = cell.channel(math::max(col(c), 0));
  }

  /// The column of x that is the lane's column `i`, or −1 if it is padding.
  __device__ int col(int i) const { return block_.x_col(ScanBlock<L>::column(i)); }

  /// The pair whose channel c is `make(c)`.
  template <Callable<int> Make>
  __device__ static Pair pair_of(const Make& make) {
    if constexpr (channels == 1) {
      return make(0);
    } else {
      return {make(0), make(1)};
    }
  }

  __device__ static typename C::State channel_of(Pair pair, [[maybe_unused]] int c) {
    if constexpr (channels == 1) {
      return pair;
    } else {
      return part_of(pair, c);
    }
  }

  /// Reads the lane's two columns in a row of a tensor. A padding column reads column 0.
  template <Floating From>
  __device__ Pair read(const View<From>& view, int row) const {
    const auto part = [&](int i) { return convert<float>(element_at(view, row, math::max(col(i), 0))); };
    return {part(0), part(1)};
  }

  __device__ void write(const View<float>& view, int row, Pair value) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (col(i) >= 0) element_at(view, row, col(i)) = part_of(value, i);
    }
  }

  /// A mask whose bit t says whether the state is reset at token t of the lane's run. `first_token` is the tile's.
  __device__ unsigned resets(int first_token) const {
    const auto& problem = block_.problem;
    if (!problem.positions) return problem.resets(block_.sequence, first_token + quad_lane() * L::run) ? 1 : 0;
    std::uint64_t all = 0;
#pragma unroll
    for (int first = 0; first < L::tokens; first += warp_size) {
      const int token = first_token + first + lane_id();
      const bool reset = token < block_.length() && problem.resets(block_.sequence, token);
      all |= std::uint64_t{__ballot_sync(whole_warp, static_cast<int>(reset))} << first;
    }
    return static_cast<unsigned>(all >> (quad_lane() * L::run));
  }

  /// The functor's inputs at token `t`, for each of the lane's channels. `gate(g, t)` gives the values of gate g.
  template <GateSource Gates>
  __device__ Few<ScanInput<C>, channels> inputs(std::byte* stage, Pair x, const Gates& gate, unsigned resets,
                                                int t) const {
    Few<ScanInput<C>, channels> result;
    Few<Pack<float, 4>, L::control_words / 4> controls;
    const auto* all = reinterpret_cast<const Pack<float, 4>*>(stage + L::planes * L::plane_bytes);
#pragma unroll
    for (int i = 0; i < L::control_words / 4; ++i)
      controls[i] = all[L::slot(quad_lane(), t) * (L::control_words / 4) + i];
#pragma unroll
    for (int c = 0; c < channels; ++c) {
      result[c].x = channel_of(x, c);
      result[c].reset = (resets >> t & 1U) != 0;
#pragma unroll
      for (int g = 0; g < L::gates; ++g) result[c].gates[g] = channel_of(gate(g, t), c);
#pragma unroll
      for (int i = 0; i < L::controls; ++i) result[c].controls[i] = controls[i / 4][i % 4];
    }
    return result;
  }

  struct Step : Affine<Pair> {
    Few<StepOf<C>, channels> own;
  };

  __device__ Step step(const Few<ScanInput<C>, channels>& in) const {
    Few<StepOf<C>, channels> own;
#pragma unroll
    for (int c = 0; c < channels; ++c) own[c] = transition(cell_, constants_[c], in[c]);
    return {{pair_of([&](int c) { return own[c].a; }), pair_of([&](int c) { return own[c].b; })}, own};
  }

  __device__ Pair output(Pair h) const {
    return pair_of([&](int c) { return cell_.output(channel_of(h, c)); });
  }

  __device__ Pair output_gradient(Pair h, Pair dy) const {
    return pair_of([&](int c) { return cell_.output_gradient(channel_of(h, c), channel_of(dy, c)); });
  }

  __device__ Few<ScanGradient<C>, channels> backward(const Few<ScanInput<C>, channels>& in, const Step& step,
                                                     Pair previous, Pair dh) const {
    Few<ScanGradient<C>, channels> result;
#pragma unroll
    for (int c = 0; c < channels; ++c)
      result[c] = cell_.backward(constants_[c], in[c], step.own[c], channel_of(previous, c), channel_of(dh, c));
    return result;
  }

private:
  const C& cell_;
  const ScanBlock<L>& block_;
  ChannelOf<C> constants_[channels];
};

}  // namespace laminate::detail::gpu
