// Lesson 8: an image model, under a new head.
//
// ResNet-18 learns which way the stripes in a picture run. pretrained/resnet.hpp has the net. To start from published
// weights and not from random ones, pass the model.safetensors of timm/resnet18.a1_in1k.

#include <cmath>
#include <iostream>

#include "pretrained/resnet.hpp"

using namespace laminate;

#ifdef __CUDACC__
using Processor = Cuda;
#else
using Processor = Cpu;
#endif

constexpr Index side = 48;

// An image is one row of bytes, pixel by pixel, as an image decoder gives it. The net's first layer normalises them.
struct Pictures {
  HostMatrix<std::uint8_t> pixels;
  HostMatrix<Token> labels;  // 0 for upright stripes, and 1 for level ones

  Pictures(Index count, RandomKey key) : pixels(count, side * side * 3), labels(count, 1) {
    for (Index image = 0; image < count; ++image) {
      const RandomKey own = key.fork(image);
      labels(image, 0) = static_cast<Token>(image % 2);
      for (Index byte = 0; byte < pixels.cols; ++byte) {
        const auto place = static_cast<double>(image % 2 == 0 ? byte / 3 % side : byte / 3 / side);
        const double wave = std::sin(0.7 * place + 6.3 * own.uniform());
        pixels(image, byte) = static_cast<std::uint8_t>(88 + 80 * wave + 80 * own.fork(byte).uniform());
      }
    }
  }
};

int main(int argc, char** argv) try {
  Processor device;
  auto model = make_model(device, resnet::net(/*classes=*/2, side), {.seed = 1});

  // The file's names are PyTorch's, so a function translates them. Its head has 1000 classes and does not fit ours,
  // which keeps its random weights. The report says so.
  if (argc > 1) {
    const LoadReport report = load_matching_weights(model, argv[1], resnet::names());
    std::cout << "loaded " << report.loaded.size() << " of " << model.weights().size() << " weights\n";
    for (const std::string& name : report.mismatched) std::cout << name << " has another shape in the file\n";
  }

  // There is no switch between training and evaluation to forget. In a step, each BatchNorm uses the batch's statistics
  // and moves its running ones towards them. `evaluate` and `predict` use the running ones.
  constexpr int steps = 30;
  Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 2e-3},
                  {.schedule = {.shape = Schedule::Shape::cosine, .steps = steps}});
  for (int step = 1; step <= steps; ++step) {
    const Pictures batch(8, RandomKey(step));
    trainer.step(batch.pixels, batch.labels);
    if (step % 10 == 0) std::cout << "step " << step << ": loss " << trainer.loss() << '\n';
  }

  // Inside the net, each pixel is a row. MeanPool has left one row for each image.
  const Pictures unseen(40, RandomKey(0));
  const auto logits = model.predict(unseen.pixels);
  Index right = 0;
  for (Index image = 0; image < logits.rows; ++image)
    right += (logits(image, 1) > logits(image, 0)) == (unseen.labels(image, 0) == 1) ? 1 : 0;
  std::cout << right << " of " << logits.rows << " unseen pictures are right\n";
  return right >= 38 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
