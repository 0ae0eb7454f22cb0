#pragma once
/// A decoder and its trainer, with the device, the precision and the rule hidden behind virtual calls. That
/// keeps the commands plain code, and leaves g++ and nvcc one file each to expand.

#include <laminate/io/checkpoint_writer.hpp>
#include <laminate/io/dataset.hpp>
#include <laminate/models/generate.hpp>
#include <laminate/optim/adamw.hpp>
#include <laminate/optim/muon.hpp>
#include <laminate/optim/sgd.hpp>
#include <laminate/train/trainer.hpp>
#include <variant>

#include "tuning.hpp"

namespace laminate::cli {

using Notes = std::map<std::string, std::string>;
using Texts = std::vector<std::vector<Token>>;

struct SessionSettings {
  HubConfig config;
  Tuning tuning{};
  bool cuda = false;
  bool bf16 = false;
  bool tf32 = false;
  bool portable = false;
  bool deterministic = false;
  bool plan_only = false;
  bool nccl = false;  ///< whether to put NcclRanks over the trainer's ranks
  std::size_t memory_limit = no_limit;
  std::uint64_t seed = 0;
  std::variant<AdamW, Sgd> rule{};
  std::optional<Muon> muon{};  ///< for the blocks' matrices, in place of `rule`
  bool fp8 = false;
  std::vector<std::string> fp8_weights{};  ///< patterns of weights that take FP8 at any size
  bool eight_bit = false;                  ///< of the rule's moments
  TrainerOptions trainer{};
};

/// What a plan depends on.
struct BatchShape {
  Index rows = 0;
  Index length = 0;
  Index micro_batches = 1;
  bool packed = false;

  /// They have no contents.
  Buffer<const Token> tokens() const { return {nullptr, rows, length, length}; }
  BatchOptions options() const {
    return {.micro_batches = micro_batches, .positions = packed ? tokens() : Buffer<const Token>{}};
  }
};

class Session {
public:
  virtual ~Session() = default;

  virtual Index parameter_count() const = 0;
  virtual Index trained_count() const = 0;
  virtual const Ledger& memory() const = 0;

  /// Loads the weights from the config's folder and the adapter's, where there are such.
  virtual void load() = 0;
  virtual void export_to(const std::filesystem::path& folder) const = 0;
  virtual void export_adapter_to(const std::filesystem::path& folder) const = 0;
  virtual void load_checkpoint_weights(const std::filesystem::path& file) = 0;
  virtual TrainerState state(const Notes& notes) const = 0;
  virtual void load_verified_checkpoint(const std::filesystem::path& file) = 0;

  virtual Plan plan(const BatchShape& shape) = 0;
  virtual std::size_t scoring_bytes(const BatchShape& shape) = 0;  ///< the working set of `evaluate`
  virtual void step(const TokenBatch& batch, Index micro_batches) = 0;
  virtual StepReport report() const = 0;
  virtual Score evaluate(const TokenBatch& batch) = 0;
  virtual Texts generate(const Texts& prompts, const GenerateOptions& options) = 0;
};

std::unique_ptr<Session> open_cpu_session(const SessionSettings& settings);
std::unique_ptr<Session> open_cuda_session(const SessionSettings& settings);

/// How many bytes a session could hold on the current GPU.
std::size_t cuda_capacity();

/// Makes this rank's GPU the current one, and returns its UUID.
using GpuId = std::array<char, 16>;
GpuId take_gpu(int local_rank);
bool built_with_nccl();

/// These two create no context on any GPU. The second throws if there is a driver, but one that is too old.
bool has_gpu();
void check_gpu_driver();

std::string gpu_name();

}  // namespace laminate::cli
