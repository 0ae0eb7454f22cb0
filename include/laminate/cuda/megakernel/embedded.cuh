#pragma once
/// The megakernel's forward pass, for a user's kernel to call. Shared memory holds the weights, and then for each warp
/// a tile of activations and a tile through which its lanes' samples become fragments, and back.

#include <laminate/cuda/megakernel/runner.cuh>

namespace laminate::detail::gpu {

/// DeviceNet has the contracts.
template <Floating T, int In, int Out, RunnableStep Net>
class EmbeddedNet {
  using P = MegakernelPolicy<T, Net::traits, MegakernelPass::embedded, false>;
  static constexpr int sample_stride = round_up<int>(std::max(In, Out), 2);
  static constexpr int tile_bytes = 16 * P::widest * sizeof(T);
  static constexpr int samples_bytes = 16 * sample_stride * sizeof(float);

public:
  using Input = Few<float, In>;
  using Output = Few<float, Out>;

  EmbeddedNet(const Cuda& device, const Net& net)
      : net_(net), strict_(!device.options().tf32), room_(device.card().shared_bytes - 1024) {
    const StepSurvey<P> survey(net_, In);
    for (const auto& [size, place] : survey.needs.weights) *place = std::exchange(weight_bytes_, weight_bytes_ + size);
    shared_bytes(warp_size);
  }

  int shared_bytes(int threads) const {
    require(threads > 0 && threads <= 1024 && threads % warp_size == 0,
            "a block that evaluates a net needs whole warps, and at most 32, but has ", threads, " threads");
    const int bytes = weight_bytes_ + threads / warp_size * (tile_bytes + samples_bytes);
    require(bytes <= room_, "this net needs ", bytes, " bytes of shared memory for ", threads,
            " threads, but a block can have ", room_);
    return bytes;
  }

  __device__ void load(void* shared) const {
    const MegakernelArguments arguments{};
    const RowWarp<P> warp = own_warp(arguments, shared);
    start_weights(warp, net_);
    warp.finish_filling();
  }

  __device__ Output operator()(void* shared, const Input& x) const {
    MegakernelArguments arguments{{}, {}, 16, 0, strict_, nullptr, nullptr};
    arguments.layout.work_tile = weight_bytes_;
    const RowWarp<P> warp = own_warp(arguments, shared);
    const View<float> samples{
        shared_pointer<float>(warp.shared + weight_bytes_ + warp.warps() * tile_bytes + warp.index * samples_bytes), 16,
        sample_stride, sample_stride};
    arguments.input = {samples.data, sample_stride};
    Output y{};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const bool takes_part = warp.lane / 16 == half;
#pragma unroll
      for (int i = 0; i < In; ++i) {
        if (takes_part) samples(warp.lane % 16, i) = x[i];
      }
      __syncwarp();
      const auto values = forward(warp, net_, read_input<In>(warp));
      __syncwarp();
      write_output(warp, samples, values);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Out; ++i) {
        if (takes_part) y[i] = samples(warp.lane % 16, i);
      }
      __syncwarp();
    }
    return y;
  }

private:
  __device__ static RowWarp<P> own_warp(const MegakernelArguments& arguments, void* shared) {
    return {arguments, static_cast<std::byte*>(shared),
            threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z),
            static_cast<int>(blockDim.x * blockDim.y * blockDim.z)};
  }

  Net net_;
  bool strict_;
  int room_;
  int weight_bytes_ = 0;
};

}  // namespace laminate::detail::gpu
