#pragma once
/// The nets of tests/reference/fields.py, and PyTorch's results for them.

#include "support/back_end.hpp"
#include "support/reference.hpp"

namespace laminate::test::fields {

inline constexpr Index rows = 37;
inline constexpr SparseAdam for_tables{.lr = 0.05, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-4};

inline HostMatrix<float> tensor(const std::string& name) { return reference("fields.safetensors", name); }

inline HostMatrix<float> patterned(Index height, Index width, float scale = 1) {
  HostMatrix<float> matrix(height, width);
  for (int index = 0; float& value : matrix.values) value = scale * static_cast<float>(index++ * 37 % 101 - 50) / 64;
  return matrix;
}

template <class Types = float, class First>
auto model(TestDevice& device, const First& first) {
  const Linear<First::static_out, 9> second({.in = first.out()});
  auto made = make_model<Types>(device, Stack(first, second, Sine({.frequency = 3}), Linear<9, 3>()));
  for (const WeightInfo& weight : made.weights())
    made.set(weight.name, patterned(1, weight.size(), weight.name == "0.weight" ? 1 : 0.25).values);
  return made;
}

/// Three steps, each on `rows` of the inputs.
template <class M, class T>
void expect_steps(const std::string& name, M& model, const HostMatrix<T>& inputs, const TrainerOptions& options = {},
                  Index micro_batches = 1) {
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.01}, options);
  if (model.weights().front().name == "0.weight") trainer.add_group("0.weight", for_tables);
  const Plan plan = trainer.plan(rows_of(inputs, 0, rows), patterned(rows, 3), {.micro_batches = micro_batches});
  EXPECT_EQ(plan.megakernel, !TestDevice::uses_host_memory && Floating<T> && micro_batches == 1);
  for (Index step = 0; step < 3; ++step) {
    trainer.step(rows_of(inputs, step * rows, rows), patterned(rows, 3), {.micro_batches = micro_batches});
    EXPECT_NEAR(trainer.loss(), tensor(name + "/losses")(0, step), 1e-5) << name;
  }
  for (const WeightInfo& weight : model.weights()) {
    EXPECT_LT(max_difference(model.get(weight.name), tensor(name + '/' + weight.name).values), 1e-4)
        << name << ' ' << weight.name;
  }
}

}  // namespace laminate::test::fields
