#pragma once

#include <laminate/params/selector.hpp>
#include <laminate/params/transfer.hpp>
#include <laminate/train/engine.hpp>
#include <mutex>
#include <span>
#include <string>

namespace laminate::detail {

/// The part of a Model that does not depend on its net.
template <Device D, PrecisionPolicy P>
class ModelCore : public StepEngine<D, P> {
public:
  using Ctx = Context<D, P>;
  using Master = typename P::Master;

  ModelCore(D& device, const ParameterVisitor& declared, std::uint64_t seed, const std::optional<Nf4Weights>& nf4);
  ModelCore(const ModelCore&) = delete;
  ModelCore& operator=(const ModelCore&) = delete;
  ~ModelCore();

  std::uint64_t seed() const { return seed_; }

  /// A tied weight counts once, and a statistic not at all.
  Index parameter_count(bool only_trained = false) const {
    Index count = 0;
    for (const WeightInfo& weight : this->weights().infos()) {
      if (only_trained && this->weights()[weight.slot].frozen) continue;
      count += weight.tied_to.empty() && !weight.statistic ? weight.size() : 0;
    }
    return count;
  }

  std::vector<Master> get(const std::string& name) const;

  void set(const std::string& name, std::span<const Master> values);

  /// A weight in NF4 takes the codes as they are, and a dense one their values.
  void set(const std::string& name, const Nf4Matrix& matrix);

  void set_frozen(const Selector& selector, bool frozen);

  void choose_fp8(const Selector& selector, Fp8Choice choice);

  void predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net, const OutputBuffers<Ctx>& outputs);

  HostMatrix<typename P::Real> predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net);

  /// The dry run of `evaluate`.
  Plan plan_evaluation(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective) const;

  Totals evaluate(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective);

  static void check_prediction(const BatchBuffers<Ctx>& buffers) {
    require(buffers.options.micro_batches == 1, "predict does not take micro_batches; call it on each part");
  }

  Tensors<Ctx> infer(Driver<D, P>& run, Inference<Ctx> net, BatchOf<Ctx>& batch) const {
    this->begin_without_loss(run, Mode::infer, batch);
    return net(run.context(), batch);
  }

  /// For a training pass outside a Trainer: `next_pass` moves on to new random keys, and `seed_pass` hands them out.
  void next_pass() { passes_ += in_trial_ ? 0 : 1; }
  void seed_pass(Driver<D, P>& run) const {
    run.seed(stream_of(pass_seed_, RandomStream::layers).fork(-1 - passes_), nullptr);
    if (this->device().capturing()) run.refuse_keys();
    if (in_trial_) run.keep_statistics();
  }

  /// For a checkpoint: how many such passes there have been, and a return to that point of a run with this seed.
  Index passes() const { return passes_; }
  void resume_passes(std::uint64_t seed, Index passes) {
    pass_seed_ = seed;
    passes_ = passes;
  }

  /// While the result lives, such passes all get the same keys, and leave the statistics as they are.
  Override<bool> trial() { return {in_trial_, true}; }

  /// Held by a Predictor while it uses the model's arena or allocates. A layer's host work may predict too.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock_for_prediction() { return std::unique_lock(predicting_); }

  /// Positive, and new at each call.
  Index new_identity() { return ++identities_; }

private:
  using Run = Driver<D, P>;
  using Staged = BatchOf<Ctx>;

  void score(Run& run, const Objective<Ctx>& objective, const Staged& batch) const {
    this->count_targets(run, objective, batch);
    this->forward_backward(run, Mode::infer, objective, batch);
  }

  std::recursive_mutex predicting_;
  std::uint64_t seed_;
  std::uint64_t pass_seed_ = seed_;
  Index passes_ = 0;
  Index identities_ = 0;
  bool in_trial_ = false;
};

template <Device D, PrecisionPolicy P>
ModelCore<D, P>::ModelCore(D& device, const ParameterVisitor& declared, std::uint64_t seed,
                           const std::optional<Nf4Weights>& nf4)
    : StepEngine<D, P>(device, declared, nf4 ? nf4->slots(declared) : std::vector<int>{}), seed_(seed) {
  this->weights().initialise(device, seed);
}

template <Device D, PrecisionPolicy P>
ModelCore<D, P>::~ModelCore() = default;

template <Device D, PrecisionPolicy P>
auto ModelCore<D, P>::get(const std::string& name) const -> std::vector<Master> {
  const WeightInfo& weight = this->weights().find(name);
  this->await_paging();
  if (const auto& nf4 = this->weights().handle(weight.slot).nf4)
    return nf4->get(this->device(), weight).template values<Master>();
  return download<Master>(this->device(), weight, this->weights().master(weight.slot));
}

template <Device D, PrecisionPolicy P>
void ModelCore<D, P>::set(const std::string& name, std::span<const Master> values) {
  const WeightInfo& weight = this->weights().find(name);
  this->await_paging();
  this->note_write();
  if (const auto& nf4 = this->weights().handle(weight.slot).nf4) {
    this->make_room(tensor_bytes<Master>(weight.shape[0], weight.shape[1]));
    const auto staged = Weights<P>::to_quantise(this->device(), weight.shape[0], weight.shape[1]);
    upload(this->device(), {weight.name, weight.shape, "", weight.slot, {}}, values, staged.view());
    return nf4->quantise(this->device(), weight, View<const Master>(staged));
  }
  upload(this->device(), weight, values, this->weights().master(weight.slot));
  auto ops = this->operations();
  this->weights().refresh_copy(ops, weight.slot);
}

template <Device D, PrecisionPolicy P>
void ModelCore<D, P>::set(const std::string& name, const Nf4Matrix& matrix) {
  const WeightInfo& weight = this->weights().find(name);
  const auto& nf4 = this->weights().handle(weight.slot).nf4;
  if (!nf4) return set(name, matrix.values<Master>());
  this->note_write();
  nf4->set(this->device(), weight, matrix);
}

template <Device D, PrecisionPolicy P>
void ModelCore<D, P>::set_frozen(const Selector& selector, bool frozen) {
  this->weights().settle();
  const std::vector<int> slots = selector.slots(this->weights().infos());
  for (const int slot : slots)
    require(frozen || !this->weights().handle(slot).nf4, this->weights()[slot].name, " is in NF4, so it cannot train");
  for (const int slot : slots) {
    this->weights()[slot].frozen = frozen;
    if (!frozen) this->weights()[slot].in_base = false;
  }
  this->note_write();
}

template <Device D, PrecisionPolicy P>
void ModelCore<D, P>::choose_fp8(const Selector& selector, Fp8Choice choice) {
  this->weights().settle();
  const std::vector<int> slots = selector.slots(this->weights().infos());
  const auto is_matrix = [&](int slot) { return !this->weights()[slot].parameter.is_vector(); };
  require(choice != Fp8Choice::always || std::any_of(slots.begin(), slots.end(), is_matrix), selector.description(),
          " picks no matrix, and FP8 is only for those");
  for (const int slot : slots) this->weights().handle(slot).fp8 = choice;
  this->revise();
}

template <Device D, PrecisionPolicy P>
void ModelCore<D, P>::predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net, const OutputBuffers<Ctx>& outputs) {
  check_prediction(buffers);
  this->run_once(buffers, [&](Run& run, Staged& batch) {
    deliver(run.ops(), views_of(infer(run, net, batch)), outputs, "the output");
  });
}

template <Device D, PrecisionPolicy P>
auto ModelCore<D, P>::predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net) -> HostMatrix<typename P::Real> {
  check_prediction(buffers);
  HostMatrix<typename P::Real> result;
  this->run_once(buffers, [&](Run& run, Staged& batch) {
    const auto outputs = infer(run, net, batch);
    result = {outputs.front().rows(), outputs.front().cols()};
    deliver(run.ops(), views_of(outputs), output_buffers<Ctx>(result), "the output");
  });
  return result;
}

template <Device D, PrecisionPolicy P>
Plan ModelCore<D, P>::plan_evaluation(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective) const {
  return this->plan(buffers, [&](Run& run, Staged& batch) { score(run, objective, batch); });
}

template <Device D, PrecisionPolicy P>
Totals ModelCore<D, P>::evaluate(const BatchBuffers<Ctx>& buffers, const Objective<Ctx>& objective) {
  Totals result{};
  this->run(
      plan_evaluation(buffers, objective), buffers, [&](Run& run, Staged& batch) { score(run, objective, batch); },
      nullptr, [&](Run& run) { result = this->read_totals(run.totals()); });
  return result;
}

}  // namespace laminate::detail
