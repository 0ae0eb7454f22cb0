#pragma once
/// What backward does with the sums over a token's channels.

#include <laminate/cuda/scan/lane.cuh>
#include <laminate/cuda/scan/letter.cuh>

namespace laminate::detail::gpu {

/// Each warp's sums for a tile, in shared memory.
template <AnyScanLayout L>
struct WarpSums {
  using Sums = FeaturesOf<typename L::Cell>;

  __device__ static Sums& of(int warp, int token) {
    return reinterpret_cast<Sums*>(block_memory() + L::token_sums_at)[warp * L::tokens + token];
  }

  /// Adds up the runs of a warp's eight quads. Each exchange halves the tokens that a lane still holds.
  template <int Held = L::run, int Distance = warp_size / 2>
  __device__ static void leave(Sums (&sums)[L::run]) {
    if constexpr (Distance < quad_size) {
#pragma unroll
      for (int t = 0; t < Held; ++t) of(warp_id(), quad_lane() * L::run + lane_id() / quad_size * Held + t) = sums[t];
    } else {
      const bool upper = (lane_id() & Distance) != 0;
#pragma unroll
      for (int t = 0; t < Held / 2; ++t) {
#pragma unroll
        for (int i = 0; i < L::features; ++i) {
          const float low = sums[t][i];
          const float high = sums[t + Held / 2][i];
          sums[t][i] = (upper ? high : low) + __shfl_xor_sync(whole_warp, upper ? low : high, Distance);
        }
      }
      leave<Held / 2, Distance / 2>(sums);
    }
  }

  /// Once the block has met: writes the group's sums, for a later kernel to add to those of the others.
  __device__ static void store(const ScanPlace<L>& place, int first_token, View<float> over_channels) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < L::tokens * L::features; i += L::threads) {
      const int token = i % L::tokens;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < L::warps; ++warp) sum += of(warp, token)[i / L::tokens];
      if (first_token + token < place.length())
        over_channels(place.group * L::features + i / L::tokens, place.row(first_token + token)) = sum;
    }
  }
};

/// Completes those sums inside the scan, by letters between the groups, which saves three passes over memory.
/// A quad takes each token.
template <AnyScanLayout L>
class FusedController {
public:
  using C = typename L::Cell;
  using Pair = PairOf<L>;
  using Lane = ScanLane<L>;
  static constexpr int words = L::features <= 2 ? 2 : 4;

  __device__ FusedController(const C& cell, const ScanPlace<L>& place, const Lane& lane) : cell_(cell), place_(place) {
    static_assert(L::threads == quad_size * L::tokens);
#pragma unroll
    for (int i = 0; i < L::features; ++i) directions_[i] = lane.read(place.problem.directions, i);
    if (quad_lane() == 0) totals()[slot()] = {};
  }

  /// After WarpSums::leave: adds the way through the features to `dx`.
  __device__ void back_through(int tile, std::byte* x, Pair (&dx)[L::run]) {
    const int token = L::token_in(slot());
    const auto features = features_at<C>(place_.problem.features, place_.row(place_.first_token(tile) + token));
    __syncthreads();
    const auto results = cell_.control_backward(features, over_all_groups(tile, token));
    if (quad_lane() == 0) {
#pragma unroll
      for (int i = 0; i < L::features; ++i) d_features()[slot()][i] = results[i];
#pragma unroll
      for (int i = 0; i < C::sizes.control_sums; ++i) totals()[slot()][i] += results[i];
    }
    __syncthreads();
    PlaneRun<L> run(x);
#pragma unroll
    for (int t = 0; t < L::run; ++t) {
      const auto d = d_features()[L::slot(quad_lane(), t)];
      const Pair own = run.read(t);
#pragma unroll
      for (int i = 0; i < L::features; ++i) {
        dx[t] = dx[t] + d[i] * directions_[i];
        d_directions_[i] = d_directions_[i] + d[i] * own;
      }
    }
  }

  /// Writes the block's share of the directions' gradients and of the control sums to a row.
  __device__ void finish(const Lane& lane, View<float> sums) const {
    const SumColumns<C> columns{place_.problem.x.cols};
#pragma unroll
    for (int i = 0; i < L::features; ++i) {
      const Pair total{quad_sum(part_of(d_directions_[i], 0)), quad_sum(part_of(d_directions_[i], 1))};
      if (quad_lane() == 0) lane.write(sums.slice_cols(columns.direction(i), columns.width), 0, total);
    }
    if (place_.group != 0 || threadIdx.x >= C::sizes.control_sums) return;
    float total = 0;
    for (int other = 0; other < L::tokens; ++other) total += totals()[other][static_cast<int>(threadIdx.x)];
    sums(0, columns.control_sums() + threadIdx.x) = total;
  }

private:
  __device__ static int slot() { return static_cast<int>(threadIdx.x / quad_size); }
  __device__ static auto* d_features() { return reinterpret_cast<FeaturesOf<C>*>(block_memory() + L::controller_at); }
  __device__ static auto* totals() {
    return reinterpret_cast<Few<float, C::sizes.control_sums>*>(d_features() + L::tokens);
  }

  __device__ FeaturesOf<C> over_all_groups(int tile, int token) const {
    const ScanGrid& grid = place_.grid;
    const auto own = lanes<words>([&](int i) {
      float sum = 0;
      if (i >= L::features) return sum;
#pragma unroll
      for (int warp = 0; warp < L::warps; warp += quad_size) sum += WarpSums<L>::of(warp + quad_lane(), token)[i];
      return quad_sum(sum);
    });
    auto* letters = reinterpret_cast<Letter<words>*>(grid.mailbox) +
                    (Index{place_.sequence} * grid.tiles + tile) * grid.groups * L::tokens + slot();
    if (quad_lane() == 0) letters[place_.group * L::tokens].post(own);
    Pack<float, words> share{};
    collect(letters + quad_lane() * L::tokens, ceil_div(grid.groups - quad_lane(), quad_size), quad_size * L::tokens,
            [&](const Pack<float, words>& values) { share = plus(share, values); });
    FeaturesOf<C> sums;
#pragma unroll
    for (int i = 0; i < L::features; ++i) sums[i] = quad_sum(share[i]);
    return sums;
  }

  const C& cell_;
  const ScanPlace<L>& place_;
  Few<Pair, L::features> directions_;
  Few<Pair, L::features> d_directions_{};
};

}  // namespace laminate::detail::gpu
