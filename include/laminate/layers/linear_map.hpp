#pragma once

#include <laminate/layers/fp8_operand.hpp>
#include <laminate/layers/pass_state.hpp>
#include <string_view>

namespace laminate::detail {

template <class X, class T>
concept LinearInput = std::convertible_to<const X&, View<const T>> || std::same_as<X, Fp8Operand>;

/// The part of a Context that knows how weights are held. A linear map y = x Wᵀ has three GEMMs, and every layer runs
/// them here, from the weight's handle: so a layer need not know its weight's form.
template <Operations Ops, PrecisionPolicy P>
class LinearMaps {
  using T = typename P::Compute;

public:
  /// What the three GEMMs take as x and dy. A tensor converts to it.
  using Operand = std::conditional_t<Fp8Policy<P>, Fp8Operand, Tensor<T>>;

  static constexpr bool has_fp8 = Fp8Policy<P>;

  LinearMaps(Ops& ops, PassState<Ops, P>& state) : ops_(ops), state_(state) {}

  /// Passes x Wᵀ to `epilogue`, with x [rows, in] and W [out, in].
  template <LinearInput<T> X, Epilogue E>
  void linear(const Parameter& weight, const X& x, const E& epilogue, std::string_view name = "linear") {
    multiply_by<Form::abt>(name, x, weight, epilogue);
  }

  /// Passes dx = dy W to `epilogue`.
  template <LinearInput<T> Y, Epilogue E>
  void linear_input_gradient(const Parameter& weight, const Y& dy, const E& epilogue,
                             std::string_view name = "input gradient") {
    multiply_by<Form::ab>(name, dy, weight, epilogue);
  }

  /// Hands dW += dyᵀ x to the sink. That may update W, so dx comes first. It may also keep both tensors until backward
  /// ends, so do not write to them again. `x` may be empty unless the weight `learns`.
  void linear_weight_gradient(const Parameter& weight, Operand dy, Operand x) {
    if constexpr (has_fp8) {
      if (!in_fp8(weight, dy.rows()) || !learns(weight))
        return state_.sink.add_product(weight, std::move(dy.values), std::move(x.values));
      for (Fp8Operand* own : {&dy, &x}) {
        if (!own->transposed) *own = cast(own->values, {.transposed = true});
        own->values = {};
        own->plain = {};
      }
      state_.sink.add_fp8_product(weight, std::move(dy.transposed), std::move(x.transposed), fp8_products<Ops>());
    } else {
      state_.sink.add_product(weight, std::move(dy), std::move(x));
    }
  }

  /// Whether a weight's GEMMs on so many rows run in FP8. A scale ties each row to its neighbours, later tokens among
  /// them, so only those of training do.
  [[gnu::noinline]] bool in_fp8(const Parameter& weight, Index rows)
    requires has_fp8
  {
    if (state_.mode == Mode::infer) return false;
    const Fp8Choice choice = state_.weights.handle(weight.slot()).fp8;
    if (choice == Fp8Choice::never) return false;
    const std::string why_not =
        state_.why_not_fp8 != nullptr ? state_.why_not_fp8 : why_not_fp8(choice, rows, weight.rows(), weight.cols());
    if (why_not.empty() || !state_.fp8.contains(weight.slot())) state_.fp8[weight.slot()] = why_not;
    return why_not.empty();
  }

  /// For a map that is `in_fp8`: an operand straight from a source, whose values never reach memory in bf16.
  template <Source S>
  Fp8Operand cast(std::string_view name, Index rows, Index cols, const S& source, Fp8Layouts layouts) {
    PendingCast<S> pending = plan_cast(rows, cols, source, layouts);
    ops_.fp8_cast(name, rows, pending.work);
    return std::move(pending.operand);
  }

  Fp8Operand cast(View<const T> values, Fp8Layouts layouts)
    requires has_fp8
  {
    return cast("cast to fp8", values.rows, values.cols, Read<T>{values}, layouts);
  }

  /// The first half of `cast`, for two that are to share a pass.
  template <Source S>
  PendingCast<S> plan_cast(Index rows, Index cols, const S& source, Fp8Layouts layouts) {
    return {ops_, rows, cols, source, layouts};
  }

  /// While the result lives, linear maps stay out of FP8. `why` is for the plan: "it is the head".
  [[nodiscard]] Override<const char*> without_fp8(const char* why) { return {state_.why_not_fp8, why}; }

  /// Has the plan say why a weight that was chosen for FP8 does not run in it.
  void refuse_fp8(const Parameter& weight, const char* why)
    requires has_fp8
  {
    const auto scope = without_fp8(why);
    in_fp8(weight, 0);
  }

  /// The same three for rows that `dispatch` has sorted into groups. W has a block of [out, in] for each group.
  template <Epilogue E>
  void grouped_linear(const Parameter& weight, View<const T> x, const Dispatch& dispatch, const E& epilogue,
                      std::string_view name = "grouped linear") {
    if constexpr (has_fp8) refuse_fp8(weight, "grouped GEMMs have no FP8 kernel");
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
    return state_.mode != Mode::infer && parameter && state_.weights[parameter.slot()].learns();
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
  template <Form F, Epilogue E>
  void multiply_by(std::string_view name, View<const T> rows, const Parameter& weight, const E& epilogue) {
    if constexpr (has_fp8) {
      if (in_fp8(weight, rows.rows)) return multiply_in_fp8<F>(name, cast(rows, {.plain = true}), weight, epilogue);
    }
    const Factors<T> term{rows, handle(weight).dense.compute};
    ops_.template product<F, T>(name, {&term, 1}, epilogue);
  }

  template <Form F, std::same_as<Fp8Operand> X, Epilogue E>
  void multiply_by(std::string_view name, const X& rows, const Parameter& weight, const E& epilogue) {
    if (!rows.plain) return multiply_by<F>(name, View<const T>(rows.values), weight, epilogue);
    multiply_in_fp8<F>(name, rows, weight, epilogue);
  }

  template <Form F, Epilogue E>
  void multiply_in_fp8(std::string_view name, const Fp8Operand& rows, const Parameter& weight, const E& epilogue) {
    const Fp8Operand codes = cast(handle(weight).dense.compute, {F == Form::abt, F == Form::ab});
    const Fp8Factors term{rows.plain.view(), (F == Form::abt ? codes.plain : codes.transposed).view()};
    ops_.template fp8_product<Promotion::seldom>(name, {&term, 1}, epilogue);
  }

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
