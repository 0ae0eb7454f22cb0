#pragma once
/// The scan's two kernels. Each reads its inputs once.

#include <laminate/cuda/scan/controller.cuh>
#include <laminate/cuda/scan/mover.cuh>
#include <laminate/cuda/scan/relay.cuh>

namespace laminate::detail::gpu {

/// Gates that another kernel has formed. sm90::FusedGates has the same members.
template <AnyScanLayout L>
class GivenGates {
public:
  using Layout = L;

  __device__ explicit GivenGates(const ScanPlace<L>& /*place*/) {}

  /// Each thread calls this between writing shared memory and the block's meeting.
  __device__ static void publish() {}

  /// Makes ready the gates of a stage.
  __device__ void form(std::byte* stage) {
    stage_ = stage;
#pragma unroll
    for (int gate = 0; gate < L::gates; ++gate) {
      PlaneRun<L> run(plane(gate));
#pragma unroll
      for (int t = 0; t < L::run; ++t) values_[t][gate] = run.read(t);
    }
  }

  __device__ PairOf<L> operator()(int gate, int t) const { return values_[t][gate]; }

  /// Where the gate's gradient goes.
  __device__ std::byte* plane(int gate) const { return stage_ + (L::first_gate_plane + gate) * L::plane_bytes; }

private:
  std::byte* stage_ = nullptr;
  Few<PairOf<L>, L::gates> values_[L::run];
};

template <class G>
concept GateSource = AnyScanLayout<typename G::Layout> && requires { &G::form, &G::plane, &G::publish; };

/// Fills in the steps of a lane's run, and returns their composition.
template <AnyScanLayout L, GateSource Gates>
__device__ Affine<PairOf<L>> work_out(const ScanLane<L>& lane, std::byte* stage, const Gates& gates, unsigned resets,
                                      typename ScanLane<L>::Step (&steps)[L::run]) {
  Affine<PairOf<L>> whole;
  PlaneRun<L> x(stage);
#pragma unroll
  for (int t = 0; t < L::run; ++t) {
    steps[t] = lane.step(lane.inputs(stage, x.read(t), gates, resets, t));
    whole = t == 0 ? static_cast<Affine<PairOf<L>>>(steps[t]) : whole.then(steps[t]);
  }
  return whole;
}

template <AnyScanLayout L>
__device__ int checkpoint_of(const ScanPlace<L>& place, int token) {
  constexpr unsigned chunk = scan_chunk<typename L::Cell>;
  return static_cast<int>(place.sequence * ceil_div<unsigned>(place.length(), chunk) + token / chunk);
}

template <GateSource Gates, AnyScanLayout L = typename Gates::Layout>
__global__ void __launch_bounds__(L::threads, L::resident)
    scan_kernel(const __grid_constant__ typename L::Cell cell,
                const __grid_constant__ ScanProblem<typename L::Element> problem, const __grid_constant__ ScanGrid grid,
                View<typename L::Element> y, View<float> final) {
  using Pair = PairOf<L>;
  const ScanPlace<L> place(problem, grid);
  const PlaneMover<L> mover(place);
  Gates gates(place);
  const ScanLane<L> lane(cell, place);
  Relay<L> relay(place, problem.initial ? lane.read(problem.initial, place.sequence) : Pair{});

  const auto fetch = [&](int tile, std::byte* stage) { mover.fetch_inputs(stage, place.first_token(tile)); };
  for_each_tile(place, fetch, Gates::publish, [&](int tile, std::byte* stage) {
    const int first = place.first_token(tile);
    const int token = first + quad_lane() * L::run;
    const unsigned resets = lane.resets(first);
    gates.form(stage);
    typename ScanLane<L>::Step steps[L::run];
    Pair h = relay.enter(tile, work_out(lane, stage, gates, resets, steps));
    if (problem.checkpoints && token % scan_chunk<typename L::Cell> == 0 && token < place.length())
      lane.write(problem.checkpoints, checkpoint_of(place, token), h);
    if (const int left = place.length() - token; final && left > 0 && left <= L::run) {
      Pair last = h;
#pragma unroll
      for (int t = 0; t < L::run; ++t) last = t < left ? steps[t](last) : last;
      lane.write(final, place.sequence, last);
    }
    if constexpr (L::fuses_gates) __syncthreads();  // every warp's product reads all of x, which y overwrites
    PlaneRun<L>(stage).write([&](int t) { return lane.output(h = steps[t](h)); });
    __syncthreads();
    mover.store(stage, y, first, mover.like_x);
  });
}

/// The gradients of a lane's run in one tile.
template <AnyScanLayout L>
struct RunGradients {
  using C = typename L::Cell;
  using Lane = ScanLane<L>;
  using Pair = PairOf<L>;

  Pair dx[L::run];
  Few<Pair, L::gates> d_gates[L::run];
  FeaturesOf<C> token_sums[L::run];

  /// Recomputes the states from the tile's checkpoint, and then walks back along them.
  template <GateSource Gates>
  __device__ RunGradients(const Lane& lane, Relay<L>& relay, int tile, std::byte* stage, const Gates& gates,
                          unsigned resets, Pair checkpoint, ChannelSumsOf<C> (&sums)[Lane::channels]) {
    PlaneRun<L> x(stage);
    PlaneRun<L> dy(stage + L::plane_bytes);
    typename Lane::Step steps[L::run];
    const Affine<Pair> forward = work_out(lane, stage, gates, resets, steps);
    Pair h[L::run + 1];
    h[0] = Relay<L>::template through_quad<false>(forward, checkpoint).entry;
#pragma unroll
    for (int t = 0; t < L::run; ++t) h[t + 1] = steps[t](h[t]);

    // What passes to earlier tokens is conj(a) dh, so that no tile needs a transition of its neighbour's.
    const auto dh_at = [&](int t, Pair later) {
      return later + lane.output_gradient(h[t + 1], dy.template read<true>(t));
    };
    Pair later{};
#pragma unroll
    for (int t = L::run - 1; t >= 0; --t) later = conj(steps[t].a) * dh_at(t, later);
    later = relay.enter(tile, {conj(forward.a), later});
#pragma unroll
    for (int t = L::run - 1; t >= 0; --t) {
      const Pair dh = dh_at(t, later);
      later = conj(steps[t].a) * dh;
      keep(t, lane.backward(lane.inputs(stage, x.template read<true>(t), gates, resets, t), steps[t], h[t], dh), sums);
    }
  }

private:
  __device__ void keep(int t, const Few<ScanGradient<C>, Lane::channels>& own,
                       ChannelSumsOf<C> (&sums)[Lane::channels]) {
    dx[t] = Lane::pair_of([&](int c) { return own[c].x; });
#pragma unroll
    for (int g = 0; g < L::gates; ++g) d_gates[t][g] = Lane::pair_of([&](int c) { return own[c].gates[g]; });
#pragma unroll
    for (int c = 0; c < Lane::channels; ++c) {
#pragma unroll
      for (int i = 0; i < C::sizes.channel_sums; ++i) sums[c][i] += own[c].channel_sums[i];
#pragma unroll
      for (int i = 0; i < L::features; ++i)
        token_sums[t][i] = c == 0 ? own[c].token_sums[i] : token_sums[t][i] + own[c].token_sums[i];
    }
  }
};

/// Writes the block's share of each channel's sums to a row.
template <AnyScanLayout L>
__device__ void finish_channels(const typename L::Cell& cell, const ScanLane<L>& lane, Index width,
                                ChannelSumsOf<typename L::Cell> (&sums)[ScanLane<L>::channels], View<float> row) {
  using C = typename L::Cell;
#pragma unroll
  for (int c = 0; c < ScanLane<L>::channels; ++c) {
#pragma unroll
    for (int i = 0; i < C::sizes.channel_sums; ++i) sums[c][i] = quad_sum(sums[c][i]);
    if (quad_lane() != 0 || lane.col(c) < 0) continue;
    const auto finished = cell.finish(lane.col(c), sums[c]);
#pragma unroll
    for (int i = 0; i < C::sizes.channel_sums; ++i)
      row(0, SumColumns<C>{width}.channel_sum(i) + lane.col(c)) = finished[i];
  }
}

template <GateSource Gates, AnyScanLayout L = typename Gates::Layout>
__global__ void __launch_bounds__(L::threads, L::resident)
    scan_backward_kernel(const __grid_constant__ typename L::Cell cell,
                         const __grid_constant__ ScanProblem<typename L::Element> problem,
                         const __grid_constant__ ScanGrid grid, ScanAdjoint<typename L::Element> adjoint,
                         View<float> over_tokens, View<float> over_channels) {
  const ScanPlace<L> place(problem, grid);
  const PlaneMover<L> mover(place);
  Gates gates(place);
  const ScanLane<L> lane(cell, place);
  Relay<L> relay(place, {});
  [[maybe_unused]] auto controller = [&] {
    if constexpr (L::fuses_controller) {
      return FusedController<L>(cell, place, lane);
    } else {
      return Nothing{};
    }
  }();
  ChannelSumsOf<typename L::Cell> sums[ScanLane<L>::channels]{};

  const auto fetch = [&](int tile, std::byte* stage) {
    mover.fetch_inputs(stage, place.first_token(tile));
    mover.fetch(stage + L::plane_bytes, adjoint.dy, place.first_token(tile), mover.like_x, true);
  };
  for_each_tile(place, fetch, Gates::publish, [&](int tile, std::byte* stage) {
    const int first = place.first_token(tile);
    const auto checkpoint = lane.read(problem.checkpoints, checkpoint_of(place, first));
    const unsigned resets = lane.resets(first);
    gates.form(stage);
    RunGradients<L> run(lane, relay, tile, stage, gates, resets, checkpoint, sums);
#pragma unroll
    for (int gate = 0; gate < L::gates; ++gate)
      PlaneRun<L>(gates.plane(gate)).write([&](int t) { return run.d_gates[t][gate]; });
    if constexpr (L::features > 0) WarpSums<L>::leave(run.token_sums);
    if constexpr (L::fuses_controller) controller.back_through(tile, stage, run.dx);
    const auto store_gates = [&] {
#pragma unroll
      for (int gate = 0; gate < L::gates; ++gate) mover.store(gates.plane(gate), adjoint.d_gates, first, gate);
    };
    if constexpr (L::fuses_gates) gates.back_through(run.dx, store_gates);
    PlaneRun<L>(stage + L::plane_bytes).write([&](int t) { return run.dx[t]; });
    __syncthreads();
    mover.store(stage + L::plane_bytes, adjoint.dx, first, mover.like_x);
    if constexpr (!L::fuses_gates) store_gates();
    if constexpr (L::features > 0 && !L::fuses_controller) WarpSums<L>::store(place, first, over_channels);
  });

  const auto row = over_tokens.slice_rows(Index{place.sequence} * grid.phases + place.phase, 1);
  finish_channels(cell, lane, problem.x.cols, sums, row);
  if constexpr (L::fuses_controller) controller.finish(lane, row);
}

}  // namespace laminate::detail::gpu
