#pragma once

#include <laminate/optim/rule.hpp>
#include <laminate/train/gradients_core.hpp>
#include <laminate/train/model.hpp>

namespace laminate {

namespace detail {

/// Runs a net forward, and keeps what it saved for a backward pass that comes later.
template <LayerContext C, Layer Net, Value X>
struct TypedOpenPass {
  const Net& net;

  OpenPass<C> operator()(C& ctx, BatchOf<C>& batch) const {
    using Result = ForwardOf<Net, C, X>;
    Result result = ctx.forward(net, take<X>(batch.inputs));
    const auto trace = std::make_shared<typename Result::Saved>(std::move(result.saved));
    return {flatten(ctx, result.output), [&own = net, trace](C& later, Tensors<C> given) {
              typename Result::Output dy;
              auto next = given.begin();
              for_each_tensor(dy, [&](TensorOf<C>& tensor) { tensor = std::move(*next++); });
              return flatten(later, later.backward(own, std::move(*trace), std::move(dy)));
            }};
  }
};

}  // namespace detail

template <AnyModel M, Loss L, UpdateRule Rule>
class Trainer;

/// Plain dense gradients, for an application with an optimizer or a loss of its own. They add up until
/// `clear`. It covers the weights that are not frozen when it is made; the model must outlive it.
template <AnyModel M>
class Gradients {
public:
  using Real = typename M::Real;

  explicit Gradients(M& model) : model_(model), core_(detail::engine_of(model)) {}

  void clear() { core_.clear(); }

  /// Adds the gradients of a loss on one batch.
  template <Loss L, Matrices Input, Targets Target = Nothing>
  void add(const L& loss, const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    add(loss, input, target, options, std::tuple{});
  }

  /// The same, and writes the gradient of each floating-point input to `input_gradient`.
  template <Loss L, Matrices Input, Targets Target, Matrices Output>
  void add(const L& loss, const Input& input, const Target& target, const BatchOptions& options,
           Output&& input_gradient) {
    core_.add(detail::buffers<M, typename L::Target>(input, target, options),
              detail::objective<Input>(model_.get(), loss), detail::output_buffers<Ctx>(input_gradient));
  }

  /// Writes the net's output, and keeps what `backward` needs until that or the next `forward`.
  template <Matrices Input, Matrices Output>
  void forward(const Input& input, Output&& output, const BatchOptions& options = {}) {
    using Net = typename M::NetType;
    using X = detail::InputOf<Ctx, Net, Input>;
    if constexpr (detail::check_input<Net, Ctx, X>()) {
      core_.forward(detail::buffers<M>(input, Nothing{}, options),
                    detail::TypedOpenPass<Ctx, Net, X>{model_.get().net()}, detail::output_buffers<Ctx>(output),
                    detail::input_buffers<Ctx>(output));
    }
  }

  /// Adds the gradients that follow from that of the last `forward`'s output. If `input_gradient` is given,
  /// it receives the gradient of each floating-point input.
  template <Matrices Input, Matrices Output = std::tuple<>>
  void backward(const Input& output_gradient, Output&& input_gradient = {}) {
    core_.backward(detail::input_buffers<Ctx>(output_gradient), detail::output_buffers<Ctx>(input_gradient));
  }

  /// The loss of the last `add`, or after `forward` what the layers added to it. It waits for the device.
  Score score() const { return core_.score(); }

  /// A copy of a weight's gradient, row by row.
  std::vector<Real> get(const std::string& name) const { return core_.get(name); }

  /// Calls `visit(name, values, gradient)` with device views of each named weight that learns, so that the
  /// application's own kernels can update it. Both have the weight's own shape and order, and a vector is one row. A
  /// tied weight comes once, under its first name.
  ///
  /// Weights that are stored fused, such as q_proj, k_proj and v_proj, are sorted apart in place for their visits,
  /// during which the model cannot run. Afterwards their rows are mixed again, alike in the values and in the gradient.
  template <detail::Callable<const std::string&, View<typename M::Policy::Master>, View<Real>> Visit>
  void for_each(const Visit& visit) {
    core_.for_each([&](const std::string& name, View<typename M::Policy::Master> values, View<Real> gradient) {
      visit(name, values, gradient);
    });
  }

  /// Whether any gradient has reached a weight since `clear`.
  bool reached(const std::string& name) const { return core_.reached(name); }

private:
  template <AnyModel, Loss, UpdateRule>
  friend class Trainer;

  using Ctx = typename M::Ctx;

  detail::ModelRef<M> model_;
  detail::GradientsCore<typename M::DeviceType, typename M::Policy> core_;
};

}  // namespace laminate
