/// The command line of capture_explorer. The rest is explorer.hpp.

#include <CLI/CLI.hpp>

#include "explorer.hpp"

#ifndef LAMINATE_WITH_CUDA
bool explorer::has_gpu() { return false; }
explorer::Json explorer::explore_on_gpu(const Settings& /*settings*/) {
  throw Error("this program was built without CUDA");
}
#endif

namespace explorer {
namespace {

int run(std::vector<std::string> arguments) {
  Settings settings{.reference = LAMINATE_TWO_BLOCKS};
  std::string backend = has_gpu() ? "graph" : "plain";
  std::filesystem::path json_out;
  CLI::App app("Shows what splits a step's graph, what has it captured again, and that the results stay the same.",
               "capture_explorer");
  app.add_option("--seed", settings.seed, "Of the weights and the data")->check(CLI::NonNegativeNumber);
  app.add_option("--backend", backend,
                 "graph needs a GPU; plain launches each operation, on the CPU if there is no GPU")
      ->check(CLI::IsMember({"plain", "graph"}))
      ->capture_default_str();
  app.add_option("--json-out", json_out, "Write the report to this file too");
  app.add_option("--reference", settings.reference, "PyTorch's run of the two blocks")->capture_default_str();
  try {
    std::ranges::reverse(arguments);  // as CLI11 wants them
    app.parse(arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }

  settings.graphs = backend == "graph";
  require(has_gpu() || !settings.graphs, "--backend is graph, but there is no usable GPU");
  Json report{{"backend", backend}, {"device", has_gpu() ? "cuda" : "cpu"}};
  Cpu cpu;
  report.update(has_gpu() ? explore_on_gpu(settings) : explore(cpu, cpu, settings));
  const std::string text = report.dump(2) + '\n';
  std::cout << text;
  if (!json_out.empty()) detail::write_text(json_out, text);
  return 0;
}

}  // namespace
}  // namespace explorer

int main(int argc, char** argv) try {
  return explorer::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << "capture_explorer: " << error.what() << '\n';
  return 1;
}
