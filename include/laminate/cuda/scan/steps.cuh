#pragma once
/// What both passes of a scan do with a tile: find its gates, and work out its steps.

#include <laminate/cuda/scan/lane.cuh>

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
#pragma unroll
    for (int gate = 0; gate < L::gates; ++gate) {
      PlaneRun<L> run(plane(stage, gate));
#pragma unroll
      for (int t = 0; t < L::run; ++t) values_[t][gate] = run.read(t);
    }
  }

  __device__ PairOf<L> operator()(int gate, int t) const { return values_[t][gate]; }

  /// Where the gate's gradient goes.
  __device__ static std::byte* plane(std::byte* stage, int gate) {
    return stage + (L::first_gate_plane + gate) * L::plane_bytes;
  }

private:
  Few<PairOf<L>, L::gates> values_[L::run];
};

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

}  // namespace laminate::detail::gpu
