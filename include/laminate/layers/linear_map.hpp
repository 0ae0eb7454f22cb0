#pragma once

#include <laminate/layers/pass_state.hpp>
#include <string_view>

namespace laminate::detail {

/// The part of a Context that knows how weights are held. A linear map y = x Wᵀ has three GEMMs, and every layer runs
/// them here, from the weight's handle: so a layer need not know its weight's form.
template <Operations Ops, PrecisionPolicy P>
class LinearMaps {
  using T = typename P::Compute;

public:
  LinearMaps(Ops& ops, PassState<Ops, P>& state) : ops_(ops), state_(state) {}

  /// Passes x Wᵀ to `epilogue`, with x [rows, in] and W [out, in].
  template <Epilogue E>
  void linear(const Parameter& weight, View<const T> x, const E& epilogue, std::string_view name = "linear") {
    const Factors<T> term{x, handle(weight).dense.compute};
    ops_.template product<Form::abt, T>(name, {&term, 1}, epilogue);
  }

  /// Passes dx = dy W to `epilogue`.
  template <Epilogue E>
  void linear_input_gradient(const Parameter& weight, View<const T> dy, const E& epilogue,
                             std::string_view name = "input gradient") {
    const Factors<T> term{dy, handle(weight).dense.compute};
    ops_.template product<Form::ab, T>(name, {&term, 1}, epilogue);
  }

  /// Hands dW += dyᵀ x to the sink. That may update W, so dx comes first. It may also keep both tensors until backward
  /// ends, so do not write to them again. `x` may be empty unless the weight `learns`.
  void linear_weight_gradient(const Parameter& weight, Tensor<T> dy, Tensor<T> x) {
    state_.sink.add_product(weight, std::move(dy), std::move(x));
  }

  /// The same three for rows that `dispatch` has sorted into groups. W has a block of [out, in] for each group.
  template <Epilogue E>
  void grouped_linear(const Parameter& weight, View<const T> x, const Dispatch& dispatch, const E& epilogue,
                      std::string_view name = "grouped linear") {
    ops_.template grouped_product<Form::abt, T>(name, {x, handle(weight).dense.compute}, dispatch.groups(), epilogue);
  }

  template <Epilogue E>
  void grouped_linear_input_gradient(const Parameter& weight, View<const T> dy, const Dispatch& dispatch,
                                     const E& epilogue, std::string_view name = "grouped input gradient") {
    ops_.template grouped_product<Form::ab, T>(name, {dy, handle(weight).dense.compute}, dispatch.groups(), epilogue);
  }

  void grouped_linear_weight_gradient(const Parameter& weight, Tensor<T> dy, Tensor<T> x, const Dispatch& dispatch) {
    state_.sink.add_grouped_product(weight, std::move(dy), std::move(x), dispatch);
  }

  /// A dense parameter's values in the compute type. An absent parameter gives an empty view.
  View<const T> weight(const Parameter& parameter) {
    return parameter ? handle(parameter).dense.compute.view() : View<T>{};
  }

  /// The same in the parameter type, for arithmetic that needs more than bf16.
  View<const typename P::Master> master(const Parameter& parameter) {
    return parameter ? handle(parameter).dense.master.view() : View<typename P::Master>{};
  }

  /// Whether backward will want this parameter's gradient.
  bool learns(const Parameter& parameter) const {
    return state_.mode != Mode::infer && parameter && !state_.weights[parameter.slot()].frozen;
  }

  /// Backward comes to a layer whose forward has read a weight that learns. This counts as such a read, for a forward
  /// that leaves out a GEMM because nobody wants its result.
  void depends_on(const Parameter& parameter) {
    if (parameter) handle(parameter);
  }

  /// Null unless a pool pages the parameter. What is launched from now on finds its weights in place.
  const Residency<typename P::Real>* residency(const Parameter& parameter) {
    auto* found = state_.weights.handle(parameter.slot()).residency.get();
    if (found != nullptr && state_.awaited.insert(found).second) ops_.streams().wait(found->weights_arrived);
    return found;
  }

private:
  [[gnu::noinline]] const WeightHandle<P>& handle(const Parameter& parameter) {
    require(!state_.router.finished_with(parameter), state_.weights[parameter.slot()].name,
            " is read after its gradient went to the sink, which may have updated it; compute dx first");
    state_.learning_reads += learns(parameter) ? 1 : 0;
    state_.updates.await(ops_, parameter.slot());
    return state_.weights.handle(parameter.slot());
  }

  Ops& ops_;
  PassState<Ops, P>& state_;
};

}  // namespace laminate::detail
