#include "support/mixer_cases.hpp"

namespace laminate::test {

HostMatrix<double> pattern(Index rows, Index cols, std::uint32_t seed) {
  HostMatrix<double> matrix(rows, cols);
  for (std::uint32_t index = seed * 1'000'003; double& value : matrix.values) {
    std::uint32_t n = index++;
    for (int round = 0; round < 2; ++round) n = (n ^ (n >> 15U)) * 0x45d9f3bU;
    value = (static_cast<double>(n >> 25U) - 64) / 32;
  }
  return matrix;
}

HostMatrix<Token> MixerBatch::positions() const {
  HostMatrix<Token> result(sequences, length);
  for (Index row = 0; Token& position : result.values)
    position = static_cast<Token>((row++ + 3) % std::max<Index>(document, 1));
  return result;
}

template <class Mixer>
MixerResults exact_mixer(const Mixer& mixer, const MixerBatch& batch) {
  Cpu cpu({.poison = true});
  auto model = make_model<double>(cpu, mixer);
  for (const auto& weight : model.weights()) model.set(weight.name, model.template get<bf16>(weight.name));
  return run_mixer(model, batch);
}

template MixerResults exact_mixer(const RgLru<>&, const MixerBatch&);
template MixerResults exact_mixer(const Samu<>&, const MixerBatch&);
template MixerResults exact_mixer(const Blend&, const MixerBatch&);

void expect_close(const MixerResults& actual, const MixerResults& expected, double tolerance, const std::string& what) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, values] : expected) {
    double floor = 1e-30;
    if (name.ends_with("amplitude")) {
      for (const double value : expected.at(name.substr(0, name.find('_')) + "_direction"))
        floor = std::hypot(floor, value);
    }
    EXPECT_LT(relative_error(actual.at(name), values, floor), tolerance) << what << ": " << name;
  }
}

}  // namespace laminate::test
