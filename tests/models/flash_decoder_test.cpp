/// Decoders whose heads and lengths reach the flash kernels, against transformers' results in
/// tests/data/flash.safetensors.

#include <laminate/models/decoder.hpp>

#include "support/back_end.hpp"
#include "support/reference.hpp"

namespace laminate::test {
namespace {

HostMatrix<float> transformers(const std::string& tensor) { return reference("flash.safetensors", tensor); }

HostMatrix<Token> transformers_tokens(const std::string& tensor) {
  const auto stored = transformers(tensor);
  HostMatrix<Token> tokens(stored.rows, stored.cols);
  std::ranges::transform(stored.values, tokens.values.begin(), [](float value) { return static_cast<Token>(value); });
  return tokens;
}

/// Returns the launches of a step.
template <class T>
std::vector<Launch> expect_as_transformers(TestDevice& device, Index head_dim, Index window, double tolerance) {
  const DecoderConfig config{
      .shape = {23, 16, 1, 2, 1, 24}, .head_dim = head_dim, .windows = {window}, .rotary = {.theta = 1e4}};
  auto model = make_model<T>(device, Decoder<>(config));
  for (const auto& weight : model.weights())
    model.set(weight.name, transformers(message(head_dim, "/weight/", weight.name)).values);
  const auto tokens = transformers_tokens("tokens");
  const auto labels = transformers_tokens("labels");

  Gradients gradients(model);
  gradients.add(CrossEntropy{}, tokens, labels);
  EXPECT_NEAR(gradients.score().loss, transformers(message(head_dim, "/loss"))(0, 0), tolerance / 5);
  for (const auto& weight : model.weights()) {
    const auto expected = transformers(message(head_dim, "/gradient/", weight.name)).values;
    EXPECT_LT(relative_error(gradients.get(weight.name), expected), tolerance) << head_dim << ": " << weight.name;
  }
  return Trainer(model, CrossEntropy{}, AdamW{}).plan(tokens, labels).launches;
}

using FlashDecoder = BackEnd;
ON_EVERY_PATH(FlashDecoder);

TEST_P(FlashDecoder, HasTheGradientsOfTransformers) {
  for (const auto& [head_dim, window] : {std::pair{64, 0}, std::pair{128, 150}}) {
    expect_as_transformers<float>(device(), head_dim, window, 1e-4);
    const auto launches = expect_as_transformers<bf16>(device(), head_dim, window, 3e-2);
    EXPECT_TRUE(runs_on(tuned_path(), launches, "attention"));
    EXPECT_TRUE(runs_on(tuned_path(), launches, "attention backward"));
  }
}

/// In fp32 the norms are passes of their own, which tests/tools checks against transformers.
TEST_P(FlashDecoder, HeadNormsInTheEpiloguesAgreeWithThoseInFp32) {
  const bool large = !TestDevice::uses_host_memory;
  const auto x = random_matrix(large ? 3 * 1111 : 30, 96, 1);
  const BatchOptions batch{.length = x.rows / 3};
  for (const Index head_dim : {8, 64, 128, 256}) {
    auto exact = make_model(device(), Attention<>({.width = 96,
                                                   .heads = 6,
                                                   .kv_heads = 2,
                                                   .head_dim = head_dim,
                                                   .qkv_bias = true,
                                                   .qk_norm = QueryKeyNorm{.offset = head_dim == 256}}));
    for (const char* name : {"q_norm.weight", "k_norm.weight"}) {
      auto values = random_matrix(1, head_dim, name[0]).values;
      for (float& value : values) value = (head_dim == 256 ? 0.0F : 1.0F) + value / 4;
      exact.set(name, values);
    }
    Gradients expected(exact);
    expected.add(MeanSquaredError{}, x, x, batch);
    for (const bool fp8 : {false, true}) {
      auto model = exact.clone<Fp8<Mixed>>();
      fp8 ? model.use_fp8("*") : model.use_bf16("*");
      Gradients gradients(model);
      gradients.add(MeanSquaredError{}, x, x, batch);
      for (const auto& weight : model.weights())
        EXPECT_LT(relative_error(gradients.get(weight.name), expected.get(weight.name)), fp8 ? 0.15 : 0.03)
            << head_dim << weight.name;
      const auto launches = Trainer(model, MeanSquaredError{}, Sgd{}).plan(x, x, batch).launches;
      const auto is_own_pass = [](const Launch& own) { return own.name.starts_with("head norm"); };
      EXPECT_EQ(std::ranges::any_of(launches, is_own_pass), !large);
    }
  }
}

}  // namespace
}  // namespace laminate::test
