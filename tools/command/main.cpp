/// The command line of `laminate`. docs/trainer.md is its manual.

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <iostream>
#include <laminate/io/json.hpp>
#include <laminate/memory/host.hpp>

#include "options.hpp"

namespace laminate::cli {
namespace {

/// Accepts a number of type T from `least` to `most`. Unlike CLI::Range, it refuses NaN.
template <class T>
  requires std::is_arithmetic_v<T>
CLI::Validator within(T least, T most) {
  const auto check = [=](std::string& text) {
    T value{};
    const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (status != std::errc{} || end != text.data() + text.size() || !(value >= least && value <= most)) {
      return message("must be a ", std::integral<T> ? "whole " : "", "number from ", least, " to ", most, ", but is ",
                     text);
    }
    if constexpr (std::integral<T>) text = std::to_string(value);  // or CLI11 would read 010 as octal
    return std::string();
  };
  return {check, ""};
}

CLI::Validator count_from(Index least) { return within<Index>(least, INT32_MAX); }
CLI::Validator non_negative() { return within(0.0, 1e30); }
CLI::Validator fraction() { return within(0.0, 0.999999); }

/// An unset shell variable must not pass for an option that was left out.
CLI::Validator not_empty() {
  return {[](const std::string& text) { return std::string(text.empty() ? "is empty, but must name a file" : ""); },
          ""};
}

/// Turns "22GiB" or "1.5 GB" into bytes. CLI11's sizes take no fractions, so it is asked only for the unit's worth.
CLI::Validator byte_size() {
  const auto convert = [](std::string& text) {
    auto refusal = "must be a size such as 22GiB or 500MB, but is " + text;
    double count = 0;
    std::string unit = message(1, std::from_chars(text.data(), text.data() + text.size(), count).ptr);
    try {
      CLI::AsSizeValue(/*kb_is_1000=*/true)(unit);
    } catch (const CLI::ValidationError&) {
      return refusal;
    }
    const double bytes = count * std::stod(unit);
    if (!(bytes >= 1 && bytes < 1e18)) return refusal;
    text = std::to_string(std::llround(bytes));
    return std::string();
  };
  return {convert, ""};
}

void add_base_options(CLI::App& command, Options& o) {
  command.add_option("--adapter", o.adapter, "A PEFT folder, to load over --model")->check(not_empty());
  command.add_option("--quantize", o.quantize, "Hold the blocks' projections in 4 bits, frozen")
      ->check(CLI::IsMember({"nf4"}));
}

void add_model_options(CLI::App& command, Options& o) {
  command.add_option("--model", o.model, "A Hugging Face folder, a config.json, or a preset: tiny, 135m, 1b, 7b")
      ->required();
  add_base_options(command, o);
  command.add_option("--device", o.device, "By default the GPU, if there is one")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  command.add_option("--dtype", o.dtype, "By default fp32 on the CPU or for a float32 model, else bf16")
      ->check(CLI::IsMember({"fp32", "bf16"}));
  command.add_flag("--tf32", o.tf32, "Let fp32 GEMMs on the GPU round their operands to TF32");
  command.add_flag("--portable", o.portable, "Run the portable GPU kernels, even on Hopper");
  command.add_flag("--deterministic", o.deterministic, "Make a GPU run repeat bit for bit");
  command
      .add_option("--memory-limit", o.memory_limit,
                  "Fit within this, such as 22GiB; by default, what the device has free")
      ->transform(byte_size());
  command.add_option("--seed", o.seed, "Of fresh weights, shuffling, rounding and sampling")
      ->transform(within<std::uint64_t>(0, UINT64_MAX));
}

CLI::Option* add_data_options(CLI::App& command, Options& o) {
  command.add_option("--batch", o.batch, "Rows in each micro-batch")->transform(count_from(1));
  command.add_option("--seq", o.seq, "Predictions in each window of a token stream")->transform(count_from(1));
  return command
      .add_option("--data", o.data,
                  "Files, folders or patterns: tokens in .safetensors, .npy or .bin; any other file is raw bytes")
      ->check(not_empty());
}

void add_exported_options(CLI::App& command, Options& o) {
  command
      .add_option("--export-dtype", o.export_dtype,
                  "Of the exported weights; source is the type that --model's config names. By default, training's")
      ->check(CLI::IsMember({"source", "fp32", "bf16", "fp16"}));
  command.add_option("--tokenizer", o.tokenizer, "The folder whose tokenizer is exported; by default the model's")
      ->check(CLI::ExistingDirectory);
}

void add_tuning_options(CLI::App& command, Options& o) {
  auto* lora = command.add_option("--lora", o.lora, "Train adapters of this rank, and write them to --out's adapter/")
                   ->transform(count_from(1))
                   ->excludes("--adapter");
  command.add_option("--lora-alpha", o.lora_alpha, "Adapters are scaled by this over the rank; by default, the rank")
      ->check(within(1e-9, 1e9))
      ->needs(lora);
  command.add_flag("--rslora", o.rslora, "Scale them by alpha over the rank's square root instead");
  command.add_option("--lora-dropout", o.lora_dropout, "Of their inputs")->check(fraction())->needs(lora);
  command
      .add_option("--lora-targets", o.lora_targets,
                  "The modules to adapt, as q_proj,v_proj; by default all-linear, the blocks' projections")
      ->delimiter(',')
      ->needs(lora);
  command.add_option("--modules-to-save", o.modules_to_save, "Whole modules that train beside them, as lm_head,norm")
      ->delimiter(',')
      ->needs(lora);
  command.add_flag("--merge", o.merge, "Also write --out's model/, with the adapters merged in");
  command.add_option("--freeze", o.freeze, "Patterns of weights that do not train, such as 'model.embed_tokens.*'");
}

CLI::Option* add_training_options(CLI::App& command, Options& o) {
  add_exported_options(command, o);
  add_tuning_options(command, o);
  command.add_option("--vocabulary", o.vocabulary, "Give the model new tokens, until it has this many")
      ->transform(count_from(1));
  command.add_option("--steps", o.steps, "Stop after this many steps")->transform(count_from(1));
  command.add_option("--epochs", o.epochs, "Stop after this many passes over the data")->transform(count_from(1));
  command.add_option("--accumulate", o.accumulate, "Micro-batches in each step")->transform(count_from(1));
  command.add_flag("--no-shuffle", o.no_shuffle, "Take rows in file order");
  command.add_option("--optimizer", o.optimizer)->check(CLI::IsMember({"adamw", "sgd", "muon"}))->capture_default_str();
  command.add_option("--moments", o.moments, "The optimizer's state: in the weights' type, or in 8 bits")
      ->check(CLI::IsMember({"full", "8bit"}))
      ->capture_default_str();
  command.add_flag("--fp8", o.fp8, "Run the blocks' GEMMs in FP8, where they are large enough to gain");
  command.add_option("--fp8-weights", o.fp8_weights,
                     "Patterns of weights to run in FP8 whatever their size; implies --fp8");
  command
      .add_option("--lr", o.lr, "The peak learning rate; the default suits fresh weights, pretrained ones or adapters")
      ->check(non_negative());
  command.add_option("--schedule", o.schedule)
      ->check(CLI::IsMember({"constant", "linear", "cosine", "wsd"}))
      ->capture_default_str();
  command.add_option("--warmup", o.warmup, "Steps over which the rate rises")->transform(count_from(0));
  command.add_option("--decay", o.decay, "Of wsd: the last steps, over which the rate falls; by default a fifth")
      ->transform(count_from(1));
  command.add_option("--min-lr", o.min_lr, "The rate that the schedule falls towards")->check(non_negative());
  command.add_option("--momentum", o.momentum, "Of sgd")->check(fraction());
  command.add_option("--betas", o.betas, "Of adamw, as B1,B2")->delimiter(',')->expected(2)->check(fraction());
  command.add_option("--eps", o.eps, "Of adamw")->check(within(1e-30, 1e30));
  command.add_option("--weight-decay", o.weight_decay, "It skips norms and biases")->check(non_negative());
  command.add_option("--clip", o.clip, "The largest global gradient norm; 0 for no clipping")
      ->check(non_negative())
      ->capture_default_str();
  command
      .add_option("--recompute", o.recompute, "How many blocks run again in backward; by default, as the memory needs")
      ->transform(count_from(0));
  command
      .add_option("--offload", o.offload,
                  "The share of the moments kept in host memory; by default, as the GPU's needs")
      ->check(within(0.0, 1.0));
  command
      .add_option("--sum-dtype", o.sum_dtype,
                  "Of gradients that are accumulated or stored; by default bf16 for large bf16 matrices")
      ->check(CLI::IsMember({"fp32", "bf16"}));
  command.add_option("--collectives", o.collectives, "Under mpirun; by default nccl if each rank has its own GPU")
      ->check(CLI::IsMember({"nccl", "mpi"}));
  command.add_option("--reduce", o.reduce, "Under mpirun, the type in which gradients travel; by default fp32")
      ->check(CLI::IsMember({"fp32", "bf16"}));
  command
      .add_option("--sum-gradients", o.sum_gradients,
                  "Under mpirun with --accumulate: sharded, the default, saves memory, and whole saves communication")
      ->check(CLI::IsMember({"sharded", "whole"}));
  command.add_option("--timeout", o.timeout, "Under mpirun, the seconds after which a silent rank ends the job")
      ->check(within(1e-3, 1e9))
      ->capture_default_str();
  auto* eval_data =
      command.add_option("--eval-data", o.eval_data, "Held-out data, scored first, every --eval-every steps, and last")
          ->check(not_empty());
  command.add_option("--eval-every", o.eval_every)->transform(count_from(1))->needs(eval_data);
  command.add_option("--save-every", o.save_every, "Steps between checkpoints; 0 for only the last")
      ->transform(count_from(0))
      ->capture_default_str();
  command.add_option("--keep", o.keep, "How many of the last checkpoints stay; 2, or as before --resume")
      ->transform(count_from(1));
  command.add_flag("--keep-best", o.keep_best, "Also keep the checkpoint with the lowest held-out loss");
  command.add_option("--pipe-log", o.pipe_log, "A shell command that reads each new line of the log");
  command.add_flag("--resume", o.resume, "Continue from the checkpoint in --out, if there is one");
  command.add_flag("--overwrite", o.overwrite, "Replace the log, checkpoints and model of the run in --out");
  return command.add_option("--out", o.out, "The folder for log.jsonl, the checkpoints and the final model");
}

/// Their names start with `prefix`. The two that give prompts go into `start`.
void add_sampling_options(CLI::App& command, CLI::App& start, Options& o, const std::string& prefix) {
  auto* text =
      start
          .add_option(prefix + "prompt", o.prompts, "Text, for a model whose vocabulary is bytes; once for each prompt")
          ->allow_extra_args(false);
  auto* ids = start.add_option(prefix + "ids", o.ids, "Tokens, as 1,2,3")->delimiter(',')->transform(count_from(0));
  ids->excludes(text);
  command.add_option(prefix + "lengths", o.lengths, "Cut the ids into prompts of these lengths, as 2,1")
      ->delimiter(',')
      ->transform(count_from(1))
      ->needs(ids);
  command.add_option(prefix + "tokens", o.tokens, "The most tokens to add")
      ->transform(count_from(0))
      ->capture_default_str();
  command.add_option(prefix + "temperature", o.temperature, "0 takes the likeliest token")
      ->check(non_negative())
      ->capture_default_str();
  command.add_option(prefix + "top-k", o.top_k, "Draw from only so many of the likeliest tokens; 0 for all")
      ->transform(count_from(0));
  command
      .add_option(prefix + "top-p", o.top_p, "Draw from only the likeliest tokens whose probabilities add up to this")
      ->check(within(1e-9, 1.0));
  command.add_flag(prefix + "no-cache", o.no_cache, "Run the whole text for each token, with no key/value cache");
  command.add_option(prefix + "stop", o.stop, "Tokens that end the text, beside the model's own")
      ->delimiter(',')
      ->transform(count_from(0));
}

/// A run's options for samples mean nothing without a prompt, and without held-out data.
void check_samples(const CLI::App& command, const Options& o) {
  for (const CLI::Option* option : command.parse_order()) {
    if (!option->get_name().starts_with("--sample-")) continue;
    if (o.eval_data.empty()) throw CLI::RequiresError(option->get_name(), "--eval-data");
    if (o.prompts.empty() && o.ids.empty())
      throw CLI::RequiresError(option->get_name(), "--sample-prompt or --sample-ids");
  }
}

void add_export_options(CLI::App& command, Options& o) {
  auto* run = command.add_option("--run", o.run, "The --out of a run, finished or not")->check(not_empty());
  command.add_option("--out", o.out, "The Hugging Face folder to write, or for adapters the PEFT folder")
      ->required()
      ->check(not_empty());
  command.add_option("--step", o.step, "Take this step's checkpoint; by default the newest that is whole")
      ->transform(count_from(1))
      ->needs(run);
  command.add_flag("--best", o.best, "Take the checkpoint that --keep-best has kept");
  auto* model = command.add_option("--model", o.model, "The run's model, if it has moved, or the base of --adapter");
  add_base_options(command, o);
  command.get_option("--adapter")->excludes(run)->needs(model);
  command.get_option("--quantize")->needs("--adapter");
  command.add_flag("--merge", o.merge, "Write a whole model, with the adapters merged in");
  add_exported_options(command, o);
  command.add_flag("--overwrite", o.overwrite, "Replace the model in --out");
}

/// CLI11's own `needs` and `excludes` would count `--flag=false` as given.
void check_flags(const Options& o, bool exports) {
  if (exports && o.run.empty() && (o.adapter.empty() || o.best)) throw CLI::RequiredError("--run");
  if (exports && !o.adapter.empty() && !o.merge) throw CLI::RequiresError("--adapter", "--merge");
  if (!exports && o.merge && !o.has_adapter()) throw CLI::RequiresError("--merge", "--lora or --adapter");
  if (o.rslora && !o.lora) throw CLI::RequiresError("--rslora", "--lora");
  if (o.keep_best && o.eval_data.empty()) throw CLI::RequiresError("--keep-best", "--eval-data");
  if (o.resume && o.overwrite) throw CLI::ExcludesError("--resume", "--overwrite");
  if (o.best && o.step) throw CLI::ExcludesError("--step", "--best");
}

/// What options.json holds. `patch` names a JSON merge patch, by which the Python front puts in its own options.
std::string record_of(const CLI::App& command, const std::string& patch) {
  detail::Json record = detail::Json::object();
  for (const CLI::Option* option : command.parse_order()) {
    const auto& values = option->results();
    detail::Json& value = record[option->get_lnames().front()];
    value = option->get_expected_max() == 0 ? detail::Json(option->as<bool>())
            : values.size() == 1            ? detail::Json(values.front())
                                            : detail::Json(values);
  }
  if (!patch.empty()) record.merge_patch(detail::read_object(patch));
  for (const char* once : {"record", "out", "resume", "overwrite"}) record.erase(once);
  return record.dump(2, ' ', false, detail::Json::error_handler_t::replace) + '\n';
}

void prepare_descriptors() {
  // A closed standard stream would otherwise become the first file that is opened. Writing to it still fails.
  for (int descriptor = 0; descriptor <= STDERR_FILENO; ++descriptor) {
    if (::fcntl(descriptor, F_GETFD) < 0) ::open("/dev/null", O_RDONLY);
  }
  // Each of a corpus's files stays open.
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
}

int run(int argc, char** argv) {
  prepare_descriptors();
  Options options;
  CLI::App app("Trains, scores and samples language models.", "laminate");
  app.set_version_flag("--version", LAMINATE_VERSION);
  app.add_flag_callback(
      "--built-with", [] { throw CLI::CallForVersion(LAMINATE_BUILT_WITH, 0); }, "Print the back ends, and exit");
  bool parse_only = false;
  app.add_flag("--parse-only", parse_only)->group("");  // for the Python front, before its slow work
  app.require_subcommand(1);
  const auto command = [&](const char* name, const char* about) {
    CLI::App* added = app.add_subcommand(name, about);
    add_model_options(*added, options);
    return added;
  };
  CLI::App* training = command("train", "Train a model, and export it as a Hugging Face folder");
  add_data_options(*training, options)->required();
  add_training_options(*training, options)->required();
  std::string record_patch;
  training->add_option("--record", record_patch)->group("");
  CLI::App* scoring = command("eval", "Print the mean loss on a data file");
  add_data_options(*scoring, options)->required();
  CLI::App* planning = command("plan", "Print the memory that train would take; it needs no GPU");
  add_data_options(*planning, options);
  add_training_options(*planning, options);
  planning->add_option("--ranks", options.ranks, "Plan for each of this many processes")->transform(within(1, 1 << 20));
  planning->add_flag("--json", options.json, "Print JSON instead of a table");
  for (CLI::App* own : {training, planning}) add_sampling_options(*own, *own, options, "--sample-");
  CLI::App* generating = command("generate", "Continue a prompt");
  add_sampling_options(*generating, *generating->add_option_group("Prompt")->require_option(1), options, "--");
  CLI::App* exporting = app.add_subcommand("export", "Make a Hugging Face folder from a run's checkpoint");
  add_export_options(*exporting, options);

  try {
    const std::string verb = argc > 1 ? argv[1] : "-";
    if (!verb.starts_with('-') && app.get_subcommands([&](CLI::App* own) { return own->get_name() == verb; }).empty())
      throw CLI::ValidationError(verb, "the commands are train, eval, plan, generate and export");
    app.parse(argc, argv);
    check_flags(options, exporting->parsed());
    check_samples(*app.get_subcommands().front(), options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (parse_only) return 0;
  if (training->parsed()) options.record = record_of(*training, record_patch);
  World world(options.timeout);
  try {
    const auto alone = [&] {
      if (exporting->parsed()) return export_model(options);
      return scoring->parsed() ? eval(options) : planning->parsed() ? plan(options, world) : generate(options);
    };
    const int status = training->parsed() ? train(options, world) : world.leads() ? alone() : 0;
    require(static_cast<bool>(std::cout.flush()), "cannot write to standard output");
    world.finish();
    return status;
  } catch (const std::bad_alloc&) {
    world.fail(message("the host is out of memory, which is limited by ", host_memory().limited_by).c_str());
    return 1;
  } catch (const std::exception& error) {
    world.fail(error.what());
    return 1;
  }
}

}  // namespace
}  // namespace laminate::cli

int main(int argc, char** argv) try { return laminate::cli::run(argc, argv); } catch (const std::exception& error) {
  std::cerr << "laminate: " << error.what() << '\n';
  return 1;
}
