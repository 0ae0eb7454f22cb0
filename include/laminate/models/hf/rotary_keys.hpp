#pragma once
/// The keys of a config.json that describe the rotary embedding.

#include <laminate/models/families/family.hpp>

namespace laminate::detail {

/// transformers' names, in the order of Rotary::Scaling.
inline constexpr std::string_view rope_types[] = {"default", "linear", "llama3", "yarn", "longrope"};

inline Rotary::Scaling read_rope_type(const Fields& rope, const Family& family) {
  const char* key = rope.find("rope_type") != nullptr ? "rope_type" : "type";
  const auto type = rope.get<std::string>(key, "default");
  if (std::ranges::count(family.longrope_aliases, type) > 0) return Rotary::Scaling::longrope;
  const auto* found = std::ranges::find(rope_types, type);
  if (found == std::end(rope_types)) refuse_setting(rope, key, "default, linear, llama3, yarn and longrope are");
  return static_cast<Rotary::Scaling>(found - rope_types);
}

inline void read_yarn(const Fields& rope, Rotary& rotary) {
  // To transformers, 0 is the same as absent in these, and a null "truncate" is false.
  if (const double beta = rope.get("beta_fast", 0.0); beta != 0) rotary.beta_fast = beta;
  if (const double beta = rope.get("beta_slow", 0.0); beta != 0) rotary.beta_slow = beta;
  rotary.truncate = rope.get("truncate", !rope.is_null("truncate"));
  const double above = rope.get("mscale", 0.0);
  const double below = rope.get("mscale_all_dim", 0.0);
  const double growth = std::log(std::max(rotary.factor, 1.0)) / 10;
  if (above != 0 && below != 0) rotary.amplitude = (1 + above * growth) / (1 + below * growth);
}

inline void read_longrope_factors(const Fields& rope, const std::string& key, Index pairs, std::span<float> factors) {
  const Json& listed = rope.at(key);
  require(pairs <= std::ssize(factors), rope.source(), ": longrope can turn at most ", 2 * factors.size(), " columns");
  require(listed.is_array() && std::ssize(listed) == pairs, rope.source(), ": \"", key, "\" must list ", pairs,
          " numbers");
  for (std::size_t i = 0; i < listed.size(); ++i) factors[i] = convert<float>(rope.as<double>(listed[i], key));
}

/// `rope` is the object with the rotary settings. Some of those may also stand among the top-level `fields`.
inline void read_scaling(const Fields& fields, const Fields& rope, Index head_dim, Index context_length,
                         Rotary& rotary) {
  using enum Rotary::Scaling;
  if (rotary.scaling == none) return;
  if (rotary.scaling != linear) {
    const std::string original = "original_max_position_embeddings";  // the top level's has priority
    rotary.original_length = fields.get(original, rope.get(original, static_cast<double>(context_length)));
  }
  if (rotary.scaling == linear || rotary.scaling == llama3) {
    rotary.factor = rope.get<double>("factor");
    if (rotary.scaling == linear) return;
    rotary.low_turns = rope.get<double>("low_freq_factor");
    rotary.high_turns = rope.get<double>("high_freq_factor");
    return;
  }
  rotary.factor = rope.get("factor", static_cast<double>(context_length) / rotary.original_length);
  if (rotary.scaling == yarn) {
    read_yarn(rope, rotary);
  } else {
    read_longrope_factors(rope, "short_factor", rotary.turning(head_dim) / 2, rotary.short_factors);
    read_longrope_factors(rope, "long_factor", rotary.turning(head_dim) / 2, rotary.long_factors);
  }
  if (rope.get("attention_factor", 1.0) <= 0) refuse_setting(rope, "attention_factor", "it must be positive");
  rotary.amplitude = rope.get("attention_factor", rotary.amplitude);
}

inline double read_rotary_fraction(const Fields& fields, const Family& family, double otherwise) {
  const std::string key = "partial_rotary_factor";
  const double fraction = fields.get(key, otherwise);
  if (fraction != 1 && !family.rotates_in_part)
    refuse_setting(fields, key, message("for ", family.model_type, ", only 1 is"));
  if (fraction <= 0 || fraction > 1) refuse_setting(fields, key, "it must be above 0 and at most 1");
  return fraction;
}

/// `refuse_unsupported` gets the object with the rotary settings, which may hold keys of the top level too.
template <Callable<const Fields&> Refuse>
Rotary read_rotary(const Fields& fields, const Family& family, Index head_dim, Index context_length,
                   const Refuse& refuse_unsupported) {
  Rotary rotary{.theta = fields.get("rope_theta", 1e4), .fraction = read_rotary_fraction(fields, family, 1)};
  // To transformers, a "rope_scaling" that is not empty replaces the whole of "rope_parameters".
  const Json* scaling = fields.find("rope_scaling");
  const char* key = scaling != nullptr && !scaling->empty() ? "rope_scaling" : "rope_parameters";
  if (fields.find(key) == nullptr) return rotary;

  const Fields rope = fields.object(key);
  refuse_unsupported(rope);
  for (const auto& [name, value] : fields.at(key).items()) {
    if (value.is_object()) refuse_setting(rope, name, "all layers must rotate alike");
  }
  rotary.theta = rope.get("rope_theta", rotary.theta);
  if (fields.find("rope_parameters") != nullptr) {
    const double stated = fields.object("rope_parameters").get("rope_theta", rotary.theta);
    require(stated == rotary.theta, fields.source(), ": \"rope_scaling\" hides the rope_theta of ", stated,
            " in \"rope_parameters\", so transformers would use ", rotary.theta, "; keep only one of the two keys");
  }
  rotary.fraction = read_rotary_fraction(rope, family, rotary.fraction);
  rotary.scaling = read_rope_type(rope, family);
  read_scaling(fields, rope, head_dim, context_length, rotary);
  return rotary;
}

/// For a family whose "rope_parameters" are by layer type: the keys of one type, as another family would have them.
inline Json rotary_keys_of(const Fields& fields, const Family& family, const std::string& layer_type) {
  Json rope{{"rope_type", "default"}};
  if (const Json* all = fields.find("rope_parameters")) {
    const Fields types = fields.object("rope_parameters");
    for (const auto& [name, value] : all->items()) {
      if (name != "full_attention" && name != "sliding_attention")
        refuse_setting(fields, "rope_parameters", "it must have only full_attention and sliding_attention");
    }
    if (types.find(layer_type) != nullptr) rope = types.object(layer_type).json();
  }
  const bool full = layer_type == "full_attention";
  if (full && fields.find("rope_scaling") != nullptr) {
    const Fields scaling = fields.object("rope_scaling");
    require(scaling.find("type") == nullptr || scaling.find("rope_type") != nullptr, scaling.source(),
            ": transformers ignores \"type\" in a ", family.model_type, " config; name it \"rope_type\"");
    rope.update(scaling.json());
  }
  return {{"rope_theta", full ? fields.get<double>("rope_theta") : family.sliding_theta(fields)},
          {"partial_rotary_factor", fields.get("partial_rotary_factor", 1.0)},
          {"rope_parameters", rope}};
}

/// The value of "rope_scaling", for a Rotary that has one.
inline Json scaling_json(const Rotary& rotary, Index head_dim) {
  using enum Rotary::Scaling;
  Json json{{"rope_type", rope_types[static_cast<std::size_t>(rotary.scaling)]}, {"factor", rotary.factor}};
  if (rotary.scaling == llama3)
    json.update({{"low_freq_factor", rotary.low_turns}, {"high_freq_factor", rotary.high_turns}});
  if (rotary.scaling == yarn)
    json.update({{"beta_fast", rotary.beta_fast}, {"beta_slow", rotary.beta_slow}, {"truncate", rotary.truncate}});
  if (rotary.scaling == longrope) {
    const Index pairs = std::min<Index>(rotary.turning(head_dim) / 2, Rotary::most_factors);
    json["short_factor"] = std::vector(rotary.short_factors, rotary.short_factors + pairs);
    json["long_factor"] = std::vector(rotary.long_factors, rotary.long_factors + pairs);
  }
  if (rotary.scaling != linear) json["original_max_position_embeddings"] = static_cast<Index>(rotary.original_length);
  if (rotary.amplitude > 0) json["attention_factor"] = rotary.amplitude;
  return json;
}

inline void write_rotary(const DecoderConfig& config, const Family& family, Json& json) {
  if (family.sliding_theta == nullptr) {
    json["rope_theta"] = config.rotary.theta;
    if (config.rotary.scaling != Rotary::Scaling::none)
      json["rope_scaling"] = scaling_json(config.rotary, config.head_dim);
    return;
  }
  for (const auto& [type, rotary] : {std::pair{"full_attention", config.rotary},
                                     {"sliding_attention", config.sliding_rotary.value_or(config.rotary)}}) {
    Json& own = json["rope_parameters"][type];
    own = rotary.scaling == Rotary::Scaling::none ? Json{{"rope_type", "default"}}
                                                  : scaling_json(rotary, config.head_dim);
    own["rope_theta"] = rotary.theta;
  }
}

}  // namespace laminate::detail
