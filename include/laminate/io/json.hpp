#pragma once
/// Reads JSON within limits, with errors that name the file and the key.

#include <cmath>
#include <laminate/core/extent.hpp>
#include <laminate/io/file.hpp>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace laminate::detail {

using Json = nlohmann::json;

/// Far above real files, whose headers take about 100 bytes a tensor and nest a few levels.
inline constexpr std::size_t most_json_bytes = std::size_t{32} << 20U;
inline constexpr int most_json_depth = 32;
inline constexpr std::size_t most_json_items = 2'000'000;

/// `text` must hold an object. `source` names it in errors.
inline Json parse_object(std::string_view text, const std::string& source) {
  // A scan for depth and size, before the parser builds a tree many times larger than the text.
  int depth = 0;
  std::size_t items = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(c == '}' || c == ']');
    items += static_cast<std::size_t>(c == ',' || c == '{' || c == '[');
    require(depth <= most_json_depth, source, " nests more than ", most_json_depth, " levels deep");
    require(items <= most_json_items, source, " has more than ", most_json_items, " values");
  }
  try {
    Json json = Json::parse(text);
    require(json.is_object(), source, " must hold a JSON object");
    return json;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.parse_error.101] parse error at line 3, …"
    throw Error(message(source, " is not valid JSON: ", what.substr(what.find(' ') + 1, 200)));
  }
}

inline Json read_object(const fs::path& path) {
  const File file = File::open(path);
  require(file.size() <= most_json_bytes, path.string(), " is larger than ", most_json_bytes, " bytes");
  return parse_object(file.read(0, file.size()), path.string());
}

inline bool is_utf8(const std::string& text) {
  const auto dump = [&](Json::error_handler_t handler) { return Json(text).dump(-1, ' ', false, handler); };
  return dump(Json::error_handler_t::ignore) == dump(Json::error_handler_t::replace);
}

/// A value for a message, cut short if it is long.
inline std::string excerpt(const Json& value) { return value.dump(-1, ' ', true).substr(0, 120); }

/// The members of a JSON object, by type. A null counts as absent.
class Fields {
public:
  Fields(const Json& object, std::string source) : object_(object), source_(std::move(source)) {
    require(object.is_object(), source_, " must be an object, but is ", excerpt(object));
  }

  const std::string& source() const { return source_; }
  const Json& json() const { return object_; }

  const Json* find(const std::string& key) const {
    const auto found = object_.find(key);
    return found == object_.end() || found->is_null() ? nullptr : &*found;
  }

  /// For the few keys whose null is not the same as their absence.
  bool is_null(const std::string& key) const { return object_.contains(key) && find(key) == nullptr; }

  const Json& at(const std::string& key) const {
    const Json* value = find(key);
    require(value != nullptr, source_, " has no \"", key, '"');
    return *value;
  }

  /// T is bool, Index, double or std::string. A whole number may be written as a float, and the reverse.
  template <std::regular T>
  T get(const std::string& key) const {
    return as<T>(at(key), key);
  }

  template <std::regular T>
  T get(const std::string& key, T otherwise) const {
    return find(key) != nullptr ? get<T>(key) : std::move(otherwise);
  }

  /// `value` is, or is part of, the member `key`.
  template <std::regular T>
  T as(const Json& value, const std::string& key) const {
    const auto expect = [&](bool right, const char* kind) {
      if (!right) throw Error(message(source_, ": \"", key, "\" must be ", kind, ", but is ", excerpt(value)));
    };
    if constexpr (std::same_as<T, bool>) {
      expect(value.is_boolean(), "true or false");
    } else if constexpr (std::same_as<T, std::string>) {
      expect(value.is_string(), "a string");
    } else if constexpr (std::same_as<T, double>) {
      expect(value.is_number(), "a number");
    } else {
      expect(value.is_number() && std::abs(value.get<double>()) < 9e18 &&
                 std::floor(value.get<double>()) == value.get<double>(),
             "a whole number");
    }
    return value.get<T>();
  }

  Fields object(const std::string& key) const { return {at(key), message(source_, ": \"", key, '"')}; }

private:
  const Json& object_;
  std::string source_;
};

}  // namespace laminate::detail
