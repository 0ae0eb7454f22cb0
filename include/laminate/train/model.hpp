#pragma once

#include <laminate/train/adapt.hpp>
#include <laminate/train/average.hpp>
#include <laminate/train/model_core.hpp>
#include <memory>
#include <ranges>

namespace laminate {

namespace detail {
struct ModelAccess;
}  // namespace detail

struct ModelOptions {
  std::uint64_t seed = 0;  ///< for weight initialisation, stochastic rounding and dropout
  std::size_t prediction_budget = std::size_t{768} << 20U;  ///< bytes of logits that a head may hold at once
};

template <Layer Net, PrecisionName Types, Device D>
class Model;

namespace detail {

template <class>
inline constexpr bool is_model = false;
template <Layer Net, PrecisionName Types, Device D>
inline constexpr bool is_model<Model<Net, Types, D>> = true;

}  // namespace detail

template <class M>
concept AnyModel = detail::is_model<M>;

namespace detail {

/// These three erase the types of a batch of Input, and of the model's net with a loss or without one.
template <AnyModel M, TargetKind Wanted = Nothing, Matrices Input, Targets Target>
auto buffers(const Input& input, const Target& target, const BatchOptions& options) {
  using C = typename M::Ctx;
  return batch_buffers<C, Wanted, ReadingOf<C, typename M::NetType, Input>>(input, target, options);
}

template <Matrices Input, AnyModel M, Loss L>
auto objective([[maybe_unused]] const M& model, [[maybe_unused]] const L& loss) {
  using C = typename M::Ctx;
  using Net = typename M::NetType;
  if constexpr (check_heads<Net, L, C, InputOf<C, Net, Input>>()) {
    return TypedObjective<C, Net, L, InputOf<C, Net, Input>>(model.net(), loss, model.options().prediction_budget);
  } else {
    return Unfit<C>{};
  }
}

template <Matrices Input, AnyModel M>
auto inference([[maybe_unused]] const M& model) {
  using C = typename M::Ctx;
  using Net = typename M::NetType;
  if constexpr (check_input<Net, C, InputOf<C, Net, Input>>()) {
    return TypedInference<C, Net, InputOf<C, Net, Input>>{model.net()};
  } else {
    return Unfit<C>{};
  }
}

}  // namespace detail

/// A net, with values for its weights on a device; if that is destroyed first, calls throw. `Types` is an element type
/// or a Precision. Make one with make_model. It is not safe to use from two threads at once.
template <Layer Net, PrecisionName Types, Device D>
class Model {
public:
  using Policy = typename detail::PolicyOf<Types>::type;
  using Element = typename Policy::Compute;
  using Real = typename Policy::Real;
  using NetType = Net;
  using DeviceType = D;
  using Ctx = Context<D, Policy>;

  /// Throws OutOfMemory, having allocated nothing, if the weights do not fit.
  Model(D& device, Net net, const ModelOptions& options = {}, const std::optional<Nf4Weights>& nf4 = {})
      : state_(std::make_shared<State>(this, device, std::move(net), options, nf4)) {}

  /// Moving touches no weight, and the trainers, predictors and Gradients of a model follow it.
  Model(Model&& other) noexcept { *this = std::move(other); }

  Model& operator=(Model&& other) noexcept {
    if (state_) state_->owner = nullptr;
    state_ = std::exchange(other.state_, {});
    if (state_) state_->owner = this;
    return *this;
  }

  ~Model() {
    if (state_) state_->owner = nullptr;
  }

  /// A model with a copy of these weights, in this precision or in another. The same weights are frozen, adapted
  /// and in NF4.
  template <PrecisionName Other = Types>
  Model<Net, Other, D> clone() const {
    Model<Net, Other, D> copy(device(), net(), options(), core().weights().quantised());
    detail::adapt_like(copy.core(), core().weights());
    copy.average_in(*this, 0);
    auto& theirs = copy.core().weights();
    for (int slot = 0; slot < theirs.size(); ++slot) {
      theirs[slot].frozen = core().weights()[slot].frozen;
      theirs[slot].in_base = core().weights()[slot].in_base;
      theirs.handle(slot).fp8 = core().weights().handle(slot).fp8;
    }
    return copy;
  }

  /// An exponential moving average: every weight, frozen or not, becomes decay × itself + (1 − decay) × the source's.
  /// With a decay of 0, it copies them, as it always does those in NF4. On CUDA it returns once the work is queued.
  template <PrecisionName Other>
  void average_in(const Model<Net, Other, D>& source, double decay) {
    detail::average_in(core(), source.core(), decay);
  }

  D& device() const { return core().device(); }
  const Net& net() const { return state().net; }
  const ModelOptions& options() const { return state().options; }

  /// Every named weight, in the net's order.
  const std::vector<WeightInfo>& weights() const { return core().weights().infos(); }

  /// The number of scalar parameters. A tied weight counts once, and a statistic not at all.
  Index parameter_count() const { return core().parameter_count(); }

  /// How many of those are not frozen.
  Index trained_count() const { return core().parameter_count(/*only_trained=*/true); }

  /// The columns of BatchOptions' states: those of each recurrent layer in turn, padded to a multiple of 8.
  Index state_width() const { return core().weights().state_width(); }

  /// A copy of a weight's values, row by row.
  template <Floating T = Real>
  std::vector<T> get(const std::string& name) const {
    return detail::converted<T>(core().get(name));
  }

  /// Overwrites a weight's values from host memory, rounding to the nearest.
  template <std::ranges::contiguous_range Values>
  void set(const std::string& name, const Values& values) {
    using From = std::ranges::range_value_t<Values>;
    if constexpr (std::same_as<From, typename Policy::Master>) {
      core().set(name, std::span<const From>(values));
    } else {
      core().set(name, detail::converted<typename Policy::Master>(std::span<const From>(values)));
    }
  }

  /// Frozen weights get no gradient and no moments, and their layers save nothing for them.
  void freeze(const Selector& selector) { core().set_frozen(selector, true); }
  void unfreeze(const Selector& selector) { core().set_frozen(selector, false); }
  bool frozen(const std::string& name) const { return core().weights()[core().weights().find(name).slot].frozen; }

  /// Gives each matrix that `selector` picks a low-rank adapter, whose weights are named as in peft. The first call
  /// freezes all the net's own weights. Trainers, predictors and Gradients must be made afterwards.
  void adapt(const Selector& selector, const LoraOptions& options = {}) { detail::adapt(core(), selector, options); }

  /// A plain model that computes the same, up to rounding: adapters are added to their weights, and NF4 is dequantised.
  Model merged() const {
    for (const WeightInfo& weight : weights()) {
      require(!core().weights().adapters_untie(weight), weight.name, " is tied to ", weight.tied_to,
              ", but their adapters make them differ, so they cannot be merged in this net");
    }
    Model plain(device(), net(), options());
    detail::merge_into(plain.core(), core());
    return plain;
  }

  /// With an Fp8 precision, a linear map trains in FP8 if it is large enough to gain. These two override that rule, and
  /// Plan::fp8 says what came of it.
  void use_fp8(const Selector& selector)
    requires Fp8Policy<Policy>
  {
    core().choose_fp8(selector, detail::Fp8Choice::always);
  }
  void use_bf16(const Selector& selector)
    requires Fp8Policy<Policy>
  {
    core().choose_fp8(selector, detail::Fp8Choice::never);
  }

  /// Writes the net's output to the application's buffer, or to a tuple of them.
  template <Matrices Input, Matrices Output>
  void predict(const Input& input, Output&& output, const BatchOptions& options = {}) {
    core().predict(detail::buffers<Model>(input, Nothing{}, options), detail::inference<Input>(*this),
                   detail::output_buffers<Ctx>(output));
  }

  /// The net's output, on the host.
  template <Matrices Input>
  HostMatrix<Real> predict(const Input& input, const BatchOptions& options = {}) {
    return core().predict(detail::buffers<Model>(input, Nothing{}, options), detail::inference<Input>(*this));
  }

  /// The loss on a batch, as a Score, or for a LossSum as TermScores. It waits for the device, and changes nothing.
  template <Loss L, Matrices Input, Targets Target>
  auto evaluate(const L& loss, const Input& input, const Target& target, const BatchOptions& options = {}) {
    return detail::score_of(core().evaluate(detail::buffers<Model, typename L::Target>(input, target, options),
                                            detail::objective<Input>(*this, loss)),
                            loss);
  }

private:
  friend detail::ModelAccess;
  template <Layer, PrecisionName, Device>
  friend class Model;

  using Core = detail::ModelCore<D, Policy>;

  /// It stays where it is, since plans and names refer to its layers by address.
  struct State {
    State(Model* model, D& device, Net own_net, const ModelOptions& settings, const std::optional<Nf4Weights>& nf4)
        : owner(model), net(std::move(own_net)), options(settings), core(device, declare(net), settings.seed, nf4) {}

    Model* owner;  // null once that is gone
    Net net;
    ModelOptions options;
    Core core;
  };

  static ParameterVisitor declare(Net& net) {
    ParameterVisitor visitor;
    net.parameters(visitor);
    return visitor;
  }

  State& state() const {
    require(state_ != nullptr, "this model has been moved from");
    return *state_;
  }

  Core& core() { return state().core; }
  const Core& core() const { return state().core; }

  std::shared_ptr<State> state_;
};

/// A model of a default-constructed net: `make_model<Net, bf16>(device, {.seed = 1})`.
template <Layer Net, PrecisionName Types = float, Device D>
Model<Net, Types, D> make_model(D& device, const ModelOptions& options = {},
                                const std::optional<Nf4Weights>& nf4 = {}) {
  return Model<Net, Types, D>(device, Net(), options, nf4);
}

/// A model of a net with settings or dynamic widths: `make_model<bf16>(device, net)`.
template <PrecisionName Types = float, Device D, Layer Net>
Model<Net, Types, D> make_model(D& device, Net net, const ModelOptions& options = {},
                                const std::optional<Nf4Weights>& nf4 = {}) {
  return Model<Net, Types, D>(device, std::move(net), options, nf4);
}

namespace detail {

struct ModelAccess {
  template <class M>
    requires AnyModel<std::remove_const_t<M>>
  static auto& engine(M& model) {
    return model.core();
  }

  template <AnyModel M>
  static auto state(M& model) {
    model.state();
    return model.state_;
  }
};

/// Internal access to a model's ModelCore.
template <class M>
  requires AnyModel<std::remove_const_t<M>>
auto& engine_of(M& model) {
  return ModelAccess::engine(model);
}

/// A reference to a model that follows its moves, and throws if it is gone. It keeps the ModelCore alive even then.
template <AnyModel M>
class ModelRef {
public:
  explicit ModelRef(M& model) : state_(ModelAccess::state(model)), slots_(state_->core.weights().size()) {}

  M& get() const {
    require(state_->owner != nullptr, "a Trainer, a Predictor or Gradients has outlived its model");
    require(state_->core.weights().size() == slots_,
            "a Trainer, a Predictor or Gradients was made before its model was adapted: make a new one");
    return *state_->owner;
  }

private:
  decltype(ModelAccess::state(std::declval<M&>())) state_;
  int slots_;
};

}  // namespace detail

}  // namespace laminate
