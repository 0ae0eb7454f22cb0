#pragma once

#include <laminate/train/explain.hpp>
#include <laminate/train/model.hpp>
#include <laminate/train/programs.hpp>

namespace laminate {

/// Model::predict for calls that repeat: each batch shape is planned once, and on CUDA captured as a Trainer's
/// step is. The model must outlive it.
template <AnyModel M>
class Predictor {
public:
  explicit Predictor(M& model, const CaptureOptions& options = {}) : model_(model), programs_(options) {}

  /// Writes the net's output to the application's buffer, or to a tuple of them.
  template <Matrices Input, Matrices Output>
  void predict(const Input& input, Output&& output, const BatchOptions& options = {}) {
    Program& program = planned(input, options);
    detail::engine_of(model_).check_capture(program.plan);
    const auto ctx = detail::engine_of(model_).context(program.plan.working_bytes);
    const auto batch = detail::stage_input(*ctx, input, options);
    // Nothing is allocated after the body, so the outputs stay where it left them.
    programs_.run(*ctx, program,
                  [&] { program.details.outputs = detail::views_of(detail::infer(*ctx, model_.net(), batch)); });
    detail::deliver(*ctx, program.details.outputs, output, "the output");
    detail::deliver_state(*ctx, batch.carried, options);
    detail::engine_of(model_).raise_fault();
  }

  /// The net's output, on the host.
  template <Matrices Input>
  HostMatrix<typename M::Real> predict(const Input& input, const BatchOptions& options = {}) {
    const auto shape = planned(input, options).details.outputs.front();
    HostMatrix<typename M::Real> result(shape.rows, shape.cols);
    predict(input, result, options);
    return result;
  }

  /// It allocates nothing, and does not look at the buffers' contents.
  template <Matrices Input>
  Explanation explain(const Input& input, const BatchOptions& options = {}) {
    const Program& program = planned(input, options);
    return {program.plan, program.details.first_launch, counts()};
  }

  const CaptureCounts& counts() const { return programs_.counts(); }

private:
  struct Details {
    std::size_t first_launch = 0;
    std::vector<View<const typename M::Element>> outputs;
  };
  using Program = typename detail::Programs<Details>::Program;

  template <Matrices Input>
  Program& planned(const Input& input, const BatchOptions& options) {
    return programs_.find(detail::shape_key(input, Nothing{}, options), detail::engine_of(model_).revision(),
                          [&](Program& program) {
                            program.plan = detail::engine_of(model_).rehearse([&](typename M::Ctx& ctx) {
                              const auto batch = detail::stage_input(ctx, input, options);
                              program.details.first_launch = ctx.launches().size();
                              program.details.outputs = detail::views_of(detail::infer(ctx, model_.net(), batch));
                            });
                          });
  }

  M& model_;
  detail::Programs<Details> programs_;
};

}  // namespace laminate
