#pragma once
/// The decoders that the benchmarks know by name.

#include <laminate/io/json.hpp>
#include <laminate/models/hf/config.hpp>

namespace laminate::bench {

struct DecoderModel {
  std::string name;
  DecoderConfig config;
  std::filesystem::path folder{};  ///< of its weights; empty for fresh ones
};

/// A preset, one of models.json, a Hugging Face folder or a config.json.
inline DecoderModel find_model(const std::string& name) {
  const detail::Json published = detail::Json::parse(
#include "models.json.inc"
  );
  if (published.contains(name)) return {name, detail::hub_config_from(published[name].dump(), name).decoder};
  const HubConfig hub = detail::model_named(name);
  if (decoder_preset(name)) return {name, hub.decoder};
  const auto path = std::filesystem::canonical(name);
  return {(hub.folder.empty() ? path.stem() : path.filename()).string(), hub.decoder, hub.folder};
}

}  // namespace laminate::bench
