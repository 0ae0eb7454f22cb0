/// libFuzzer's entry points, for the reader that $LAMINATE_READER names. run.sh builds and runs it.

#include "fuzz/readers.hpp"

namespace {

laminate::test::Readers& readers() {
  const char* kind = std::getenv("LAMINATE_READER");
  static laminate::test::Readers only(kind != nullptr ? kind : "");
  return only;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

/// Puts the seeds in the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  for (const std::string& seed : readers().seeds())
    laminate::detail::write_text(corpus / laminate::message("seed", +seed[0]), seed);
  return 0;
}

/// Half of the time, mends a safetensors header's length, so that a change inside the header reaches the later checks.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  size = LLVMFuzzerMutate(data, size, most);
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::size_t end = input.rfind("}}");
  if (seed % 2 == 0 || end == std::string_view::npos || end < 10 || input[9] != '{') return size;
  const std::uint64_t length = std::min(input.find_first_not_of(' ', end + 2), size) - 9;
  std::memcpy(data + 1, &length, sizeof length);
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  readers().read({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
