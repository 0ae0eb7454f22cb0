#pragma once
/// What a case of the decoder benchmark is, apart from the device that runs it.

#include <benchmark/benchmark.h>

#include <array>
#include <string>

#include "../common/models.hpp"

namespace laminate::bench {

enum class Work : std::uint8_t {
  forward,       ///< tokens to loss, with nothing saved
  frozen,        ///< and back to the input embeddings, with all weights frozen
  ckpt,          ///< the same, with every block run again in backward
  adamw,         ///< the full step
  clip,          ///< the full step, with exact global-norm clipping
  adamw8,        ///< adamw, with the moments in 8 bits
  clip8,         ///< and clip likewise
  fp8,           ///< adamw, with the blocks' GEMMs in FP8
  fp8_clip,      ///< and clip likewise
  muon,          ///< adamw, with Muon for the blocks' matrices
  lora,          ///< adamw on adapters of rank 16, on all the blocks' projections
  lora_clip,     ///< the same with clipping, as the command has it
  lora_dropout,  ///< or with a dropout of 0.05
  lora_fp8,      ///< or with the base's GEMMs in FP8
  qlora,         ///< or with the base in NF4, and recomputing to stay within qlora_limit
  offload,       ///< adamw within offload_limit, by whatever the planner chooses
  clip_offload,  ///< and clip likewise
};

/// What a 24 GB card leaves for a program.
inline constexpr std::size_t offload_limit = std::size_t{22} << 30U;

/// And an 8 GB card.
inline constexpr std::size_t qlora_limit = 7'500'000'000;

inline const char* name_of(Work work) {
  return std::array{"forward",      "frozen",   "ckpt",     "adamw",   "clip",        "adamw8",
                    "clip8",        "fp8",      "fp8_clip", "muon",    "lora",        "lora_clip",
                    "lora_dropout", "lora_fp8", "qlora",    "offload", "clip_offload"}[static_cast<std::size_t>(work)];
}

inline bool trains(Work work) { return work >= Work::adamw; }
inline bool in_eight_bits(Work work) { return work == Work::adamw8 || work == Work::clip8; }
inline bool in_fp8(Work work) { return work == Work::fp8 || work == Work::fp8_clip || work == Work::lora_fp8; }
inline bool adapts(Work work) { return work >= Work::lora && work <= Work::qlora; }
inline bool offloads(Work work) { return work >= Work::offload; }
inline bool clips(Work work) {
  return work == Work::clip || work == Work::clip8 || work == Work::fp8_clip || work == Work::lora_clip ||
         work == Work::clip_offload;
}

struct DecoderCase {
  std::string variant;  ///< cuda, own, cudnn, portable or cpu
  DecoderModel model;
  Index batch;
  Index length;
  Work work;
  std::size_t memory_limit = no_limit;
  Index micro_batches = 1;  ///< each of `batch` rows; only for work that trains

  /// How many steps one iteration times. An update may lag behind a step that holds or sums its gradients, so a long
  /// run of them is timed as one, with its last update.
  int steps_in_a_row() const {
    if (variant == "cpu" || offloads(work) || !(clips(work) || micro_batches > 1)) return 1;
    return micro_batches > 1 ? 10 : 20;
  }

  Index rows() const { return micro_batches * batch; }

  std::string name() const {
    return message("decoder/", variant, '/', model.name, '/', micro_batches > 1 ? message(micro_batches, 'x') : "",
                   batch, 'x', length, '/', name_of(work));
  }

  /// The floating-point operations of the step's GEMMs. Masked scores, recomputation and adapters do not count.
  double flops() const {
    const DecoderConfig& config = model.config;
    const DecoderShape& shape = config.shape;
    const Index head_dim = detail::head_size(config.head_dim, shape.width, shape.heads);
    const auto& mixture = config.design.mixture;
    const Index hidden = mixture ? mixture->top * mixture->hidden : shape.hidden;
    const Index block = shape.width * (2 * (shape.heads + shape.kv_heads) * head_dim + 3 * hidden);
    const auto linear = static_cast<double>(2 * length * (shape.layers * block + shape.vocabulary * shape.width));
    double attention = 0;
    for (Index layer = 0; layer < shape.layers; ++layer) {
      const Index window = config.windows.empty() ? 0 : config.windows[static_cast<std::size_t>(layer)];
      const Index most = window > 0 ? std::min(window, length) : length;
      const Index scores = most * length - most * (most - 1) / 2;
      attention += static_cast<double>(4 * shape.heads * head_dim * scores);
    }
    const double sequence =
        work == Work::forward ? linear + attention : (trains(work) && !adapts(work) ? 3 : 2) * linear + 3 * attention;
    return static_cast<double>(rows()) * sequence;
  }
};

struct Measurement {
  double ms;
  std::size_t peak_bytes;
};

/// In fp32. Defined in on_cpu.cpp.
Measurement run_decoder_on_cpu(benchmark::State& state, const DecoderCase& task);

/// In bf16. Defined in on_gpu.cu.
Measurement run_decoder_on_cuda(benchmark::State& state, const DecoderCase& task);

}  // namespace laminate::bench
