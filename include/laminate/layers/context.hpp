#pragma once

#include <laminate/layers/layer.hpp>
#include <laminate/layers/range_check.hpp>
#include <laminate/optim/sink.hpp>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace laminate {

/// How the rows of a batch form sequences.
struct Sequences {
  Index length = 0;         ///< rows in each; 0 if the batch does not say
  Tensor<Token> positions;  ///< [rows, 1], if the batch gave them; otherwise a row's place in its sequence
  Tensor<Token> starts;     ///< [rows, 1], with positions: where in its sequence a row's document starts
  Index rows = 0;           ///< of this micro-batch, as it enters the net
  double share = 1;         ///< those rows as a share of the step's, over all micro-batches and ranks
  Index depth = 0;          ///< how many passes a Loop makes; 0 if the batch does not say
};

/// Which pass of a Loop is running. Outside a Loop there is just one, and nested loops count all their passes in a row.
struct Pass {
  Index index = 0;
  Index count = 1;

  bool last() const { return index + 1 == count; }
};

/// Carried state, with a row for each sequence. Either tensor may be empty.
template <std::floating_point R>
struct Carried {
  Tensor<R> initial;  ///< if it is empty, the sequences start here
  Tensor<R> final;    ///< for forward to fill
};

/// What ctx.forward keeps for ctx.backward. It is empty if no gradient will come this way.
template <std::movable Saved, Value X>
struct Trace {
  std::optional<Saved> saved;
  bool wants_input_gradient = false;
};

namespace detail {

/// For a layer that mixes the rows of each sequence, and is given `rows`.
inline void require_sequences(const Sequences& sequences, Index rows, const char* layer, bool carries = false) {
  require(sequences.length > 0, layer, " needs to know the sequences: give the batch's length");
  require(rows % sequences.length == 0, layer, " is given ", rows, " rows, which are not whole sequences of ",
          sequences.length);
  require(rows == sequences.rows || (!sequences.positions && !carries), layer, " is given ", rows,
          " rows, but the batch's positions or states are for ", sequences.rows);
}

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
    auto sum = a.unique() ? a : ctx.overwrite(b);
    ctx.map("add", a.rows(), a.cols(), Read<T>{a}, StoreSum<T>(sum.view(), b));
    return sum;
  } else {
    throw Error("cannot add tensors of tokens");
  }
}

}  // namespace detail

/// All that a layer may touch while it runs: the device's operations, its weights, and the gradient sink.
template <Device D, PrecisionPolicy P>
class Context : public D::Operations {
public:
  using Ops = typename D::Operations;
  using Element = typename P::Compute;
  using Master = typename P::Master;
  using Real = typename P::Real;

  enum class Mode : std::uint8_t {
    infer,    ///< no backward follows
    train,    ///< backward follows
    discard,  ///< backward follows, but this forward will be redone for it: nothing is saved
    redo,     ///< that second forward
  };

  Context(D& device, std::shared_ptr<detail::Arena> arena, const detail::Weights<P>& weights, detail::FaultNote* note)
      : Ops(device, std::move(arena)),
        device_(&device),
        weights_(weights),
        sink_(*this, weights),
        totals_(this->allocate_bytes(sizeof(detail::Totals))),
        note_(note) {}

  /// A fresh activation, with arbitrary contents.
  Tensor<Element> tensor(Index rows, Index cols) { return this->template allocate<Element>(rows, cols); }

  /// Room for a pointwise result: `input` itself if nobody else holds it, else a fresh tensor of its shape.
  Tensor<Element> overwrite(const Tensor<Element>& input) {
    return input.unique() ? input : tensor(input.rows(), input.cols());
  }

  /// The product of a and b, through an epilogue.
  template <Form F, Epilogue E>
  void multiply(std::string_view name, View<const Element> a, View<const Element> b, const E& epilogue) {
    const Factors<Element> term{a, b};
    this->template product<F, Element>(name, {&term, 1}, epilogue);
  }

  /// A parameter's values in the compute type. An absent parameter gives an empty view.
  View<const Element> weight(const Parameter& parameter) {
    return parameter ? slot_of(parameter).compute.view() : View<Element>{};
  }

  /// The same in the parameter type, for arithmetic that needs more than bf16.
  View<const Master> master(const Parameter& parameter) {
    return parameter ? slot_of(parameter).master.view() : View<Master>{};
  }

  using Ops::read;

  /// A scalar's value, for a functor to call.
  ScalarValue read(const DeviceScalar& scalar) const {
    require(scalar.lives_on(device_), "a DeviceScalar is used by a model on another device");
    return {0, scalar.data()};
  }

  /// Whether backward will want this parameter's gradient.
  bool learns(const Parameter& parameter) const {
    return mode_ != Mode::infer && parameter && !weights_[parameter.slot()].frozen;
  }

  /// Inside a layer's forward or backward: whether anyone wants its dx. If not, it may return an empty one.
  bool wants_input_gradient() const { return wants_input_gradient_; }

  /// Inside a layer's forward: false if what it saves is sure to be dropped, so that it need not be written.
  bool saves() const { return mode_ == Mode::train || mode_ == Mode::redo; }

  GradientSink<Ops, P>& sink() { return sink_; }
  const Sequences& sequences() const { return sequences_; }

  Pass pass() const { return pass_; }
  bool loops() const { return weights_.loops(); }

  /// While the result lives, this pass runs within the present one.
  detail::Override<Pass> in_pass(Pass pass) {
    return {pass_, {pass_.index * pass.count + pass.index, pass_.count * pass.count}};
  }

  /// Null unless a pool pages the parameter. What is launched from now on finds its weights in place.
  const detail::Residency<Real>* residency(const Parameter& parameter) {
    auto* found = weights_[parameter.slot()].residency.get();
    if (found != nullptr && arrived_.insert(found).second) this->await(found->weights_arrived);
    return found;
  }

  /// For a Checkpoint that leaves it to the plan: whether it recomputes. The first so many of a micro-batch do.
  bool must_recompute() { return recomputable_++ < recomputed_; }

  /// For the planner: sets that number, and tells how many have asked.
  void recompute(Index blocks) { recomputed_ = blocks; }
  Index recomputable() const { return recomputable_; }

  /// A layer's columns of the batch's carried state.
  Carried<Real> carried(const CarriedState& state) const {
    require(pass_.count == 1 || (!carried_.initial && !carried_.final),
            "a layer inside a Loop cannot carry a state, since each pass would need its own");
    const auto own = [&](const Tensor<Real>& all) { return all ? all.slice_cols(state.offset(), state.width()) : all; };
    return {own(carried_.initial), own(carried_.final)};
  }

  /// The columns of all layers' carried states.
  Index state_width() const { return weights_.state_width(); }

  Mode mode() const { return mode_; }

  /// Runs a layer forward. The result's `saved` is the Trace to give to `backward`.
  template <HasWidths L, Value X>
  auto forward(const L& layer, X x) {
    return forward(layer, std::move(x), Ending<Context>{});
  }

  template <HasWidths L, Value X, std::same_as<Context> Self>
  auto forward(const L& layer, X x, Ending<Self> ending) {
    const auto scope = within(layer);
    bool tracked = false;
    for_each_tensor(x, [&](const auto& input) { tracked = tracked || (input.tracked() && mode_ != Mode::infer); });
    if constexpr (detail::is_tensor<X>) {
      require(layer.in() < 0 || layer.in() == x.cols(), "a layer expects width ", layer.in(),
              ", but its input has width ", x.cols());
    }
    const Index reads_before = learning_reads_;
    const detail::Override wanting(wants_input_gradient_, tracked);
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
    const bool visited = tracked || learning_reads_ != reads_before;
    for_each_tensor(result.output, [&]<Scalar T>(Tensor<T>& output) { output.track(visited && Floating<T>); });
    Trace<typename decltype(result)::Saved, X> trace{std::nullopt, tracked};
    if (visited && saves()) trace.saved.emplace(std::move(result.saved));
    return Forward{std::move(result.output), std::move(trace)};
  }

  /// Runs a layer backward, and adds `addend`, if there is one. The result is empty if the layer's input was
  /// not tracked.
  template <HasWidths L, std::movable Saved, Value X, Value Y>
  X backward(const L& layer, Trace<Saved, X> trace, Y dy, Tensor<Element> addend = {}) {
    if (!trace.saved) return {};
    if (!trace.wants_input_gradient) addend = {};
    const auto scope = within(layer);
    const detail::Override wanting(wants_input_gradient_, trace.wants_input_gradient);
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
    return this->scope(weights_.layer_names().find(layer));
  }

  /// Runs `body` in another mode.
  template <std::invocable Body>
  auto in_mode(Mode mode, const Body& body) {
    const detail::Override inner(mode_, mode);
    return body();
  }

  /// Adds all of `source` to the loss. The layer that calls this adds the matching gradient in its backward.
  template <Source S>
  void add_loss(Index rows, Index cols, const S& source) {
    if (mode_ != Mode::redo) this->sum("loss", rows, cols, source, &totals()->loss);
  }

  /// In device memory: how many rows of the whole batch the loss averages over. Known before forward starts.
  double* target_count() const { return &totals()->targets; }

  RangeCheck range_check() const { return {totals(), note_}; }

  /// A table that layers share for the length of a micro-batch. The first to ask for `key` makes it.
  template <std::invocable Make>
  Tensor<Real> shared_table(const std::string& key, const Make& make) {
    auto& table = tables_[key];
    const auto muting = this->mute(false);  // the next to ask may be on the side of a branch that runs
    if (!table) table = make();
    return table;
  }

  /// For whoever drives the layers: starts a micro-batch.
  void begin(Mode mode, Sequences sequences, Carried<Real> carried = {}) {
    mode_ = mode;
    carried_ = std::move(carried);
    sequences_ = std::move(sequences);
    tables_.clear();
    recomputable_ = 0;
  }

  detail::Totals* totals() const { return reinterpret_cast<detail::Totals*>(totals_.get()); }

private:
  template <Value V>
  void add_to(V& value, Tensor<Element> addend) {
    if constexpr (std::same_as<V, Tensor<Element>>) {
      value = detail::add(*this, std::move(value), std::move(addend));
    } else {
      require(!addend, "a Residual's layers must take and return one floating-point tensor");
    }
  }

  const typename detail::Weights<P>::Slot& slot_of(const Parameter& parameter) {
    const auto& slot = weights_[parameter.slot()];
    require(!sink_.finished_with(parameter), slot.name, " is read after its gradient went to the sink, which may ",
            "have updated it; compute dx first");
    learning_reads_ += learns(parameter) ? 1 : 0;
    return slot;
  }

  const D* device_;
  const detail::Weights<P>& weights_;
  GradientSink<Ops, P> sink_;
  Allocation totals_;
  detail::FaultNote* note_;
  Mode mode_ = Mode::infer;
  Sequences sequences_;
  Carried<Real> carried_;
  std::map<std::string, Tensor<Real>> tables_;
  std::set<const void*> arrived_;
  Pass pass_;
  Index recomputed_ = 0;
  Index recomputable_ = 0;
  bool wants_input_gradient_ = false;
  Index learning_reads_ = 0;
};

/// What ctx.forward returns for this layer and input.
template <HasWidths L, LayerContext C, Value X>
using ForwardOf = decltype(std::declval<C&>().forward(std::declval<const L&>(), std::declval<X>()));

template <HasWidths L, LayerContext C, Value X>
using TraceOf = typename ForwardOf<L, C, X>::Saved;

}  // namespace laminate
