#pragma once
/// Moves one named weight between the host, where it is dense and in its own order, and a tensor shaped like
/// its parameter: the values, their gradient or a moment. The host holds one parameter at a time.

#include <algorithm>
#include <laminate/params/visitor.hpp>
#include <laminate/runtime/device.hpp>
#include <span>
#include <vector>

namespace laminate::detail {

/// Each value rounded to the nearest To.
template <Floating To, Floating From>
std::vector<To> converted(std::span<const From> values) {
  std::vector<To> result(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) result[i] = convert<To>(values[i]);
  return result;
}

template <Floating To, Floating From>
std::vector<To> converted(std::vector<From> values) {
  if constexpr (std::same_as<To, From>) {
    return values;
  } else {
    return converted<To>(std::span<const From>(values));
  }
}

/// A row-major matrix of `cols` columns, with rows and columns exchanged.
template <Floating T>
std::vector<T> transposed_values(const std::vector<T>& matrix, Index cols) {
  const auto width = static_cast<std::size_t>(cols);
  std::vector<T> result(matrix.size());
  for (std::size_t i = 0; i < matrix.size(); ++i) result[i % width * (matrix.size() / width) + i / width] = matrix[i];
  return result;
}

/// Calls `visit(index in the weight, index in the stored tensor)` on each element.
template <Callable<std::size_t, std::size_t> Visit>
void for_each_element(const WeightInfo& weight, Index stride, const Visit& visit) {
  const bool vector = weight.shape.size() == 1;
  const Index run = vector ? 1 : weight.shape[1];
  if (weight.fold > 1) stride = run;
  for (Index outer = 0; outer < weight.shape[0]; ++outer) {
    const Index stored = (weight.place ? weight.place(outer) : outer) * (vector ? 1 : stride);
    for (Index i = 0; i < run; ++i)
      visit(static_cast<std::size_t>(outer * run + i), static_cast<std::size_t>(stored + i));
  }
}

/// A weight's values, from a copy of its parameter on the host.
template <Floating To, Floating T>
std::vector<To> extract(const WeightInfo& weight, const T* stored, Index stride) {
  std::vector<To> values(static_cast<std::size_t>(weight.size()));
  for_each_element(weight, stride, [&](std::size_t own, std::size_t at) { values[own] = convert<To>(stored[at]); });
  return values;
}

/// The inverse of `extract`: writes a weight's values into a host copy of its parameter.
template <Floating From, Floating T>
void insert(const WeightInfo& weight, std::span<const From> values, T* stored, Index stride) {
  require(static_cast<Index>(values.size()) == weight.size(), weight.name, " has ", weight.size(),
          " elements, but was given ", values.size());
  for_each_element(weight, stride, [&](std::size_t own, std::size_t at) { stored[at] = convert<T>(values[own]); });
}

/// Narrows a tensor to the rows that a part spans, and returns the part as it lies there. One expert of many then moves
/// without the others.
template <Floating T>
WeightInfo within_own_rows(WeightInfo weight, View<T>& tensor) {
  if (!weight.place || weight.shape.size() == 1) return weight;
  Index first = tensor.rows;
  Index last = 0;
  for (Index row = 0; row < weight.shape[0]; ++row) {
    first = std::min(first, weight.place(row));
    last = std::max(last, weight.place(row));
  }
  tensor = tensor.slice_rows(first, last + 1 - first);
  weight.place = [first, place = weight.place](Index row) { return place(row) - first; };
  return weight;
}

template <Floating To, Device D, Floating T>
std::vector<To> download(const D& device, const WeightInfo& whole, View<T> tensor) {
  const WeightInfo weight = within_own_rows(whole, tensor);
  std::vector<T> stored(static_cast<std::size_t>(tensor.rows * tensor.stride));
  device.copy_bytes(stored.data(), tensor.data, stored.size() * sizeof(T));
  return extract<To>(weight, stored.data(), tensor.stride);
}

template <Device D, Floating From, Floating T>
void upload(const D& device, const WeightInfo& whole, std::span<const From> values, View<T> tensor) {
  const WeightInfo weight = within_own_rows(whole, tensor);
  std::vector<T> stored(static_cast<std::size_t>(tensor.rows * tensor.stride));
  if (weight.place) device.copy_bytes(stored.data(), tensor.data, stored.size() * sizeof(T));  // the other parts
  insert(weight, values, stored.data(), tensor.stride);
  device.copy_bytes(tensor.data, stored.data(), stored.size() * sizeof(T));
}

}  // namespace laminate::detail
