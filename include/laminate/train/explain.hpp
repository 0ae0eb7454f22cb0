#pragma once
/// What a model's type expands into, for one batch shape. io/explain_json.hpp writes the same as JSON.

#include <laminate/runtime/graphs.hpp>
#include <laminate/train/plan.hpp>
#include <optional>
#include <ostream>
#include <span>

namespace laminate {

struct Explanation {
  /// Launches that run as one graph, and the host work that follows them, if any. Between two pieces of host
  /// work there may be no launches, and then there is no graph.
  struct Segment {
    std::vector<Launch> launches;
    std::optional<Launch> host_work;
  };

  std::vector<Segment> segments;
  CaptureCounts counts;                       ///< so far, over all shapes
  Index unlisted_launches;                    ///< as in Plan
  std::vector<std::string> slow_paths;        ///< as in Plan
  std::vector<Fp8Plan> fp8;                   ///< as in Plan
  std::vector<std::string> without_gradient;  ///< as in Plan
  std::string why_not_megakernel;             ///< as in Plan

  /// The launches from `first` on are the step's; those before it copy the batch in.
  Explanation(const Plan& plan, std::size_t first, const CaptureCounts& so_far)
      : segments(1),
        counts(so_far),
        unlisted_launches(plan.unlisted_launches),
        slow_paths(plan.slow_paths),
        fp8(plan.fp8),
        without_gradient(plan.without_gradient),
        why_not_megakernel(plan.why_not_megakernel) {
    for (const Launch& launch : std::span(plan.launches).subspan(first)) {
      if (launch.path == Path::host) {
        segments.back().host_work = launch;
        segments.emplace_back();
      } else {
        segments.back().launches.push_back(launch);
      }
    }
  }

  int graphs() const {
    return static_cast<int>(std::count_if(segments.begin(), segments.end(),
                                          [](const Segment& segment) { return !segment.launches.empty(); }));
  }

  /// Why the step is split, once for each break.
  std::vector<std::string> reasons() const {
    std::vector<std::string> all;
    for (const Segment& segment : segments) {
      if (segment.host_work) all.push_back(detail::reason_for(*segment.host_work));
    }
    return all;
  }

  friend std::ostream& operator<<(std::ostream& out, const Explanation& own) {
    out << "graphs: " << own.graphs() << ", breaks: " << own.segments.size() - 1
        << "; so far, captures: " << own.counts.captures << ", updates: " << own.counts.updates
        << ", replays: " << own.counts.replays << '\n';
    const auto ending = [](const Launch& launch) {
      return launch.conditional ? " (if its side of the branch is taken)\n" : "\n";
    };
    int graph = 0;
    for (const Segment& segment : own.segments) {
      if (!segment.launches.empty()) out << "graph " << ++graph << '\n';
      for (const Launch& launch : segment.launches) {
        out << "  " << message(std::left, std::setw(10), name_of(launch.path)) << launch.layer
            << (launch.layer.empty() ? "" : ": ") << launch.name;
        if (launch.kernels > 1) out << " (" << launch.kernels << " kernels)";
        out << ending(launch);
        for (const std::string& part : launch.parts) out << "              " << part << '\n';
      }
      if (const auto& work = segment.host_work) out << "break: " << detail::reason_for(*work) << ending(*work);
    }
    if (own.unlisted_launches > 0)
      out << own.unlisted_launches << " more launches, of micro-batches that repeat these, are not listed\n";
    for (const std::string& reason : own.slow_paths) out << "slow path: " << reason << '\n';
    for (const Fp8Plan& weight : own.fp8) {
      if (!weight.runs()) out << "not in FP8: " << weight.name << ", since " << weight.why_not << '\n';
    }
    for (const std::string& name : own.without_gradient) out << "no gradient: " << name << '\n';
    if (!own.why_not_megakernel.empty()) out << "no megakernel, since " << own.why_not_megakernel << '\n';
    return out;
  }
};

}  // namespace laminate
