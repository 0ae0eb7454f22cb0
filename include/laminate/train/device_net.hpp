#pragma once

#include <laminate/train/megakernel_steps.hpp>
#include <laminate/train/model.hpp>

namespace laminate {

namespace detail {

template <AnyModel M>
struct StepsOf {
  using Net = typename M::NetType;
  using Maker = ExpansionFor<typename M::DeviceType, typename M::Policy, Net>;
  using Steps = decltype(std::declval<Maker&>().of_net(std::declval<const Net&>()));
  static_assert(
      M::DeviceType::Operations::has_megakernel && RunnableStep<Steps>,
      "a DeviceNet needs a model on a GPU whose net the megakernel can run; a Predictor's explain says why not");

  using Embedded = typename M::DeviceType::Operations::template EmbeddedNet<typename M::Element, Net::static_in,
                                                                            Net::static_out, Steps>;

  static Steps of(const M& model) {
    require(!model.device().plans_only(), "this device only plans, so nothing can run on it");
    Maker maker(engine_of(model).weights());
    const Steps steps = maker.of_net(model.net());
    require(maker.why_not.empty(), "this model cannot be a DeviceNet, since ", maker.why_not);
    return steps;
  }
};

}  // namespace detail

/// A small net that your own kernel evaluates, with one sample for each thread. Pass it to the kernel by value. It
/// points to the model's weights, so it sees their latest values, and must not outlive the model.
///
///   shared_bytes(threads)   on the host: the shared memory that a block needs. It throws if the card has less
///   load(shared)            for all of a block's threads: copies the weights to that memory, which is aligned to 16
///   net(shared, x)          for all 32 lanes of a warp: returns the Output for an Input. Both are arrays of floats
template <AnyModel M>
struct DeviceNet : detail::StepsOf<M>::Embedded {
  explicit DeviceNet(const M& model) : detail::StepsOf<M>::Embedded(model.device(), detail::StepsOf<M>::of(model)) {}
};

}  // namespace laminate
