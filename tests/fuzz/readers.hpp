#pragma once
/// Hands any bytes to one of the file readers. The fuzzer and the property tests share it.

#include <fstream>
#include <laminate/compiled/cpu.hpp>
#include <laminate/cpu/operations.hpp>
#include <laminate/io/dataset.hpp>
#include <laminate/io/json.hpp>
#include <laminate/layers/losses/pointwise_loss.hpp>
#include <laminate/models/any_decoder.hpp>
#include <laminate/models/hf/peft.hpp>
#include <laminate/models/hf/pretrained.hpp>
#include <laminate/optim/adamw.hpp>
#include <laminate/paging/pool_checkpoint.hpp>

#include "support/folder.hpp"
#include "support/reference.hpp"

namespace laminate::test {

/// Anything but an Error from `read` is a failure, as is a std::logic_error from its own checks.
class Readers {
public:
  /// `kind` is safetensors, tokens, config, adapter or checkpoint.
  explicit Readers(const std::string& kind) {
    if (kind == "safetensors") {
      add(&Readers::read_tensors, "w.safetensors", weights_file());
      add(&Readers::read_shards, WeightFiles::index_name,
          R"({"weight_map": {"w": "shard.safetensors", "n": "shard.safetensors"}})");
      save("shard.safetensors", weights_file());
    } else if (kind == "tokens") {
      add_token_files();
    } else if (kind == "config") {
      for (const char* model :
           {"llama3", "mistral", "qwen2_layer_types", "ministral", "smollm3", "phi3", "qwen3", "qwen3_moe", "granite",
            "olmo3", "gemma3_text", "gemma3", "gpt2", "qwen3_5_text", "qwen3_5"})
        add(&Readers::read_config, "config.json", contents(data_folder() / "decoders" / model / "config.json"));
    } else if (kind == "adapter") {
      add_adapter_files();
    } else {
      require(kind == "checkpoint", "there is no reader named ", kind);
      pool_.page();
      step();
      save_checkpoint(pool_, folder_ / "saved", {{"row", "1"}});
      for (const char* name : {"saved/trainer.safetensors", "saved/pool.safetensors", "saved/expert-2.safetensors"})
        add(&Readers::read_checkpoint, name, contents(folder_ / name));
    }
  }

  /// Inputs that `read` accepts. Each is a byte that picks the file, and then its contents.
  std::vector<std::string> seeds() const {
    std::vector<std::string> all;
    all.reserve(files_.size());
    for (const File& file : files_) all.push_back(static_cast<char>(all.size()) + file.good);
    return all;
  }

  /// Whether the input was accepted.
  bool read(std::string_view input) {
    if (input.empty()) return false;
    const File& file = files_[static_cast<unsigned char>(input[0]) % files_.size()];
    save(file.name, input.substr(1));
    bool accepted = true;
    try {
      (this->*file.reader)(folder_ / file.name);
    } catch (const Error& error) {
      accepted = false;
      // A setting that makes no decoder names itself.
      expect(file.reader == &Readers::read_config ||
                 std::string_view(error.what()).find(folder_.path().string()) != std::string::npos,
             message("the error does not name its file: ", error.what()));
    }
    save(file.name, file.good);
    return accepted;
  }

private:
  using Path = std::filesystem::path;
  using Reader = void (Readers::*)(const Path&);
  using M = Model<Experts<>, float, Cpu>;

  struct File {
    Reader reader;
    std::string name;
    std::string good;
  };

  static void expect(bool holds, const std::string& otherwise) {
    if (!holds) throw std::logic_error(otherwise);
  }

  static std::string contents(const Path& path) {
    const auto file = detail::File::open(path);
    return file.read(0, file.size());
  }

  void add(Reader reader, std::string name, std::string good) {
    files_.push_back({reader, std::move(name), std::move(good)});
  }
  void save(const std::string& name, std::string_view bytes) const {
    detail::File::create(folder_ / name).write(bytes);
  }

  std::string written(const SafetensorsWriter& writer) const {
    writer.write(folder_ / "written");
    return contents(folder_ / "written");
  }

  std::string weights_file() const {
    SafetensorsWriter writer;
    writer.add("w", {2, 3}, [] { return std::vector<bf16>(6, bf16(1)); });
    writer.add("n", {2}, [] { return std::vector<Index>{1, 2}; });
    return written(writer);
  }

  void add_token_files() {
    SafetensorsWriter rows;
    for (const char* name : {"input_ids", "labels", "position_ids"})
      rows.add(name, {2, 3}, [] { return std::vector<Token>{0, 1, 2, 0, 1, 2}; });
    add(&Readers::read_tokens, "d.safetensors", written(rows));
    const std::string tokens("\1\0\2\0\3\0\4\0", 8);
    const std::string header = "{'descr': '<u2', 'fortran_order': False, 'shape': (4,), }\n";
    add(&Readers::read_tokens, "d.npy",
        std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + tokens);
    const std::array<std::int32_t, 256> llm_c{20240520, 1, 4};
    add(&Readers::read_tokens, "d.bin",
        std::string(reinterpret_cast<const char*>(llm_c.data()), sizeof llm_c) + tokens);
  }

  /// A PEFT folder, and a matrix as bitsandbytes stores it.
  void add_adapter_files() {
    auto model = make_model(cpu_, Linear<5, 3>());
    model.adapt("weight", {.rank = 2});
    model.unfreeze("bias");
    save_adapter(model, folder_ / "peft");
    for (const char* name : {"peft/adapter_config.json", "peft/adapter_model.safetensors"})
      add(&Readers::read_adapter, name, contents(folder_ / name));
    const std::string state = R"({"quant_type": "nf4", "blocksize": 128, "shape": [3, 5], "nested_blocksize": 256,
                                  "nested_offset": 0.5})";
    const auto levels = detail::nf4_levels();
    SafetensorsWriter writer;
    writer.add("weight.quant_state.bitsandbytes__nf4", {std::ssize(state)},
               [&] { return std::vector<std::uint8_t>(state.begin(), state.end()); });
    writer.add("weight", {8, 1}, [] { return std::vector<std::uint8_t>(8, 0x5a); });
    writer.add("weight.absmax", {1}, [] { return std::vector<std::uint8_t>{3}; });
    writer.add("weight.quant_map", {16},
               [&] { return std::vector(std::begin(levels.values), std::end(levels.values)); });
    writer.add("weight.nested_absmax", {1}, [] { return std::vector{1.0F}; });
    writer.add("weight.nested_quant_map", {256}, [] { return std::vector(256, 0.25F); });
    add(&Readers::read_nf4, "nf4.safetensors", written(writer));
  }

  void read_adapter(const Path& path) {
    auto model = make_model(cpu_, Linear<5, 3>());
    try {
      load_adapter(model, path.parent_path());
    } catch (const Error&) {
      expect(model.weights().size() == 2 && !model.frozen("weight"), "a folder that was refused changed the model");
      throw;
    }
    model.predict(HostMatrix<float>(1, 5));
  }

  void read_nf4(const Path& path) {
    auto model = make_model(cpu_, Linear<5, 3>({.bias = false}), {}, Nf4Weights("weight"));
    load_weights(model, path);
    model.predict(HostMatrix<float>(1, 5));
  }

  void read_tensors(const Path& path) {
    const SafetensorsReader file(path);
    for (const auto& [name, entry] : file.entries()) {
      const bool whole = entry.dtype.starts_with('I');
      const std::size_t count = whole ? file.read<Token>(name).size() : file.read<float>(name).size();
      expect(count * detail::dtype_bytes(entry.dtype) == entry.bytes, "a tensor has the wrong size");
    }
  }

  void read_shards(const Path& index) {
    const WeightFiles files(index.parent_path());
    for (const auto& entry : files.owners())
      expect(Path(entry.second->name()).parent_path() == index.parent_path(), "a shard lies in another folder");
  }

  void read_tokens(const Path& path) {
    const Dataset data(TokenFile(path), {.vocabulary = 300, .length = 3, .shuffle = true});
    const TokenBatch batch = data.batch(data.rows() - 1, 2);
    expect(std::ranges::all_of(batch.tokens.values, [](Token id) { return id >= 0 && id < 300; }),
           "a bad token got through");
  }

  void read_config(const Path& path) {
    const HubConfig config = read_hub_config(path);
    Cpu planning({.plan_only = true});
    if (config.decoder.shape.layers <= 16) make_model(planning, AnyDecoder<>(config.decoder));
    const Path exported = folder_ / "exported.json";
    std::ofstream(exported) << detail::exported_config(config);
    expect(read_hub_config(exported).decoder == config.decoder, "the exported config differs");
  }

  void read_checkpoint(const Path& path) {
    const auto state = [&] { return message(trainer_.report().steps, ' ', pool_.steps(), ' ', model_.get("gate")[0]); };
    const std::string before = state();
    try {
      load_checkpoint(pool_, path.parent_path());
    } catch (const Error&) {
      expect(state() == before, "a checkpoint that was refused changed the trainer");
      throw;
    }
    pool_.page();
    step();
  }

  void step() { trainer_.step(HostMatrix<float>(5, 4, 0.5F)); }

  ScratchFolder folder_;
  std::vector<File> files_;
  Cpu cpu_;
  M model_{cpu_, Experts<>({.width = 4, .hidden = 2, .experts = 3, .resident = 2})};
  Trainer<M, Mean, AdamW> trainer_{model_, {}, {}};
  ExpertPool<M, Mean, AdamW> pool_{trainer_, model_.net(), {.tenure = 1, .margin = 1}};
};

}  // namespace laminate::test
