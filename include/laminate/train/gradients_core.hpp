#pragma once

#include <functional>
#include <laminate/train/model_core.hpp>
#include <laminate/train/part_sorter.hpp>
#include <set>

namespace laminate::detail {

/// For `each` over one element: keeps a batch's totals in `last`, and adds them to those of all batches.
struct KeepTotals {
  const Totals* from;
  Totals* last;
  Totals* all;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    *last = *from;
    all->targets[0].rows += from->targets[0].rows;
    all->loss += from->loss;
    all->faulted += from->faulted;
  }
};

/// For `each` over one element: makes those sums the totals of the step that updates from the gradients.
struct AdoptTotals {
  const Totals* all;
  Totals* step;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const {
    step->targets[0] = all->targets[0];
    step->loss = all->loss;
    step->faulted = all->faulted;
  }
};

/// A forward pass's outputs, and the backward pass from their gradients to those of the inputs.
template <LayerContext C>
struct OpenPass {
  Tensors<C> outputs;
  std::function<Tensors<C>(C&, Tensors<C>)> backward;
};

/// The part of Gradients that does not depend on the net. As an Objective, it hands its sums to a trainer's step.
template <Device D, PrecisionPolicy P>
class GradientsCore final : public Objective<Context<D, P>> {
public:
  using Ctx = Context<D, P>;
  using Real = typename P::Real;
  using Visit = FunctionRef<void(const std::string&, View<typename P::Master>, View<Real>)>;

  explicit GradientsCore(ModelCore<D, P>& model);
  GradientsCore(const GradientsCore&) = delete;
  GradientsCore& operator=(const GradientsCore&) = delete;
  ~GradientsCore();

  void clear();

  /// Accumulates one batch's weight gradients. `input_gradients`, unless empty, receives those of the floating-point
  /// inputs.
  void add(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective,
           const OutputBuffers<Ctx>& input_gradients);

  /// `like_outputs` is `outputs` as input buffers. The dry run of backward uses it in place of the output gradients.
  void forward(const BatchBuffers<Ctx>& buffers, FunctionRef<OpenPass<Ctx>(Ctx&, BatchOf<Ctx>&)> net,
               const OutputBuffers<Ctx>& outputs, const InputBuffers<Ctx>& like_outputs);

  void backward(const InputBuffers<Ctx>& output_gradients, const OutputBuffers<Ctx>& input_gradients);

  Score score() const;

  std::vector<Real> get(const std::string& name) const;

  void for_each(Visit visit);

  bool reached(const std::string& name) const { return reached_.contains(weights().find(name).slot); }
  const ModelCore<D, P>& model() const { return model_; }

  Index identity() const override {
    require(!reached_.empty(),
            "there is nothing to update from: these Gradients have been given none since they were cleared");
    Index& own = identities_[reached_];
    if (own == 0) own = model_.new_identity();
    return own;
  }

  void count_targets(Ctx& /*ctx*/, const BatchOf<Ctx>& /*batch*/) const override {}
  Tensors<Ctx> forward_backward(Ctx& ctx, BatchOf<Ctx>& /*part*/) const override;

private:
  void visit_parts(int slot, Visit visit);

  using Run = Driver<D, P>;
  using Staged = BatchOf<Ctx>;

  /// A forward pass that waits for its backward.
  struct Pending {
    std::unique_ptr<Run> run;
    std::vector<View<const typename P::Compute>> outputs;  // only for their shapes
    std::function<Tensors<Ctx>(Ctx&, Tensors<Ctx>)> backward;
    std::int64_t weights_version;
  };

  Weights<P>& weights() const { return model_.weights(); }
  void keep_totals(Run& run) const {
    run.ops().each("keep totals", 1, 1, KeepTotals{run.totals(), totals_, totals_ + 1});
  }

  const Tensor<Real>& sum_of(int slot) const {
    const auto found = sums_.find(slot);
    require(found != sums_.end(), weights()[slot].name,
            " has no gradient: it is a statistic, or was frozen when these Gradients were made");
    return found->second;
  }

  /// Opens the sink so that backward accumulates into `sums_`. With `to_inputs`, backward computes input gradients too.
  void open(Run& run, Staged& batch, bool to_inputs) {
    model_.seed_pass(run);
    for (auto& input : batch.inputs) input.track(to_inputs);
    run.router().open([this, &run](int slot, const Gradient<typename P::Compute>& gradient) {
      gradient.add_to(run.ops(), sum_of(slot).view(), false);
      if (!run.ops().dry_run()) reached_.insert(slot);
    });
  }

  static Tensors<Ctx> run_backward(Run& run, const Pending& pending, const InputBuffers<Ctx>& output_gradients) {
    Tensors<Ctx> dy;
    for (const auto& given : output_gradients) {
      if (given.floating) dy.push_back(stage(run.ops(), given, "the output gradient").values);
    }
    require(dy.size() == pending.outputs.size(), "there are ", dy.size(), " gradients for ", pending.outputs.size(),
            " outputs");
    for (auto output = pending.outputs.begin(); const auto& tensor : dy) {
      require(tensor.rows() == output->rows && tensor.cols() == output->cols, "the output gradient is [", tensor.rows(),
              ", ", tensor.cols(), "], but the output is [", output->rows, ", ", output->cols, "]");
      ++output;
    }
    return pending.backward(run.context(), std::move(dy));
  }

  ModelCore<D, P>& model_;
  Layout layout_;
  PartSorter<Real> parts_;
  std::map<int, Tensor<Real>> sums_;  // by slot
  std::set<int> reached_;
  mutable std::map<std::set<int>, Index> identities_;  // a step's plan depends on which weights were reached
  Totals* totals_ = nullptr;                           // of the last batch, and then of all since `clear`
  std::unique_ptr<Pending> pending_;
};

template <Device D, PrecisionPolicy P>
GradientsCore<D, P>::GradientsCore(ModelCore<D, P>& model) : model_(model), parts_(weights(), layout_) {
  const std::size_t totals = layout_.add<std::uint8_t>(1, 2 * sizeof(Totals));
  std::map<int, std::size_t> offsets;
  for (int slot = 0; slot < weights().size(); ++slot) {
    const Parameter& p = weights()[slot].parameter;
    if (weights()[slot].learns()) offsets[slot] = layout_.add<Real>(p.rows(), p.cols());
  }
  model.make_room(layout_.bytes());
  layout_.allocate(model.device().memory(), "the model with its gradients");
  totals_ = reinterpret_cast<Totals*>(layout_.tensor<std::uint8_t>(totals, 1, 2 * sizeof(Totals)).view().data);
  for (const auto& [slot, offset] : offsets)
    sums_[slot] = layout_.tensor<Real>(offset, weights()[slot].parameter.rows(), weights()[slot].parameter.cols());
  auto ops = model.operations();
  parts_.fill(ops, weights(), layout_);
  clear();
}

template <Device D, PrecisionPolicy P>
GradientsCore<D, P>::~GradientsCore() = default;

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::clear() {
  auto ops = model_.operations();
  for (Totals* own : {totals_, totals_ + 1}) ops.each("clear totals", 1, 1, ClearTotals{own, nullptr});
  for (const auto& [slot, sum] : sums_)
    ops.map("clear gradients", sum.rows(), sum.cols(), Constant<Real>{0}, Store(sum.view()));
  reached_.clear();
}

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::add(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective,
                              const OutputBuffers<Ctx>& input_gradients) {
  const bool wanted = !input_gradients.empty();
  require(!wanted || buffers.options.micro_batches == 1, "an input gradient cannot be combined with micro_batches");
  model_.next_pass();
  model_.run_once(buffers, [&](Run& run, Staged& batch) {
    open(run, batch, wanted);
    model_.count_targets(run, objective, batch);
    const auto dx = model_.forward_backward(run, Mode::train, objective, batch);
    keep_totals(run);
    if (wanted) deliver(run.ops(), views_of(dx), input_gradients, "the input gradient");
  });
}

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::forward(const BatchBuffers<Ctx>& buffers, FunctionRef<OpenPass<Ctx>(Ctx&, BatchOf<Ctx>&)> net,
                                  const OutputBuffers<Ctx>& outputs, const InputBuffers<Ctx>& like_outputs) {
  require(buffers.options.micro_batches == 1, "forward does not take micro_batches; call it on each part");
  pending_.reset();
  model_.next_pass();
  const auto start = [&](Run& run, Staged& batch) {
    open(run, batch, true);
    model_.begin_without_loss(run, Mode::train, batch);
    OpenPass<Ctx> pass = net(run.context(), batch);
    keep_totals(run);
    deliver(run.ops(), views_of(pass.outputs), outputs, "the output");
    return std::make_unique<Pending>(
        Pending{nullptr, views_of(pass.outputs), std::move(pass.backward), model_.weights_version()});
  };
  const Plan plan =
      model_.plan(buffers, [&](Run& run, Staged& batch) { run_backward(run, *start(run, batch), like_outputs); });
  std::unique_ptr<Pending> pending;
  auto driver =
      model_.run(plan, buffers, [&](Run& run, Staged& batch) { pending = start(run, batch); }, nullptr, [](Run&) {});
  pending_ = std::move(pending);
  pending_->run = std::move(driver);
}

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::backward(const InputBuffers<Ctx>& output_gradients,
                                   const OutputBuffers<Ctx>& input_gradients) {
  require(pending_ != nullptr, "backward needs a forward before it, and can follow it only once");
  const auto pending = std::move(pending_);
  model_.device();  // it throws if the device is gone
  require(pending->weights_version == model_.weights_version(),
          "weights have been changed, frozen or unfrozen between forward and backward");
  const auto dx = run_backward(*pending->run, *pending, output_gradients);
  if (!input_gradients.empty()) deliver(pending->run->ops(), views_of(dx), input_gradients, "the input gradient");
}

template <Device D, PrecisionPolicy P>
auto GradientsCore<D, P>::forward_backward(Ctx& ctx, BatchOf<Ctx>& /*part*/) const -> Tensors<Ctx> {
  ctx.each("adopt totals", 1, 1, AdoptTotals{totals_ + 1, ctx.totals()});
  for (const int slot : reached_) ctx.sink().add_dense(weights()[slot].parameter, sum_of(slot));
  return {};
}

template <Device D, PrecisionPolicy P>
Score GradientsCore<D, P>::score() const {
  const Score result = score_of(model_.read_totals(totals_));
  model_.raise_fault();
  return result;
}

template <Device D, PrecisionPolicy P>
auto GradientsCore<D, P>::get(const std::string& name) const -> std::vector<Real> {
  const WeightInfo& weight = weights().find(name);
  auto values = download<Real>(model_.device(), weight, sum_of(weight.slot).view());
  model_.raise_fault();
  return values;
}

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::for_each(Visit visit) {
  auto ops = model_.operations();
  for (int slot = 0; slot < weights().size(); ++slot) {
    if (!weights()[slot].learns()) continue;
    if (weights()[slot].parameter.parts().empty()) {
      const auto own = [&](auto stored) {
        const WeightInfo& weight = weights().find(weights()[slot].name);
        return weight.fold > 1 ? in_own_shape(stored, weight.shape[0], weight.shape[1]) : stored;
      };
      visit(weights()[slot].name, own(weights().master(slot)), own(sum_of(slot).view()));
    } else {
      visit_parts(slot, visit);
    }
    weights().refresh_copy(ops, slot);
  }
}

template <Device D, PrecisionPolicy P>
void GradientsCore<D, P>::visit_parts(int slot, Visit visit) {
  auto ops = model_.operations();
  const View<typename P::Master> values = weights().master(slot);
  const View<Real> gradient = sum_of(slot).view();
  const auto sort = [&](bool back) {
    parts_.sort(ops, weights()[slot].parameter, slot, values, back);
    parts_.sort(ops, weights()[slot].parameter, slot, gradient, back);
    model_.weights().set_sorted(slot, !back);
  };
  sort(false);
  try {
    for (const WeightInfo& part : weights().infos()) {
      if (part.slot != slot) continue;
      visit(part.name, parts_.part_of(values, part, part.place(0)), parts_.part_of(gradient, part, part.place(0)));
    }
  } catch (...) {
    sort(true);
    throw;
  }
  sort(true);
}

}  // namespace laminate::detail
