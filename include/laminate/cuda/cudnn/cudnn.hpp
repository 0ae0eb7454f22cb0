#pragma once
/// Attention and convolution through cuDNN. Include this in exactly one C++ file of a program, and define
/// LAMINATE_WITH_CUDNN in all of them. Linking laminate::cudnn does both.

#include <laminate/cuda/cudnn/attention.hpp>
#include <laminate/cuda/cudnn/convolution.hpp>

namespace laminate::detail::gpu {

class Cudnn final : public Vendor {
public:
  explicit Cudnn(Options options) : options_(options) {}

  void attention(const Call& call, const AttentionShape& shape, View<const bf16> qkv, View<bf16> out,
                 View<float> log_sums) override {
    CudnnAttention(graphs_, call).forward(shape, qkv, out, log_sums);
  }

  void attention_backward(const Call& call, const AttentionShape& shape, const AttentionGradient<bf16>& io) override {
    CudnnAttention(graphs_, call).backward(shape, io, options_.deterministic);
  }

  void convolve(const Call& call, const Convolution<bf16>& problem) override {
    CudnnConvolution(problem).run(graphs_, call, options_);
  }

  void convolve(const Call& call, const Convolution<float>& problem) override {
    CudnnConvolution(problem).run(graphs_, call, options_);
  }

private:
  Options options_;
  CudnnGraphs graphs_;
};

// NOLINTNEXTLINE(misc-definitions-in-headers): one file includes this
std::unique_ptr<Vendor> make_cudnn(Vendor::Options options) { return std::make_unique<Cudnn>(options); }

}  // namespace laminate::detail::gpu
