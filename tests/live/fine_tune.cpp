/// For pretrained.py: loads one of the nets of examples/pretrained, takes three steps, and compares with PyTorch's.
///
/// usage: fine_tune bert|vit|resnet PUBLISHED CASE
///
/// CASE is a folder with batch.safetensors, head.safetensors for a new head, and PyTorch's trained.safetensors.

#include <iostream>

#include "../../examples/pretrained/bert.hpp"
#include "../../examples/pretrained/resnet.hpp"
#include "../../examples/pretrained/vit.hpp"

namespace laminate::fine_tune {

using Path = std::filesystem::path;

template <class T>
HostMatrix<T> matrix(const SafetensorsReader& file, const std::string& name) {
  HostMatrix<T> result(file.entry(name).shape[0], file.entry(name).shape[1]);
  result.values = file.read<T>(name);
  return result;
}

/// The sums for ‖actual − expected‖ / ‖expected − start‖.
struct Distance {
  double error = 0;
  double size = 0;

  void add(const std::vector<double>& actual, const std::vector<double>& expected,
           const std::vector<double>& start = {}) {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(actual.at(i) - expected[i], 2);
      size += std::pow(expected[i] - (start.empty() ? 0 : start[i]), 2);
    }
  }

  double relative() const { return std::sqrt(error / size); }
};

template <class Net, class Input>
void compare(const Net& net, const Renamer& names, const Path& published, const Path& folder, const Input& input,
             const BatchOptions& options = {}) {
  const SafetensorsReader batch(folder / "batch.safetensors");
  Cpu device;
  auto model = make_model<double>(device, net);
  const LoadReport report = load_matching_weights(model, published, names);
  if (!report.missing.empty()) {
    require(load_matching_weights(model, folder / "head.safetensors", names).loaded == report.missing,
            "the published file lacks more than the head");
  }
  const auto start = model.clone();
  const auto logits_error = [&](const char* name) {
    Distance distance;
    distance.add(model.predict(input, options).values, batch.read<double>(name));
    return distance.relative();
  };
  std::cout << logits_error("before") << ' ';

  Trainer trainer(model, CrossEntropy{}, Sgd{.lr = 0x1p-10, .momentum = 0.875});
  for (int step = 0; step < 3; ++step) trainer.step(input, matrix<Token>(batch, "labels"), options);
  auto expected = start.clone();
  require(
      load_matching_weights(expected, folder / "trained.safetensors", names).loaded.size() == model.weights().size(),
      "PyTorch's result lacks a weight");
  Distance weights;
  Distance statistics;
  for (const WeightInfo& weight : model.weights())
    (weight.statistic ? statistics : weights)
        .add(model.get(weight.name), expected.get(weight.name), start.get(weight.name));
  std::cout << logits_error("after") << ' ' << weights.relative() << ' '
            << (statistics.size > 0 ? statistics.relative() : 0) << '\n';
}

void run(const std::string& name, const Path& published, const Path& folder) {
  const SafetensorsReader batch(folder / "batch.safetensors");
  const auto input = matrix<Token>(batch, "input");
  if (name == "bert") {
    const auto lengths = matrix<Token>(batch, "lengths");
    return compare(bert::net(3, 0), bert::names(), published, folder,
                   std::tuple(input, matrix<Token>(batch, "segments")), {.lengths = buffer(lengths)});
  }
  const std::vector<std::uint8_t> bytes(input.values.begin(), input.values.end());
  const auto images = buffer(bytes, input.rows, input.cols);
  if (name == "vit") return compare(vit::net(), vit::names(), published, folder, images);
  require(name == "resnet", "there is no net named ", name);
  compare(resnet::net(), resnet::names(), published, folder, images);
}

}  // namespace laminate::fine_tune

int main(int count, char** arguments) try {
  laminate::require(count == 4, "usage: fine_tune bert|vit|resnet PUBLISHED CASE");
  laminate::fine_tune::run(arguments[1], arguments[2], arguments[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
