#pragma once
// ViT-B/16. It takes a row of 224 × 224 × 3 bytes for each image. Its weights are those of google/vit-base-patch16-224.

#include <laminate/networks.hpp>

#include "rename.hpp"

namespace vit {

using namespace laminate;

constexpr Index width = 768;

inline auto net(Index classes = 1000) {
  const ImageInput<3> image(
      {.height = 224, .width = 224, .mean = {127.5, 127.5, 127.5}, .deviation = {127.5, 127.5, 127.5}});
  const LayerNorm<width> norm({.eps = 1e-12});
  const Attention<width, 12> attention({.qkv_bias = true, .out_bias = true, .rotary = std::nullopt, .causal = false});
  Stack block(Residual(norm, attention),
              Residual(norm, Linear<width, 4 * width>(), Gelu(), Linear<4 * width, width>()));
  return Stack(image, Patches<3, width>({.size = 16}), ClassToken<width>(), LearnedPositions<1 + 14 * 14, width>(),
               Repeat<12, decltype(block)>(block), FirstTokenPool(), norm, Linear<width, dynamic>({.out = classes}));
}

inline Renamer names() {
  return renaming({{"vit.embeddings.patch_embeddings.projection", "1"},
                   {"vit.embeddings.cls_token", "2.weight"},
                   {"vit.embeddings.position_embeddings", "3.weight"},
                   {"vit.encoder.layer", "4"},
                   {"layernorm_before", "0.0"},
                   {"attention.attention.([qkv])[a-z]+", "0.1.$1_proj"},
                   {"attention.output.dense", "0.1.o_proj"},
                   {"layernorm_after", "1.0"},
                   {"intermediate.dense", "1.1"},
                   {"output.dense", "1.3"},
                   {"vit.layernorm", "6"},
                   {"^classifier", "7"}});
}

}  // namespace vit
