#pragma once
/// cuDNN, behind an interface: its frontend takes a minute to compile, so only one file includes it.

#include <cuda_runtime.h>

#include <laminate/core/error.hpp>
#include <laminate/ops/attention.hpp>
#include <laminate/ops/convolution.hpp>
#include <memory>

namespace laminate::detail::gpu {

class Vendor {
public:
  struct Options {
    bool deterministic;
    bool tf32;
  };

  struct Call {
    cudaStream_t stream;
    void* workspace;
    std::size_t workspace_bytes;
  };

  Vendor() = default;
  Vendor(const Vendor&) = delete;
  Vendor& operator=(const Vendor&) = delete;
  virtual ~Vendor() = default;

  /// `log_sums` is only for `attention_backward`: its layout is the vendor's.
  virtual void attention(const Call& call, const AttentionShape& shape, View<const bf16> qkv, View<bf16> out,
                         View<float> log_sums) = 0;
  virtual void attention_backward(const Call& call, const AttentionShape& shape, const AttentionGradient<bf16>& io) = 0;
  virtual void convolve(const Call& call, const Convolution<bf16>& problem) = 0;
  virtual void convolve(const Call& call, const Convolution<float>& problem) = 0;
};

using VendorFactory = std::unique_ptr<Vendor> (*)(Vendor::Options);

/// Null in a program that does not link cuDNN.
#ifdef LAMINATE_WITH_CUDNN
std::unique_ptr<Vendor> make_cudnn(Vendor::Options options);  // defined in cudnn/cudnn.hpp
constexpr VendorFactory linked_cudnn = make_cudnn;
#else
constexpr VendorFactory linked_cudnn = nullptr;
#endif

}  // namespace laminate::detail::gpu
