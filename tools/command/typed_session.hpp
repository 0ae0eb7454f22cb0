#pragma once

#include <laminate/io/checkpoint.hpp>
#include <laminate/models/any_decoder.hpp>
#include <laminate/optim/eight_bit.hpp>

#include "session.hpp"

namespace laminate::cli {

/// NcclRanks, where a back end's file says so.
template <Device D>
std::unique_ptr<Ranks> device_ranks(D& /*device*/, Ranks& /*host*/) {
  throw Error("this program was built without NCCL");
}

template <Device D, PrecisionName T, UpdateRule Rule>
class TypedSession final : public Session {
  using Net = AnyDecoder<ContextOf<D, T>>;

public:
  TypedSession(const typename D::Options& device, const SessionSettings& settings, const Rule& rule)
      : config_(settings.config),
        adapter_(settings.tuning.adapter),
        device_(device),
        ranks_(settings.nccl ? device_ranks(device_, *settings.trainer.ranks) : nullptr),
        model_(settings.tuning.model<T>(device_, Net(config_.decoder), config_, settings.seed)),
        trainer_(model_, CrossEntropy{}, rule, with_own_ranks(settings.trainer)) {
    Rule undecayed = rule;
    undecayed.weight_decay = 0;
    trainer_.add_group(Selector::vectors(), undecayed);
    if (settings.muon) trainer_.add_group(detail::all_projections, *settings.muon);
    if constexpr (Fp8Policy<T>) {
      if (!settings.fp8) model_.use_bf16("*");
      for (const std::string& pattern : settings.fp8_weights) model_.use_fp8(pattern);
    }
  }

  Index parameter_count() const override { return model_.parameter_count(); }
  Index trained_count() const override { return model_.trained_count(); }
  const Ledger& memory() const override { return model_.device().memory(); }

  void load() override {
    if (!config_.folder.empty()) load_pretrained(model_, config_.folder, config_.new_tokens);
    if (adapter_.empty()) return;
    detail::load_adapter_values(detail::engine_of(model_), detail::PeftFolder(adapter_), detail::layout_of(model_));
  }

  void export_to(const std::filesystem::path& folder) const override { save_pretrained(model_, folder, config_, true); }
  void export_adapter_to(const std::filesystem::path& folder) const override {
    save_adapter(model_, folder, config_, true);
  }
  void load_checkpoint_weights(const std::filesystem::path& file) override {
    laminate::load_checkpoint_weights(model_, file);
  }
  TrainerState state(const Notes& notes) const override { return trainer_state(trainer_, notes); }
  void load_verified_checkpoint(const std::filesystem::path& file) override {
    detail::read_checkpoint(detail::core_of(trainer_), file, /*verified=*/true);
  }

  Plan plan(const BatchShape& shape) override { return trainer_.plan(shape.tokens(), shape.tokens(), shape.options()); }

  std::size_t scoring_bytes(const BatchShape& shape) override {
    const auto tokens = shape.tokens();
    const auto buffers = detail::buffers<decltype(model_), Token>(tokens, tokens, shape.options());
    const CrossEntropy loss;
    const auto objective = detail::objective<Buffer<const Token>>(model_, loss);
    return detail::engine_of(model_).plan_evaluation(buffers, objective).working_bytes;
  }

  void step(const TokenBatch& batch, Index micro_batches) override {
    trainer_.step(buffer(batch.tokens), buffer(batch.labels), batch.options(micro_batches));
  }

  StepReport report() const override { return trainer_.report(); }
  Score evaluate(const TokenBatch& batch) override {
    return model_.evaluate(CrossEntropy{}, buffer(batch.tokens), buffer(batch.labels), batch.options());
  }

  Texts generate(const Texts& prompts, const GenerateOptions& options) override {
    return generate_each(model_, prompts, options);
  }

private:
  TrainerOptions with_own_ranks(TrainerOptions options) const {
    if (ranks_) options.ranks = ranks_.get();
    return options;
  }

  HubConfig config_;
  std::filesystem::path adapter_;
  D device_;
  std::unique_ptr<Ranks> ranks_;
  Model<Net, T, D> model_;
  Trainer<Model<Net, T, D>, CrossEntropy, Rule> trainer_;
};

template <Device D>
std::unique_ptr<Session> open_typed_session(const typename D::Options& device, const SessionSettings& settings) {
  const auto open = [&]<UpdateRule Rule>(const Rule& rule) -> std::unique_ptr<Session> {
    if (settings.bf16) return std::make_unique<TypedSession<D, Fp8<>, Rule>>(device, settings, rule);
    return std::make_unique<TypedSession<D, float, Rule>>(device, settings, rule);
  };
  return std::visit([&](const auto& rule) { return settings.eight_bit ? open(EightBit(rule)) : open(rule); },
                    settings.rule);
}

}  // namespace laminate::cli
