/// eval and plan.

#include <iomanip>
#include <laminate/io/json.hpp>

#include "forecast.hpp"

namespace laminate::cli {

int eval(const Options& options) {
  const SessionSettings settings = session_settings(options);
  const Dataset data = open_dataset(options.data, options, settings.config, false);
  require_labels(data);
  const Score score = score_rows(*open_loaded_session(settings), data, 0, data.rows(),
                                 options.batch.value_or(default_batch(data.length())));
  require(std::isfinite(score.loss), "the loss on ", data.name(), " is not finite");
  std::cout << detail::Json{{"loss", score.loss}, {"tokens", score.targets}} << '\n';
  return 0;
}

namespace {

detail::Json plan_json(const Job& job, const Forecast& forecast, const Capacity& capacity) {
  const Plan& plan = forecast.plan;
  const auto in_mode = [&](SinkMode mode) { return std::ranges::count(plan.weights, mode, &WeightPlan::mode); };
  const auto updates_on = [&](Path path) {
    return std::ranges::count_if(plan.launches, [&](const Launch& launch) {
      return launch.name.ends_with("update") && !launch.layer.empty() && launch.path == path;
    });
  };
  return {{"peak_bytes", plan.peak_bytes()},
          {"parameter_bytes", plan.parameter_bytes},
          {"optimizer_bytes", plan.optimizer_bytes},
          {"working_bytes", plan.working_bytes},
          {"available_bytes", forecast.available == no_limit ? detail::Json() : detail::Json(forecast.available)},
          {"fits", forecast.fits()},
          {"parameters", forecast.parameters},
          {"trained_parameters", forecast.trained},
          {"device", job.settings.cuda ? "cuda" : "cpu"},
          {"dtype", job.settings.bf16 ? "bf16" : "fp32"},
          {"batch", job.batch},
          {"accumulate", job.shape.micro_batches},
          {"seq", job.shape.length},
          {"ranks", std::max(job.ranks, 1)},
          {"backward_passes", plan.backward_passes},
          {"recomputed_blocks", plan.recomputed},
          {"blocks", plan.recomputable},
          {"offload", plan.offload},
          {"host_bytes", plan.host_bytes},
          {"product_flops", plan.flops},
          {"operations", std::ssize(plan.launches) + plan.unlisted_launches},
          {"collectives", plan.collectives},
          {"nccl_bytes", capacity.nccl},
          {"hopper_updates", updates_on(Path::hopper)},
          {"narrow_sums", std::ranges::count(plan.weights, true, &WeightPlan::narrow)},
          {"lagged_updates", std::ranges::count(plan.weights, true, &WeightPlan::lags)},
          {"slow_paths", plan.slow_paths},
          {"fp8_matrices", std::ranges::count_if(plan.fp8, &Fp8Plan::runs)},
          {"not_fp8", reasons_against_fp8(plan)},
          {"gradients",
           {{"apply", in_mode(SinkMode::apply)},
            {"defer", in_mode(SinkMode::defer)},
            {"materialise", in_mode(SinkMode::materialise)}}}};
}

void print_table(const detail::Json& plan) {
  std::cout << plan["parameters"] << " parameters in " << plan["dtype"].get<std::string>() << " on "
            << plan["device"].get<std::string>() << "; a step is " << plan["accumulate"] << " x " << plan["batch"]
            << " x " << plan["seq"] << " tokens"
            << (plan["ranks"] > 1 ? message(" on each of ", plan["ranks"], " ranks") : "") << '\n';
  if (plan["trained_parameters"] < plan["parameters"]) std::cout << plan["trained_parameters"] << " of them train\n";
  std::cout << '\n';
  for (const auto& [label, key] : {std::pair{"parameters", "parameter_bytes"},
                                   {"optimizer state", "optimizer_bytes"},
                                   {"working set", "working_bytes"},
                                   {"peak", "peak_bytes"},
                                   {"kept for NCCL", "nccl_bytes"},
                                   {"available", "available_bytes"}}) {
    if (plan[key].is_null() || plan[key] == 0) continue;
    std::cout << "  " << std::left << std::setw(16) << label << std::right << std::setw(12) << readable_bytes(plan[key])
              << '\n';
  }
  const detail::Json& gradients = plan["gradients"];
  std::cout << "\ngradients: " << gradients["apply"] << " applied during backward, " << gradients["defer"]
            << " deferred, " << gradients["materialise"] << " materialised"
            << (plan["narrow_sums"] > 0 ? message(" (", plan["narrow_sums"], " in bf16)\n") : "\n");
  if (plan["lagged_updates"] > 0)
    std::cout << "updates beside the next forward pass: " << plan["lagged_updates"] << '\n';
  std::cout << "recomputed in backward: " << plan["recomputed_blocks"] << " of " << plan["blocks"] << " blocks\n";
  if (plan["host_bytes"] > 0)
    std::cout << "moments streamed from pinned host memory: " << readable_bytes(plan["host_bytes"]) << '\n';
  if (plan["backward_passes"] == 2) std::cout << "clipping runs the batch twice, since the gradients do not fit\n";
  for (const auto& reason : plan["slow_paths"]) std::cout << "slow path: " << reason.get<std::string>() << '\n';
}

}  // namespace

int plan(const Options& options, const World& world) {
  const Job job(options, options.ranks.value_or(world.ranks() != nullptr ? world.size() : 0));
  const Capacity capacity = capacity_for(job, job.settings.cuda && options.collectives != "mpi");
  const Forecast found = forecast(job, job.shape, capacity);
  const detail::Json json = plan_json(job, found, capacity);
  if (options.json) {
    std::cout << json << '\n';
  } else {
    print_table(json);
    std::cout << fp8_summary(found.plan);
  }
  // Without a limit to hold it against, a plan is information: it may be meant for another machine.
  if (!found.fits()) std::cerr << "laminate: " << too_large(job, found, capacity, true) << '\n';
  return !found.fits() && options.memory_limit ? 1 : 0;
}

}  // namespace laminate::cli
