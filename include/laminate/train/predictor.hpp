#pragma once

#include <laminate/train/explain.hpp>
#include <laminate/train/megakernel_pass.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/programs.hpp>
#include <laminate/train/real_time.hpp>

namespace laminate {

namespace detail {

/// The part of a Predictor that does not depend on the net.
template <Device D, PrecisionPolicy P>
class PredictorCore {
public:
  using Ctx = Context<D, P>;

  PredictorCore(ModelCore<D, P>& model, const CaptureOptions& options, MegakernelCall<D, P> megakernel)
      : model_(model), programs_(options), megakernel_(std::move(megakernel)) {}

  void predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net, const OutputBuffers<Ctx>& outputs);

  HostMatrix<typename P::Real> predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net);

  Explanation explain(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net);

  const Plan& plan(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net) { return planned(buffers, net).plan; }

  const CaptureCounts& counts() const { return programs_.counts(); }

private:
  /// A program's details are where in the arena the net leaves its outputs.
  using Cache = Programs<std::vector<View<const typename P::Compute>>>;
  using Program = typename Cache::Program;

  Program& planned(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net) {
    model_.check_prediction(buffers);
    return programs_.find(shape_key(buffers), model_.revision(), [&](Program& program) {
      program.plan = model_.plan(buffers, [&](Driver<D, P>& run, BatchOf<Ctx>& batch) {
        program.first_launch = run.ops().log().launches().size();
        program.details = views_of(model_.infer(run, net, batch));
      });
      if (megakernel_) try_megakernel(buffers, program);
    });
  }

  void try_megakernel(const BatchBuffers<Ctx>& buffers, Program& program) const {
    std::string why_not;
    Plan fused = model_.plan(
        buffers, [&](Driver<D, P>& run, BatchOf<Ctx>& batch) { why_not = run_megakernel(run, batch, program); });
    fused.megakernel = true;
    if (why_not.empty()) program.plan = std::move(fused);
    program.plan.why_not_megakernel = std::move(why_not);
  }

  /// Returns why it could not, if so.
  std::string run_megakernel(Driver<D, P>& run, const BatchOf<Ctx>& batch, Program& program) const {
    if (program.details.size() != 1) return "the net has several outputs";
    auto& output = program.details.front();
    const auto tensor = run.context().tensor(output.rows, output.cols);
    output = tensor;
    return megakernel_(run, batch, {.output = tensor.view()}).why_not;
  }

  ModelCore<D, P>& model_;
  Cache programs_;
  MegakernelCall<D, P> megakernel_;
};

template <Device D, PrecisionPolicy P>
void PredictorCore<D, P>::predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net,
                                  const OutputBuffers<Ctx>& outputs) {
  const auto lock = model_.lock_for_prediction();
  Program& program = planned(buffers, net);
  check_outputs<typename Ctx::Ops, typename P::Compute>(program.details, outputs, "the output", false);
  Recording& recording = programs_.recording(program, model_.reserve(program.plan.working_bytes));
  // Nothing is allocated after the net has run, so its outputs stay where it left them.
  model_.run(
      program.plan, buffers,
      [&](Driver<D, P>& run, BatchOf<Ctx>& batch) {
        program.plan.megakernel ? void(run_megakernel(run, batch, program))
                                : void(program.details = views_of(model_.infer(run, net, batch)));
      },
      &recording, [&](Driver<D, P>& run) { deliver(run.ops(), program.details, outputs, "the output"); });
}

template <Device D, PrecisionPolicy P>
auto PredictorCore<D, P>::predict(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net)
    -> HostMatrix<typename P::Real> {
  const auto lock = model_.lock_for_prediction();
  const auto shape = planned(buffers, net).details.front();
  HostMatrix<typename P::Real> result(shape.rows, shape.cols);
  predict(buffers, net, output_buffers<Ctx>(result));
  return result;
}

template <Device D, PrecisionPolicy P>
Explanation PredictorCore<D, P>::explain(const BatchBuffers<Ctx>& buffers, Inference<Ctx> net) {
  const auto lock = model_.lock_for_prediction();
  const Program& program = planned(buffers, net);
  return {program.plan, program.first_launch, counts()};
}

}  // namespace detail

/// Model::predict for calls that repeat: each batch shape is planned once, and on CUDA captured as a Trainer's
/// step is. The model must outlive it. Several threads may call one Predictor, or several of one model, while nothing
/// else uses that model. They take turns, unless the shape has been prepared.
template <AnyModel M>
class Predictor {
public:
  explicit Predictor(M& model, const CaptureOptions& options = {})
      : model_(model),
        core_(detail::engine_of(model), options,
              detail::megakernel_prediction<typename M::DeviceType>(detail::engine_of(model).weights(), model.net())) {}

  /// On the CPU: from now on, `predict(input, output)` on this shape allocates nothing, takes no lock, and runs on the
  /// calling thread alone, for up to `threads` callers at once. It sees the weights' values as they are at each call,
  /// but the layers' settings as they are now. It refuses attention, mixers, experts, grouped convolutions and host
  /// work. Do not call this beside other calls on the predictor.
  template <Matrices Input>
    requires M::DeviceType::uses_host_memory
  void prepare_real_time(const Input& input, int threads = 1, const BatchOptions& options = {}) {
    auto& model = detail::engine_of(model_.get());
    const auto lock = model.lock_for_prediction();
    require(!model.device().plans_only(), "this device only plans, so nothing can run on it");
    const auto batch = buffers(input, options);
    const auto net = detail::inference<Input>(model_.get());
    auto pass = std::make_shared<RealTime>(model, batch, net, core_.plan(batch, net), threads);
    std::erase_if(real_time_, [&](const auto& own) { return own->takes(batch.inputs, options); });
    real_time_.push_back(std::move(pass));
  }

  /// Writes the net's output to the application's buffer, or to a tuple of them.
  template <Matrices Input, Matrices Output>
  void predict(const Input& input, Output&& output, const BatchOptions& options = {}) {
    if constexpr (M::DeviceType::uses_host_memory) {
      const auto inputs = detail::input_array<Ctx, detail::ReadingOf<Ctx, typename M::NetType, Input>>(input);
      for (const auto& pass : real_time_) {
        if (pass->takes(inputs, options))
          return pass->run(detail::engine_of(model_.get()), inputs, detail::output_array<Ctx>(output));
      }
    }
    core_.predict(buffers(input, options), detail::inference<Input>(model_.get()), detail::output_buffers<Ctx>(output));
  }

  /// The net's output, on the host.
  template <Matrices Input>
  HostMatrix<typename M::Real> predict(const Input& input, const BatchOptions& options = {}) {
    return core_.predict(buffers(input, options), detail::inference<Input>(model_.get()));
  }

  /// The graphs and kernels of a prediction on this batch shape. It allocates nothing, and does not read the buffers.
  template <Matrices Input>
  Explanation explain(const Input& input, const BatchOptions& options = {}) {
    return core_.explain(buffers(input, options), detail::inference<Input>(model_.get()));
  }

  const CaptureCounts& counts() const { return core_.counts(); }

private:
  using Ctx = typename M::Ctx;
  using RealTime = detail::RealTimePass<typename M::DeviceType, typename M::Policy>;

  template <Matrices Input>
  static auto buffers(const Input& input, const BatchOptions& options) {
    return detail::buffers<M>(input, Nothing{}, options);
  }

  detail::ModelRef<M> model_;
  detail::PredictorCore<typename M::DeviceType, typename M::Policy> core_;
  std::vector<std::shared_ptr<RealTime>> real_time_;
};

}  // namespace laminate
