#pragma once
/// Awkward sizes, each beside its neighbour rounded up to 128. Their cases have "sweep" in their names.

#include <iomanip>
#include <map>
#include <ostream>

#include "case.hpp"

namespace laminate::bench {

class Sweep {
public:
  Sweep() {
    for (const char* variant : {"cuda", "portable"}) {
      for (const Work work : {Work::clip, Work::adamw}) {
        const auto add = [&](const Sizes& sizes) {
          pairs_.emplace_back(sizes.task(variant, work), sizes.rounded().task(variant, work));
        };
        for (const Index vocabulary : {50257, 50264}) add({.vocabulary = vocabulary});
        for (const Index hidden : {5461, 5496}) add({.hidden = hidden});
        for (const Index width : {1999, 2008, 2016}) add({.width = width});
        for (const Index head_dim : {72, 200}) add({.head_dim = head_dim});
        add({.length = 1001});
        add({.vocabulary = 50257, .width = 1001, .hidden = 2731, .head_dim = 104, .length = 999});
      }
    }
  }

  /// Each case once, with neighbours close together in time.
  std::vector<DecoderCase> cases() const {
    std::vector<DecoderCase> all;
    for (const auto& [awkward, neighbour] : pairs_) {
      if (std::ranges::count(all, neighbour.name(), &DecoderCase::name) == 0) all.push_back(neighbour);
      all.push_back(awkward);
    }
    return all;
  }

  void record(const DecoderCase& task, double ms) { times_[task.name()] = ms; }

  /// The ratio of each pair that has run, and then the worst.
  void print(std::ostream& out) const {
    std::pair<double, std::string> worst;
    for (const auto& [awkward, neighbour] : pairs_) {
      if (!times_.contains(awkward.name()) || !times_.contains(neighbour.name())) continue;
      const double ratio = times_.at(awkward.name()) / times_.at(neighbour.name());
      out << message(std::fixed, std::setprecision(3), ratio, "  ", awkward.name(), '\n');
      worst = std::max(worst, {ratio, awkward.name()});
    }
    if (worst.first == 0) return;
    out << message(std::fixed, std::setprecision(3), "The worst ratio to a size rounded up to 128 is ", worst.first,
                   ", for ", worst.second, '\n');
  }

private:
  /// Of a decoder of four blocks, with 16 heads and 4 key/value heads, on eight rows.
  struct Sizes {
    Index vocabulary = 32000;
    Index width = 2048;
    Index hidden = 5504;
    Index head_dim = 128;
    Index length = 1024;

    Sizes rounded() const {
      const auto up = [](Index size) { return round_up<Index>(size, 128); };
      return {up(vocabulary), up(width), up(hidden), up(head_dim), up(length)};
    }

    DecoderCase task(const std::string& variant, Work work) const {
      const DecoderConfig config{.shape = {vocabulary, width, 4, 16, 4, hidden}, .head_dim = head_dim};
      return {
          variant, {message("sweep-", vocabulary, '-', width, '-', hidden, '-', head_dim), config}, 8, length, work};
    }
  };

  std::vector<std::pair<DecoderCase, DecoderCase>> pairs_;
  std::map<std::string, double> times_;
};

}  // namespace laminate::bench
