#pragma once

/// Work that runs beside a step's main stream. The CPU has no streams, and runs all work in the order given.

#include <cstdint>
#include <laminate/memory/ledger.hpp>
#include <laminate/runtime/graphs.hpp>
#include <memory>
#include <vector>

namespace laminate::detail {

enum class Stream : std::uint8_t {
  main,
  side,      ///< small kernels whose results the main stream does not need at once
  outbound,  ///< copies to the host
  inbound,   ///< copies from the host
  network,   ///< collectives
};

inline constexpr std::size_t stream_count = 5;

/// A back end's own form of an event; null if it has none, or the work is already in a graph.
using AnyEvent = std::shared_ptr<void>;

/// The end of some work on a stream, for other work of the same step to wait for.
struct Fence {
  AnyEvent event{};
  std::vector<Allocation> pins{};  ///< memory that the work uses, which the arena may not reuse before the wait
};

/// An event that is recorded outside any graph. A graph that waits on it sees, at each launch, its latest record.
struct ExternalEvent {
  AnyEvent event{};
};

/// How a back end orders its streams. These defaults are for one that has none.
class EventMaker {
public:
  EventMaker() = default;
  EventMaker(const EventMaker&) = delete;
  EventMaker& operator=(const EventMaker&) = delete;
  virtual ~EventMaker() = default;

  virtual AnyEvent record(Stream /*stream*/) { return {}; }
  virtual void record(Stream /*stream*/, ExternalEvent& /*event*/) {}
  virtual void wait(Stream /*stream*/, const AnyEvent& /*event*/) {}
  virtual void wait(Stream /*stream*/, ExternalEvent& /*event*/) {}
  virtual void wait_on_host(const ExternalEvent& /*event*/) {}
};

/// Tracks which stream a queue's launches go to, and orders the streams with events. Events are recorded and waited on
/// even in a host's branch that was not taken, where launches are skipped.
class Streams {
public:
  Streams(EventMaker& events, GraphRunner& graphs) : events_(events), graphs_(graphs) {}

  Stream current() const { return current_; }

  /// Runs `body`'s launches on `stream`, after all work queued so far on the current stream. The fence keeps `body`'s
  /// allocations from being reused. Call `pin` for any other arena memory that it uses.
  [[nodiscard]] LAMINATE_INLINE Fence fork(Stream stream, FunctionRef<void()> body);

  /// Makes the current stream wait for the fence, and releases the memory that the fence pinned.
  LAMINATE_INLINE void wait(Fence fence);

  /// Inside `fork`: adds memory to the fence's pins.
  void pin(const Allocation& memory) {
    if (current_ != Stream::main && memory) pins_->push_back(memory);
  }

  /// The queue calls this for each allocation, which is pinned if pins are being collected.
  void allocated(const Allocation& memory) {
    if (pins_ != nullptr) pins_->push_back(memory);
  }

  /// Records `event` on the current stream. Call it outside a graph capture.
  void record(ExternalEvent& event) { events_.record(current_, event); }

  void wait(ExternalEvent& event) {
    if (graphs_.wants_launch()) events_.wait(current_, event);
  }

  /// Blocks the host until the event has completed.
  void wait_on_host(const ExternalEvent& event) { events_.wait_on_host(event); }

private:
  AnyEvent record() { return graphs_.wants_launch() ? events_.record(current_) : AnyEvent{}; }

  EventMaker& events_;
  GraphRunner& graphs_;
  Stream current_ = Stream::main;
  std::vector<Allocation>* pins_ = nullptr;
};

}  // namespace laminate::detail

#ifndef LAMINATE_COMPILED
#include <laminate/runtime/streams-inl.hpp>
#endif
