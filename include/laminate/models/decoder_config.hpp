#pragma once

#include <laminate/layers/transformer/rotary.hpp>
#include <optional>
#include <string_view>
#include <vector>

namespace laminate {

/// A decoder's sizes. As a template argument, those left dynamic come from the DecoderConfig.
struct DecoderShape {
  Index vocabulary = dynamic;
  Index width = dynamic;
  Index layers = dynamic;
  Index heads = dynamic;
  Index kv_heads = dynamic;  ///< if dynamic in the config too, as many as heads
  Index hidden = dynamic;

  bool operator==(const DecoderShape&) const = default;
};

/// What sets a decoder's layers apart from Llama's. Any but the default needs an AnyDecoder.
struct DecoderDesign {
  enum class Norm : std::uint8_t { rms, offset_rms, layer };
  enum class Norms : std::uint8_t { before, after, around };
  enum class Mlp : std::uint8_t { swiglu, geglu, gelu };

  /// The settings of a DroplessExperts.
  struct Mixture {
    std::vector<bool> sparse;  ///< whether each layer has it in place of the MLP
    Index experts, top, hidden;
    bool normalises = true;
    double balance = 0;

    bool operator==(const Mixture&) const = default;
  };

  /// The settings of a GatedDeltaNet.
  struct Delta {
    std::vector<bool> linear;  ///< whether each layer has it in place of attention
    Index key_heads, value_heads, key_dim, value_dim, taps;

    bool operator==(const Delta&) const = default;
  };

  Norm norm = Norm::rms;
  Norms norms = Norms::before;  ///< where they stand in each residual branch
  Mlp mlp = Mlp::swiglu;        ///< GELU is the tanh form, and `gelu` has no gate
  double embedding_scale = 1;   ///< it is rounded to the activations' type
  double residual_scale = 1;    ///< multiplies each branch ahead of its sum
  double logit_divisor = 1;
  Index learned_positions = 0;  ///< how many there are, if the embedding gains them
  double embedding_dropout = 0;
  double residual_dropout = 0;  ///< of each branch
  std::optional<Mixture> mixture{};
  double logit_cap = 0;  ///< of the head's SoftCap; 0 for none
  std::optional<Delta> delta{};

  bool operator==(const DecoderDesign&) const = default;
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): released programs rely on the order
struct DecoderConfig {
  enum class QkNorm : std::uint8_t { none, each_head, all_heads };

  DecoderShape shape{};
  Index head_dim = dynamic;      ///< if dynamic, width / heads
  std::vector<Index> windows{};  ///< each layer's sliding window, 0 for none; or empty
  Rotary rotary{};
  double norm_eps = 1e-5;
  double init_deviation = 0.02;
  bool tied = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool mlp_bias = false;
  std::optional<Token> padding{};  ///< the token whose embedding gets no gradient from being looked up
  Index recomputed_layers = 0;  ///< how many blocks, from the first, always run again in backward; a plan may add more
  std::vector<bool> rotates{};  ///< whether each layer has the rotary embedding; or empty, if all have
  bool fused_names = false;     ///< the blocks have qkv_proj and gate_up_proj, as in Phi-3
  std::optional<Rotary> sliding_rotary{};  ///< of the layers with a window, where that differs
  QkNorm qk_norm = QkNorm::none;
  double attention_scale = 0;  ///< multiplies the scores; 0 for 1 / √head_dim
  double attention_dropout = 0;
  bool out_init_by_depth = false;  ///< o_proj and down_proj start smaller by √(2 × layers), as in GPT-2
  DecoderDesign design{};
  bool gated_attention = false;

  bool operator==(const DecoderConfig&) const = default;
};

/// "tiny" (bytes), "135m" (SmolLM2's shape), "1b" (Llama 3.2's) or "7b" (Mistral's). Nothing for another name.
inline std::optional<DecoderConfig> decoder_preset(std::string_view name) {
  if (name == "tiny") return DecoderConfig{.shape = {256, 128, 4, 2, 2, 384}};
  if (name == "135m")
    return DecoderConfig{.shape = {49152, 576, 30, 9, 3, 1536}, .rotary = {.theta = 1e5}, .tied = true};
  if (name == "1b")
    return DecoderConfig{.shape = {128256, 2048, 16, 32, 8, 8192}, .rotary = {.theta = 5e5}, .tied = true};
  if (name == "7b") return DecoderConfig{.shape = {32768, 4096, 32, 32, 8, 14336}, .rotary = {.theta = 1e6}};
  return std::nullopt;
}

}  // namespace laminate
