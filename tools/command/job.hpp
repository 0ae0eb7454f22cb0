#pragma once
/// From the command line to a model, its data and its settings. The defaults that depend on the model are here.

#include <iostream>
#include <set>

#include "options.hpp"
#include "scoring.hpp"

namespace laminate::cli {

inline std::unique_ptr<Session> open_session(const SessionSettings& settings) {
  return settings.cuda ? open_cuda_session(settings) : open_cpu_session(settings);
}

/// --export-dtype, by the name that a config.json has for it.
inline std::string export_dtype(const Options& options, const HubConfig& source) {
  for (const auto& [own, name] : {std::pair{"fp32", "float32"}, {"bf16", "bfloat16"}, {"fp16", "float16"}}) {
    if (options.export_dtype == own || (options.export_dtype == "source" && source.dtype == name)) return name;
  }
  require(options.export_dtype.empty(), "--export-dtype source: the model's type is ",
          source.dtype.empty() ? "not known" : detail::printable(source.dtype), "; give fp32, bf16 or fp16");
  return {};
}

inline Tuning tuning_of(const Options& options, const HubConfig& config) {
  Tuning tuning{.nf4 = !options.quantize.empty(), .adapter = options.adapter};
  tuning.frozen.assign(options.freeze.begin(), options.freeze.end());
  if (!options.lora) return tuning;
  tuning.lora = {*options.lora, options.lora_alpha, options.lora_dropout, options.rslora};
  for (const std::string& name : options.lora_targets)
    tuning.targets.push_back(name == "all-linear" ? block_projections() : hub_module(config, name));
  if (tuning.targets.empty()) tuning.targets.push_back(block_projections());
  for (const std::string& name : options.modules_to_save) tuning.trained.push_back(hub_module(config, name));
  // New tokens mean nothing until their rows have trained.
  if (config.new_tokens > 0)
    tuning.trained.insert(tuning.trained.end(), {"model.embed_tokens.weight", "lm_head.weight"});
  tuning.unadapted = tuning.trained;
  return tuning;
}

/// The model and the device, which every command needs.
inline SessionSettings session_settings(const Options& options) {
  SessionSettings settings{.config = detail::model_named(options.model)};
  if (!options.adapter.empty()) fit_to_adapter(settings.config, options.adapter);
  const Index known = settings.config.decoder.shape.vocabulary;
  require(options.adapter.empty() || options.vocabulary <= known, "--adapter has ", known,
          " tokens, and cannot be given new ones");
  grow_vocabulary(settings.config, options.vocabulary);
  settings.tuning = tuning_of(options, settings.config);
  settings.config.export_dtype = export_dtype(options, settings.config);
  const auto beside = std::filesystem::path(options.model).parent_path();
  if (std::filesystem::is_regular_file(options.model) &&
      (exists(beside / "model.safetensors") || exists(beside / "model.safetensors.index.json")))
    std::cerr << "note: --model names a bare config, so the weights are fresh; for those beside it, name its folder\n";
  settings.cuda = options.device.empty() ? has_gpu() : options.device == "cuda";
  try {
    if (options.device.empty() && !settings.cuda) check_gpu_driver();
  } catch (const Error& error) {
    throw Error(message(error.what(), "; to use the CPU, give --device cpu"));
  }
  settings.bf16 = options.dtype.empty() ? settings.cuda && !options.tf32 && settings.config.dtype != "float32"
                                        : options.dtype == "bf16";
  require(!options.tf32 || (settings.cuda && !settings.bf16), "--tf32 applies only to --device cuda with --dtype fp32");
  require(!options.portable || settings.cuda, "--portable applies only to --device cuda");
  settings.tf32 = options.tf32;
  settings.portable = options.portable;
  settings.deterministic = options.deterministic;
  settings.memory_limit = options.memory_limit.value_or(no_limit);
  settings.seed = options.seed;
  return settings;
}

inline bool has_tokenizer(const std::filesystem::path& folder) {
  return exists(folder / "tokenizer.json") || exists(folder / "tokenizer_config.json");
}

/// The folder that --tokenizer names, or else that of an adapter or a bare config with a tokenizer, or else nothing.
inline std::filesystem::path tokenizer_named(const Options& options) {
  namespace fs = std::filesystem;
  if (!options.tokenizer.empty()) {
    require(has_tokenizer(options.tokenizer), "--tokenizer ", options.tokenizer.string(),
            " has neither tokenizer.json nor tokenizer_config.json");
    return options.tokenizer;
  }
  if (!options.adapter.empty() && has_tokenizer(options.adapter)) return options.adapter;
  if (decoder_preset(options.model) || !fs::is_regular_file(options.model)) return {};
  const fs::path beside = fs::absolute(options.model).parent_path();
  return has_tokenizer(beside) ? beside : "";
}

/// A session with the model's weights in it.
inline std::unique_ptr<Session> open_loaded_session(const SessionSettings& settings) {
  auto session = open_session(settings);
  session->load();
  return session;
}

inline Index default_length(const HubConfig& config) { return std::min<Index>(config.context_length, 512); }

/// About 2048 tokens.
inline Index default_batch(Index length) { return std::max<Index>(2048 / length, 1); }

inline Dataset open_dataset(const std::vector<std::filesystem::path>& names, const Options& options,
                            const HubConfig& config, bool shuffle) {
  std::vector<TokenFile> files = open_token_files(names);
  const TokenFile& file = files.front();
  const Index length = options.seq.value_or(default_length(config));
  if (const auto own = file.sample_length()) {
    if (options.seq && length != *own && length != *own - 1) {
      std::cerr << "note: --seq does not apply to " << file.name() << ", whose rows have " << *own << " tokens\n";
    }
  } else {
    Index tokens = 0;
    for (const TokenFile& each : files) tokens += each.ids().count;
    require(tokens > length, "--seq is ", length, ", but ", files.size() > 1 ? "the data" : file.name(), " has only ",
            tokens, " tokens");
  }
  return {std::move(files),
          {.vocabulary = config.decoder.shape.vocabulary, .length = length, .shuffle = shuffle, .seed = options.seed}};
}

/// A folder or a pattern easily takes in the held-out file too.
inline void note_overlap(const Dataset& data, const Dataset& held_out) {
  if (data.files().size() == 1) return;
  std::set<std::filesystem::path> trained;
  for (const TokenFile& file : data.files()) trained.insert(std::filesystem::weakly_canonical(file.name()));
  for (const TokenFile& file : held_out.files()) {
    if (trained.contains(std::filesystem::weakly_canonical(file.name())))
      std::cerr << "note: " << file.name() << " is in --eval-data, but is trained on too\n";
  }
}

/// A training run, fully decided. `plan` may have no data.
struct Job {
  /// `processes` is 0 without data parallelism.
  Job(const Options& options, int processes) : settings(session_settings(options)), ranks(processes) {
    const HubConfig& config = settings.config;
    if (!options.data.empty()) data = open_dataset(options.data, options, config, !options.no_shuffle);
    if (!options.eval_data.empty()) held_out = open_dataset(options.eval_data, options, config, false);
    if (held_out) require_labels(*held_out);
    if (data && held_out) note_overlap(*data, *held_out);
    if (data) settings.config.taught_end_tokens.merge(std::set(data->end_tokens()));
    require(options.has_adapter() || !options.freeze.empty() || !(settings.tuning.nf4 || config.quantised),
            "a quantised model's projections cannot train: give --lora or --adapter, or to train only the other ",
            "weights, --freeze '", detail::all_projections, "'");
    if (data && options.has_adapter() && config.folder.empty())
      std::cerr << "note: --model has no weights, so the adapters fit only the random ones that --seed gives\n";
    if (data && data->file().raw_bytes()) {
      require(options.tokenizer.empty(), "--tokenizer does not apply to ", data->name(), ", which is read as bytes");
    } else {
      settings.config.tokenizer = tokenizer_named(options);
    }
    shape.length = data ? data->length() : options.seq.value_or(default_length(config));
    shape.packed = data && data->file().positions();
    shape.micro_batches = options.accumulate;
    batch = options.batch.value_or(default_batch(shape.length));
    shape.rows = batch * options.accumulate;
    require(shape.rows <= INT32_MAX / shape.length, "--batch × --accumulate × --seq must be below 2^31 tokens");
    require(options.recompute.value_or(0) <= config.decoder.shape.layers, "--recompute is ",
            options.recompute.value_or(0), ", but the model has ", config.decoder.shape.layers, " layers");
    require(options.offload.value_or(0) == 0 || settings.cuda, "--offload applies only to --device cuda");
    settings.trainer.recompute = options.recompute;
    settings.trainer.offload = options.offload;
    settings.trainer.lag = Lag::automatic;
    settings.fp8 = options.fp8 || !options.fp8_weights.empty();
    settings.fp8_weights = options.fp8_weights;
    require(!settings.fp8 || settings.bf16, options.fp8 ? "--fp8" : "--fp8-weights", " applies only to --dtype bf16");
    require(options.sum_dtype != "bf16" || settings.bf16, "--sum-dtype bf16 applies only to --dtype bf16");
    if (!options.sum_dtype.empty())
      settings.trainer.sums = options.sum_dtype == "bf16" ? SumPrecision::bf16 : SumPrecision::fp32;
    // A preset has only ever seen this length, which is what `generate` must know about its export.
    if (decoder_preset(options.model)) settings.config.context_length = shape.length;
    choose_length(options);
    choose_rule(options);
    choose_least_rate(options);
    if (options.lr == 0) std::cerr << "note: --lr is 0, so the weights will stay as they are\n";
    choose_exchange(options);
  }

  /// With another batch size than before, the rest of the epochs take another number of steps.
  void resume_at(Index step, Index row, const Options& options) {
    if (last_row == INT64_MAX) return;
    steps =
        std::min(options.steps.value_or(INT64_MAX), step + ceil_div(std::max<Index>(last_row - row, 0), step_rows()));
    settings.trainer.schedule.steps = std::max<Index>(steps, 1);
  }

  bool pretrained() const { return !settings.config.folder.empty(); }

  /// Over all ranks.
  Index step_rows() const { return shape.rows * std::max(ranks, 1); }

  SessionSettings settings;
  int ranks;
  std::optional<Dataset> data;
  std::optional<Dataset> held_out;
  BatchShape shape;  ///< of one rank
  Index batch = 0;
  Index steps = 0;
  Index last_row = INT64_MAX;  ///< where --epochs ends, in the dataset's series

private:
  void choose_length(const Options& options) {
    const bool unsaid = !options.steps && !options.epochs;
    steps = options.steps.value_or(unsaid && !pretrained() ? 600 : INT32_MAX);
    if (data && (options.epochs || (unsaid && pretrained()))) {
      last_row = options.epochs.value_or(1) * std::min<Index>(data->rows(), Index{1} << 32);
      steps = std::min(steps, ceil_div(last_row, step_rows()));
    }
    Schedule& schedule = settings.trainer.schedule;
    schedule.shape = options.schedule == "constant" ? Schedule::Shape::constant
                     : options.schedule == "linear" ? Schedule::Shape::linear
                     : options.schedule == "wsd"    ? Schedule::Shape::wsd
                                                    : Schedule::Shape::cosine;
    schedule.steps = steps;
    schedule.warmup = options.warmup.value_or(options.schedule == "constant" ? 0 : std::min<Index>(steps / 20, 200));
    if (schedule.warmup > steps) {
      std::cerr << "note: --warmup is " << schedule.warmup << ", so these " << steps << " steps never reach --lr\n";
    }
    require(!options.decay || options.schedule == "wsd", "--decay applies only to --schedule wsd");
    if (options.schedule == "wsd") schedule.decay = options.decay.value_or(ceil_div<Index>(steps, 5));
    require(!options.decay || schedule.warmup + schedule.decay <= steps, "--warmup and --decay take ",
            schedule.warmup + schedule.decay, " steps, but the run has ", steps);
    settings.trainer.clip = options.clip;
  }

  void choose_least_rate(const Options& options) {
    if (options.min_lr == 0) return;
    const double peak = std::visit([](const auto& rule) { return rule.lr; }, settings.rule);
    require(options.schedule != "constant", "--min-lr does not apply to --schedule constant");
    require(options.min_lr <= peak, "--min-lr is ", options.min_lr, ", but --lr is only ", peak);
    settings.trainer.schedule.floor = options.min_lr / peak;
  }

  void choose_exchange(const Options& options) {
    for (const auto& [option, value] : {std::pair{"--collectives", options.collectives},
                                        {"--reduce", options.reduce},
                                        {"--sum-gradients", options.sum_gradients}})
      require(value.empty() || ranks > 0, option, " applies only under mpirun or srun");
    require(options.collectives != "nccl" || settings.cuda, "--collectives nccl applies only to --device cuda");
    require(options.reduce != "bf16" || settings.bf16, "--reduce bf16 applies only to --dtype bf16");
    settings.trainer.exchange = {.shard_sums = ranks > 0 && options.accumulate > 1 && options.sum_gradients != "whole",
                                 .narrow = options.reduce == "bf16"};
  }

  void choose_rule(const Options& options) {
    settings.eight_bit = options.moments == "8bit";
    if (options.optimizer == "sgd") {
      require(!settings.eight_bit || options.momentum > 0,
              "--moments 8bit needs --momentum, without which sgd has no moments");
      require(options.betas.empty() && !options.eps, options.eps ? "--eps" : "--betas",
              " applies only to --optimizer adamw or muon");
      settings.rule = Sgd{.lr = options.lr.value_or(pretrained() && options.has_adapter() ? 1e-2
                                                    : pretrained() ? 1e-3
                                                                   : 0.5 * (1 - options.momentum)),
                          .momentum = options.momentum,
                          .weight_decay = options.weight_decay.value_or(0)};
      return;
    }
    require(options.momentum == 0, "--momentum applies only to --optimizer sgd; adamw has --betas, and muon's is 0.95");
    const double fresh =
        3e-3 * std::pow(128.0 / static_cast<double>(std::max<Index>(settings.config.decoder.shape.width, 128)), 0.7);
    const AdamW adamw{.lr = options.lr.value_or(!pretrained()           ? fresh
                                                : options.has_adapter() ? 2e-4
                                                                        : 2e-5),
                      .beta1 = options.betas.empty() ? 0.9 : options.betas[0],
                      .beta2 = options.betas.empty() ? 0.95 : options.betas[1],
                      .eps = options.eps.value_or(1e-8),
                      .weight_decay = options.weight_decay.value_or(0.01)};
    settings.rule = adamw;
    if (options.optimizer != "muon") return;
    require(!options.has_adapter(), "--optimizer muon does not apply to adapters");
    require(!settings.eight_bit, "--moments 8bit does not apply to --optimizer muon");
    settings.muon = {.lr = adamw.lr, .weight_decay = adamw.weight_decay, .match_rms_adamw = true};
  }
};

}  // namespace laminate::cli
