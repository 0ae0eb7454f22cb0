#pragma once
/// Everything that a trainer needs to go on as if it had never stopped, in one safetensors file.
/// docs/formats.md describes it.

#include <laminate/io/base_checksum.hpp>
#include <laminate/io/checkpoint_folder.hpp>
#include <laminate/io/saved_moments.hpp>
#include <laminate/io/weights.hpp>
#include <laminate/train/trainer.hpp>

namespace laminate {

namespace detail {

/// Whether a checkpoint has a weight. It has a tied one under its first name only.
inline bool is_saved(const ParameterTable& table, const WeightInfo& weight) {
  return weight.tied_to.empty() && !table[weight.slot].in_base;
}

/// By slot, those that a parameter holds.
inline std::map<int, std::vector<WeightInfo>> weights_by_slot(const ParameterTable& table) {
  std::map<int, std::vector<WeightInfo>> all;
  for (const WeightInfo& weight : table.infos()) {
    if (is_saved(table, weight)) all[weight.slot].push_back(weight);
  }
  return all;
}

inline std::vector<TrainerState::Field> fields(const std::vector<WeightInfo>& weights, const std::string& prefix,
                                               const std::string& dtype) {
  std::vector<TrainerState::Field> result;
  result.reserve(weights.size());
  for (const WeightInfo& weight : weights)
    result.emplace_back(TrainerState::Field{weight, dtype}).name.insert(0, prefix);
  return result;
}

template <PrecisionPolicy P>
std::vector<TrainerState::Field> moment_fields(const Moments<P>& moments, const std::vector<WeightInfo>& weights,
                                               std::size_t k) {
  if (!moments.coded(weights.front().slot))
    return fields(weights, moment_name(k, ""), dtype_name<typename P::Moment>());
  auto result = fields(weights, moment_name(k, ""), code_dtype(moments.coded_kinds(weights.front().slot)[k]));
  for (TrainerState::Field& scales : fields(weights, scales_name(k, ""), dtype_name<bf16>())) {
    scales.offset = static_cast<std::size_t>(CodedView::scales_offset(scales.shape[1]));
    scales.shape = scales_shape(scales);
    result.push_back(std::move(scales));
  }
  return result;
}

/// A weight's count of updates, unless the checkpoint gives another: the trainer's, or 0 if it still lacks its moments.
template <Device D, PrecisionPolicy P>
std::int64_t implied_updates(const Optimizer<D, P>& optimizer, int slot, std::size_t moments,
                             const CheckpointInfo& info) {
  return moments > 0 || optimizer.moments_used(slot) == 0 ? info.updates : 0;
}

template <Device D, PrecisionPolicy P>
TrainerState state_of(const TrainerCore<D, P>& trainer, const std::map<std::string, std::string>& notes) {
  const ModelCore<D, P>& model = trainer.model();
  const StepReport report = trainer.report();
  const auto& moments = trainer.optimizer().moments();
  model.await_paging();
  const D& device = model.device();
  TrainerState state{
      .info = {report.steps, report.updates, trainer.seed(), notes, {}, model.passes(), base_checksum(model)},
      .ranks = trainer.options().ranks,
      .copy_to_host = [&device](void* to, const void* from, std::size_t bytes) { device.copy_bytes(to, from, bytes); },
      .allocate_on_host = [&device](std::size_t bytes) { return device.host_visible(bytes); }};
  const std::vector<std::int64_t> updates = trainer.optimizer().updates(device);
  for (const auto& [slot, weights] : weights_by_slot(model.weights())) {
    const std::int64_t own = updates[static_cast<std::size_t>(slot)];
    if (!weights.front().statistic &&
        own != implied_updates(trainer.optimizer(), slot, moments[slot].size(), state.info))
      state.info.weight_updates[weights.front().name] = own;
    const Shard shard = moments.shard(slot);
    const auto values = model.weights().master(slot).slice_rows(shard.first, shard.rows);
    state.pieces.push_back({fields(weights, weight_prefix, dtype_name<typename P::Master>()),
                            reinterpret_cast<const std::byte*>(values.data), shard.first, shard.rows,
                            static_cast<std::size_t>(values.stride) * sizeof *values.data});
    for (std::size_t k = 0; k < std::max(moments[slot].size(), trainer.optimizer().moments_needed(slot)); ++k) {
      const bool made = k < moments[slot].size();
      const auto* data = made ? reinterpret_cast<const std::byte*>(moments[slot][k].view().data) : nullptr;
      (made ? state.pieces : state.coming)
          .push_back({moment_fields(moments, weights, k), data, shard.first, shard.rows, moments.row_bytes(slot)});
    }
  }
  return state;
}

/// Throws unless a checkpoint has just the model's weights, and was made over the same base.
template <Device D, PrecisionPolicy P>
void expect_weights(const ModelCore<D, P>& model, const SafetensorsReader& file, const CheckpointInfo& info) {
  std::set<std::string> expected;
  for (const WeightInfo& weight : model.weights().infos()) {
    if (is_saved(model.weights(), weight))
      expect_tensor(file, *expected.insert(weight_prefix + weight.name).first, weight.shape);
  }
  for (const auto& entry : file.entries()) {
    require(!entry.first.starts_with(weight_prefix) || expected.contains(entry.first), file.name(), " has the tensor ",
            printable(entry.first), ", which this model and optimizer do not");
  }
  require(info.base == base_checksum(model), file.name(),
          " was trained over another base: the frozen weights, which it does not hold, differ from this model's");
}

template <Device D, PrecisionPolicy P>
void set_weights(ModelCore<D, P>& model, const SafetensorsReader& file) {
  for (const WeightInfo& weight : model.weights().infos()) {
    if (is_saved(model.weights(), weight))
      model.set(weight.name, file.read<typename P::Master>(weight_prefix + weight.name));
  }
}

template <Device D, PrecisionPolicy P>
CheckpointInfo read_checkpoint(TrainerCore<D, P>& trainer, const std::filesystem::path& path, bool verified = false) {
  ModelCore<D, P>& model = trainer.model();
  const SafetensorsReader file(path);
  CheckpointInfo info = verified ? checkpoint_info(file) : verify_checkpoint(file);

  expect_weights(model, file, info);
  std::set<std::string> expected;
  std::map<int, std::size_t> stored_moments;  // by slot
  for (const WeightInfo& weight : model.weights().infos()) {
    if (!is_saved(model.weights(), weight)) continue;
    expected.insert(weight_prefix + weight.name);
    // A weight that was frozen, or a trainer that never stepped, has no moments; any other has all.
    std::size_t& count = stored_moments[weight.slot];
    if (file.entries().contains(moment_name(0, weight.name)))
      count = std::max(count, trainer.optimizer().moments_needed(weight.slot));
    while (count < trainer.optimizer().traits(weight.slot).most_moments &&
           file.entries().contains(moment_name(count, weight.name)))
      ++count;
    for (std::size_t k = 0; k < count; ++k) {
      for (const std::string& name : SavedMoment(file, weight, k).tensors()) expected.insert(name);
    }
  }
  for (const auto& entry : file.entries()) {
    require(expected.contains(entry.first), file.name(), " has the tensor ", printable(entry.first),
            ", which this model and optimizer do not");
  }

  std::vector<std::int64_t> updates(static_cast<std::size_t>(model.weights().size()));
  for (const auto& [slot, count] : stored_moments)
    updates[static_cast<std::size_t>(slot)] = implied_updates(trainer.optimizer(), slot, count, info);
  for (const auto& [name, count] : info.weight_updates)
    updates[static_cast<std::size_t>(model.weights().find(name).slot)] = count;

  trainer.restore({.steps = info.steps, .updates = info.updates}, updates, info.seed, stored_moments);
  model.resume_passes(info.seed, info.passes);
  set_weights(model, file);
  const auto parts = weights_by_slot(model.weights());
  const Moments<P>& moments = trainer.optimizer().moments();
  for (const auto& [slot, count] : stored_moments) {
    using Moment = typename P::Moment;
    const auto stored = model.weights().master(slot);
    const auto row_bytes = static_cast<Index>(moments.row_bytes(slot));
    for (std::size_t k = 0; k < count; ++k) {
      std::vector<Moment> whole(static_cast<std::size_t>(stored.rows * row_bytes) / sizeof(Moment));
      for (const WeightInfo& part : parts.at(slot)) {
        const SavedMoment saved(file, part, k);
        if (moments.coded(slot)) {
          saved.insert(moments.coded_kinds(slot)[k],
                       {reinterpret_cast<std::uint8_t*>(whole.data()), stored.cols, row_bytes});
        } else {
          const auto values = saved.values<Moment>();
          insert(part, std::span(values), whole.data(), stored.stride);
        }
      }
      moments.write(model.device(), slot, k, std::move(whole));
    }
  }
  return info;
}

}  // namespace detail

/// What a CheckpointFolder saves. It waits for the last step.
template <AnyModel M, Loss L, UpdateRule Rule>
TrainerState trainer_state(const Trainer<M, L, Rule>& trainer, const std::map<std::string, std::string>& notes = {}) {
  detail::require_no_pool(detail::engine_of(trainer.model()).weights());
  return detail::state_of(detail::core_of(trainer), notes);
}

/// Writes, syncs, then renames: after any failure, `path` is still the previous checkpoint. With ranks, all must
/// call it, and each writes its own rows into the first's `path`.
template <AnyModel M, Loss L, UpdateRule Rule>
void save_checkpoint(const Trainer<M, L, Rule>& trainer, const std::filesystem::path& path,
                     const std::map<std::string, std::string>& notes = {}) {
  detail::CheckpointWriter(trainer_state(trainer, notes), path).finish([] {});
}

/// Restores weights, moments, step counts and random state. The trainer's rules, groups and options stay as
/// its maker set them. A checkpoint that is damaged or does not match changes nothing. The number of ranks may differ,
/// and so may whether the moments are in 8 bits. An adapted model must already hold its base.
template <AnyModel M, Loss L, UpdateRule Rule>
CheckpointInfo load_checkpoint(Trainer<M, L, Rule>& trainer, const std::filesystem::path& path) {
  detail::require_no_pool(detail::engine_of(trainer.model()).weights());
  return detail::read_checkpoint(detail::core_of(trainer), path);
}

/// The same for the weights alone, which needs no trainer.
template <AnyModel M>
CheckpointInfo load_checkpoint_weights(M& model, const std::filesystem::path& path) {
  auto& core = detail::engine_of(model);
  detail::require_no_pool(core.weights());
  const SafetensorsReader file(path);
  CheckpointInfo info = verify_checkpoint(file);
  detail::expect_weights(core, file, info);
  detail::set_weights(core, file);
  return info;
}

}  // namespace laminate
