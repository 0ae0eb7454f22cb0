#pragma once
/// Nets that reach each part of the megakernel, and three steps on them for either back end.

#include <laminate/networks.hpp>

#include "support/layer_cases.hpp"
#include "support/values.hpp"

namespace laminate::test::small {

struct OwnBlock : Residual<LayerNorm<13>, Linear<13, 70>, Pointwise<LeakySoftsign>, Linear<70, 13>> {};

/// No width is a whole tile. In fp32, two warps share a row.
using Odd = Stack<Relu, Repeat<2, OwnBlock>, Residual<RmsNorm<13>, Silu>, Linear<13, 5>>;

/// Two blocks fit a multiprocessor, each with all that it needs.
using Narrow = Stack<Linear<32, 64>, Relu, Linear<64, 64>, Relu, Linear<64, 3>>;

/// Its weights are streamed, its activations spill, and its gradients are summed in L2.
using Deep = Stack<Linear<40, 128>, Relu, Repeat<5, Residual<Linear<128, 128>, Relu>>, Linear<128, 3>>;

/// Several warps share a row, and a weight has several chunks.
using Wide = Stack<Linear<9, 256>, OffsetRmsNorm<256>, Gelu, Linear<256, 200>, Linear<200, 150>>;

struct Trained {
  std::map<std::string, std::vector<float>> moves;
  std::vector<float> losses, norms;
  Plan plan;
};

template <class Net>
using LossFor = std::conditional_t<Net::static_out == 3, HuberLoss, CrossEntropy>;

/// Every seventh label is ignored.
template <class Net>
auto targets_for(Index rows) {
  if constexpr (Net::static_out == 3) {
    return random_matrix(rows, 3, 2);
  } else {
    auto labels = random_tokens(rows, 1, Net::static_out, 2);
    for (Index row = 6; row < rows; row += 7) labels(row, 0) = ignored_label;
    return labels;
  }
}

template <class Net, class Types, class D>
Trained train(D& device, Index rows, double clip) {
  auto model = make_model<Net, Types>(device);
  Trained result;
  for (const WeightInfo& weight : model.weights()) result.moves[weight.name] = model.get(weight.name);
  Trainer trainer(model, LossFor<Net>{}, Sgd{.lr = 0.02, .momentum = 0.5}, {.clip = clip});
  const auto targets = targets_for<Net>(rows);
  for (int step = 0; step < 3; ++step) {
    const auto x = random_matrix(rows, Net::static_in, 10 + step);
    result.plan = trainer.plan(x, targets);
    trainer.step(x, targets);
    result.losses.push_back(trainer.loss());
    result.norms.push_back(trainer.report().grad_norm);
  }
  for (auto& [name, values] : result.moves)
    std::ranges::transform(model.get(name), values, values.begin(), std::minus{});
  return result;
}

/// In small_nets.cpp, so that nvcc need not compile the CPU back end.
template <class Net, class Types>
Trained train_on_the_cpu(Index rows, double clip);

}  // namespace laminate::test::small
