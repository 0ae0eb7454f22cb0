#pragma once

#include <fnmatch.h>

#include <functional>
#include <laminate/params/visitor.hpp>
#include <map>
#include <string>
#include <vector>

namespace laminate {

/// Picks weights, for freezing or for a parameter group.
class Selector {
public:
  /// By a shell pattern over names, in which * also matches dots: "0.weight", "*.bias", "2.[0-3].*".
  Selector(const char* pattern) : Selector(std::string(pattern)) {}

  Selector(const std::string& pattern)
      : Selector(pattern, [pattern](const WeightInfo& weight) {
          return fnmatch(pattern.c_str(), weight.name.c_str(), 0) == 0;
        }) {}

  /// By a predicate. `description` stands for it in errors.
  Selector(std::string description, std::function<bool(const WeightInfo&)> matches)
      : description_(std::move(description)), matches_(std::move(matches)) {}

  /// Biases and the weights of norms, which weight decay usually skips.
  static Selector vectors() {
    return {"vectors", [](const WeightInfo& weight) { return weight.shape.size() == 1; }};
  }

  const std::string& description() const { return description_; }

  bool matches(const WeightInfo& weight) const { return matches_(weight); }

  /// The slots that it picks. Picking nothing is an error, as is picking only some parts of a parameter.
  LAMINATE_INLINE std::vector<int> slots(const std::vector<WeightInfo>& weights) const;

private:
  std::string description_;
  std::function<bool(const WeightInfo&)> matches_;
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/params/selector-inl.hpp>
#endif
