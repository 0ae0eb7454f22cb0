#pragma once

#include <laminate/io/explain_json.hpp>
#include <laminate/io/json.hpp>

namespace laminate {

namespace detail {

/// A launch that names no parts is made of what its name joins with " + ".
inline std::vector<std::string> fused_in(const Launch& launch) {
  if (!launch.parts.empty()) return launch.parts;
  constexpr std::string_view joint = " + ";
  std::vector<std::string> parts;
  for (std::size_t start = 0, end = 0; end != std::string_view::npos; start = end + joint.size()) {
    end = launch.name.find(joint, start);
    parts.emplace_back(launch.name.substr(start, end - start));
  }
  return parts;
}

}  // namespace detail

LAMINATE_INLINE std::string to_json(const Explanation& explanation) {
  auto segments = detail::Json::array();
  for (const Explanation::Segment& segment : explanation.segments) {
    auto launches = detail::Json::array();
    for (const Launch& launch : segment.launches) {
      launches.push_back({{"layer", launch.layer},
                          {"name", launch.name},
                          {"fused", detail::fused_in(launch)},
                          {"path", name_of(launch.path)},
                          {"kernels", launch.kernels},
                          {"conditional", launch.conditional}});
    }
    const auto& work = segment.host_work;
    const auto reason = work ? detail::Json(detail::reason_for(*work)) : detail::Json();
    segments.push_back({{"launches", launches}, {"break", reason}});
  }
  auto not_fp8 = detail::Json::object();
  for (const Fp8Plan& weight : explanation.fp8) {
    if (!weight.runs()) not_fp8[weight.name] = weight.why_not;
  }
  const CaptureCounts& counts = explanation.counts;
  return detail::Json{{"graphs", explanation.graphs()},
                      {"breaks", explanation.segments.size() - 1},
                      {"segments", segments},
                      {"captures", counts.captures},
                      {"updates", counts.updates},
                      {"replays", counts.replays},
                      {"unlisted_launches", explanation.unlisted_launches},
                      {"slow_paths", explanation.slow_paths},
                      {"not_fp8", not_fp8},
                      {"without_gradient", explanation.without_gradient},
                      {"why_not_megakernel", explanation.why_not_megakernel}}
      .dump();
}

}  // namespace laminate
