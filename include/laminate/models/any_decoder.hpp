#pragma once

#include <laminate/layers/basic/constant_scale.hpp>
#include <laminate/layers/basic/dropout.hpp>
#include <laminate/layers/combinators/add.hpp>
#include <laminate/layers/losses/capped_linear.hpp>
#include <laminate/layers/moe/dropless_experts.hpp>
#include <laminate/layers/recurrent/gated_delta_net.hpp>
#include <laminate/layers/sequence/positions.hpp>
#include <laminate/layers/transformer/glu.hpp>
#include <laminate/models/decoder.hpp>

namespace laminate {

namespace detail {

/// The embedding, what follows it, the blocks, the final norm and the head.
template <Layer Any>
using AnyDecoderStack = Tied<Embedding<>, Any, DecoderBlocks<DecoderShape{}, Any>, Any, CappedLinear<>>;

}  // namespace detail

/// Tokens to logits, for any DecoderConfig: it puts the layers that the config's `design` asks for together at run
/// time. It names its contexts as an AnyLayer does: `AnyDecoder<ContextOf<Cuda, bf16>>`. With the default design it
/// runs the kernels of a Decoder, and has the same weights.
template <LayerContext... Contexts>
class AnyDecoder : public detail::AnyDecoderStack<AnyLayer<Contexts...>> {
  using Any = AnyLayer<Contexts...>;
  using Parts = detail::DecoderParts<DecoderShape{}>;

public:
  explicit AnyDecoder(const DecoderConfig& config)
      : detail::AnyDecoderStack<Any>(Parts::embedding(config), after_embedding(config),
                                     Parts::template blocks<Any>(config, block),
                                     scaled(norm(config), 1 / config.design.logit_divisor),
                                     CappedLinear<>(Parts::head(config), config.design.logit_cap)),
        config_(config) {
    this->tied = config.tied;
    this->rename({"model.embed_tokens", "model", "model.layers", "model.norm", "lm_head"});
  }

  const DecoderConfig& config() const { return config_; }

private:
  /// Typed layers fuse here, as in any Stack.
  template <Layer First, Layer Second>
  static Any chain(First first, const char* first_name, Second second, const char* second_name) {
    Stack<First, Second> both(std::move(first), std::move(second));
    both.rename({first_name, second_name});
    return both;
  }

  /// These two stay apart, so that no Stack is compiled for their types.
  template <Layer Second>
  static Any then(Any first, Second second, const char* name = "") {
    return chain(std::move(first), "", Any(std::move(second)), name);
  }

  static Any scaled(Any layer, double factor) {
    return factor == 1 ? std::move(layer) : then(std::move(layer), ConstantScale(factor));
  }

  static Any dropped(Any layer, double rate) {
    return rate == 0 ? std::move(layer) : then(std::move(layer), Dropout(rate));
  }

  template <detail::Callable<RmsNorm<>> Use>
  static Any with_norm(const DecoderConfig& config, const Use& use) {
    const Index width = config.shape.width;
    if (config.design.norm == DecoderDesign::Norm::layer) return use(LayerNorm<>({width, config.norm_eps}));
    if (config.design.norm == DecoderDesign::Norm::offset_rms) return use(OffsetRmsNorm<>({width, config.norm_eps}));
    return use(RmsNorm<>({width, config.norm_eps}));
  }

  static Any norm(const DecoderConfig& config) {
    return with_norm(config, [](const Layer auto& own) { return Any(own); });
  }

  static Any after_embedding(const DecoderConfig& config) {
    const DecoderDesign& design = config.design;
    Any layers = design.embedding_scale == 1 ? Any(Passthrough{}) : Any(ConstantScale(design.embedding_scale, true));
    if (design.learned_positions != 0) {
      const LearnedPositions<> positions({design.learned_positions, config.shape.width, Parts::init(config)});
      layers = then(std::move(layers), positions, "embed_positions");
    }
    return dropped(std::move(layers), design.embedding_dropout);
  }

  /// A residual branch around `layer`, with the norms of the design.
  template <Layer L>
  static Any branch(const DecoderConfig& config, const char* before, const L& layer, const char* name,
                    const char* after) {
    const DecoderDesign& design = config.design;
    Any body = design.norms == DecoderDesign::Norms::after
                   ? then(Any(Passthrough{}), layer, name)
                   : with_norm(config, [&](const Layer auto& own) { return chain(own, before, layer, name); });
    if (design.norms != DecoderDesign::Norms::before) body = then(std::move(body), norm(config), after);
    Residual<Any> sum(dropped(scaled(std::move(body), design.residual_scale), design.residual_dropout));
    sum.body().rename({""});
    return sum;
  }

  static Any perceptron(const DecoderConfig& config) {
    const DecoderShape& shape = config.shape;
    Stack layers(Linear<>({shape.width, shape.hidden, config.mlp_bias, Parts::init(config)}), GeluTanh{},
                 Linear<>({shape.hidden, shape.width, config.mlp_bias, Parts::out_init(config)}));
    layers.rename({"up_proj", "", "down_proj"});
    return layers;
  }

  static Any experts(const DecoderConfig& config, const DecoderDesign::Mixture& mixture) {
    return DroplessExperts<>({config.shape.width, mixture.hidden, mixture.experts, mixture.top, mixture.normalises,
                              mixture.balance, Parts::init(config), Parts::out_init(config)});
  }

  static Any feed_forward(const DecoderConfig& config, Index index) {
    const bool is_first = config.design.norms == DecoderDesign::Norms::before;
    const auto around = [&](const Layer auto& mlp) {
      return branch(config, is_first ? "post_attention_layernorm" : "pre_feedforward_layernorm", mlp, "mlp",
                    "post_feedforward_layernorm");
    };
    if (const auto& mixture = config.design.mixture) {
      require(std::ssize(mixture->sparse) == config.shape.layers, "sparse has ", mixture->sparse.size(),
              " entries for ", config.shape.layers, " layers");
      if (mixture->sparse[static_cast<std::size_t>(index)]) return around(experts(config, *mixture));
    }
    if (config.design.mlp == DecoderDesign::Mlp::gelu) return around(perceptron(config));
    if (config.design.mlp == DecoderDesign::Mlp::geglu) return around(Parts::template gated<GeGlu<>>(config));
    return around(Parts::template gated<SwiGlu<>>(config));
  }

  static Any mixer(const DecoderConfig& config, Index index, Index window, bool rotates) {
    const auto around = [&](const Layer auto& own, const char* name) {
      return branch(config, "input_layernorm", own, name, "post_attention_layernorm");
    };
    if (const auto& delta = config.design.delta) {
      require(std::ssize(delta->linear) == config.shape.layers, "linear has ", delta->linear.size(), " entries for ",
              config.shape.layers, " layers");
      if (delta->linear[static_cast<std::size_t>(index)]) {
        return around(
            GatedDeltaNet<>({config.shape.width, delta->key_heads, delta->value_heads, delta->key_dim, delta->value_dim,
                             delta->taps, config.norm_eps, Parts::init(config), Parts::out_init(config)}),
            "linear_attn");
      }
    }
    return around(Parts::attention(config, window, rotates), "self_attn");
  }

  static Any block(const DecoderConfig& config, Index index, Index window, bool rotates) {
    return then(mixer(config, index, window, rotates), feed_forward(config, index));
  }

  DecoderConfig config_;
};

template <LayerContext... Contexts>
inline constexpr bool detail::suits_kv_cache<AnyDecoder<Contexts...>> = true;

}  // namespace laminate
