#pragma once
/// Captures repeated work as graphs, and replays them. Host work cuts it into segments, with a graph for each.

#include <algorithm>
#include <cstdint>
#include <laminate/core/error.hpp>
#include <laminate/core/function_ref.hpp>
#include <laminate/core/override.hpp>
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

namespace laminate {

/// How often graphs were captured, updated and replayed. Without graphs (on the CPU, or with CudaOptions::graphs off)
/// the counts are kept in the same way, but the work runs eagerly.
struct CaptureCounts {
  std::int64_t captures = 0;  ///< graphs made
  std::int64_t updates = 0;   ///< graphs given new shapes or addresses
  std::int64_t replays = 0;   ///< graphs launched as they were
};

namespace detail {

/// A back end's own form of a graph; null if it has none.
using AnyGraph = std::shared_ptr<void>;

/// How a back end captures and launches graphs. These defaults are for one that has none.
class GraphMaker {
public:
  GraphMaker() = default;
  GraphMaker(const GraphMaker&) = delete;
  GraphMaker& operator=(const GraphMaker&) = delete;
  virtual ~GraphMaker() = default;

  virtual bool makes_graphs() const { return false; }

  /// Whether the application is capturing this work into a graph of its own.
  virtual bool inside_foreign_graph() const { return false; }

  virtual void begin_capture() {}
  virtual void cancel_capture() {}

  /// Ends the capture, and stores it in `graph`. Returns false if the old graph could not be updated in place.
  virtual bool end_capture(AnyGraph& /*graph*/) { return true; }
  virtual void replay(const AnyGraph& /*graph*/) {}
};

/// The graphs of one piece of work.
struct Recording {
  struct Segment {
    AnyGraph graph;
    bool made = false;     ///< it has been captured at some time
    bool current = false;  ///< it was captured with the present shapes and addresses
  };

  /// Keyed by the host's decisions at the graph breaks before the segment.
  std::map<std::vector<bool>, Segment> segments{};
  std::size_t breaks = 0;  ///< the most graph breaks in any run so far
  std::shared_ptr<CaptureCounts> counts = std::make_shared<CaptureCounts>();
  bool eager = false;  ///< the work is counted as if it had graphs, but always runs

  void set_eager(bool wanted) {
    if (std::exchange(eager, wanted) != wanted) segments.clear();
  }

  /// The work's shapes or addresses have changed, so each graph must be updated before its next launch.
  void outdate() {
    for (auto& entry : segments) entry.second.current = false;
  }
};

/// Tracks which segment of a recording a run has reached, and captures or replays each segment in turn.
class ReplayCursor {
public:
  LAMINATE_INLINE ReplayCursor(Recording& recording, GraphMaker& maker);

  ReplayCursor(const ReplayCursor&) = delete;
  ReplayCursor& operator=(const ReplayCursor&) = delete;

  ~ReplayCursor() {
    if (segment_ != nullptr && !segment_->current) maker_.cancel_capture();
  }

  /// If the work is one graph that is ready, launches it, and the work's code need not run at all.
  LAMINATE_INLINE bool replay_whole();

  /// Call before each launch. Starts a capture if need be, and returns false if a graph already holds the launch.
  LAMINATE_INLINE bool wants_launch();

  /// Ends the current segment and its capture, if any. With `launch`, launches its graph.
  LAMINATE_INLINE void end_segment(bool launch = true);

  /// Call before host work: ends and launches the current segment.
  LAMINATE_INLINE void pause();

  LAMINATE_INLINE void resume(bool decision);

private:
  /// The recording is cleared once it holds more segments than this many paths through the host's branches would need.
  static constexpr std::size_t most_paths = 16;

  Recording& recording_;
  GraphMaker& maker_;
  std::vector<bool> decisions_;
  Recording::Segment* segment_ = nullptr;
};

/// Runs a queue's work through recordings.
class GraphRunner {
public:
  GraphRunner(GraphMaker& maker, bool dry_run) : maker_(maker), dry_run_(dry_run) {}

  /// Runs `body`, which must make the same launches whenever the host makes the same decisions. On a GPU they are
  /// captured once, and replayed afterwards.
  LAMINATE_INLINE void run(Recording& recording, FunctionRef<void()> body);

  /// Captures the graph that `run` would, if the work has no host work, but launches nothing.
  LAMINATE_INLINE void capture(Recording& recording, FunctionRef<void()> body);

  /// Call it before each launch. It is false in a dry run, and if a graph already holds the launch.
  bool wants_launch() { return !dry_run_ && (cursor_ == nullptr || cursor_->wants_launch()); }

  /// Sends the segment so far to the device, and runs `decide` outside any graph. Its result picks the next segment.
  LAMINATE_INLINE bool break_for(std::string_view reason, FunctionRef<bool()> decide);

private:
  GraphMaker& maker_;
  bool dry_run_;
  ReplayCursor* cursor_ = nullptr;
};

}  // namespace detail
}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/runtime/graphs-inl.hpp>
#endif
