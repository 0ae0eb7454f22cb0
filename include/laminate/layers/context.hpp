#pragma once

#include <laminate/layers/layer.hpp>
#include <laminate/layers/linear_map.hpp>
#include <laminate/ops/operations.hpp>
#include <laminate/runtime/scalar.hpp>
#include <optional>
#include <string>

namespace laminate {

/// What ctx.forward keeps for ctx.backward. It is empty if no gradient will come this way.
template <detail::Movable Saved, Value X>
struct Trace {
  std::optional<Saved> saved;
  bool wants_input_gradient = false;
  SampleGrid grid{};
};

namespace detail {

template <Scalar T>
void require_addable(const Tensor<T>& a, const Tensor<T>& b) {
  require(a.rows() == b.rows() && a.cols() == b.cols(), "cannot add tensors of [", a.rows(), ", ", a.cols(), "] and [",
          b.rows(), ", ", b.cols(), "]");
}

/// a + b, where either may be empty. It overwrites whichever nobody else holds.
template <LayerContext C, Scalar T>
Tensor<T> add(C& ctx, Tensor<T> a, Tensor<T> b) {
  if (!a || !b) return a ? std::move(a) : std::move(b);
  if constexpr (Floating<T>) {
    require_addable(a, b);
    auto sum = a.unique() ? a : b.unique() ? b : ctx.template allocate<T>(a.rows(), a.cols());
    ctx.map("add", a.rows(), a.cols(), Read<T>{a}, StoreSum<T>(sum.view(), b));
    return sum;
  } else {
    throw Error("cannot add tensors of tokens");
  }
}

}  // namespace detail

/// All that a layer may call while it runs: the device's operations, its weights and their GEMMs, facts about the
/// batch, and its inner layers. A Driver makes it, and keeps to itself what only a trainer may do.
template <Device D, PrecisionPolicy P>
class Context : public detail::OperationSet<typename D::Operations>,
                public detail::LinearMaps<typename D::Operations, P> {
public:
  using Ops = typename D::Operations;
  using Element = typename P::Compute;
  using Master = typename P::Master;
  using Real = typename P::Real;
  using Mode = detail::Mode;

  Context(Ops& ops, detail::PassState<Ops, P>& state)
      : detail::OperationSet<Ops>(ops), detail::LinearMaps<Ops, P>(ops, state), state_(state) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// A fresh activation, with arbitrary contents.
  Tensor<Element> tensor(Index rows, Index cols) { return this->template allocate<Element>(rows, cols); }

  /// Room for a pointwise result: `input` itself if nobody else holds it, else a fresh tensor of its shape.
  Tensor<Element> overwrite(const Tensor<Element>& input) {
    return input.unique() ? input : tensor(input.rows(), input.cols());
  }

  /// A GEMM of a and b, through an epilogue. For a weight, prefer `linear`, which takes it in any form.
  template <Form F, Epilogue E>
  void multiply(std::string_view name, View<const Element> a, View<const Element> b, const E& epilogue) {
    const Factors<Element> term{a, b};
    this->template product<F, Element>(name, {&term, 1}, epilogue);
  }

  /// A scalar's value, for a functor to call.
  ScalarValue read(const HostScalar& scalar) { return this->ops().scalars().read(scalar); }
  ScalarValue read(const DeviceScalar& scalar) const {
    require(scalar.lives_on(state_.device), "a DeviceScalar is used by a model on another device");
    return {0, scalar.data()};
  }

  /// Inside a layer's forward or backward: whether anyone wants its dx. If not, it may return an empty one.
  bool wants_input_gradient() const { return state_.wants_input_gradient; }

  /// Inside a layer's forward: false if what it saves is sure to be dropped, so that it need not be written.
  bool saves() const { return state_.mode == Mode::train || state_.mode == Mode::redo; }

  GradientSink<Ops, Element>& sink() { return state_.sink; }

  /// Whether this pass is for training, as against `predict` and `evaluate`.
  bool training() const { return state_.mode != Mode::infer; }

  /// A key that differs for each call, micro-batch, step and rank. Ask in forward, and save it for backward: a forward
  /// that is recomputed gets the same keys again, and so does a run that is resumed.
  StepKey random_key() { return state_.step_key(state_.random.fork(state_.draws++)); }

  /// Outside training, or at a rate of 0, it keeps everything and takes no key.
  detail::DropMask dropout_mask(double rate) {
    return training() && rate > 0 ? detail::DropMask(rate, random_key()) : detail::DropMask{};
  }

  /// For a Checkpoint: how many keys have been given out, and a scope in which they are given again from there.
  Index draws() const { return state_.draws; }
  detail::Override<Index> draw_again(Index from) { return {state_.draws, from}; }

  /// A Parameter::statistic, for forward to update. It is empty if it is frozen, and in every pass but a micro-batch's
  /// first in training, so that recomputing changes nothing.
  View<Master> statistic(const Parameter& parameter) {
    require(parameter.is_statistic(), "only a Parameter::statistic can be written by its layer");
    const bool moves = state_.moves_statistics && training() && state_.mode != Mode::redo && !frozen(parameter);
    return moves ? state_.weights.handle(parameter.slot()).dense.master.view() : View<Master>{};
  }

  bool frozen(const Parameter& parameter) const { return state_.weights[parameter.slot()].frozen; }

  /// How the rows of the running layer's input form samples. It is empty until a layer has changed the batch's own.
  SampleGrid grid() const { return state_.grid; }

  /// The batch's sequences or, in another grid, its samples. Those have no positions and no padding.
  const Sequences& sequences() const {
    const Sequences& own = state_.sequences;
    if (!state_.grid) return own;
    const Index length = state_.grid.size();
    return state_.reshaped.try_emplace(length, Sequences{length, {}, {}, own.rows, own.share, own.depth}).first->second;
  }

  Pass pass() const { return state_.pass; }

  /// While the result lives, this pass runs within the present one.
  detail::Override<Pass> in_pass(Pass pass) {
    return {state_.pass, {state_.pass.index * pass.count + pass.index, state_.pass.count * pass.count}};
  }

  /// For a Checkpoint that leaves it to the plan: whether it recomputes. The first so many of a micro-batch do.
  bool must_recompute() { return state_.recomputable++ < state_.recomputed; }

  /// A layer's columns of the batch's carried state.
  Carried<Real> carried(const CarriedState& state) const {
    require(state_.pass.count == 1 || (!state_.carried.initial && !state_.carried.final),
            "a layer inside a Loop cannot carry a state, since each pass would need its own");
    const auto own = [&](const Tensor<Real>& all) { return all ? all.slice_cols(state.offset(), state.width()) : all; };
    return {own(state_.carried.initial), own(state_.carried.final)};
  }

  /// Null unless the pass is part of generation with a cache.
  detail::KvCache<Element>* kv_cache() const { return state_.kv_cache; }

  Mode mode() const { return state_.mode; }

  /// Runs a layer forward. The result's `saved` is the Trace to give to `backward`.
  template <HasWidths L, Value X>
  auto forward(const L& layer, X x) {
    return forward(layer, std::move(x), Ending<Context>{});
  }

  template <HasWidths L, Value X, std::same_as<Context> Self>
  auto forward(const L& layer, X x, Ending<Self> ending) {
    static_assert(detail::Takes<L, Context, X>,
                  "a layer cannot take what comes before it: tokens, floating-point values and tuples do not mix");
    const auto scope = within(layer);
    const SampleGrid input_grid = detail::grid_of(x).value_or(state_.grid);
    const detail::Override shaping(state_.grid, detail::is_tensor<X> ? input_grid : state_.grid);
    bool tracked = false;
    for_each_tensor(x,
                    [&](const auto& input) { tracked = tracked || (input.tracked() && state_.mode != Mode::infer); });
    if constexpr (detail::is_tensor<X>) {
      require(layer.in() < 0 || layer.in() == x.cols(), "a layer expects width ", layer.in(),
              ", but its input has width ", x.cols());
    }
    const Index reads_before = state_.learning_reads;
    const detail::Override wanting(state_.wants_input_gradient, tracked);
    auto result = [&] {
      if constexpr (detail::TakesEnding<L, Self, X>) {
        return layer.forward(*this, std::move(x), std::move(ending));
      } else {
        auto plain = layer.forward(*this, std::move(x));
        if (ending.wanted) add_to(plain.output, std::move(ending.addend));
        return plain;
      }
    }();

    // Backward must come here if it goes further, or if the layer has read a weight that learns.
    const bool visited = tracked || state_.learning_reads != reads_before;
    for_each_tensor(result.output, [&]<Scalar T>(Tensor<T>& output) {
      output.track(visited && Floating<T>);
      output.set_grid(output.grid().value_or(input_grid));
      state_.most_rows = std::max(state_.most_rows, output.rows());
    });
    Trace<typename decltype(result)::Saved, X> trace{std::nullopt, tracked, state_.grid};
    if (visited && saves()) trace.saved.emplace(std::move(result.saved));
    return Forward{std::move(result.output), std::move(trace)};
  }

  /// Runs a layer backward, and adds `addend`, if there is one. The result is empty if the layer's input was
  /// not tracked.
  template <HasWidths L, detail::Movable Saved, Value X, Value Y>
  X backward(const L& layer, Trace<Saved, X> trace, Y dy, Tensor<Element> addend = {}) {
    if (!trace.saved) return {};
    if (!trace.wants_input_gradient) addend = {};
    const auto scope = within(layer);
    const detail::Override wanting(state_.wants_input_gradient, trace.wants_input_gradient);
    const detail::Override shaping(state_.grid, trace.grid);
    X dx;
    if constexpr (detail::TakesAddend<L, Context, Saved, Y>) {
      dx = layer.backward(*this, std::move(*trace.saved), std::move(dy), std::move(addend));
    } else {
      dx = layer.backward(*this, std::move(*trace.saved), std::move(dy));
      add_to(dx, std::move(addend));
    }
    return trace.wants_input_gradient ? std::move(dx) : X{};
  }

  /// While the result lives, operations carry this layer's name in plans and profiles.
  template <HasWidths L>
  [[nodiscard]] auto within(const L& layer) {
    return this->ops().log().scope(state_.weights.layer_names().find(layer));
  }

  /// Runs `body` in another mode.
  template <detail::Callable Body>
  auto in_mode(Mode mode, const Body& body) {
    const detail::Override inner(state_.mode, mode);
    return body();
  }

  /// Adds all of `source` to the loss. The layer that calls this adds the matching gradient in its backward.
  template <Source S>
  void add_loss(Index rows, Index cols, const S& source) {
    if (state_.mode == Mode::redo) return;
    this->sum("loss", rows, cols, source, state_.term == 0 ? &state_.totals->loss : &state_.totals->open_term);
  }

  /// In device memory: how many rows of the whole batch the loss averages over. Known before forward starts.
  double* target_count() const { return &state_.totals->targets[state_.term].rows; }

  /// The same for a loss whose rows have weights, and whose `count` adds them up here too.
  double* target_weight() const { return &state_.totals->targets[state_.term].weight; }

  /// For a LossSum: while the result lives, those two and `add_loss` belong to one of its terms.
  detail::Override<int> in_term(int index) { return {state_.term, 1 + index}; }
  detail::Totals* totals() const { return state_.totals; }

  RangeCheck range_check() const { return {state_.totals, state_.note}; }

  /// A table that layers share for the length of a micro-batch. The first to ask for `key` makes it.
  template <detail::Callable Make>
  Tensor<Real> shared_table(const std::string& key, const Make& make) {
    auto& table = state_.tables[key];
    const auto muting = this->ops().mute(false);  // the next to ask may be on the side of a branch that runs
    if (!table) table = make();
    return table;
  }

private:
  template <Value V>
  void add_to(V& value, Tensor<Element> addend) {
    if constexpr (std::same_as<V, Tensor<Element>>) {
      value = detail::add(*this, std::move(value), std::move(addend));
    } else {
      require(!addend, "a Residual's layers must take and return one floating-point tensor");
    }
  }

  detail::PassState<Ops, P>& state_;
};

/// The context of a model on this device, in this element type or Precision.
template <Device D, PrecisionName Types>
using ContextOf = Context<D, typename detail::PolicyOf<Types>::type>;

/// What ctx.forward returns for this layer and input.
template <HasWidths L, LayerContext C, Value X>
using ForwardOf = decltype(std::declval<C&>().forward(std::declval<const L&>(), std::declval<X>()));

template <HasWidths L, LayerContext C, Value X>
using TraceOf = typename ForwardOf<L, C, X>::Saved;

}  // namespace laminate
