#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <laminate/memory/ledger.hpp>
#include <map>
#include <memory>

namespace laminate::detail {

/// Hands out the working set of a step from one block. Placement is best fit and depends only on the order
/// of requests, so a dry run finds the very offsets, and the very peak, of the real run.
class Arena : public std::enable_shared_from_this<Arena> {
public:
  /// An arena for dry runs: unbounded, with no memory behind it.
  Arena() = default;

  Arena(Allocation block, std::size_t capacity) : block_(std::move(block)), capacity_(capacity) {}

  /// Whether it is the arena of a dry run.
  bool dry() const { return capacity_ == no_limit; }
  std::size_t capacity() const { return capacity_; }
  std::size_t live_bytes() const { return live_; }

  /// Two are equal just if the very same blocks are live: their bytes, their count and the sum of their serial numbers.
  using Contents = std::array<std::size_t, 3>;
  Contents contents() const { return {live_, blocks_, serials_}; }

  /// The highest offset that has been in use.
  std::size_t high_water() const { return high_water_; }

  using Observer = std::function<void(std::size_t live_bytes)>;

  /// Calls `observer` after each allocation and release, for as long as the result is kept.
  [[nodiscard]] std::shared_ptr<Observer> observe(Observer observer) {
    auto owner = std::make_shared<Observer>(std::move(observer));
    observer_ = owner;
    return owner;
  }

  /// Memory that `allocate` never reaches, since it lies beyond the dry run's high water. The result owns nothing.
  Allocation at(std::size_t offset) const {
    return {Allocation{}, (dry() ? placeholder_address() : block_.get()) + offset};
  }

  LAMINATE_INLINE Allocation allocate(std::size_t bytes);

private:
  LAMINATE_INLINE std::size_t place(std::size_t bytes);

  LAMINATE_INLINE void release(std::size_t offset, std::size_t bytes, std::size_t serial);

  LAMINATE_INLINE void set_live(std::size_t bytes);

  Allocation block_;
  std::size_t capacity_ = no_limit;
  std::map<std::size_t, std::size_t> holes_;  // offset to size, all below top_
  std::size_t top_ = 0;
  std::size_t high_water_ = 0;
  std::size_t live_ = 0;
  std::size_t blocks_ = 0;
  std::size_t serials_ = 0;
  std::size_t allocations_ = 0;
  std::weak_ptr<Observer> observer_;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/memory/arena-inl.hpp>
#endif
