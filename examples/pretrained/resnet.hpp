#pragma once
// ResNet-18. It takes a row of height × width × 3 bytes for each image. Its weights are those of timm/resnet18.a1_in1k.

#include <laminate/networks.hpp>

#include "rename.hpp"

namespace resnet {

using namespace laminate;

inline Conv2d<> conv(Index in, Index out, Index kernel, Index stride) {
  return Conv2d<>({.in = in, .out = out, .kernel = kernel, .stride = stride, .padding = kernel / 2, .bias = false});
}

inline BatchNorm<> norm(Index width) { return BatchNorm<>({.width = width}); }

/// Each Relu runs in the kernels of the layer before it in its Stack.
template <Layer Shortcut>
auto block(Index in, Index out, Index stride, const Shortcut& shortcut) {
  const Stack body(conv(in, out, 3, stride), norm(out), Relu(), conv(out, out, 3, 1), norm(out));
  return Stack(Parallel(body, shortcut), AddBranches(), Relu());
}

inline auto plain(Index width) { return block(width, width, 1, Passthrough()); }

/// Halves the images' sides, and doubles their channels.
inline auto stage(Index in) {
  return Stack(block(in, 2 * in, 2, Stack(conv(in, 2 * in, 1, 2), norm(2 * in))), plain(2 * in));
}

inline auto net(Index classes = 1000, Index side = 224) {
  const ImageInput<3> image(
      {.height = side, .width = side, .mean = {123.675, 116.28, 103.53}, .deviation = {58.395, 57.12, 57.375}});
  return Stack(image, conv(3, 64, 7, 2), norm(64), Relu(), MaxPool2d({.kernel = 3, .stride = 2, .padding = 1}),
               Stack(Stack(plain(64), plain(64)), stage(64), stage(128), stage(256)), MeanPool(),
               Linear<512, dynamic>({.out = classes}));
}

inline Renamer names() {
  return renaming({{"^conv1", "1"},
                   {"^bn1", "2"},
                   {"^layer1", "5.0"},
                   {"^layer2", "5.1"},
                   {"^layer3", "5.2"},
                   {"^layer4", "5.3"},
                   {"conv1", "0.0.0"},
                   {"bn1", "0.0.1"},
                   {"conv2", "0.0.3"},
                   {"bn2", "0.0.4"},
                   {"downsample", "0.1"},
                   {"^fc", "7"}});
}

}  // namespace resnet
