#pragma once

#include <laminate/distributed/ranks.hpp>
#include <laminate/optim/schedule.hpp>
#include <laminate/train/programs.hpp>
#include <optional>

namespace laminate {

/// Whether a step may leave the updates of its large matrices to run beside the next step's forward pass. Every call on
/// the model or the trainer still finds them applied; memory that the application reads by itself needs
/// Trainer::finish.
enum class Lag : std::uint8_t {
  never,
  automatic,  ///< on a GPU, where it fits and saves enough time for the memory that it takes
  always,     ///< wherever it can and fits. Plan::weights says where that is
};

struct TrainerOptions {
  Schedule schedule{};
  double clip = 0;  ///< scales all gradients so that their global norm is at most this; 0 for no clipping

  /// `defer` and `materialise` hold every gradient until backward ends, and `apply` none. A weight that cannot use the
  /// requested mode falls back to another, which Plan::weights reports.
  SinkMode sink = SinkMode::automatic;

  /// When clipping: 1 holds all gradients for the norm, and 2 runs the batch twice instead, first for the
  /// norm alone. 0 leaves it to the planner, or with `ranks` means 1.
  int backward_passes = 0;

  CaptureOptions capture{};

  /// Whether a small net may run forward, loss and backward as one megakernel. docs/small-nets.md says which nets can.
  bool whole_stack = true;

  /// Two ways to fit the device's memory limit. What is left empty, the planner chooses.
  std::optional<Index> recompute{};  ///< how many of the blocks with Recompute::if_needed run again in backward
  std::optional<double> offload{};   ///< the share of the matrices' moments that live in pinned host memory

  /// Whether weights' gradients may be formed on a second stream, beside backward: in a net with a Loop, and on a GPU
  /// for micro-batches of 2048 rows or more.
  bool overlap = true;

  /// For data parallelism. Each rank makes the same calls with its own rows. They must outlive the trainer.
  Ranks* ranks = nullptr;
  ExchangeOptions exchange{};

  /// Of the gradients that are summed over micro-batches, or stored for clipping.
  SumPrecision sums = SumPrecision::automatic;

  /// Only updates from bf16 sums lag, and none with two backward passes, ranks, offloading, 8-bit moments, Muon, host
  /// work or an ExpertPool.
  Lag lag = Lag::never;

  /// Whether each gradient takes its route with the least memory rather than its fastest, and none is formed beside
  /// backward except in a Loop. If this is empty, it is the first thing that the planner tries to fit the memory limit.
  std::optional<bool> frugal{};

  /// Throws an Error that names a setting that makes no sense.
  void check() const {
    schedule.check();
    detail::require_non_negative("clip", clip);
    require(backward_passes >= 0 && backward_passes <= (clip > 0 ? 2 : 1), "backward_passes is ", backward_passes,
            ", but can only be 0, 1 or, when clipping, 2");
    require(clip == 0 || sink != SinkMode::apply || backward_passes == 2,
            "clipping needs the norm before any update, so SinkMode::apply needs backward_passes = 2");
    require(recompute.value_or(0) >= 0, "recompute must not be negative, but is ", recompute.value_or(0));
    const double share = offload.value_or(0);
    require(share >= 0 && share <= 1, "offload must be a share from 0 to 1, but is ", share);
    require(exchange.bucket_size >= 0 && exchange.bucket_size <= Index{1} << 29,
            "bucket_size must be from 0 to 2^29, but is ", exchange.bucket_size);
  }
};

}  // namespace laminate
