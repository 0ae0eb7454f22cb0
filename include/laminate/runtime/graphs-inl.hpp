#pragma once

#include <laminate/runtime/graphs.hpp>

namespace laminate::detail {

LAMINATE_INLINE ReplayCursor::ReplayCursor(Recording& recording, GraphMaker& maker)
    : recording_(recording), maker_(maker) {
  if (recording.segments.size() > most_paths * (recording.breaks + 1)) recording.segments.clear();
}

LAMINATE_INLINE bool ReplayCursor::replay_whole() {
  if (recording_.breaks > 0 || recording_.segments.empty()) return false;
  Recording::Segment& whole = recording_.segments.begin()->second;
  if (!whole.current || !whole.graph) return false;
  segment_ = &whole;
  end_segment();
  return true;
}

LAMINATE_INLINE bool ReplayCursor::wants_launch() {
  if (segment_ == nullptr) {
    Recording::Segment& next = recording_.segments[decisions_];
    if (!next.current) maker_.begin_capture();
    segment_ = &next;
  }
  return !segment_->current || !segment_->graph;
}

LAMINATE_INLINE void ReplayCursor::end_segment(bool launch) {
  Recording::Segment* segment = std::exchange(segment_, nullptr);
  if (segment == nullptr) return;
  CaptureCounts& counts = *recording_.counts;
  if (segment->current) {
    counts.replays += launch ? 1 : 0;
  } else {
    const bool updated = maker_.end_capture(segment->graph) && segment->made;
    ++(updated ? counts.updates : counts.captures);
    segment->made = segment->current = true;
  }
  if (launch) maker_.replay(segment->graph);
}

LAMINATE_INLINE void ReplayCursor::pause() {
  recording_.breaks = std::max(recording_.breaks, decisions_.size() + 1);
  end_segment();
}

LAMINATE_INLINE void ReplayCursor::resume(bool decision) { decisions_.push_back(decision); }

LAMINATE_INLINE void GraphRunner::run(Recording& recording, FunctionRef<void()> body) {
  if (dry_run_ || maker_.inside_foreign_graph()) return body();
  GraphMaker none;
  ReplayCursor cursor(recording, recording.eager ? none : maker_);
  if (cursor.replay_whole()) return;
  const Override following(cursor_, &cursor);
  body();
  cursor.end_segment();
}

LAMINATE_INLINE void GraphRunner::capture(Recording& recording, FunctionRef<void()> body) {
  if (!maker_.makes_graphs()) return;
  if (recording.eager) {
    GraphMaker none;
    ReplayCursor counting(recording, none);
    counting.wants_launch();
    counting.end_segment(false);
  }
  Recording unused;  // eager work keeps no graph, but capturing it loads its kernels
  ReplayCursor cursor(recording.eager ? unused : recording, maker_);
  const Override following(cursor_, &cursor);
  body();
  cursor.end_segment(false);
}

LAMINATE_INLINE bool GraphRunner::break_for(std::string_view reason, FunctionRef<bool()> decide) {
  require(!maker_.inside_foreign_graph(), "host work cannot run inside a graph capture: ", reason);
  ReplayCursor* cursor = cursor_;
  const Override outside(cursor_, nullptr);
  if (cursor != nullptr) cursor->pause();
  const bool decision = decide();
  if (cursor != nullptr) cursor->resume(decision);
  return decision;
}

}  // namespace laminate::detail
