/// Trains through the packaged library: on the CPU, or under nvcc on the GPU. Without one it plans the step.

#include <iostream>
#include <laminate/laminate.hpp>

using namespace laminate;

/// In second_unit.cpp.
HostMatrix<float> counting(Index rows, float step);

int main() try {
#ifdef __CUDACC__
  Cuda device({.plan_only = !cuda_available()});
#else
  Cpu device;
#endif
  auto model = make_model(device, Linear<>({.in = 1, .out = 1}));
  Trainer trainer(model, MeanSquaredError{}, Sgd{.lr = 0.3});
  const auto x = counting(8, 0.125F);
  const auto y = counting(8, 0.375F);
  if (device.plans_only()) {
    std::cout << "no GPU; planned " << trainer.plan(x, y).launches.size() << " launches\n";
    return trainer.plan(x, y).weights.size() == 2 ? 0 : 1;
  }
  for (int step = 0; step < 300; ++step) trainer.step(x, y);
  const float slope = model.get("weight")[0];
  std::cout << "learnt a slope of " << slope << '\n';
  return std::abs(slope - 3) < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
