#pragma once

#include <laminate/train/model_core.hpp>
#include <ranges>

namespace laminate {

namespace detail {
struct ModelAccess;
}  // namespace detail

struct ModelOptions {
  std::uint64_t seed = 0;                                   ///< for weight initialisation and stochastic rounding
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

/// `objective` wraps a model's net with a loss, and `inference` the net alone, for batches of type Input.
template <Matrices Input, AnyModel M, Loss L>
auto objective(const M& model, const L& loss) {
  using C = typename M::Ctx;
  return TypedObjective<C, typename M::NetType, L, InputOf<C, Input>>(model.net(), loss,
                                                                      model.options().prediction_budget);
}

template <Matrices Input, AnyModel M>
auto inference(const M& model) {
  using C = typename M::Ctx;
  return TypedInference<C, typename M::NetType, InputOf<C, Input>>{model.net()};
}

}  // namespace detail

/// A net, with values for its weights on a device that outlives it. `Types` is an element type or a
/// Precision. Make one with make_model. It is not safe to use from two threads at once.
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
  Model(D& device, Net net, const ModelOptions& options = {})
      : net_(std::move(net)), options_(options), core_(device, declare(net_), options.seed) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  D& device() const { return core_.device(); }
  const Net& net() const { return net_; }
  const ModelOptions& options() const { return options_; }

  /// Every named weight, in the net's order.
  const std::vector<WeightInfo>& weights() const { return core_.weights().infos(); }

  /// The number of scalar parameters. A tied weight counts once.
  Index parameter_count() const { return core_.parameter_count(); }

  /// The columns of BatchOptions' states: those of each recurrent layer in turn, padded to a multiple of 8.
  Index state_width() const { return core_.weights().state_width(); }

  /// A copy of a weight's values, row by row.
  template <Floating T = Real>
  std::vector<T> get(const std::string& name) const {
    return detail::converted<T>(core_.get(name));
  }

  /// Overwrites a weight's values from host memory, rounding to the nearest.
  template <std::ranges::contiguous_range Values>
  void set(const std::string& name, const Values& values) {
    using From = std::ranges::range_value_t<Values>;
    if constexpr (std::same_as<From, typename Policy::Master>) {
      core_.set(name, std::span<const From>(values));
    } else {
      core_.set(name, detail::converted<typename Policy::Master>(std::span<const From>(values)));
    }
  }

  /// Frozen weights get no gradient and no moments, and their layers save nothing for them.
  void freeze(const Selector& selector) { core_.set_frozen(selector, true); }
  void unfreeze(const Selector& selector) { core_.set_frozen(selector, false); }
  bool frozen(const std::string& name) const { return core_.weights()[core_.weights().find(name).slot].frozen; }

  /// With an Fp8 precision, a linear map trains in FP8 if it is large enough to gain. These two override that rule, and
  /// Plan::fp8 says what came of it.
  void use_fp8(const Selector& selector)
    requires Fp8Policy<Policy>
  {
    core_.choose_fp8(selector, detail::Fp8Choice::always);
  }
  void use_bf16(const Selector& selector)
    requires Fp8Policy<Policy>
  {
    core_.choose_fp8(selector, detail::Fp8Choice::never);
  }

  /// Writes the net's output to the application's buffer, or to a tuple of them.
  template <Matrices Input, Matrices Output>
  void predict(const Input& input, Output&& output, const BatchOptions& options = {}) {
    core_.predict(detail::batch_buffers<Ctx>(input, Nothing{}, options), detail::inference<Input>(*this),
                  detail::output_buffers<Ctx>(output));
  }

  /// The net's output, on the host.
  template <Matrices Input>
  HostMatrix<Real> predict(const Input& input, const BatchOptions& options = {}) {
    return core_.predict(detail::batch_buffers<Ctx>(input, Nothing{}, options), detail::inference<Input>(*this));
  }

  /// The loss on a batch. It waits for the device, and changes nothing.
  template <Loss L, Matrices Input, Targets Target>
  Score evaluate(const L& loss, const Input& input, const Target& target, const BatchOptions& options = {}) {
    return core_.evaluate(detail::batch_buffers<Ctx, typename L::Target>(input, target, options),
                          detail::objective<Input>(*this, loss));
  }

private:
  friend detail::ModelAccess;

  static ParameterVisitor declare(Net& net) {
    ParameterVisitor visitor;
    net.parameters(visitor);
    return visitor;
  }

  Net net_;
  ModelOptions options_;
  detail::ModelCore<D, Policy> core_;
};

/// A model of a default-constructed net: `make_model<Net, bf16>(device, {.seed = 1})`.
template <Layer Net, PrecisionName Types = float, Device D>
Model<Net, Types, D> make_model(D& device, const ModelOptions& options = {}) {
  return Model<Net, Types, D>(device, Net(), options);
}

/// A model of a net with settings or dynamic widths: `make_model<bf16>(device, net)`.
template <PrecisionName Types = float, Device D, Layer Net>
Model<Net, Types, D> make_model(D& device, Net net, const ModelOptions& options = {}) {
  return Model<Net, Types, D>(device, std::move(net), options);
}

namespace detail {

struct ModelAccess {
  template <class M>
    requires AnyModel<std::remove_const_t<M>>
  static auto& engine(M& model) {
    return model.core_;
  }
};

/// Internal access to a model's ModelCore.
template <class M>
  requires AnyModel<std::remove_const_t<M>>
auto& engine_of(M& model) {
  return ModelAccess::engine(model);
}

}  // namespace detail

}  // namespace laminate
