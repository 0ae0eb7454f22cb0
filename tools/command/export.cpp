/// `laminate export`: a Hugging Face or PEFT folder from one of a run's checkpoints, or from a model and an adapter.

#include "notes.hpp"

namespace laminate::cli {
namespace {

using Checkpoint = CheckpointFolder::Checkpoint;

Checkpoint choose_checkpoint(const Options& options) {
  const std::string run = "--run " + options.run.string();
  require(is_directory(options.run), run, " is not a folder");
  CheckpointFolder folder(options.run);
  std::string steps;
  std::string score;  // the note of the latest held-out data
  for (const Checkpoint& checkpoint : folder.list()) {
    if (checkpoint.info.steps == options.step) return checkpoint;
    steps += message(steps.empty() ? "; it has those of steps " : ", ", checkpoint.info.steps);
    for (const auto& note : checkpoint.info.notes) {
      if (options.best && score.empty() && note.first.starts_with(CheckpointFolder::score_prefix)) score = note.first;
    }
  }
  require(!options.step, run, " has no readable checkpoint of step ", options.step.value_or(0), steps);
  require(!options.best || !score.empty(), run, " has no readable checkpoint that --keep-best has saved", steps);
  const auto found = folder.search(score);
  for (const auto& damaged : found.damaged) std::cerr << damaged.why << '\n';
  if (!found.whole) throw Error(run + " has no such checkpoint that is whole");
  return *found.whole;
}

/// The config, with the folder whose tokenizer goes into the export.
HubConfig origin_of(Checkpoint& checkpoint, const Options& options) {
  Notes& notes = checkpoint.info.notes;
  const std::string source = checkpoint.path.string();
  require(notes.contains("--model"), source, " was not saved by laminate train");
  const auto exported = options.run / "model";
  HubConfig config;
  if (!options.model.empty()) {
    config = detail::model_named(options.model);
  } else if (notes.contains("config")) {
    config = detail::hub_config_from(notes["config"], source + ": its config");
    config.folder = notes["model_folder"];
    if (!config.folder.empty() && !is_directory(config.folder)) {
      require(is_directory(exported), "the model that the run began from, ", config.folder.string(),
              ", is gone; give --model, as a folder to have its tokenizer copied, or as a config.json");
      config.folder = exported;
    }
  } else {
    require(is_directory(exported), source, " does not say which model the run began from; give the run's --model");
    config = read_hub_config(exported);
    config.dtype.clear();  // it is not the source's
  }
  if (notes.contains("vocabulary")) grow_vocabulary(config, detail::parse_integer<Index>(notes["vocabulary"], source));
  if (checkpoint.info.base && !detail::hub_config_from(notes["config"], source).decoder.tied) detail::untie(config);
  config.export_dtype = export_dtype(options, config);
  require(detail::fingerprint(config.decoder) == notes["--model"], "--model differs from the run in ", source,
          "\n  then: ", notes["--model"], "\n  now:  ", detail::fingerprint(config.decoder));
  config.tokenizer = tokenizer_named(options);
  if (config.tokenizer.empty() && !notes["tokenizer_folder"].empty()) {
    config.tokenizer = has_tokenizer(notes["tokenizer_folder"]) ? notes["tokenizer_folder"] : exported.string();
    require(has_tokenizer(config.tokenizer), "the run's tokenizer, ", notes["tokenizer_folder"],
            ", is gone; give --tokenizer, with the run's --add-tokens and --chat-template if it had any");
  }
  if (notes.contains("end_tokens")) detail::Json::parse(notes["end_tokens"]).get_to(config.taught_end_tokens);
  if (decoder_preset(options.model)) config.context_length = detail::parse_integer<Index>(notes["--seq"], source);
  return config;
}

/// A checkpoint that lacks its base is loaded over that, on the CPU and in the run's precision.
void export_over_base(Checkpoint& checkpoint, const Options& options) {
  Notes& notes = checkpoint.info.notes;
  const std::string source = checkpoint.path.string();
  SessionSettings settings{.config = origin_of(checkpoint, options),
                           .tuning = {.nf4 = !notes["--quantize"].empty()},
                           .bf16 = notes["--dtype"] == "bf16",
                           .seed = detail::parse_integer<std::uint64_t>(notes["--seed"], source)};
  if (HubConfig& config = settings.config; !config.folder.empty()) {
    require(!detail::lies_within(config.folder, options.out), "--out holds the run's base, ", config.folder.string(),
            ", which its checkpoints do not; choose another folder");
    const HubConfig base = read_hub_config(config.folder);
    config.quantised = base.quantised;
    config.new_tokens = config.decoder.shape.vocabulary - base.decoder.shape.vocabulary;
  }
  const SafetensorsReader file(checkpoint.path);
  const auto has = [&](const std::string& name) { return file.entries().contains(detail::weight_prefix + name); };
  if (!notes["--lora"].empty()) {
    settings.tuning.lora = lora_from(notes["--lora"], source);
    settings.tuning.targets = {{"the checkpoint's adapters", [&](const WeightInfo& weight) {
                                  return has(detail::factor_name(weight.name, 'A', false)) ||
                                         has(detail::factor_name(weight.name, 'A', true));
                                }}};
    settings.tuning.trained = {
        {"the checkpoint's weights", [&](const WeightInfo& weight) { return has(weight.name); }}};
  }
  const auto session = open_loaded_session(settings);
  session->load_checkpoint_weights(checkpoint.path);
  settings.tuning.lora && !options.merge ? session->export_adapter_to(options.out) : session->export_to(options.out);
}

void merge_adapter(Options options) {
  options.device = "cpu";
  // Where the type is not known, fp32 loses nothing.
  const bool finer = options.export_dtype == "fp32" || options.export_dtype == "fp16";
  options.dtype = detail::model_named(options.model).dtype == "bfloat16" && !finer ? "bf16" : "fp32";
  SessionSettings settings = session_settings(options);
  settings.config.tokenizer = tokenizer_named(options);
  open_loaded_session(settings)->export_to(options.out);
  std::cerr << "saved " << options.out.string() << '\n';
}

}  // namespace

int export_model(const Options& options) {
  require(options.overwrite || !exists(options.out) || is_empty(options.out), "--out ", options.out.string(),
          " is not empty; choose another folder, or give --overwrite");
  if (!options.adapter.empty()) {
    for (const std::filesystem::path& source : {std::filesystem::path(options.model), options.adapter})
      require(!detail::lies_within(source, options.out), "--out holds ", source.string(), "; choose another folder");
    merge_adapter(options);
    return 0;
  }
  require(!detail::lies_within(options.run, options.out), "--out ", options.out.string(),
          " holds the run itself; choose another folder");
  Checkpoint checkpoint = choose_checkpoint(options);
  require(!options.merge || checkpoint.info.notes.contains("--lora"), "--merge: the run has no adapters");
  if (checkpoint.info.base) {
    export_over_base(checkpoint, options);
  } else {
    export_checkpoint(checkpoint.path, options.out, origin_of(checkpoint, options), options.overwrite);
  }
  std::cerr << "saved " << options.out.string() << " from step " << checkpoint.info.steps << '\n';
  return 0;
}

}  // namespace laminate::cli
