/// The decoder with its sizes in the type. tests/tools holds the dynamic one against transformers.

#include <fstream>
#include <laminate/cpu/operations.hpp>
#include <laminate/io/dataset.hpp>
#include <laminate/io/json.hpp>
#include <laminate/models/any_decoder.hpp>
#include <laminate/models/hf/pretrained.hpp>
#include <laminate/optim/adamw.hpp>
#include <laminate/train/trainer.hpp>

#include "support/folder.hpp"
#include "support/reference.hpp"
#include "support/values.hpp"

namespace laminate::test {
namespace {

constexpr DecoderShape shape{.vocabulary = 23, .width = 12, .layers = 2, .heads = 2, .kv_heads = 1, .hidden = 13};
const std::filesystem::path decoders = data_folder() / "decoders";

TEST(StaticDecoder, ScoresAsTransformersDoes) {
  Cpu device({.poison = true});
  const Dataset data(TokenFile(decoders / "data.safetensors"), {.vocabulary = shape.vocabulary});
  const TokenBatch batch = data.batch(0, data.rows());
  for (const std::string variant : {"llama_biases", "mistral", "qwen2_layer_types"}) {
    auto model = make_model(device, Decoder<shape>(read_hub_config(decoders / variant).decoder));
    load_pretrained(model, decoders / variant);
    const Score score = model.evaluate(CrossEntropy{}, batch.tokens, batch.labels, batch.options());
    const auto expected = SafetensorsReader(decoders / (variant + ".expected.safetensors")).read<double>("eval");
    EXPECT_NEAR(score.loss, expected[0], 1e-5) << variant;
    EXPECT_EQ(score.targets, static_cast<Index>(expected[1])) << variant;
  }
}

TEST(StaticDecoder, IsFineTunedAndExported) {
  const ScratchFolder scratch;
  const auto folder = decoders / "mistral";
  const auto tokens = decoders / "data.safetensors";
  const auto tuned = scratch / "tuned";
  Cpu device;

  const HubConfig config = read_hub_config(folder);
  auto model = make_model<float>(device, Decoder<shape>(config.decoder));
  load_pretrained(model, folder);
  const Dataset data(TokenFile(tokens), {.vocabulary = shape.vocabulary, .shuffle = true});
  Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 1e-2}, {.clip = 1});
  for (Index step = 0; step < 20; ++step) {
    const TokenBatch batch = data.batch(4 * step, 4);
    trainer.step(batch.tokens, batch.labels, batch.options());
  }
  save_pretrained(model, tuned, config);

  const TokenBatch all = data.batch(0, data.rows());
  const auto loss_of = [&](const std::filesystem::path& from) {
    auto loaded = make_model(device, Decoder<shape>(read_hub_config(from).decoder));
    load_pretrained(loaded, from);
    return loaded.evaluate(CrossEntropy{}, all.tokens, all.labels, all.options()).loss;
  };
  EXPECT_EQ(loss_of(tuned), model.evaluate(CrossEntropy{}, all.tokens, all.labels, all.options()).loss);
  EXPECT_LT(loss_of(tuned), loss_of(folder) - 0.5);
  EXPECT_TRUE(throws([&] { save_pretrained(model, tuned, config); }, {"tuned", "already exists"}));
}

TEST(StaticDecoder, WithNoConfigExportsOneThatDescribesIt) {
  const ScratchFolder scratch;
  Cpu device;
  const auto model = make_model<Decoder<shape>>(device);
  save_pretrained(model, scratch / "fresh");
  const HubConfig config = read_hub_config(scratch / "fresh");
  EXPECT_EQ(config.decoder.shape, shape);
  EXPECT_EQ(config.decoder.norm_eps, model.net().config().norm_eps);
  EXPECT_EQ(config.dtype, "float32");
}

TEST(ExportedConfig, WrittenAfreshDescribesEachFamilysDecoder) {
  for (const char* variant :
       {"llama3", "qwen2_yarn", "ministral", "smollm3", "phi3", "qwen3", "qwen3_moe", "qwen3_moe_balance", "granite",
        "olmo2", "olmo3", "gemma3_text", "gemma3", "gpt2", "qwen3_5_text", "qwen3_5"}) {
    const DecoderConfig decoder = read_hub_config(decoders / variant).decoder;
    const std::string json = detail::exported_config({.decoder = decoder, .dtype = "float32"});
    EXPECT_EQ(detail::hub_config_from(json, variant).decoder, decoder) << variant;
  }
  DecoderConfig mixed = read_hub_config(decoders / "phi3").decoder;
  mixed.rotates = {true, false};
  EXPECT_TRUE(throws([&] { detail::exported_config({.decoder = mixed}); }, {"config.json has this decoder's mix"}));
}

TEST(ExportedConfig, HasWhatTransformersNeedsAndNamesNoCodeThatItLacks) {
  auto source = detail::read_object(decoders / "ministral/config.json");
  source.erase("head_dim");
  source["auto_map"] = {{"AutoConfig", "own.Config"}};
  for (const char* type : {"ministral", "mistral"}) {
    source["model_type"] = type;
    const auto json = detail::Json::parse(detail::exported_config(detail::hub_config_from(source.dump(), type)));
    EXPECT_EQ(json.at("head_dim"), 6);
    EXPECT_FALSE(json.contains("auto_map"));
  }
}

TEST(StaticDecoder, ReplacesAnEarlierExportAndNothingElse) {
  namespace fs = std::filesystem;
  const ScratchFolder scratch;
  Cpu device;
  const auto model = make_model<Decoder<shape>>(device);
  const auto save = [&](const fs::path& to) { save_pretrained(model, to, {}, true); };
  save_sharded_weights(model, scratch / "out", 500);
  save_weights(model, scratch / "out/model-best.safetensors");
  fs::permissions(scratch / "out", fs::perms::owner_all);
  std::ofstream log(scratch / "out/log");
  save(scratch / "out");
  log << "later" << std::flush;
  EXPECT_EQ(fs::file_size(scratch / "out/log"), 5U);
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch / "out"), {}), 4);  // with the config and the weights
  EXPECT_EQ(fs::status(scratch / "out").permissions(), fs::perms::owner_all);
  EXPECT_TRUE(throws([&] { save(scratch / "out/log"); }, {"not a folder"}));
  EXPECT_TRUE(throws([&] { save(""); }, {"empty"}));

  const fs::path before = fs::current_path();
  fs::current_path(scratch / "out");
  EXPECT_TRUE(throws([&] { save("."); }, {"working folder"}));
  fs::current_path(before);
}

TEST(StaticDecoder, RefusesAConfigOfOtherSizes) {
  const DecoderConfig config = read_hub_config(decoders / "llama3").decoder;
  EXPECT_TRUE(throws([&] { Decoder<shape>{config}; }, {"heads", "2 in the type", "6"}));
}

TEST(StaticDecoder, RefusesAnotherDesign) {
  const DecoderConfig config = read_hub_config(decoders / "granite").decoder;
  EXPECT_TRUE(throws([&] { Decoder<shape>{config}; }, {"AnyDecoder"}));
}

TEST(AnyDecoder, WithTheDefaultDesignTakesTheStepOfADecoder) {
  Cpu device;
  const HubConfig config = read_hub_config(decoders / "llama_biases");
  auto model = make_model(device, AnyDecoder<ContextOf<Cpu, float>>(config.decoder));
  auto typed = make_model(device, Decoder<shape>(config.decoder));
  const auto tokens = random_tokens(3, 7, shape.vocabulary, 1);
  const auto step = [&](auto& own) {
    Trainer trainer(own, CrossEntropy{}, AdamW{});
    trainer.step(tokens, tokens);
    const Plan& plan = trainer.plan(tokens, tokens);
    std::string launches = message(plan.working_bytes);
    for (const Launch& launch : plan.launches) launches += message('\n', launch.layer, ": ", launch.name);
    return launches;
  };
  EXPECT_EQ(step(model), step(typed));
  EXPECT_EQ(all_weights(model), all_weights(typed));
}

}  // namespace
}  // namespace laminate::test
