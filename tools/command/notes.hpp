#pragma once
/// What a run notes in its checkpoints. docs/formats.md lists it.

#include <laminate/io/checkpoint_folder.hpp>
#include <laminate/io/json.hpp>
#include <laminate/models/hf/export.hpp>

#include "job.hpp"

namespace laminate::cli {

inline const char* given(bool flag) { return flag ? "given" : "not given"; }

/// The settings of the adapters, from --lora or --adapter; empty if there are none.
inline std::string lora_note(const Tuning& tuning) {
  const auto lora = tuning.adapter.empty() ? tuning.lora : detail::PeftFolder(tuning.adapter).config().options;
  if (!lora) return {};
  return detail::Json{{"rank", lora->rank},
                      {"alpha", lora->alpha_or_rank()},
                      {"dropout", lora->dropout},
                      {"rslora", lora->rank_stabilised}}
      .dump();
}

inline LoraOptions lora_from(const std::string& note, const std::string& source) {
  const detail::Json json = detail::parse_object(note, source);
  const detail::Fields fields(json, source);
  return {fields.get<Index>("rank"), fields.get<double>("alpha"), fields.get<double>("dropout"),
          fields.get<bool>("rslora")};
}

/// What must be the same for a checkpoint to mean anything, by the option that sets it.
inline Notes identity_of(const Options& options, const Job& job, const Dataset& data) {
  const auto list = [](const std::vector<std::string>& names) {
    return names.empty() ? "" : detail::Json(std::set(names.begin(), names.end())).dump();
  };
  return {{"--lora", lora_note(job.settings.tuning)},
          {"--lora-targets", list(options.lora_targets)},
          {"--modules-to-save", list(options.modules_to_save)},
          {"--freeze", list(options.freeze)},
          {"--quantize", options.quantize},
          {"--model", detail::fingerprint(job.settings.config.decoder)},
          {"--data", message("contents ", std::hex, data.fingerprint())},
          {"--seq", message(job.shape.length)},
          {"--dtype", job.settings.bf16 ? "bf16" : "fp32"},
          {"--optimizer", options.optimizer + (options.momentum > 0 ? " with momentum" : "")},
          {"--seed", message(options.seed)},
          {"--no-shuffle", given(options.no_shuffle)}};
}

/// What a resumed run may change, though its results then differ.
inline Notes settings_of(const Options& options, const Job& job) {
  const TrainerOptions& trainer = job.settings.trainer;
  Notes notes{{"--batch", message(job.batch)},
              {"--accumulate", message(options.accumulate)},
              {"the number of ranks", message(std::max(job.ranks, 1))},
              {"--steps", message(job.steps)},
              {"--schedule", options.schedule},
              {"--warmup", message(trainer.schedule.warmup)},
              {"--decay", message(trainer.schedule.decay)},
              {"--min-lr", message(options.min_lr)},
              {"--clip", message(options.clip)},
              {"--momentum", message(options.momentum)},
              {"--moments", options.moments},
              {"--fp8", given(job.settings.fp8)},
              {"--fp8-weights", detail::Json(options.fp8_weights).dump()},
              {"--sum-dtype", options.sum_dtype.empty() ? "not given" : options.sum_dtype},
              {"--reduce", trainer.exchange.narrow ? "bf16" : "fp32"},
              {"--sum-gradients", trainer.exchange.shard_sums ? "sharded" : "whole"},
              {"--device", job.settings.cuda ? "cuda" : "cpu"},
              {"--tf32", given(options.tf32)},
              {"--portable", given(options.portable)},
              {"--deterministic", given(options.deterministic)}};
  std::visit(
      [&](const auto& rule) {
        notes.insert({{"--lr", message(rule.lr)}, {"--weight-decay", message(rule.weight_decay)}});
      },
      job.settings.rule);
  if (const auto* adamw = std::get_if<AdamW>(&job.settings.rule)) {
    notes.insert({{"--betas", message(adamw->beta1, ',', adamw->beta2)}, {"--eps", message(adamw->eps)}});
  }
  return notes;
}

inline Notes plan_notes(const Plan& plan) {
  return {{"backward_passes", message(plan.backward_passes)},
          {"frugal", plan.frugal ? "1" : "0"},
          {"lags", plan.lags() ? "1" : "0"},
          {"recomputed_blocks", message(plan.recomputed)},
          {"host_bytes", message(plan.host_bytes)},
          {"peak_bytes", message(plan.peak_bytes())}};
}

/// What `laminate export` needs beside the weights: the config, where the tokenizer is, and the end tokens.
inline Notes export_notes(const HubConfig& config) {
  Notes notes{{"config", detail::exported_config(config)}};
  for (const auto& [key, path] : {std::pair{"model_folder", config.folder}, {"tokenizer_folder", config.tokenizer}}) {
    if (const std::string folder = path.empty() ? "" : absolute(path); detail::is_utf8(folder)) notes[key] = folder;
  }
  notes["end_tokens"] = detail::Json(config.taught_end_tokens).dump();
  if (config.new_tokens > 0) notes["vocabulary"] = message(config.decoder.shape.vocabulary);
  return notes;
}

/// The key of a checkpoint's held-out loss. Losses on other data are not compared with it.
inline std::string score_note(const Dataset& held_out) {
  return message(CheckpointFolder::score_prefix, "eval_loss ", held_out.length(), ' ', std::hex,
                 held_out.fingerprint());
}

}  // namespace laminate::cli
