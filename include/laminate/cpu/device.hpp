#pragma once

#include <chrono>
#include <cstring>
#include <laminate/runtime/device.hpp>
#include <new>
#include <vector>

namespace laminate {

struct CpuOptions {
  Allocator allocator{};                ///< by default, aligned operator new
  std::size_t memory_limit = no_limit;  ///< host_memory() is a limit too
  bool poison = false;                  ///< fill each fresh tensor with NaN, to expose stray reads
  bool plan_only = false;               ///< allocate and run nothing: models on it can only be planned
};

class CpuOperations;

/// The CPU back end. It runs each call to completion, and gives the same bits on every run.
class Cpu {
public:
  using Options = CpuOptions;
  using Operations = CpuOperations;
  static constexpr bool uses_host_memory = true;

  /// Marks moments in the device's work, and tells their times afterwards.
  class Clock {
  public:
    explicit Clock(const Cpu& /*device*/) {}

    void mark() { marks_.push_back(std::chrono::steady_clock::now()); }

    /// Milliseconds from the first mark to mark number `index`.
    double ms(std::size_t index) const {
      return std::chrono::duration<double, std::milli>(marks_[index] - marks_[0]).count();
    }

  private:
    std::vector<std::chrono::steady_clock::time_point> marks_;
  };

  LAMINATE_INLINE explicit Cpu(const Options& options = {});

  Cpu(const Cpu&) = delete;
  Cpu& operator=(const Cpu&) = delete;

  const Options& options() const { return options_; }
  Ledger& memory() { return memory_; }
  std::weak_ptr<const void> lifetime() const { return alive_; }
  bool plans_only() const { return options_.plan_only; }
  void synchronize() const {}

  /// For the planner, which has nothing to leave free here and nowhere to offload to.
  std::size_t headroom() const { return 0; }
  double flops_per_byte() const { return 20; }
  int multiprocessors_to_move(double /*bytes*/, double /*flops*/) const { return 0; }
  double flops_per_paged_byte() const { return 0; }

  /// The CPU has no graphs for an application to capture.
  bool capturing() const { return false; }

  /// Zeroed memory that operations can write and the host can read.
  LAMINATE_INLINE Allocation host_visible(std::size_t bytes) const;

  /// Copies bytes between the host and the device, in either direction.
  void copy_bytes(void* to, const void* from, std::size_t bytes) const {
    require(!plans_only(), "this device only plans, so it holds no values");
    std::memcpy(to, from, bytes);
  }

private:
  LAMINATE_INLINE static Allocator allocator_for(const Options& options);

  Options options_;
  Ledger memory_;
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/cpu/device-inl.hpp>
#endif
