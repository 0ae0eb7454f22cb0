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
#include <laminate/models/decoder_config.hpp>
#include <vector>

namespace laminate {

namespace detail {

template <DecoderShape S, Layer Block>
using DecoderBlocks = Repeat<S.layers, Checkpoint<Block>>;

/// The layers that a config describes.
template <DecoderShape S>
struct DecoderParts {
  static Init init(const DecoderConfig& config) { return Init::normal(config.init_deviation); }

  static Init out_init(const DecoderConfig& config) {
    const double branches = config.out_init_by_depth ? 2.0 * static_cast<double>(config.shape.layers) : 1;
    return Init::normal(config.init_deviation / std::sqrt(branches));
  }

  static auto embedding(const DecoderConfig& config) {
    return Embedding<S.vocabulary, S.width>({.vocabulary = config.shape.vocabulary,
                                             .width = config.shape.width,
                                             .init = init(config),
                                             .padding = config.padding});
  }

  static auto head(const DecoderConfig& config) {
    return Linear<S.width, S.vocabulary>(
        {.in = config.shape.width, .out = config.shape.vocabulary, .bias = false, .init = init(config)});
  }

  static auto attention(const DecoderConfig& config, Index window, bool rotates) {
    const Rotary& rotary = window > 0 && config.sliding_rotary ? *config.sliding_rotary : config.rotary;
    const QueryKeyNorm qk_norm{.eps = config.norm_eps,
                               .all_heads = config.qk_norm == DecoderConfig::QkNorm::all_heads,
                               .offset = config.design.norm == DecoderDesign::Norm::offset_rms};
    return Attention<S.width, S.heads, S.kv_heads>(
        {.width = config.shape.width,
         .heads = config.shape.heads,
         .kv_heads = config.shape.kv_heads,
         .head_dim = config.head_dim,
         .window = window,
         .qkv_bias = config.qkv_bias,
         .out_bias = config.out_bias,
         .rotary = rotates ? std::optional(rotary) : std::nullopt,
         .init = init(config),
         .out_init = out_init(config),
         .dropout = config.attention_dropout,
         .fused_names = config.fused_names,
         .scale = config.attention_scale,
         .qk_norm = config.qk_norm != DecoderConfig::QkNorm::none ? std::optional(qk_norm) : std::nullopt,
         .gated = config.gated_attention});
  }

  /// `Mlp` is a SwiGlu or another Glu.
  template <Layer Mlp>
  static Mlp gated(const DecoderConfig& config) {
    return Mlp({.width = config.shape.width,
                .hidden = config.shape.hidden,
                .bias = config.mlp_bias,
                .init = init(config),
                .out_init = out_init(config),
                .fused_names = config.fused_names});
  }

  /// `make(config, index, window, rotates)` returns each block.
  template <Layer Block, Callable<const DecoderConfig&, Index, Index, bool> Make>
  static auto blocks(const DecoderConfig& config, const Make& make) {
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
      all.emplace_back(make(config, i, window, rotates),
                       i < config.recomputed_layers ? Recompute::always : Recompute::if_needed);
    }
    return DecoderBlocks<S, Block>(std::move(all));
  }
};

template <DecoderShape S>
using DecoderLayers = Stack<Residual<RmsNorm<S.width>, Attention<S.width, S.heads, S.kv_heads>>,
                            Residual<RmsNorm<S.width>, SwiGlu<S.width, S.hidden>>>;

template <DecoderShape S, Layer Block>
using DecoderStack =
    Tied<Embedding<S.vocabulary, S.width>, DecoderBlocks<S, Block>, RmsNorm<S.width>, Linear<S.width, S.vocabulary>>;

}  // namespace detail

/// One pre-norm block: attention, then the feed-forward layer.
template <DecoderShape S = DecoderShape{}>
struct DecoderBlock : detail::DecoderLayers<S> {
  DecoderBlock(const DecoderConfig& config, Index window, bool rotates = true)
      : detail::DecoderLayers<S>(
            Residual(norm(config), detail::DecoderParts<S>::attention(config, window, rotates)),
            Residual(norm(config), detail::DecoderParts<S>::template gated<SwiGlu<S.width, S.hidden>>(config))) {
    require(config.design == DecoderDesign{},
            "this config's layers are not Llama's, so it needs the AnyDecoder of <laminate/models/any_decoder.hpp>");
    this->rename({"", ""});
    this->template layer<0>().body().rename({"input_layernorm", "self_attn"});
    this->template layer<1>().body().rename({"post_attention_layernorm", "mlp"});
  }

  static auto norm(const DecoderConfig& config) {
    return RmsNorm<S.width>({.width = config.shape.width, .eps = config.norm_eps});
  }
};

/// Tokens to logits. `Decoder<>` takes every size from its config, so one build serves all sizes. With an AnyLayer as
/// `Block`, the blocks may differ in kind too, and are chosen at run time.
template <DecoderShape S = DecoderShape{}, Layer Block = DecoderBlock<S>>
class Decoder : public detail::DecoderStack<S, Block> {
  using Parts = detail::DecoderParts<S>;

public:
  /// Returns block number `index`, given the DecoderBlock that the config describes for it.
  using MakeBlock = std::function<Block(Index index, DecoderBlock<S> standard)>;

  Decoder() : Decoder(DecoderConfig{.shape = S}) {}
  explicit Decoder(const DecoderConfig& config)
      : Decoder(config, [](Index /*index*/, DecoderBlock<S> standard) { return Block(std::move(standard)); }) {}

  Decoder(const DecoderConfig& config, const MakeBlock& make_block)
      : detail::DecoderStack<S, Block>(Parts::embedding(config), blocks(config, make_block),
                                       DecoderBlock<S>::norm(config), Parts::head(config)),
        config_(config) {
    this->tied = config.tied;
    this->rename({"model.embed_tokens", "model.layers", "model.norm", "lm_head"});
  }

  const DecoderConfig& config() const { return config_; }

private:
  static auto blocks(const DecoderConfig& config, const MakeBlock& make_block) {
    return Parts::template blocks<Block>(config,
                                         [&](const DecoderConfig& own, Index index, Index window, bool rotates) {
                                           return make_block(index, DecoderBlock<S>(own, window, rotates));
                                         });
  }

  DecoderConfig config_;
};

template <DecoderShape S>
inline constexpr bool detail::suits_kv_cache<Decoder<S, DecoderBlock<S>>> = true;

}  // namespace laminate
