#pragma once
/// The decoder of Llama and its relatives, with the parameter names of Hugging Face's transformers.

#include <functional>
#include <laminate/layers/basic/embedding.hpp>
#include <laminate/layers/basic/norm.hpp>
#include <laminate/layers/combinators/any_layer.hpp>
#include <laminate/layers/combinators/checkpoint.hpp>
#include <laminate/layers/combinators/repeat.hpp>
#include <laminate/layers/combinators/residual.hpp>
#include <laminate/layers/transformer/attention.hpp>
#include <laminate/layers/transformer/swiglu.hpp>
#include <optional>
#include <string>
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

struct DecoderConfig {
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

namespace detail {

template <DecoderShape S>
using DecoderLayers = Stack<Residual<RmsNorm<S.width>, Attention<S.width, S.heads, S.kv_heads>>,
                            Residual<RmsNorm<S.width>, SwiGlu<S.width, S.hidden>>>;

}  // namespace detail

/// One pre-norm block: attention, then the feed-forward layer.
template <DecoderShape S = DecoderShape{}>
struct DecoderBlock : detail::DecoderLayers<S> {
  DecoderBlock(const DecoderConfig& config, Index window, bool rotates = true)
      : detail::DecoderLayers<S>(Residual(norm(config), attention(config, window, rotates)),
                                 Residual(norm(config), feed_forward(config))) {
    this->rename({"", ""});
    this->template layer<0>().body().rename({"input_layernorm", "self_attn"});
    this->template layer<1>().body().rename({"post_attention_layernorm", "mlp"});
  }

  static auto norm(const DecoderConfig& config) {
    return RmsNorm<S.width>({.width = config.shape.width, .eps = config.norm_eps});
  }

private:
  static auto attention(const DecoderConfig& config, Index window, bool rotates) {
    return Attention<S.width, S.heads, S.kv_heads>({.width = config.shape.width,
                                                    .heads = config.shape.heads,
                                                    .kv_heads = config.shape.kv_heads,
                                                    .head_dim = config.head_dim,
                                                    .window = window,
                                                    .qkv_bias = config.qkv_bias,
                                                    .out_bias = config.out_bias,
                                                    .rotary = rotates ? std::optional(config.rotary) : std::nullopt,
                                                    .init = Init::normal(config.init_deviation),
                                                    .fused_names = config.fused_names});
  }

  static auto feed_forward(const DecoderConfig& config) {
    return SwiGlu<S.width, S.hidden>({.width = config.shape.width,
                                      .hidden = config.shape.hidden,
                                      .bias = config.mlp_bias,
                                      .init = Init::normal(config.init_deviation),
                                      .fused_names = config.fused_names});
  }
};

namespace detail {

template <DecoderShape S, Layer Block>
using DecoderBlocks = Repeat<S.layers, Checkpoint<Block>>;

template <DecoderShape S, Layer Block>
using DecoderStack =
    Tied<Embedding<S.vocabulary, S.width>, DecoderBlocks<S, Block>, RmsNorm<S.width>, Linear<S.width, S.vocabulary>>;

}  // namespace detail

/// Tokens to logits. `Decoder<>` takes every size from its config, so one build serves any config.json. With an
/// AnyLayer as `Block`, the blocks may differ in kind too, and are chosen at run time.
template <DecoderShape S = DecoderShape{}, Layer Block = DecoderBlock<S>>
class Decoder : public detail::DecoderStack<S, Block> {
public:
  /// Returns block number `index`, given the DecoderBlock that the config describes for it.
  using MakeBlock = std::function<Block(Index index, DecoderBlock<S> standard)>;

  Decoder() : Decoder(DecoderConfig{.shape = S}) {}
  explicit Decoder(const DecoderConfig& config)
      : Decoder(config, [](Index /*index*/, DecoderBlock<S> standard) { return Block(std::move(standard)); }) {}

  Decoder(const DecoderConfig& config, const MakeBlock& make_block)
      : detail::DecoderStack<S, Block>(embedding(config), blocks(config, make_block), DecoderBlock<S>::norm(config),
                                       head(config)),
        config_(config) {
    this->tied = config.tied;
    this->rename({"model.embed_tokens", "model.layers", "model.norm", "lm_head"});
  }

  const DecoderConfig& config() const { return config_; }

private:
  static auto embedding(const DecoderConfig& config) {
    return Embedding<S.vocabulary, S.width>({.vocabulary = config.shape.vocabulary,
                                             .width = config.shape.width,
                                             .init = Init::normal(config.init_deviation),
                                             .padding = config.padding});
  }

  static auto head(const DecoderConfig& config) {
    return Linear<S.width, S.vocabulary>({.in = config.shape.width,
                                          .out = config.shape.vocabulary,
                                          .bias = false,
                                          .init = Init::normal(config.init_deviation)});
  }

  static auto blocks(const DecoderConfig& config, const MakeBlock& make_block) {
    const Index layers = checked_extent("the number of layers", S.layers, config.shape.layers);
    require(config.windows.empty() || std::ssize(config.windows) == layers, "there are ", config.windows.size(),
            " windows for ", layers, " layers");
    require(config.rotates.empty() || std::ssize(config.rotates) == layers, "rotates has ", config.rotates.size(),
            " entries for ", layers, " layers");
    require(config.recomputed_layers >= 0 && config.recomputed_layers <= layers, "recomputed_layers is ",
            config.recomputed_layers, ", but must be from 0 to ", layers);
    std::vector<Checkpoint<Block>> all;
    for (Index i = 0; i < layers; ++i) {
      const Index window = config.windows.empty() ? 0 : config.windows[static_cast<std::size_t>(i)];
      const bool rotates = config.rotates.empty() || config.rotates[static_cast<std::size_t>(i)];
      all.emplace_back(make_block(i, DecoderBlock<S>(config, window, rotates)),
                       i < config.recomputed_layers ? Recompute::always : Recompute::if_needed);
    }
    return detail::DecoderBlocks<S, Block>(std::move(all));
  }

  DecoderConfig config_;
};

}  // namespace laminate
