#pragma once
/// The CPU's counterpart of a CUDA graph: launches that can run again without the layers that made them.

#include <cstddef>
#include <cstring>
#include <laminate/core/function_ref.hpp>
#include <vector>

namespace laminate::detail {

/// While it is set, the calling thread runs operations by itself, and in ways that allocate nothing.
inline thread_local bool real_time = false;

class Tape {
public:
  Tape() = default;
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  /// `work` refers to a trivially copyable closure of `bytes` at `closure`.
  void add(FunctionRef<void()> work, const void* closure, std::size_t bytes) {
    std::vector<Line>& copy = closures_.emplace_back(bytes / sizeof(Line) + 1);
    std::memcpy(copy.data(), closure, bytes);
    launches_.push_back(work.of_copy(copy.data()));
  }

  void replay() const {
    for (const auto& launch : launches_) launch();
  }

private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  std::vector<std::vector<Line>> closures_;
  std::vector<FunctionRef<void()>> launches_;
};

}  // namespace laminate::detail
