/// usage: write_gradients MODEL TOKENS OUT hopper|portable ROUTE
/// Writes the bf16 loss and gradients of a Hugging Face folder, on the `inputs` and `labels` in TOKENS. ROUTE is one of
///   plain    fp32 sums, through Gradients
///   fused    the update inside each gradient's GEMM
///   narrow   bf16 sums over two micro-batches, with their norm, and the update beside the next forward pass

#include <iostream>
#include <laminate/io/checkpoint.hpp>
#include <laminate/laminate.hpp>
#include <laminate/models/any_decoder.hpp>
#include <laminate/models/hf/pretrained.hpp>

using namespace laminate;

int main(int argc, char** argv) try {
  require(argc == 6, "usage: write_gradients MODEL TOKENS OUT hopper|portable plain|fused|narrow");
  const std::string route = argv[5];
  Cuda device({.kernels = argv[4] == std::string("hopper") ? Kernels::hopper : Kernels::portable});
  const std::filesystem::path folder = argv[1];
  const HubConfig config = read_hub_config(folder);
  auto model = make_model<Mixed>(device, AnyDecoder<ContextOf<Cuda, Mixed>>(config.decoder));
  load_pretrained(model, folder);
  const SafetensorsReader file(argv[2]);
  const auto& shape = file.entry("inputs").shape;
  const auto stored = std::pair(file.read<Token>("inputs"), file.read<Token>("labels"));
  const auto inputs = buffer(stored.first, shape[0], shape[1]);
  const auto labels = buffer(stored.second, shape[0], shape[1]);

  SafetensorsWriter writer;
  const auto add = [&](const char* name, double value) {
    writer.add(name, {1}, [=] { return std::vector{static_cast<float>(value)}; });
  };
  const auto write_with = [&](const std::function<std::vector<float>(const std::string&)>& gradient_of) {
    for (const WeightInfo& weight : model.weights()) {
      if (!weight.tied_to.empty()) continue;
      detail::add_stored(writer, detail::exported_layout(config).stored(weight.name), weight.shape,
                         [&] { return gradient_of(weight.name); });
    }
    writer.write(argv[3]);
  };
  if (route == "plain") {
    Gradients gradients(model);
    gradients.add(CrossEntropy{}, inputs, labels);
    add("loss", gradients.score().loss);
    write_with([&](const std::string& name) { return gradients.get(name); });
    return 0;
  }

  // With a learning rate of zero, two steps leave 1.5 times the gradient in the fp32 momentum.
  const bool narrow = route == "narrow";
  const BatchOptions batch{.micro_batches = narrow ? 2 : 1};
  Trainer trainer(
      model, CrossEntropy{}, Sgd{.lr = 0, .momentum = 0.5},
      narrow ? TrainerOptions{.clip = 1e30, .sums = SumPrecision::bf16, .lag = Lag::always} : TrainerOptions{});
  require(trainer.plan(inputs, labels, batch).lags() == narrow, "the step takes another route");
  for (int step = 0; step < 2; ++step) trainer.step(inputs, labels, batch);
  add("loss", trainer.loss());
  if (narrow) add("norm", trainer.report().grad_norm);
  const std::string checkpoint = argv[3] + std::string(".checkpoint");
  save_checkpoint(trainer, checkpoint);
  const SafetensorsReader saved(checkpoint);
  write_with([&](const std::string& name) {
    std::vector<float> values = saved.read<float>(detail::moment_name(0, name));
    for (float& value : values) value /= 1.5F;
    return values;
  });
  std::filesystem::remove(checkpoint);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
