#pragma once
/// Chooses whose kernels run attention. docs/kernels.md gives the rule.

#include <laminate/cuda/runtime/device.cuh>
#include <laminate/ops/attention.hpp>
#include <string>

namespace laminate::detail::gpu {

enum class AttentionKernel : std::uint8_t { hopper, portable, cudnn, plain };

struct AttentionChoice {
  AttentionKernel forward;
  AttentionKernel backward;
  std::string slow_path{};  ///< why the card could do much better, if it could
};

/// Why cuDNN cannot take a problem; empty if it can.
inline std::string cudnn_obstacle(const AttentionShape& shape, bool in_bf16) {
  if (!in_bf16) return "cuDNN attention needs bf16 activations";
  if (!shape.causal || shape.dropout) return "cuDNN attention is used only where it is causal and has no dropout";
  if (shape.starts != nullptr) return "cuDNN attention does not take packed documents";
  if (shape.head_dim % 8 == 0) return {};
  return message("cuDNN attention needs a head_dim that is a multiple of 8, but it is ", shape.head_dim);
}

/// `card` is what the kernels may use, and `has_cudnn` whether the program links cuDNN.
inline AttentionChoice choose_attention(const AttentionShape& shape, bool in_bf16, const CardTraits& card,
                                        const CudaOptions& options, bool has_cudnn) {
  using enum AttentionKernel;
  const std::string obstacle = cudnn_obstacle(shape, in_bf16);
  if (options.attention == AttentionBackEnd::cudnn) {
    require(obstacle.empty(), obstacle);
    return {cudnn, cudnn};
  }
  if (shape.head_dim % 8 != 0 || shape.head_dim > 256) {
    return {plain, plain,
            message("attention runs without tensor cores, since its heads have ", shape.head_dim,
                    " columns, and flash attention takes multiples of 8 up to 256")};
  }
  if (!in_bf16) {
    if (options.tf32) return {portable, portable};
    return {plain, plain, "attention runs without tensor cores, since it is in fp32 and TF32 is off"};
  }
  if (card.wgmma && card.tma && card.large_shared_memory) {
    if (!options.deterministic) return {hopper, hopper};
    return {hopper, portable, "attention's backward pass takes the portable kernels, to be deterministic"};
  }
  // On other cards cuDNN is tuned as our Hopper kernels are here, but its backward pass stops at heads of 128.
  const bool own_was_asked_for =
      options.attention == AttentionBackEnd::own || options.kernels == Kernels::portable || options.deterministic;
  if (own_was_asked_for || shape.length < 128) return {portable, portable};
  const std::string why = !obstacle.empty()      ? obstacle
                          : shape.head_dim > 128 ? "cuDNN attention takes heads of up to 128 on this card"
                          : !has_cudnn           ? "this program does not link cuDNN"
                                                 : "";
  if (why.empty()) return {cudnn, cudnn};
  return {portable, portable, "attention takes the portable kernels, since " + why};
}

}  // namespace laminate::detail::gpu
