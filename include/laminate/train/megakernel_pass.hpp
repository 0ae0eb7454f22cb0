#pragma once
/// A net's pass through the megakernel, with its type erased. That kernel is compiled only for a net that it can run.

#include <functional>
#include <laminate/layers/driver.hpp>
#include <laminate/train/megakernel_steps.hpp>
#include <laminate/train/staged_batch.hpp>

namespace laminate::detail {

/// What a pass ends in: a Trainer's has the optimizer's state, and a Predictor's the output.
template <Floating T>
struct PassEnd {
  std::span<const std::int64_t> state{};
  View<T> output{};
};

/// It is empty on a back end that has no megakernel.
template <Device D, PrecisionPolicy P>
using MegakernelCall = std::function<MegakernelSums(Driver<D, P>&, const Batch<typename P::Compute>&,
                                                    const PassEnd<typename P::Compute>&)>;

/// `end_step(driver, batch, end)` makes the step that follows the net's, which must outlive the result.
template <Device D, PrecisionPolicy P, Layer Net, std::copy_constructible EndStep>
MegakernelCall<D, P> megakernel_call([[maybe_unused]] const Weights<P>& weights, [[maybe_unused]] const Net& net,
                                     [[maybe_unused]] const EndStep& end_step) {
  using T = typename P::Compute;
  if constexpr (D::Operations::has_megakernel) {
    return [=, &weights, &net](Driver<D, P>& run, const Batch<T>& batch, const PassEnd<T>& end) -> MegakernelSums {
      ExpansionFor<D, P, Net> expansion(weights, run.ops().dry_run());
      [[maybe_unused]] auto steps = expansion.of_net(net);
      if (!expansion.why_not.empty()) return {expansion.why_not};
      if constexpr (!RunnableStep<decltype(steps)> || std::same_as<decltype(end_step(run, batch, end)), NoStep>) {
        return {"the loss is neither CrossEntropy nor a PointwiseLoss"};
      } else if constexpr (Fp8Policy<P>) {
        return {"the precision has FP8"};
      } else {
        if (batch.sequences.lengths) return {"the batch has lengths"};
        MegakernelSums sums = run.ops().template megakernel<T, Net::static_in>(
            steps, end_step(run, batch, end), {batch.inputs.front().in_place(), batch.rows, end.state});
        if (run.ops().dry_run() && sums.why_not.empty()) run.ops().log().set_parts(std::move(expansion.parts));
        return sums;
      }
    };
  } else {
    return {};
  }
}

template <Device D, PrecisionPolicy P, Layer Net, Loss L>
MegakernelCall<D, P> megakernel_training(const Weights<P>& weights, const Net& net, const L& loss) {
  using T = typename P::Compute;
  return megakernel_call<D>(weights, net, [&loss](Driver<D, P>& run, const Batch<T>& batch, const PassEnd<T>& /*end*/) {
    return loss_step(loss, batch.targets.front().in_place(), run.context().range_check());
  });
}

template <Device D, PrecisionPolicy P, Layer Net>
MegakernelCall<D, P> megakernel_prediction(const Weights<P>& weights, const Net& net) {
  using T = typename P::Compute;
  return megakernel_call<D>(weights, net, [](Driver<D, P>& /*run*/, const Batch<T>& /*batch*/, const PassEnd<T>& end) {
    return OutputStep<T>{end.output};
  });
}

}  // namespace laminate::detail
