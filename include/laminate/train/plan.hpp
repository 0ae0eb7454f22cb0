#pragma once
/// What a dry run learns about a step.

#include <algorithm>
#include <cstddef>
#include <laminate/optim/routes.hpp>
#include <laminate/runtime/launch_log.hpp>
#include <laminate/runtime/scalar.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace laminate {

struct WeightPlan {
  std::string name;
  SinkMode mode;
  int uses;                ///< how many contributions its gradient has in one step
  bool offloaded = false;  ///< its moments live on the host
  bool narrow = false;     ///< its gradient is materialised in bf16
  bool lags = false;       ///< its update runs beside the next step's forward pass
};

/// What has come of a matrix that the rule or a selector could have put in FP8.
struct Fp8Plan {
  std::string name;
  std::string why_not;  ///< empty if it runs in FP8

  bool runs() const { return why_not.empty(); }
};

/// The memory and the work of one step, for one batch shape.
struct Plan {
  std::size_t parameter_bytes = 0;
  std::size_t optimizer_bytes = 0;
  std::size_t working_bytes = 0;  ///< inputs, activations, gradients, moments in transit and scratch, at their peak
  int backward_passes = 1;        ///< 2 if clipping has no room to hold the gradients
  std::vector<WeightPlan> weights;
  std::vector<Launch> launches;
  std::vector<detail::SeenScalar> host_scalars{};  ///< the plan is valid until one of these changes
  Index recomputed = 0;                            ///< how many Recompute::if_needed blocks recompute
  Index recomputable = 0;                          ///< how many such blocks there are
  double offload = 0;                              ///< the fraction offloaded, as in TrainerOptions
  std::size_t host_bytes = 0;                      ///< of moments in pinned host memory, which peak_bytes leaves out
  double flops = 0;                                ///< of the step's dense GEMMs
  Index unlisted_launches = 0;  ///< beyond 16 micro-batches, those of the ones that repeat a listed one
  Index collectives = 0;        ///< with ranks, in the whole step

  /// Each way in which the step is much slower than the device could be, and why.
  std::vector<std::string> slow_paths{};

  bool frugal = false;  ///< as in TrainerOptions

  std::vector<Fp8Plan> fp8{};

  /// The weights that are not frozen, and yet get no gradient. That is usually a mistake in a layer.
  std::vector<std::string> without_gradient{};

  /// Whether the net runs as one kernel, and on a GPU otherwise why not.
  bool megakernel = false;
  std::string why_not_megakernel{};

  /// The first launch that runs on the host, or null.
  const Launch* host_work() const {
    const auto first =
        std::find_if(launches.begin(), launches.end(), [](const Launch& own) { return own.path == Path::host; });
    return first != launches.end() ? &*first : nullptr;
  }

  bool lags() const {
    return std::any_of(weights.begin(), weights.end(), [](const WeightPlan& own) { return own.lags; });
  }
  std::size_t peak_bytes() const { return parameter_bytes + optimizer_bytes + working_bytes; }
};

}  // namespace laminate
