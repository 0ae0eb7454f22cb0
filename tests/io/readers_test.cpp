/// Seeded damage to each kind of file. This program is built with ASan and UBSan.

#include "fuzz/readers.hpp"

#include "support/values.hpp"

namespace laminate::test {
namespace {

/// One change after the first byte, mostly within a header.
std::string damaged(std::string input, RandomKey key) {
  const auto draw = [&](int which, std::size_t limit) { return key.fork(which).bits() % limit; };
  const std::size_t at = 1 + draw(0, std::min<std::size_t>(input.size() - 1, draw(1, 4) > 0 ? 1200 : SIZE_MAX));
  const std::array<std::string, 9> words{"0",  "-1", "1e99", "null", "[]", "\"\"", "4294967296", "9223372036854775807",
                                         "../"};
  const std::size_t digit = std::min(input.find_first_of("0123456789", at), input.size() - 1);
  switch (draw(2, 5)) {
    case 0:
      return input.substr(0, at);
    case 1:
      input[at] = static_cast<char>(draw(3, 256));
      return input;
    case 2:
      input[digit] = static_cast<char>('0' + draw(3, 10));
      return input;
    case 3:
      return input.erase(at, 1 + draw(3, 8));
    default:
      const std::string& word = words[draw(3, words.size())];
      // A safetensors header must grow with it.
      if (digit > 9 && input[9] == '{') input[1] = static_cast<char>(input[1] + static_cast<int>(word.size()) - 1);
      return input.replace(digit, 1, word);
  }
}

using DamagedFiles = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(Sanitized, DamagedFiles,
                         testing::Values("safetensors", "tokens", "config", "adapter", "checkpoint"),
                         [](const auto& kind) { return kind.param; });

TEST_P(DamagedFiles, AreReadRightlyOrRefusedByName) {
  Readers readers(GetParam());
  for (const std::string& seed : readers.seeds()) {
    int refused = 0;
    for (int trial = 0; trial < 300; ++trial) refused += readers.read(damaged(seed, RandomKey(trial))) ? 0 : 1;
    EXPECT_GT(refused, 100) << "file " << +seed[0];
    EXPECT_TRUE(readers.read(seed)) << "file " << +seed[0];
  }
}

TEST(Limits, AHeaderBeyondThemIsRefusedBeforeItIsParsed) {
  const ScratchFolder folder;
  const auto open = [&](const std::string& header, std::uint64_t length = 0) {
    if (length == 0) length = header.size();
    detail::write_text(folder / "f", std::string(reinterpret_cast<const char*>(&length), sizeof length) + header);
    SafetensorsReader{folder / "f"};
  };
  EXPECT_TRUE(throws([&] { open("{}", detail::most_json_bytes + 1); }, {"limit", message(detail::most_json_bytes)}));
  EXPECT_TRUE(throws([&] { open(std::string(33, '[')); }, {"nests", "32"}));
  EXPECT_TRUE(throws([&] { open(std::string(detail::most_json_items + 1, ',')); }, {"2000000 values"}));
  std::string many = "{\"0\":0";
  for (std::size_t i = 1; i <= detail::most_tensors; ++i) many += ",\"" + std::to_string(i) + "\":0";
  EXPECT_TRUE(throws([&] { open(many + '}'); }, {"100000 tensors"}));
}

TEST(Limits, ACheckpointCannotMakeItsCountsOverflow) {
  const ScratchFolder folder;
  SafetensorsWriter writer;
  for (const char* key : {"laminate_checkpoint_version", "updates", "seed"}) writer.set_metadata(key, "1");
  writer.set_metadata("steps", message(INT64_MAX));
  writer.write(folder / "f");
  EXPECT_TRUE(throws([&] { read_checkpoint_info(folder / "f"); }, {"steps", message(INT64_MAX)}));
}

}  // namespace
}  // namespace laminate::test
