#pragma once

/// What a dry run records in place of launching it.

#include <algorithm>
#include <array>
#include <cstdint>
#include <laminate/core/extent.hpp>
#include <laminate/core/override.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace laminate {

/// Whose code runs an operation.
enum class Path : std::uint8_t {
  cpu,
  portable,  ///< our kernels for sm_80 and later, after cuBLASLt where there is a GEMM
  vendor,    ///< a vendor's alone: cuBLASLt for a GEMM with nothing to fuse, cuDNN, NCCL, or a copy
  hopper,    ///< our sm_90a kernels
  host,      ///< the application's, between two graphs
};

inline const char* name_of(Path path) {
  return std::array{"cpu", "portable", "vendor", "hopper", "host"}[static_cast<std::size_t>(path)];
}

/// One operation of a step.
struct Launch {
  std::string name;  ///< " + " joins what has been fused
  Path path;
  std::string layer{};  ///< the layer's name, or for an update the weight's; empty outside the net
  int kernels = 1;      ///< how many of ours it launches; 0 for a call that leaves the choice to a vendor's library
  bool conditional = false;          ///< it lies on one side of a host's branch
  std::vector<std::string> parts{};  ///< the operations inside a kernel that spans layers
};

namespace detail {

/// Why host work splits a step.
inline std::string reason_for(const Launch& work) {
  return (work.layer.empty() ? "the net " : "layer " + work.layer + ' ').append(work.name);
}

class LaunchLog {
public:
  /// While the result lives, launches carry the name of this layer. An empty name leaves the present one.
  Override<std::string_view> scope(std::string_view layer) { return {layer_, layer.empty() ? layer_ : layer}; }

  /// "layer: operation".
  std::string label(std::string_view operation) const {
    return std::string(layer_).append(layer_.empty() ? "" : ": ").append(operation);
  }

  void add(std::string_view name, Path path, int kernels, bool conditional) {
    launches_.push_back({std::string(name), path, std::string(layer_), kernels, conditional});
    unlisted_ += repeats_ - 1;
  }

  /// While the result lives, work stands for `times` repeats of itself. It is listed once, and counted that often.
  Override<Index> repeat(Index times) { return {repeats_, times}; }

  /// Lists the operations inside the last launch.
  void set_parts(std::vector<std::string> parts) { launches_.back().parts = std::move(parts); }

  /// `speed` is a multiple of that of a GEMM in the model's compute type.
  void count_gemm(Index m, Index n, Index k, double speed = 1) {
    if (!counts_flops_) return;
    const double flops = static_cast<double>(2 * m * n) * static_cast<double>(k * repeats_);
    flops_ += flops;
    gemm_time_ += flops / speed;
  }

  /// While the result lives, GEMMs add nothing to `flops`.
  Override<bool> leave_uncounted() { return {counts_flops_, false}; }

  void count_collective() { collectives_ += repeats_; }

  /// Notes, once, that some work takes a path much slower than the device's best. `reason` is a whole clause.
  void note_slow_path(const std::string& reason) {
    if (std::find(slow_paths_.begin(), slow_paths_.end(), reason) == slow_paths_.end()) slow_paths_.push_back(reason);
  }

  const std::vector<std::string>& slow_paths() const { return slow_paths_; }
  const std::vector<Launch>& launches() const { return launches_; }
  Index unlisted() const { return unlisted_; }
  Index collectives() const { return collectives_; }
  double flops() const { return flops_; }

  /// How long the GEMMs take, in FLOPs of the model's compute type.
  double gemm_time() const { return gemm_time_; }

private:
  std::vector<Launch> launches_;
  std::vector<std::string> slow_paths_;
  std::string_view layer_;
  double flops_ = 0;
  double gemm_time_ = 0;
  bool counts_flops_ = true;
  Index repeats_ = 1;
  Index unlisted_ = 0;
  Index collectives_ = 0;
};

}  // namespace detail

}  // namespace laminate
