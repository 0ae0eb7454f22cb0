#pragma once

#include <cmath>
#include <laminate/train/gradients.hpp>
#include <string>

namespace laminate {

namespace detail {

/// A flat tuple of references to the floating-point matrices among `matrices`.
template <Matrices M>
auto floating_only(M& matrices) {
  if constexpr (!Matrix<M>) {
    return std::apply([](auto&... items) { return std::tuple_cat(floating_only(items)...); }, matrices);
  } else if constexpr (Floating<std::remove_pointer_t<decltype(buffer(matrices).data)>>) {
    return std::tie(matrices);
  } else {
    return std::tuple{};
  }
}

/// A copy of the matrices on the host, with the floating-point ones in double.
template <Matrices M>
auto in_double(const M& matrices) {
  if constexpr (Matrix<M>) {
    const auto from = read_only(matrices);
    HostMatrix<std::conditional_t<holds_floating<M>, double, ElementOf<M>>> copy(from.rows, from.cols);
    copy_on_host(from, buffer(copy));
    return copy;
  } else {
    return std::apply([](const auto&... items) { return std::make_tuple(in_double(items)...); }, matrices);
  }
}

}  // namespace detail

/// The largest disagreement that check_gradients found.
struct GradientError {
  /// |backward − difference| / max(1, |difference|); infinite if either is NaN, or a weight gets no gradient.
  double error = 0;
  std::string where;  ///< such as "0.weight[17]" or "input 0[3]"
  Index checked = 0;  ///< how many elements were compared
};

/// Compares a model's backward with central finite differences, for every element of every weight that is
/// not frozen and of every floating-point input. The input is in host memory, and the net must return one tensor. The
/// objective is a fixed random mix of the output, plus any loss that layers add. The net runs as in training, with the
/// same random keys each time. A right backward gives an error of about 1e-8.
template <AnyModel M, Matrices Input>
  requires std::same_as<typename M::Real, double>
GradientError check_gradients(M& model, const Input& given, const BatchOptions& options = {}) {
  constexpr double nudge = 1e-6;
  require(options.micro_batches == 1, "check_gradients does not take micro_batches");
  const auto trial = detail::engine_of(model).trial();
  auto input = detail::in_double(given);
  HostMatrix<double> output = model.predict(input, options);
  HostMatrix<double> mix = output;
  for (std::size_t i = 0; i < mix.values.size(); ++i) mix.values[i] = RandomKey(i).normal();

  Gradients gradients(model);
  const auto objective = [&] {
    gradients.forward(input, output, options);
    double sum = gradients.score().loss;
    for (std::size_t i = 0; i < mix.values.size(); ++i) sum += mix.values[i] * output.values[i];
    return sum;
  };

  GradientError worst;
  const auto compare = [&](const std::string& name, std::vector<double>& values, const std::vector<double>& claimed,
                           const auto& commit) {
    for (std::size_t i = 0; i < values.size(); ++i, ++worst.checked) {
      const double original = values[i];
      const auto objective_at = [&](double value) {
        values[i] = value;
        commit();
        return objective();
      };
      const double difference = (objective_at(original + nudge) - objective_at(original - nudge)) / (2 * nudge);
      values[i] = original;
      double error = std::abs(claimed[i] - difference) / std::max(1.0, std::abs(difference));
      if (std::isnan(error)) error = INFINITY;
      if (error > worst.error) worst = {error, message(name, '[', i, ']'), worst.checked};
    }
    commit();
  };

  auto input_gradient = input;
  objective();
  gradients.backward(mix, detail::floating_only(input_gradient));

  for (const WeightInfo& weight : model.weights()) {
    if (model.frozen(weight.name) || weight.statistic || !weight.tied_to.empty()) continue;
    if (!gradients.reached(weight.name)) return {INFINITY, weight.name + ", which gets no gradient", worst.checked};
    std::vector<double> values = model.get(weight.name);
    compare(weight.name, values, gradients.get(weight.name), [&] { model.set(weight.name, values); });
  }
  std::vector<const std::vector<double>*> claims;
  detail::for_each_matrix(detail::floating_only(input_gradient),
                          [&](const auto& matrix) { claims.push_back(&matrix.values); });
  std::size_t next = 0;
  detail::for_each_matrix(detail::floating_only(input), [&](auto& matrix) {
    compare(message("input ", next), matrix.values, *claims[next], [] {});
    ++next;
  });
  return worst;
}

}  // namespace laminate
