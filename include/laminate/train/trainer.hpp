#pragma once

#include <laminate/train/gradients.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/trainer_core.hpp>

namespace laminate {

namespace detail {
struct TrainerAccess;

/// It converts to a trainer's rule, and has no arithmetic or storage of its own. So an EightBit trainer takes the plain
/// rule for its own.
template <class Given, class Rule>
concept StandsFor =
    std::same_as<Given, Rule> || (std::convertible_to<Given, Rule> && !is_eight_bit<Given> &&
                                  (!UpdateRule<Given> || std::same_as<decltype(&Given::at), decltype(&Rule::at)>));

template <class Given, class Rule>
concept GroupRule = UpdateRule<Given> || StandsFor<Given, Rule>;

}  // namespace detail

/// The loss of a Trainer that only updates from Gradients.
struct NoLoss : LossBase<Nothing> {};

/// Trains a model, which must outlive it. Each batch shape is planned once, and on CUDA captured once.
template <AnyModel M, Loss L, UpdateRule Rule>
class Trainer {
public:
  Trainer(M& model, L loss, const Rule& rule, const TrainerOptions& options = {})
      : model_(model),
        loss_(std::move(loss)),
        optimizer_(detail::engine_of(model).weights(), rule, options.ranks != nullptr ? options.ranks->rank() : 0,
                   options.ranks != nullptr ? options.ranks->size() : 1),
        core_(detail::engine_of(model), optimizer_, options,
              detail::megakernel_training<D>(detail::engine_of(model).weights(), model.net(), loss_),
              model.options().seed) {}

  Trainer(M& model, const Rule& rule, const TrainerOptions& options = {})
    requires std::same_as<L, NoLoss>
      : Trainer(model, NoLoss{}, rule, options) {}

  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  M& model() const { return model_.get(); }
  const TrainerOptions& options() const { return core_.options(); }

  /// Gives some weights their own rule, which may be of another type, and returns the group's number. The rest are
  /// group 0. A weight belongs to the last group that picks it.
  template <detail::GroupRule<Rule> Given = Rule>
  int add_group(const Selector& selector, const Given& rule) {
    finish();
    const int group = optimizer_.template add_group<RuleFor<Given>>(selector.slots(model().weights()), rule);
    core_.rules_changed(true);
    return group;
  }

  /// For a group with another type of rule, name that type: `trainer.rule<Muon>(1)`.
  template <detail::GroupRule<Rule> Given = Rule>
  const auto& rule(int group = 0) const {
    return optimizer_.template rules<RuleFor<Given>>(group).rule(group);
  }

  /// Changes a group's settings from the next step on. No graph is captured again for it.
  template <detail::GroupRule<Rule> Given = Rule>
  void set_rule(const Given& rule, int group = 0) {
    finish();
    core_.rules_changed(optimizer_.template set_rule<RuleFor<Given>>(group, rule));
  }

  /// One update. On CUDA it returns once the work is queued, and host buffers may be reused at once.
  /// It waits only to fill a final_state in host memory.
  template <Matrices Input, Targets Target = Nothing>
  void step(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    core_.step(detail::objective<Input>(model(), loss_), buffers(input, target, options));
  }

  /// One update from gradients that the application has gathered, with this trainer's groups, schedule and clip. It
  /// leaves them as they are, and passes over weights that none has reached. The report has the sum of their losses,
  /// and the update is skipped if that is not finite.
  void update(const Gradients<M>& gradients) {
    require(&gradients.core_.model() == &detail::engine_of(model()), "these Gradients belong to another model");
    core_.step(gradients.core_, {});
  }

  /// Queues the updates that TrainerOptions::lag has left for the next step, if there are any.
  void finish() { core_.model().weights().settle(); }

  /// The memory and the launches of a step on batches of this shape. It allocates nothing, and does not look
  /// at the buffers' contents, so their pointers may be null.
  template <Matrices Input, Targets Target = Nothing>
  Plan plan(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    return core_.plan(detail::objective<Input>(model(), loss_), buffers(input, target, options)).plan;
  }

  /// Like `plan`, but lists the step's graphs, graph breaks and kernels.
  template <Matrices Input, Targets Target = Nothing>
  Explanation explain(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    const auto& program = core_.plan(detail::objective<Input>(model(), loss_), buffers(input, target, options));
    return {program.plan, program.first_launch, counts()};
  }

  const CaptureCounts& counts() const { return core_.counts(); }

  /// Allocates all that such a step needs, without training. Do this before capturing `step` in a graph of
  /// your own. Throws OutOfMemory, having allocated nothing, if the step does not fit.
  template <Matrices Input, Targets Target = Nothing>
  void prepare(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    core_.prepare(detail::objective<Input>(model(), loss_), buffers(input, target, options));
  }

  /// Like `prepare`, and on CUDA also captures the step's graph, so that the first step is as fast as later ones. A
  /// step with host work is captured only when it runs. Start with the largest shape: growing the arena invalidates all
  /// graphs.
  template <Matrices Input, Targets Target = Nothing>
  void warm_up(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    core_.warm_up(detail::objective<Input>(model(), loss_), buffers(input, target, options));
  }

  /// Takes a step, without a graph, and returns its memory over time.
  template <Matrices Input, Targets Target = Nothing>
  Timeline trace(const Input& input, const Target& target = {}, const BatchOptions& options = {}) {
    return core_.trace(detail::objective<Input>(model(), loss_), buffers(input, target, options));
  }

  /// The last step's loss, gradient norm and outcome. It waits for the device.
  StepReport report() const { return core_.report(); }

  float loss() const { return report().loss; }

  /// By name, each term of a LossSum in the last step, without its weight. It waits for the device.
  std::map<std::string, Score> losses() const
    requires detail::HasTerms<L>
  {
    return detail::score_of(core_.progress().totals, loss_).terms;
  }

  /// Where in device memory each step leaves its report, and in it the loss. The addresses never change.
  const StepReport* device_report() const {
    require(optimizer_.progress() != nullptr, "there is no report on the device before the first step or prepare");
    return &optimizer_.progress()->report;
  }

  const float* device_loss() const { return &device_report()->loss; }

  /// The seed for stochastic rounding and the layers' random keys: the model's, or that of the checkpoint that was
  /// loaded.
  std::uint64_t seed() const { return core_.seed(); }

private:
  friend detail::TrainerAccess;

  using D = typename M::DeviceType;
  using P = typename M::Policy;

  template <detail::GroupRule<Rule> Given>
  using RuleFor = std::conditional_t<detail::StandsFor<Given, Rule>, Rule, Given>;

  template <Matrices Input, Targets Target>
  static auto buffers(const Input& input, const Target& target, const BatchOptions& options) {
    return detail::buffers<M, typename L::Target>(input, target, options);
  }

  detail::ModelRef<M> model_;
  L loss_;
  detail::Optimizer<D, P> optimizer_;
  detail::TrainerCore<D, P> core_;
};

template <AnyModel M, UpdateRule Rule>
Trainer(M&, const Rule&, const TrainerOptions& = {}) -> Trainer<M, NoLoss, Rule>;

namespace detail {

struct TrainerAccess {
  template <std::destructible T>
  static auto& core(T& trainer) {
    return trainer.core_;
  }
};

/// Internal access to a trainer's TrainerCore.
template <AnyModel M, Loss L, UpdateRule Rule>
auto& core_of(Trainer<M, L, Rule>& trainer) {
  return TrainerAccess::core(trainer);
}

template <AnyModel M, Loss L, UpdateRule Rule>
const auto& core_of(const Trainer<M, L, Rule>& trainer) {
  return TrainerAccess::core(trainer);
}

}  // namespace detail
}  // namespace laminate
