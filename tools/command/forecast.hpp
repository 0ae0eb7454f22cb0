#pragma once
/// Plans a job's step without allocating anything, and says what would fit if it does not.

#include <laminate/memory/host.hpp>

#include "job.hpp"

namespace laminate::cli {

/// The memory that a machine has for one rank.
struct Capacity {
  std::size_t device;
  std::size_t host;        ///< for offloaded moments
  std::size_t nccl;        ///< set aside for NCCL's buffers, which the library's ledger does not see
  const char* limited_by;  ///< what limits the host's

  /// What the library may hold. As in Cuda::headroom, a limit below 8 GiB counts only the library's own bytes.
  std::size_t under(std::size_t limit) const {
    const auto less_nccl = [&](std::size_t bytes) { return bytes == no_limit ? bytes : bytes - std::min(nccl, bytes); };
    return std::min(less_nccl(device), limit < std::size_t{8} << 30U ? limit : less_nccl(limit));
  }
};

/// `sharers` ranks have this rank's GPU, and `neighbours` its machine. A plan for a GPU that is not here has no limits.
inline Capacity capacity_for(const Job& job, bool nccl, std::size_t sharers = 1, std::size_t neighbours = 1) {
  const HostMemory host = host_memory();
  const std::size_t nccl_bytes = nccl && job.ranks > 1 ? std::size_t{1} << 30U : 0;
  if (job.settings.cuda && !has_gpu()) return {no_limit, no_limit, nccl_bytes, ""};
  const std::size_t own = host.limit / neighbours;
  return {job.settings.cuda ? cuda_capacity() / sharers : own, own, nccl_bytes, host.limited_by};
}

struct Forecast {
  Plan plan;
  Index parameters;
  Index trained;
  std::size_t available;
  std::size_t host_available;
  Index scored_rows = 0;       ///< how many rows of the held-out data to score at once
  bool scoring_peaks = false;  ///< even one of them takes more than a step, and the plan's working set is that

  bool fits() const { return plan.peak_bytes() <= available && plan.host_bytes <= host_available; }
};

/// Held-out data is scored in the step's working set, in as many rows at once as that has room for.
inline void forecast_scoring(Forecast& result, Session& session, const Dataset& data, Index batch) {
  BatchShape shape{std::min(batch, data.rows()), data.length(), 1, static_cast<bool>(data.file().positions())};
  std::size_t& working_bytes = result.plan.working_bytes;
  while (shape.rows > 1 && session.scoring_bytes(shape) > working_bytes) shape.rows /= 2;
  const std::size_t needed = session.scoring_bytes(shape);
  result.scored_rows = shape.rows;
  result.scoring_peaks = needed > working_bytes;
  working_bytes = std::max(working_bytes, needed);
}

/// The fastest plan that fits, or else the smallest. With ranks it is the first's, whose shards are the largest.
inline Forecast forecast(const Job& job, const BatchShape& shape, const Capacity& capacity) {
  const std::size_t available = capacity.under(job.settings.memory_limit);
  SessionSettings imagined = job.settings;
  Ranks ranks(std::max(job.ranks, 1));
  imagined.plan_only = true;
  if (shape.micro_batches == 1) imagined.trainer.exchange.shard_sums = false;
  imagined.trainer.ranks = job.ranks > 0 ? &ranks : nullptr;
  // Even weights that do not fit get a whole plan.
  imagined.memory_limit = no_limit;
  const auto unlimited = open_session(imagined);
  imagined.memory_limit = std::max(available, unlimited->memory().held_bytes());
  Forecast result{open_session(imagined)->plan(shape), unlimited->parameter_count(), unlimited->trained_count(),
                  available, capacity.host};
  // Ranks must agree on a second backward, so their trainers do not choose it by themselves.
  if (!result.fits() && job.ranks > 0 && imagined.trainer.clip > 0 && imagined.trainer.backward_passes == 0) {
    imagined.trainer.backward_passes = 2;
    const Plan twice = open_session(imagined)->plan(shape);
    if (twice.peak_bytes() < result.plan.peak_bytes()) result.plan = twice;
  }
  if (job.held_out) forecast_scoring(result, *unlimited, *job.held_out, shape.rows / shape.micro_batches);
  return result;
}

inline std::string shortage(const Job& job, const Forecast& smallest, const Capacity& capacity) {
  const std::string by = message(", as limited by ", capacity.limited_by);
  if (smallest.plan.peak_bytes() <= smallest.available)
    return OutOfMemory("keeping moments on the host", smallest.plan.host_bytes, capacity.host).what() + by;
  const char* what = smallest.scoring_peaks ? "scoring a row of --eval-data during training" : "a training step";
  return OutOfMemory(what, smallest.plan.peak_bytes(), smallest.available).what() +
         (!job.settings.cuda && smallest.available == capacity.device ? by : "");
}

/// The option under which this plan would fit, or nothing if the machine itself is too small.
inline std::string limit_that_fits(const Plan& plan, const Capacity& capacity) {
  constexpr std::size_t mib = 1 << 20;
  for (const std::size_t bytes : {plan.peak_bytes(), plan.peak_bytes() + capacity.nccl}) {
    if (capacity.under(round_up(bytes, mib)) >= plan.peak_bytes() && plan.host_bytes <= capacity.host)
      return message("--memory-limit ", ceil_div(bytes, mib), "MiB");
  }
  return "";
}

/// A run that resumes may not shorten its rows.
inline std::string too_large(const Job& job, const Forecast& smallest, const Capacity& capacity, bool may_shorten) {
  const std::string needs = shortage(job, smallest, capacity);
  const std::string limit = limit_that_fits(smallest.plan, capacity);
  BatchShape shape = job.shape;
  const bool may_cut = may_shorten && (!job.data || !job.data->file().sample_length());
  while (smallest.plan.parameter_bytes < smallest.available) {
    if (shape.micro_batches > 1) {
      shape.rows /= std::exchange(shape.micro_batches, 1);
    } else if (shape.rows > 1) {
      shape.rows /= 2;
    } else if (may_cut && shape.length > 16) {
      shape.length /= 2;
    } else {
      break;
    }
    if (forecast(job, shape, capacity).fits())
      return message(needs, "; it would fit with --batch ", shape.rows, " --accumulate 1 --seq ", shape.length,
                     limit.empty() ? "" : ", or with ", limit);
  }
  return message(needs, "; no smaller batch fits either", limit.empty() ? "" : ", but it would with ", limit);
}

/// How many matrices each reason keeps in bf16.
inline std::map<std::string, int> reasons_against_fp8(const Plan& plan) {
  std::map<std::string, int> counts;
  for (const Fp8Plan& weight : plan.fp8) {
    if (!weight.runs()) ++counts[weight.why_not];
  }
  return counts;
}

/// A line, and one for each reason that keeps matrices in bf16; or nothing without --fp8.
inline std::string fp8_summary(const Plan& plan) {
  if (plan.fp8.empty()) return {};
  std::string text = message("FP8: ", std::ranges::count_if(plan.fp8, &Fp8Plan::runs), " matrices\n");
  for (const auto& [reason, count] : reasons_against_fp8(plan)) {
    text += message("not in FP8: ", std::ranges::find(plan.fp8, reason, &Fp8Plan::why_not)->name, ", since ", reason,
                    count > 1 ? message("; likewise ", count - 1, " more\n") : "\n");
  }
  return text;
}

}  // namespace laminate::cli
