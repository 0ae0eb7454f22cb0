/// Times RG-LRU, SAMU and the gated delta rule by themselves. `mixers --help` lists the options.

#include <regex>

#include "../common/cases.hpp"
#include "../common/gpu.hpp"
#include "../common/options.hpp"
#include "paired.hpp"

namespace laminate::bench {

#ifndef LAMINATE_WITH_CUDA
std::unique_ptr<MixerRun> open_mixer_on_cuda(const MixerCase& /*task*/, Pass /*largest*/) { refuse_without_cuda(); }
#endif

namespace {

std::vector<MixerShape> standard_shapes() {
  return {{4, 2048, 2048}, {1, 8192, 2560}, {1, 32768, 1024}, {1, 32768, 2048}};
}

void add_passes(const std::string& variant, const std::string& mixer, const MixerShape& shape) {
  const std::string heads = mixer == "delta" ? message(shape.key_heads, ':', shape.value_heads, 'x') : "";
  for (const Pass pass : all_passes) {
    const MixerCase task{mixer, shape, variant == "portable"};
    const auto name = message("mixers/", variant, '/', mixer, '/', shape.batch, 'x', shape.length, 'x', heads,
                              shape.width, '/', name_of(pass));
    add_case(name, variant == "cpu" ? 3 : 30, [=](benchmark::State& state) {
      (variant == "cpu" ? open_mixer_on_cpu : open_mixer_on_cuda)(task, pass)->measure(state);
    });
  }
}

void add_cases(const std::string& variant, MixerShape shape) {
  if (variant == "serial") shape.schedule = variant;
  for (const char* mixer : {"rglru", "samu"}) add_passes(variant, mixer, shape);
}

void add_delta_cases() {
  const auto add = [](const char* variant, Index batch, Index length, int key_heads, int value_heads, Index size) {
    add_passes(variant, "delta",
               {.batch = batch, .length = length, .width = size, .key_heads = key_heads, .value_heads = value_heads});
  };
  for (const Index length : {8192, 32768, 131072}) add("cuda", 1, length, 16, 32, 128);
  add("cuda", 8, 2048, 16, 16, 128);
  add("portable", 1, 8192, 16, 32, 128);
  add("cpu", 2, 128, 2, 4, 16);
}

MixerShape parse_case(const std::string& text, bool cpu) {
  std::smatch match;
  require(std::regex_match(text, match, std::regex(R"(([1-9]\d{0,8})x([1-9]\d{0,8})x([1-9]\d{0,8})(?::(.*))?)")),
          "--case ", text, " must be BATCHxLENGTHxWIDTH, such as 4x2048x2048, with an optional :schedule");
  MixerShape shape{std::stol(match[1]), std::stol(match[2]), std::stol(match[3])};
  if (match[4].matched) shape.schedule = match[4];
  require(shape.schedule == "automatic" || shape.schedule == "serial" || shape.schedule == "look-back", "--case ", text,
          ": the schedule must be automatic, serial or look-back");
  require(!cpu || shape.schedule != "look-back", "--case ", text, ": the CPU has only the serial schedule");
  require(shape.width % 16 == 0, "--case ", text, ": RG-LRU's 16 blocks must divide the width");
  return shape;
}

void run_paired(const PairedOptions& options, const std::vector<std::string>& cases, const std::string& device) {
  const GpuFacts gpu = device == "cpu" ? GpuFacts{} : gpu_facts();
  require(device != "cuda" || !gpu.name.empty(), "--device is cuda, but there is no usable GPU");
  std::vector<MixerShape> shapes = cases.empty() ? standard_shapes() : std::vector<MixerShape>{};
  for (const std::string& text : cases) shapes.push_back(parse_case(text, gpu.name.empty()));
  PairedReport report(options, gpu.name.empty() ? open_mixer_on_cpu : open_mixer_on_cuda, gpu);
  for (const MixerShape& shape : shapes) report.add(shape);
}

int mixers_main(int argc, char** argv) {
  PairedOptions options;
  std::vector<std::string> cases;
  std::string device;
  CLI::App app(
      "Times the forward and backward passes of the recurrent mixers, in bf16 with fp32 parameters.\n"
      "Google Benchmark's options apply too, such as --benchmark_filter=REGEX and --benchmark_list_tests.",
      "mixers");
  auto* paired =
      app.add_option_group("Paired", "Any of these times RG-LRU and SAMU in alternating order, by the host's clock");
  paired->add_option("--case", cases,
                     "BxLxD[:automatic|serial|look-back], once or more; by default, the standard four");
  paired->add_option("--rounds", options.rounds)->check(CLI::Range(1, 1'000'000))->capture_default_str();
  paired->add_option("--warmup", options.warmup)->check(CLI::Range(0, 1'000'000))->capture_default_str();
  paired->add_option("--repetitions", options.repetitions)->check(CLI::Range(1, 1'000'000))->capture_default_str();
  paired->add_option("--seed", options.seed)->capture_default_str();
  paired->add_option("--output", options.output, "The JSON report, which is replaced after each shape");
  paired->add_option("--device", device, "By default, cuda if there is a GPU")->check(CLI::IsMember({"cpu", "cuda"}));
  if (const auto status = parse_options(app, argc, argv)) return *status;

  if (paired->count_all() > 0) {
    require(app.remaining(true).empty(), "Google Benchmark's options do not apply to a paired run");
    run_paired(options, cases, device);
    return 0;
  }
  for (const char* variant : {"cuda", "portable", "serial"}) {
    for (const MixerShape& shape : standard_shapes()) add_cases(variant, shape);
  }
  for (const Index length : {8192, 65536, 131072}) add_cases("cuda", {1, length, 1024});
  add_cases("cpu", {2, 256, 256});
  add_delta_cases();
  return run_registered();
}

}  // namespace
}  // namespace laminate::bench

int main(int argc, char** argv) { return laminate::bench::guarded_main(argc, argv, laminate::bench::mixers_main); }
