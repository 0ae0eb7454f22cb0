#pragma once
/// Everything that a trainer needs to go on as if it had never stopped, in one safetensors file.
/// docs/formats.md describes it.

#include <charconv>
#include <laminate/io/weights.hpp>
#include <laminate/train/trainer.hpp>

namespace laminate {

inline constexpr Index checkpoint_version = 1;

/// What a checkpoint holds beside its tensors.
struct CheckpointInfo {
  std::int64_t steps = 0;
  std::int64_t updates = 0;
  std::uint64_t seed = 0;                      ///< with `steps`, the whole state of the rounding noise
  std::map<std::string, std::string> notes{};  ///< the application's own, such as its place in the data
};

namespace detail {

inline constexpr std::string_view note_prefix = "note/";
inline constexpr const char* weight_prefix = "weight/";

inline std::string moment_name(std::size_t moment, const std::string& weight) {
  return message("moment", moment, '/', weight);
}

template <std::integral I>
I parse_integer(const std::string& text, const std::string& what) {
  I value = 0;
  const auto [end, status] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(status == std::errc{} && end == text.data() + text.size() && !text.starts_with('-'), what,
          " must be a whole number that is not negative, but is \"", text.substr(0, 40), '"');
  return value;
}

inline CheckpointInfo checkpoint_info(const SafetensorsReader& file) {
  const auto number = [&]<std::integral I>(const std::string& key, I& value) {
    const auto found = file.metadata().find(key);
    require(found != file.metadata().end(), file.name(), " is not a Laminate checkpoint: it has no ", key);
    value = parse_integer<I>(found->second, file.name() + ": " + key);
  };
  Index version = 0;
  number("laminate_checkpoint_version", version);
  require(version == checkpoint_version, file.name(), " has format version ", version,
          ", but this release reads version ", checkpoint_version);
  CheckpointInfo info;
  number("steps", info.steps);
  number("updates", info.updates);
  number("seed", info.seed);
  for (const auto& [key, value] : file.metadata()) {
    if (key.starts_with(note_prefix)) info.notes[key.substr(note_prefix.size())] = value;
  }
  return info;
}

}  // namespace detail

/// Reads a checkpoint's header alone.
inline CheckpointInfo read_checkpoint_info(const std::filesystem::path& path) {
  return detail::checkpoint_info(SafetensorsReader(path));
}

/// Writes, syncs, then renames: after any failure, `path` is still the previous checkpoint.
template <AnyModel M, Loss L, UpdateRule Rule>
void save_checkpoint(const Trainer<M, L, Rule>& trainer, const std::filesystem::path& path,
                     const std::map<std::string, std::string>& notes = {}) {
  const M& model = trainer.model();
  const StepReport report = trainer.report();
  SafetensorsWriter writer;
  writer.set_metadata("laminate_checkpoint_version", message(checkpoint_version));
  writer.set_metadata("steps", std::to_string(report.steps));
  writer.set_metadata("updates", std::to_string(report.updates));
  writer.set_metadata("seed", std::to_string(trainer.seed()));
  for (const auto& [key, value] : notes) writer.set_metadata(message(detail::note_prefix, key), value);
  for (const WeightInfo& weight : model.weights()) {
    if (!weight.tied_to.empty()) continue;
    detail::add_weight(writer, model, weight, detail::weight_prefix);
    const auto& moments = trainer.optimizer().moments(weight.slot);
    for (std::size_t k = 0; k < moments.size(); ++k) {
      const std::string name = detail::moment_name(k, weight.name);
      writer.add(name, weight.shape, [&model, &weight, name, moment = moments[k].view()] {
        return detail::finite_values(detail::download<typename M::Policy::Moment>(model.device(), weight, moment),
                                     name);
      });
    }
  }
  writer.write(path);
}

/// Restores weights, moments, step counts and random state. The trainer's rules, groups and options stay as
/// its maker set them. A checkpoint that does not match changes nothing.
template <AnyModel M, Loss L, UpdateRule Rule>
CheckpointInfo load_checkpoint(Trainer<M, L, Rule>& trainer, const std::filesystem::path& path) {
  M& model = trainer.model();
  const SafetensorsReader file(path);
  CheckpointInfo info = detail::checkpoint_info(file);

  std::set<std::string> expected;
  std::map<int, std::size_t> stored_moments;  // by slot
  for (const WeightInfo& weight : model.weights()) {
    if (!weight.tied_to.empty()) continue;
    const auto expect = [&](const std::string& name) {
      detail::expect_tensor(file, *expected.insert(name).first, weight.shape);
    };
    expect(detail::weight_prefix + weight.name);
    // A weight that was frozen, or a trainer that never stepped, has no moments; any other has all.
    std::size_t& count = stored_moments[weight.slot];
    if (file.entries().contains(detail::moment_name(0, weight.name)))
      count = std::max(count, trainer.optimizer().moments_needed(weight.slot));
    while (count < std::size_t{Rule::moments} && file.entries().contains(detail::moment_name(count, weight.name)))
      ++count;
    for (std::size_t k = 0; k < count; ++k) expect(detail::moment_name(k, weight.name));
  }
  for (const auto& entry : file.entries()) {
    require(expected.contains(entry.first), file.name(), " has the tensor ", entry.first,
            ", which this model and optimizer do not");
  }

  trainer.restore({.steps = info.steps, .updates = info.updates}, info.seed, stored_moments);
  for (const WeightInfo& weight : model.weights()) {
    if (!weight.tied_to.empty()) continue;
    model.set(weight.name, file.read<typename M::Policy::Master>(detail::weight_prefix + weight.name));
    for (std::size_t k = 0; k < stored_moments[weight.slot]; ++k) {
      const auto values = file.read<typename M::Policy::Moment>(detail::moment_name(k, weight.name));
      detail::upload(model.device(), weight, std::span(values), trainer.optimizer().moments(weight.slot)[k].view());
    }
  }
  return info;
}

}  // namespace laminate
