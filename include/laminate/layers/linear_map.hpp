#pragma once

#include <array>
#include <laminate/layers/adapter_products.hpp>
#include <laminate/ops/whole_heads.hpp>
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
  using Operand = std::conditional_t<Fp8Policy<P>, Fp8Operand, DenseOperand<T>>;

  static constexpr bool has_fp8 = Fp8Policy<P>;

  LinearMaps(Ops& ops, PassState<Ops, P>& state) : ops_(ops), state_(state) {}

  /// Passes x Wᵀ to `epilogue`, with x [rows, in] and W [out, in].
  template <LinearInput<T> X, Epilogue E>
  void linear(const Parameter& weight, const X& x, const E& epilogue, std::string_view name = "linear") {
    multiply<Form::abt>(name, terms_for(Form::abt, weight, given(x)), epilogue);
  }

  /// Passes dx = dy W to `epilogue`.
  template <LinearInput<T> Y, Epilogue E>
  void linear_input_gradient(const Parameter& weight, const Y& dy, const E& epilogue,
                             std::string_view name = "input gradient") {
    const Terms terms = terms_for(Form::ab, weight, given(dy));
    if (!terms.is_dropped) return multiply<Form::ab>(name, terms, epilogue);
    if constexpr (std::same_as<E, Store<T>>) {
      multiply_with_dropout(name, weight, terms, epilogue.out);
    } else {
      const auto dx = ops_.template allocate<T>(terms.adapted.rows.rows(), weight.cols());
      multiply_with_dropout(name, weight, terms, dx.view());
      ops_.map(name, dx.rows(), dx.cols(), Read<T>{dx}, epilogue);
    }
  }

  /// Whether that takes a TallyingEpilogue. Beside an FP8 GEMM, one would have too few registers.
  bool input_gradient_tallies(const Parameter& weight, const Operand& dy) {
    return !runs_in_fp8(weight, given(dy)) && ops_.template fuses_epilogue<T>(weight.cols(), weight.rows());
  }

  /// Hands dW += dyᵀ x to the sink. That may update W, so dx comes first. It may also keep both tensors until backward
  /// ends, so do not write to them again. `x` may be empty unless the weight `learns`.
  void linear_weight_gradient(const Parameter& weight, Operand dy, Operand x) {
    if (const auto* own = adapter_of(weight)) {
      own->learn(ops_, state_, values_of(x), x.term.of(own), values_of(dy), dy.term.of(own));
    }
    if constexpr (has_fp8) {
      if (!in_fp8(weight, dy.rows()) || !learns_itself(weight))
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

  /// Whether a weight has an adapter. Its operands then need their plain values, even in FP8.
  bool adapted(const Parameter& weight) const { return adapter_of(weight) != nullptr; }

  /// Whether it is a plain matrix, with neither an adapter nor NF4, so that `weight` may be called.
  bool dense(const Parameter& weight) const { return !adapted(weight) && !state_.weights.handle(weight.slot()).nf4; }

  /// x (with `form` abt) or dy (with ab), and the term of the weight's adapter if it has one. The map's other two GEMMs
  /// then share that term. The values must not change any more. For a dy, the term `of_x` saves a pass.
  [[gnu::noinline]] Operand with_term(Form form, const Parameter& weight, Operand operand,
                                      const AdapterTerm<T>& of_x = {}) {
    if (const auto* own = adapter_of(weight))
      operand.term = adapter_term(form, weight, given(operand), of_x.of(own).rows);
    return operand;
  }

  /// A table that takes no adapter. If it is folded, its rows are not whole cells.
  View<const T> plain_table(const Parameter& weight) {
    require_dense(weight);
    return table(weight);
  }

  /// For an embedding: the same without any adapter, and then what that adds to the rows `y` and learns from them.
  View<const T> table(const Parameter& weight) {
    return in_own_shape(handle(weight).dense.compute.view(), weight.rows(), weight.cols());
  }

  void add_adapted_rows(const Parameter& weight, View<const Token> ids, View<T> y) {
    if (const auto* own = adapter_of(weight)) own->add_rows(ops_, state_, ids, y);
  }

  void table_gradient(const Parameter& weight, const Tensor<Token>& ids, const Tensor<T>& dy,
                      std::optional<Token> except) {
    if (const auto* own = adapter_of(weight)) own->learn_rows(ops_, state_, ids, dy, except.value_or(-1));
    state_.sink.add_rows(weight, ids, dy, except);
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
    ops_.template grouped_product<Form::abt, T>(name, {x, unadapted_matrix(weight)}, dispatch.groups(), epilogue);
  }

  template <Epilogue E>
  void grouped_linear_input_gradient(const Parameter& weight, View<const T> dy, const Dispatch& dispatch,
                                     const E& epilogue, std::string_view name = "grouped input gradient") {
    ops_.template grouped_product<Form::ab, T>(name, {dy, unadapted_matrix(weight)}, dispatch.groups(), epilogue);
  }

  void grouped_linear_weight_gradient(const Parameter& weight, Tensor<T> dy, Tensor<T> x, const Dispatch& dispatch) {
    state_.sink.add_grouped_product(weight, std::move(dy), std::move(x), dispatch);
  }

  /// A dense parameter's values in the compute type. An absent parameter gives an empty view.
  View<const T> weight(const Parameter& parameter) {
    return parameter ? dense_values(parameter).compute.view() : View<T>{};
  }

  /// The same in the parameter type, for arithmetic that needs more than bf16.
  View<const typename P::Master> master(const Parameter& parameter) {
    return parameter ? dense_values(parameter).master.view() : View<typename P::Master>{};
  }

  /// Whether backward will want this parameter's gradient, for itself or for its adapter.
  [[gnu::noinline]] bool learns(const Parameter& parameter) const {
    const auto* own = adapter_of(parameter);
    return learns_itself(parameter) || (own != nullptr && (learns_itself(own->a) || learns_itself(own->b)));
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
  /// An x or a dy, in whichever forms it has.
  struct Given {
    View<const T> values;
    const Fp8Matrix* codes = nullptr;
    const AdapterTerm<T>* term = nullptr;

    Index rows() const { return codes != nullptr ? codes->view().rows : values.rows; }
  };

  /// The operands of x Wᵀ or dy W, with the memory that they lie in.
  struct Terms {
    View<const T> rows{};
    Tensor<T> matrix{};
    Fp8Matrix row_codes{};  ///< in FP8, these two take the place of those
    Fp8Matrix matrix_codes{};
    AdapterTerm<T> adapted{};
    bool is_dropped = false;  ///< the adapter's term is then no part of the GEMM
  };

  static Given given(View<const T> values) { return {values}; }
  static Given given(const DenseOperand<T>& operand) { return {operand, nullptr, &operand.term}; }
  static Given given(const Tensor<T>& values) { return {values}; }
  static Given given(const Fp8Operand& operand)
    requires has_fp8
  {
    return {operand.values, operand.plain ? &operand.plain : nullptr, &operand.term};
  }

  bool runs_in_fp8([[maybe_unused]] const Parameter& weight, [[maybe_unused]] const Given& rows) {
    if constexpr (has_fp8) return rows.codes != nullptr || in_fp8(weight, rows.rows());
    return false;
  }

  AdapterTerm<T> adapter_term(Form form, const Parameter& weight, const Given& rows, View<const T> h = {}) {
    const auto* own = adapter_of(weight);
    if (rows.term != nullptr && rows.term->adapter == own && rows.term->factor) return *rows.term;
    handle(weight);
    if (form == Form::abt) return own->forward(ops_, state_, rows.values);
    // An FP8 GEMM takes both operands of each term with K along their rows.
    return own->backward(ops_, state_, rows.values, h, runs_in_fp8(weight, rows) && !own->drops(state_));
  }

  [[gnu::noinline]] Terms terms_for(Form form, const Parameter& weight, const Given& rows) {
    Terms terms{rows.values};
    if (const auto* own = adapter_of(weight)) {
      terms.adapted = adapter_term(form, weight, rows);
      terms.is_dropped = form == Form::ab && own->drops(state_);
    }
    if constexpr (has_fp8) {
      if (runs_in_fp8(weight, rows)) {
        terms.row_codes = rows.codes != nullptr ? *rows.codes : cast(rows.values, {.plain = true}).plain;
        const Fp8Operand codes = cast(matrix(weight), {form == Form::abt, form == Form::ab});
        terms.matrix_codes = form == Form::abt ? codes.plain : codes.transposed;
        return terms;
      }
    }
    terms.matrix = matrix(weight);
    return terms;
  }

  template <Form F, Epilogue E>
  void multiply(std::string_view name, const Terms& terms, const E& epilogue) {
    const bool folds = terms.adapted.rows && !terms.is_dropped;
    const std::array<Factors<T>, 2> all{{{terms.rows, terms.matrix}, {terms.adapted.rows, terms.adapted.factor}}};
    if constexpr (TallyingEpilogue<E>) {
      require(!terms.row_codes, "an FP8 GEMM takes no epilogue that tallies");
    } else if constexpr (has_fp8) {
      if (terms.row_codes) {
        const Fp8Factors term{terms.row_codes.view(), terms.matrix_codes.view(), folds ? all[1] : Factors<T>{}};
        return ops_.template fp8_product<Promotion::seldom>(name, {&term, 1}, epilogue);
      }
    }
    ops_.template product<F, T>(name, {all.data(), folds ? 2U : 1U}, epilogue);
  }

  void multiply_with_dropout(std::string_view name, const Parameter& weight, const Terms& terms, View<T> dx) {
    multiply<Form::ab>(name, terms, Store(dx));
    adapter_of(weight)->add_dropped(ops_, state_, terms.adapted, dx);
  }

  const AdapterProducts<Ops, P>* adapter_of(const Parameter& weight) const {
    return static_cast<const AdapterProducts<Ops, P>*>(state_.weights.adapter_of(weight));
  }

  bool learns_itself(const Parameter& parameter) const {
    return state_.mode != Mode::infer && parameter && state_.weights[parameter.slot()].learns();
  }

  /// The weight's own values. Those in NF4 are dequantised into the arena.
  [[gnu::noinline]] Tensor<T> matrix(const Parameter& weight) {
    const WeightHandle<P>& own = handle(weight);
    return own.nf4 ? own.nf4->template dequantise<T>(ops_) : in_cells(weight).compute;
  }

  Tensor<T> unadapted_matrix(const Parameter& weight) {
    if (adapted(weight))
      throw Error(adapter_of(weight)->weights.front() + " has an adapter, which experts cannot take");
    return matrix(weight);
  }

  /// A dense weight, or of a folded table a padded copy, which lasts for the micro-batch.
  const DenseWeight<P>& in_cells(const Parameter& weight) {
    const DenseWeight<P>& stored = state_.weights.handle(weight.slot()).dense;
    if (stored.master.cols() == weight.cols()) return stored;
    DenseWeight<P>& copy = state_.unfolded[weight.slot()];
    if (copy.master) return copy;
    const auto muting = ops_.mute(false);  // the next to ask may be on the side of a branch that runs
    const auto unfold = [&]<Floating Own>(const Tensor<Own>& from) {
      auto to = ops_.template allocate<Own>(weight.rows(), weight.cols());
      ops_.each("unfold", to.rows(), to.cols(),
                CopyElement<Own, Own>{buffer(in_own_shape(from.view(), to.rows(), to.cols())), buffer(to.view())});
      return to;
    };
    copy.master = unfold(stored.master);
    if constexpr (P::keeps_copy) {
      copy.compute = unfold(stored.compute);
    } else {
      copy.compute = copy.master;
    }
    return copy;
  }

  [[gnu::noinline]] const DenseWeight<P>& dense_values(const Parameter& parameter) {
    require_dense(parameter);
    handle(parameter);
    return in_cells(parameter);
  }

  void require_dense(const Parameter& parameter) const {
    if (dense(parameter)) return;
    throw Error(message(adapted(parameter) ? adapter_of(parameter)->weights.front() + " has an adapter"
                                           : state_.weights[parameter.slot()].name + " is in NF4",
                        ", but its layer reads it as a plain matrix; only ctx.linear takes a weight in any form"));
  }

  /// Notes that the values are about to be read.
  void touch(const Parameter& parameter) {
    require(!state_.router.finished_with(parameter), state_.weights[parameter.slot()].name,
            " is read after its gradient went to the sink, which may have updated it; compute dx first");
    state_.learning_reads += learns_itself(parameter) ? 1 : 0;
    state_.updates.await(ops_, parameter.slot());
  }

  [[gnu::noinline]] const WeightHandle<P>& handle(const Parameter& parameter) {
    touch(parameter);
    if (const auto* own = adapter_of(parameter)) {
      touch(own->a);
      touch(own->b);
    }
    return state_.weights.handle(parameter.slot());
  }

  Ops& ops_;
  PassState<Ops, P>& state_;
};

}  // namespace laminate::detail
