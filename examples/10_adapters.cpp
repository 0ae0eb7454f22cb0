// Lesson 10: adapters on your own net.
//
// A net learns one task. Its large matrices then go into four bits, and a few low-rank adapters learn a second task.

#include <iostream>
#include <laminate/laminate.hpp>

using namespace laminate;

#ifdef __CUDACC__
using Processor = Cuda;
#else
using Processor = Cpu;
#endif

// Nothing in the type knows of adapters, or of four bits.
using Net = Stack<Linear<2, 64>, Repeat<2, Residual<RmsNorm<64>, SwiGlu<64, 128>>>, Linear<64, 1>>;

// Points of a landscape. The second task's hills stand elsewhere.
struct Hills {
  HostMatrix<float> points{256, 2};
  HostMatrix<float> heights{256, 1};

  Hills(float shift, RandomKey key) {
    for (Index row = 0; row < points.rows; ++row) {
      for (Index col = 0; col < 2; ++col) points(row, col) = key.fork(row).fork(col).normal();
      heights(row, 0) = std::sin(points(row, 0) + shift) * std::cos(points(row, 1));
    }
  }
};

template <AnyModel M>
double error(M& model, float shift) {
  const Hills unseen(shift, RandomKey(0));
  return model.evaluate(MeanSquaredError{}, unseen.points, unseen.heights).loss;
}

template <AnyModel M>
void train(M& model, float shift) {
  constexpr Index steps = 300;
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 1e-2},
                  {.schedule = {.shape = Schedule::Shape::cosine, .steps = steps}});
  for (Index step = 1; step <= steps; ++step) {
    const Hills batch(shift, RandomKey(step));
    trainer.step(batch.points, batch.heights);
  }
}

int main() try {
  Processor device;
  auto base = make_model<Net>(device, {.seed = 1});
  train(base, 0);

  // A weight is quantised as it is set or loaded, so a model that is too large for the device never has to fit.
  auto model = make_model<Net>(device, {}, Nf4Weights("*_proj.weight"));
  for (const WeightInfo& weight : base.weights()) model.set(weight.name, base.get(weight.name));
  std::cout << "the first task: error " << error(base, 0) << ", and in four bits " << error(model, 0) << '\n';

  // This freezes the net's own weights. Each adapter starts at zero, and runs as one more term of its weight's GEMM.
  model.adapt("*_proj.weight", {.rank = 2, .alpha = 4});
  model.unfreeze("2.bias");
  std::cout << model.trained_count() << " of " << model.parameter_count() << " parameters train, such as "
            << model.weights().back().name << '\n';
  const double before = error(model, 1);
  train(model, 1);
  std::cout << "the second task: error " << before << ", and then " << error(model, 1) << '\n';

  // save_adapter would write just what has trained, as a PEFT folder. Merging gives a plain model again.
  auto plain = model.merged();
  std::cout << "merged: error " << error(plain, 1) << '\n';
  return error(plain, 1) < before / 20 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
