#pragma once
// BERT base, as a classifier of sequences. It takes a tuple of tokens and their segments, and the batch's `lengths` say
// where the padding starts. Its weights are those of google-bert/bert-base-uncased.

#include <laminate/networks.hpp>

#include "rename.hpp"

namespace bert {

using namespace laminate;

constexpr Index width = 768;

inline auto net(Index classes, double dropout = 0.1, Index blocks = 12) {
  const LayerNorm<width> norm({.eps = 1e-12});
  const Dropout drop(dropout);
  const Stack embeddings(Parallel(Embedding<30522, width>({.padding = 0}), Embedding<2, width>()), AddBranches(),
                         LearnedPositions<512, width>(), norm, drop);
  const Attention<width, 12> attention(
      {.qkv_bias = true, .out_bias = true, .rotary = std::nullopt, .causal = false, .dropout = dropout});
  Stack block(Residual(attention, drop), norm,
              Residual(Linear<width, 4 * width>(), Gelu(), Linear<4 * width, width>(), drop), norm);
  return Stack(embeddings, Repeat<dynamic, decltype(block)>(blocks, block), FirstTokenPool(), Linear<width, width>(),
               Tanh(), drop, Linear<width, dynamic>({.out = classes}));
}

inline Renamer names() {
  return renaming({{"gamma$", "weight"},
                   {"beta$", "bias"},
                   {"bert.embeddings.word_embeddings", "0.0.0"},
                   {"bert.embeddings.token_type_embeddings", "0.0.1"},
                   {"bert.embeddings.position_embeddings", "0.2"},
                   {"bert.embeddings.LayerNorm", "0.3"},
                   {"bert.encoder.layer", "1"},
                   {"attention.self.([qkv])[a-z]+", "0.0.$1_proj"},
                   {"attention.output.dense", "0.0.o_proj"},
                   {"attention.output.LayerNorm", "1"},
                   {"intermediate.dense", "2.0"},
                   {"output.dense", "2.2"},
                   {"output.LayerNorm", "3"},
                   {"bert.pooler.dense", "3"},
                   {"^classifier", "6"}});
}

}  // namespace bert
