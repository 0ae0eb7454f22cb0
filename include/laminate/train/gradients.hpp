#pragma once

#include <functional>
#include <laminate/train/model.hpp>
#include <memory>

namespace laminate {

namespace detail {

struct CopyTotals {
  const Totals* from;
  Totals* to;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const { *to = *from; }
};

}  // namespace detail

/// Plain dense gradients, for an application with an optimizer or a loss of its own. They add up until
/// `clear`. It covers the weights that are not frozen when it is made; the model must outlive it.
template <AnyModel M>
class Gradients {
public:
  using Real = typename M::Real;

  explicit Gradients(M& model) : model_(model), sums_(static_cast<std::size_t>(weights().size())) {
    detail::Layout layout;
    layout.add<std::uint8_t>(1, sizeof(detail::Totals));
    std::vector<std::pair<int, std::size_t>> offsets;
    for (int slot = 0; slot < weights().size(); ++slot) {
      const Parameter& p = weights()[slot].parameter;
      if (!weights()[slot].frozen) offsets.emplace_back(slot, layout.add<Real>(p.rows(), p.cols()));
    }
    detail::engine_of(model_).make_room(layout.bytes());
    layout.allocate(model.device().memory(), "the model with its gradients");
    totals_ = layout.tensor<std::uint8_t>(0, 1, sizeof(detail::Totals));
    for (const auto& [slot, offset] : offsets) {
      const Parameter& p = weights()[slot].parameter;
      sums_[static_cast<std::size_t>(slot)] = layout.tensor<Real>(offset, p.rows(), p.cols());
    }
    clear();
  }

  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;

  void clear() {
    auto ops = detail::engine_of(model_).operations();
    ops.each("clear totals", 1, 1, detail::Assign<detail::Totals>{totals(), {}});
    for (const auto& sum : sums_)
      ops.map("clear gradients", sum.rows(), sum.cols(), Constant<Real>{0}, Store(sum.view()));
  }

  /// Adds the gradients of a loss on one batch.
  template <Loss L, Matrices Input, Targets Target = Nothing>
  void add(const L& loss, const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    add(loss, input, target, options, std::tuple{});
  }

  /// The same, and writes the gradient of each floating-point input to `input_gradient`.
  template <Loss L, Matrices Input, Targets Target, Matrices Output>
  void add(const L& loss, const Input& input, const Target& target, const BatchOptions& options,
           Output&& input_gradient) {
    constexpr bool wanted = !std::same_as<std::remove_cvref_t<Output>, std::tuple<>>;
    require(!wanted || options.micro_batches == 1, "an input gradient cannot be combined with micro_batches");
    detail::engine_of(model_).run([&](Ctx& ctx) {
      auto batch = detail::stage_batch<typename L::Target>(ctx, input, target, options);
      if (wanted) track(batch.input);
      open(ctx);
      detail::count_targets(ctx, loss, batch);
      const auto dx =
          detail::sweep(ctx, Ctx::Mode::train, model_.net(), loss, batch, model_.options().prediction_budget);
      keep_totals(ctx);
      detail::deliver_state(ctx, batch.carried, options);
      if (wanted) detail::deliver(ctx, detail::flatten<Element>(dx), input_gradient, "the input gradient");
    });
  }

  /// Writes the net's output, and keeps what `backward` needs until that or the next `forward`.
  template <Matrices Input, Matrices Output>
  void forward(const Input& input, Output&& output, const BatchOptions& options = {}) {
    require(options.micro_batches == 1, "forward does not take micro_batches; call it on each part");
    pass_ = {};
    const auto start = [&](Ctx& ctx) {
      auto batch = detail::stage_batch<Nothing>(ctx, input, Nothing{}, options);
      track(batch.input);
      open(ctx);
      detail::begin_without_loss(ctx, Ctx::Mode::train, batch);
      auto result = ctx.forward(model_.net(), std::move(batch.input));
      keep_totals(ctx);
      detail::deliver(ctx, detail::flatten<Element>(result.output), output, "the output");
      detail::deliver_state(ctx, batch.carried, options);
      return way_back(ctx, std::move(result));
    };
    const Plan plan = detail::engine_of(model_).rehearse([&](Ctx& ctx) {
      auto back = start(ctx);
      back(detail::flatten<Element>(detail::stage<Element>(ctx, output, "the output")));
    });
    detail::engine_of(model_).check_capture(plan);
    auto ctx = detail::engine_of(model_).context(plan.working_bytes);
    pass_.back = start(*ctx);
    pass_.ctx = std::move(ctx);
    pass_.edition = detail::engine_of(model_).edition();
    detail::engine_of(model_).raise_fault();
  }

  /// Adds the gradients that follow from that of the last `forward`'s output. If `input_gradient` is given,
  /// it receives the gradient of each floating-point input.
  template <Matrices Input, Matrices Output = std::tuple<>>
  void backward(const Input& output_gradient, Output&& input_gradient = {}) {
    require(pass_.ctx != nullptr, "backward needs a forward before it, and can follow it only once");
    const Pass pass = std::exchange(pass_, {});
    require(pass.edition == detail::engine_of(model_).edition(),
            "weights have been changed, frozen or unfrozen between forward and backward");
    const auto dx =
        pass.back(detail::flatten<Element>(detail::stage<Element>(*pass.ctx, output_gradient, "the output gradient")));
    if constexpr (!std::same_as<std::remove_cvref_t<Output>, std::tuple<>>) {
      detail::deliver(*pass.ctx, dx, input_gradient, "the input gradient");
    }
  }

  /// The loss of the last `add`, or after `forward` what the layers added to it. It waits for the device.
  Score score() const {
    const Score result = detail::read_score(model_.device(), totals());
    detail::engine_of(model_).raise_fault();
    return result;
  }

  /// A copy of a weight's gradient, row by row.
  std::vector<Real> get(const std::string& name) const {
    const WeightInfo& weight = weights().find(name);
    auto values = detail::download<Real>(model_.device(), weight, sum_of(weight.slot));
    detail::engine_of(model_).raise_fault();
    return values;
  }

  /// Calls `visit(name, values, gradient)` with device views of each parameter that learns, so that the
  /// application's own kernels can update it. Both views have the same shape and order.
  template <std::invocable<const std::string&, View<typename M::Policy::Master>, View<Real>> Visit>
  void for_each(const Visit& visit) {
    auto ops = detail::engine_of(model_).operations();
    for (int slot = 0; slot < weights().size(); ++slot) {
      if (weights()[slot].frozen) continue;
      visit(weights()[slot].name, weights()[slot].master.view(), sum_of(slot));
      weights().refresh_copy(ops, slot);
    }
  }

private:
  using Ctx = typename M::Ctx;
  using Element = typename M::Element;
  using Tensors = std::vector<Tensor<Element>>;

  struct Pass {
    std::unique_ptr<Ctx> ctx;
    std::function<Tensors(Tensors)> back;
    std::int64_t edition = 0;
  };

  auto& weights() const { return detail::engine_of(model_).weights(); }
  detail::Totals* totals() const { return reinterpret_cast<detail::Totals*>(totals_.view().data); }
  void keep_totals(Ctx& ctx) const { ctx.each("keep totals", 1, 1, detail::CopyTotals{ctx.totals(), totals()}); }

  View<Real> sum_of(int slot) const {
    const auto& sum = sums_[static_cast<std::size_t>(slot)];
    require(static_cast<bool>(sum), weights()[slot].name, " was frozen when these Gradients were made, so it has none");
    return sum.view();
  }

  template <Value X>
  static void track(X& input) {
    for_each_tensor(input, []<Scalar T>(Tensor<T>& tensor) { tensor.track(Floating<T>); });
  }

  void open(Ctx& ctx) const {
    ctx.sink().open([this, &ctx](int slot, const detail::Gradient<Element>& gradient) {
      gradient.add_to(ctx, sum_of(slot), false);
    });
  }

  /// Backward from a forward's result, with its types hidden. The output itself is let go.
  template <Value Y, std::movable Saved>
  std::function<Tensors(Tensors)> way_back(Ctx& ctx, Forward<Y, Saved> result) const {
    std::vector<std::pair<Index, Index>> shapes;
    for_each_tensor(result.output, [&](const auto& tensor) { shapes.emplace_back(tensor.rows(), tensor.cols()); });
    return [this, &ctx, shapes, trace = std::make_shared<Saved>(std::move(result.saved))](Tensors given) {
      require(given.size() == shapes.size(), "there are ", given.size(), " gradients for ", shapes.size(), " outputs");
      Y dy;
      std::size_t next = 0;
      for_each_tensor(dy, [&](Tensor<Element>& tensor) {
        const auto [rows, cols] = shapes[next];
        tensor = std::move(given[next++]);
        require(tensor.rows() == rows && tensor.cols() == cols, "the output gradient is [", tensor.rows(), ", ",
                tensor.cols(), "], but the output is [", rows, ", ", cols, "]");
      });
      const auto dx = ctx.backward(model_.net(), std::move(*trace), std::move(dy));
      return detail::flatten<Element>(dx);
    };
  }

  M& model_;
  std::vector<Tensor<Real>> sums_;
  Tensor<std::uint8_t> totals_;
  Pass pass_;
};

}  // namespace laminate
