#pragma once
/// PyTorch's results in tests/data/networks.safetensors.

#include "support/reference.hpp"
#include "support/values.hpp"

namespace laminate::test::networks {

template <class T = float>
HostMatrix<T> tensor(const std::string& name) {
  const auto values = reference("networks.safetensors", name);
  HostMatrix<T> result(values.rows, values.cols);
  std::ranges::transform(values.values, result.values.begin(), [](float value) { return static_cast<T>(value); });
  return result;
}

/// A vector, as one column.
template <class T = float>
HostMatrix<T> column(const std::string& name) {
  auto result = tensor<T>(name);
  std::swap(result.rows, result.cols);
  return result;
}

template <class M>
void load(M& model, const std::string& prefix) {
  for (const auto& weight : model.weights()) model.set(weight.name, tensor(prefix + "/" + weight.name).values);
}

template <class M>
void expect_weights(const M& model, const std::string& prefix, double tolerance) {
  for (const auto& weight : model.weights())
    EXPECT_LT(max_difference(model.get(weight.name), tensor(prefix + "/" + weight.name).values), tolerance)
        << weight.name;
}

}  // namespace laminate::test::networks
