#pragma once
// ResNet-18. It takes a row of 224 × 224 × 3 bytes for each image. Its weights are those of timm/resnet18.a1_in1k.

#include <laminate/networks.hpp>

#include "rename.hpp"

namespace resnet {

using namespace laminate;

inline auto conv_norm(Index in, Index out, Index kernel, Index stride) {
  return Stack(
      Conv2d<>({.in = in, .out = out, .kernel = kernel, .stride = stride, .padding = kernel / 2, .bias = false}),
      BatchNorm<>({.width = out}));
}

template <Layer Shortcut>
auto block(Index in, Index out, Index stride, const Shortcut& shortcut) {
  return Stack(Parallel(Stack(conv_norm(in, out, 3, stride), Relu(), conv_norm(out, out, 3, 1)), shortcut),
               AddBranches(), Relu());
}

inline auto plain(Index width) { return block(width, width, 1, Passthrough()); }

/// Halves the images' sides, and doubles their channels.
inline auto stage(Index in) { return Stack(block(in, 2 * in, 2, conv_norm(in, 2 * in, 1, 2)), plain(2 * in)); }

inline auto net(Index classes = 1000) {
  const ImageInput<3> image(
      {.height = 224, .width = 224, .mean = {123.675, 116.28, 103.53}, .deviation = {58.395, 57.12, 57.375}});
  return Stack(image, conv_norm(3, 64, 7, 2), Relu(), MaxPool2d({.kernel = 3, .stride = 2, .padding = 1}),
               Stack(Stack(plain(64), plain(64)), stage(64), stage(128), stage(256)), MeanPool(),
               Linear<512, dynamic>({.out = classes}));
}

inline Renamer names() {
  return renaming({{"^conv1", "1.0"},
                   {"^bn1", "1.1"},
                   {"^layer1", "4.0"},
                   {"^layer2", "4.1"},
                   {"^layer3", "4.2"},
                   {"^layer4", "4.3"},
                   {"conv1", "0.0.0.0"},
                   {"bn1", "0.0.0.1"},
                   {"conv2", "0.0.2.0"},
                   {"bn2", "0.0.2.1"},
                   {"downsample", "0.1"},
                   {"^fc", "6"}});
}

}  // namespace resnet
