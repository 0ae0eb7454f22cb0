#pragma once
/// The command line, as parsed. What is left empty gets its default once the model is known.

#include <array>
#include <filesystem>
#include <laminate/core/extent.hpp>
#include <optional>
#include <string>
#include <vector>

#include "world.hpp"

namespace laminate::cli {

struct Options {
  std::string model;
  std::filesystem::path tokenizer;
  Index vocabulary = 0;
  std::string export_dtype;
  std::filesystem::path adapter;
  std::string quantize;
  std::string device;
  std::string dtype;
  bool tf32 = false;
  bool portable = false;
  bool deterministic = false;
  std::optional<std::size_t> memory_limit;
  std::uint64_t seed = 0;

  std::vector<std::filesystem::path> data;
  std::optional<Index> batch;
  std::optional<Index> seq;
  Index accumulate = 1;
  bool no_shuffle = false;

  std::filesystem::path out;
  std::optional<Index> steps;
  std::optional<Index> epochs;
  std::optional<Index> lora;
  std::optional<double> lora_alpha;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets;
  std::vector<std::string> modules_to_save;
  std::vector<std::string> freeze;
  std::string optimizer = "adamw";
  std::string moments = "full";
  bool rslora = false;
  bool merge = false;
  bool fp8 = false;
  std::vector<std::string> fp8_weights;
  std::string schedule = "cosine";
  std::optional<Index> warmup;
  std::optional<Index> decay;
  std::optional<double> lr;
  double min_lr = 0;
  double momentum = 0;
  std::vector<double> betas;
  std::optional<double> eps;
  std::optional<double> weight_decay;
  double clip = 1;
  std::optional<Index> recompute;
  std::optional<double> offload;
  std::string collectives;
  std::string sum_dtype;
  std::string reduce;
  std::string sum_gradients;
  double timeout = Ranks::default_timeout.count();
  std::vector<std::filesystem::path> eval_data;
  std::optional<Index> eval_every;
  Index save_every = 500;
  std::optional<Index> keep;
  bool keep_best = false;
  bool resume = false;
  bool overwrite = false;
  std::string pipe_log;
  std::string record;  ///< the options as given, in JSON

  std::filesystem::path run;
  std::optional<Index> step;
  bool best = false;

  std::optional<int> ranks;
  bool json = false;

  bool no_cache = false;
  std::vector<std::string> prompts;
  std::vector<Index> ids;
  std::vector<Index> lengths;  ///< of the prompts that `ids` holds
  std::vector<Index> stop;
  Index tokens = 128;
  double temperature = 0.8;
  Index top_k = 0;
  double top_p = 1;

  bool has_adapter() const { return lora || !adapter.empty(); }
};

/// Each returns the exit status, or throws an Error.
int train(const Options& options, const World& world);
int eval(const Options& options);
int plan(const Options& options, const World& world);
int export_model(const Options& options);
int generate(const Options& options);

}  // namespace laminate::cli
