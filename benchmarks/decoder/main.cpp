/// Times a decoder's steps. `decoder --help` lists the options.

#include <chrono>
#include <iostream>
#include <list>

#include "../common/cases.hpp"
#include "../common/gpu.hpp"
#include "../common/options.hpp"
#include "comparison.hpp"
#include "sweep.hpp"

namespace laminate::bench {

#ifndef LAMINATE_WITH_CUDA
Measurement run_decoder_on_cuda(benchmark::State& /*state*/, const DecoderCase& /*task*/) { refuse_without_cuda(); }
#endif

namespace {

struct Options {
  std::string model = "7b";
  Index batch = 1;
  Index seq = 1024;
  Index accumulate = 1;
  std::string device;
  std::filesystem::path json;
  double deadline = INFINITY;
  std::size_t memory_limit = no_limit;
  double peak_tflops = 0;
};

/// NVIDIA's figure for dense bf16 GEMMs, or 0 for a card that is not listed.
double listed_tflops(const std::string& card) {
  constexpr std::pair<const char*, double> cards[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835},
                                                      {"H100", 989},      {"H200", 989},     {"A100", 312}};
  for (const auto& [name, tflops] : cards) {
    if (card.find(name) != std::string::npos) return tflops;
  }
  return 0;
}

int iterations(const DecoderCase& task) {
  if (task.steps_in_a_row() > 1) return 1;
  return task.variant == "cpu" || offloads(task.work) ? 5 : 10;
}

/// Registers cases, and keeps what they measure.
class Suite {
public:
  explicit Suite(Options options) : options_(std::move(options)) {}

  void add_standard_cases() {
    add_shape("7b", 1, 1024, on_gpu(), all_work());
    add_shape("7b", 1, 1024, {"cuda", "portable"}, {Work::adamw8, Work::clip8});
    add_shape("7b", 1, 4096, on_gpu(), {Work::adamw});
    add_shape("7b", 1, 4096, {"cuda", "portable"}, {Work::fp8});
    add_shape("7b", 1, 1024, {"cuda"}, {Work::fp8});
    add_shape("1b", 4, 2048, {"cuda"}, {Work::fp8, Work::muon});
    add_shape("135m", 16, 2048, {"cuda"}, {Work::muon});
    add_shape("7b", 4, 2048, {"cuda", "portable"}, {Work::offload, Work::clip_offload});
    add_shape("1b", 4, 2048, on_gpu(), {Work::adamw});
    add_shape("135m", 16, 2048, on_gpu(), {Work::adamw});
    add_shape("qwen2.5-7b", 4, 1024, {"cuda"}, {Work::adamw, Work::clip, Work::adamw8, Work::clip8, Work::fp8_clip});
    add_shape("qwen2.5-7b", 4, 1024, {"cuda"}, {Work::clip, Work::fp8_clip}, 4);
    add_shape("qwen2.5-7b", 1, 1024, {"cuda"}, {Work::clip}, 8);
    add_shape("qwen2.5-7b", 4, 2048, {"cuda"}, {Work::offload});
    add_shape("qwen2.5-1.5b", 16, 1024, {"cuda"}, {Work::adamw, Work::clip, Work::fp8_clip});
    add_shape("7b", 4, 2048, {"cuda"}, {Work::lora, Work::lora_clip, Work::lora_dropout, Work::lora_fp8});
    add_shape("7b", 2, 2048, {"cuda"}, {Work::qlora});
    add_shape("7b", 1, 1024, {"cuda"}, {Work::lora});
    add_shape("1b", 4, 2048, {"cuda", "portable"}, {Work::lora});
    add_shape("qwen3-1.7b", 8, 2048, {"cuda"}, {Work::clip});
    add_shape("qwen3.5-2b", 8, 2048, {"cuda"}, {Work::clip});
    add_shape("qwen3.5-2b", 4, 2048, {"cuda"}, {Work::clip});  // at 8, PyTorch runs out of memory
    add_shape("gemma3-1b", 8, 2048, {"cuda"}, {Work::clip});
    add_shape("qwen3-30b-a3b-4-layers", 4, 2048, {"cuda"}, {Work::clip});
    add_shape("135m", 1, 256, {"cpu"}, {Work::adamw});
    add_shape("tiny", 2, 48, {"cpu"}, all_work());
    add_shape("tiny", 4, 24, {"cpu"}, {Work::lora, Work::qlora});
    for (const DecoderCase& task : sweep_.cases()) {
      add_case(task.name(), iterations(task),
               [this, task](benchmark::State& state) { sweep_.record(task, run(state, task).ms); });
    }
  }

  void add_chosen_cases() {
    const bool cpu = options_.device == "cpu" || (options_.device.empty() && gpu_.empty());
    require(cpu || !gpu_.empty(), "--device is cuda, but there is no usable GPU");
    add_shape(options_.model, options_.batch, options_.seq, cpu ? Variants{"cpu"} : on_gpu(),
              options_.accumulate > 1 ? std::vector{Work::adamw, Work::clip} : all_work(), options_.accumulate);
  }

  void print_comparisons(std::ostream& out) const {
    for (const Comparison& comparison : comparisons_) comparison.print(out);
    sweep_.print(out);
  }

private:
  using Variants = std::vector<std::string>;
  static Variants on_gpu() { return {"cuda", "own", "cudnn", "portable"}; }
  static std::vector<Work> all_work() { return {Work::forward, Work::frozen, Work::ckpt, Work::adamw, Work::clip}; }

  void add_shape(const std::string& name, Index batch, Index length, const Variants& variants,
                 const std::vector<Work>& works, Index micro_batches = 1) {
    require(batch <= INT32_MAX / length / micro_batches, "--accumulate × --batch × --seq must be below 2^31 tokens");
    const DecoderModel model = find_model(name);
    const bool cpu = variants.front() == "cpu";
    detail::Json subject{{"device", cpu ? "cpu" : gpu_},
                         {"model", model.name},
                         {"batch", batch},
                         {"seq", length},
                         {"dtype", cpu ? "fp32" : "bf16"}};
    if (micro_batches > 1) subject["accumulate"] = micro_batches;
    Comparison& comparison = comparisons_.emplace_back(subject, options_.json);
    for (const std::string& variant : variants) {
      for (const Work work : works) {
        const DecoderCase task{variant, model, batch, length, work, options_.memory_limit, micro_batches};
        add_case(task.name(), iterations(task),
                 [this, task, &comparison](benchmark::State& state) { comparison.record(task, run(state, task)); });
      }
    }
  }

  Measurement run(benchmark::State& state, const DecoderCase& task) const {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    require(elapsed.count() < options_.deadline, "skipped: the deadline of ", options_.deadline, " s has passed");
    const bool cpu = task.variant == "cpu";
    const Measurement measured = cpu ? run_decoder_on_cpu(state, task) : run_decoder_on_cuda(state, task);
    const double tflops = task.flops() / measured.ms / 1e9;
    state.counters["tokens_per_s"] = static_cast<double>(task.rows() * task.length) / measured.ms * 1e3;
    state.counters["tflops"] = tflops;
    const double peak = options_.peak_tflops > 0 || cpu ? options_.peak_tflops : listed_tflops(gpu_);
    if (peak > 0) state.counters["matmul_peak_share"] = tflops / peak;
    return measured;
  }

  Options options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string gpu_ = gpu_facts().name;
  std::list<Comparison> comparisons_;
  Sweep sweep_;
};

int decoder_main(int argc, char** argv) {
  Options options;
  CLI::App app(
      "Times a decoder's forward, frozen, ckpt, adamw and clip steps, in bf16 on a GPU and in fp32 on the CPU.\n"
      "Google Benchmark's options apply too, such as --benchmark_filter=REGEX and --benchmark_list_tests.");
  app.add_option("--deadline", options.deadline, "Skip the cases that have not started after this many seconds")
      ->check(CLI::Range(0.0, 1e9));
  app.add_option("--memory-limit", options.memory_limit, "Skip the cases that need more bytes, saying how many")
      ->check(CLI::Range(Index{0}, Index{INT64_MAX}));
  app.add_option("--peak-tflops", options.peak_tflops, "The device's matmul peak; known for the A100, H100 and H200")
      ->check(CLI::Range(1e-3, 1e9));
  auto* chosen = app.add_option_group("One shape", "Any of these replaces the standard cases with those of one shape");
  chosen
      ->add_option("--model", options.model,
                   "A preset, a model of the standard cases, a Hugging Face folder or a config.json")
      ->capture_default_str();
  chosen->add_option("--batch", options.batch, "Sequences in a step")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  chosen->add_option("--seq", options.seq, "Tokens in a sequence")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  chosen->add_option("--accumulate", options.accumulate, "Micro-batches in a step; above 1, only adamw and clip run")
      ->check(CLI::Range(1, INT32_MAX))
      ->capture_default_str();
  chosen->add_option("--device", options.device, "By default, cuda if there is a GPU")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  chosen->add_option("--json", options.json,
                     "Merge the results, and the attention back ends' comparison, into this file");
  app.name("decoder");
  if (const auto status = parse_options(app, argc, argv)) return *status;

  Suite suite(options);
  if (chosen->count_all() > 0) {
    suite.add_chosen_cases();
  } else {
    suite.add_standard_cases();
  }
  const int status = run_registered();
  suite.print_comparisons(std::cerr);
  return status;
}

}  // namespace
}  // namespace laminate::bench

int main(int argc, char** argv) { return laminate::bench::guarded_main(argc, argv, laminate::bench::decoder_main); }
