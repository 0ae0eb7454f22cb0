#pragma once

#include <concepts>
#include <cstring>
#include <laminate/core/concepts.hpp>
#include <laminate/memory/arena.hpp>
#include <laminate/memory/tensor.hpp>
#include <laminate/runtime/host_scalar.hpp>
#include <laminate/runtime/launch_log.hpp>
#include <laminate/runtime/streams.hpp>
#include <memory>
#include <string_view>

namespace laminate {

namespace detail {

/// What a Queue needs of a back end. These defaults are for one without streams or graphs.
class QueueBackEnd : public EventMaker, public GraphMaker {
public:
  /// Called with each fresh tensor, if the queue poisons them: fills it with NaN.
  virtual void poison(Stream /*stream*/, std::byte* data, std::size_t bytes) { std::memset(data, 0xff, bytes); }
};

}  // namespace detail

/// The base of both back ends' operations. It hands out an arena's memory, and decides what becomes of each launch: it
/// runs, or it is skipped because a graph holds it or its branch was not taken. Over an arena without memory this is
/// a dry run: the same code makes the same allocations, and its launches only go to the log.
class Queue {
public:
  LAMINATE_INLINE Queue(std::shared_ptr<detail::Arena> arena, std::unique_ptr<detail::QueueBackEnd> back_end,
                        bool poisons);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  LAMINATE_INLINE ~Queue();

  bool dry_run() const { return arena_->dry(); }
  const detail::Arena& arena() const { return *arena_; }
  detail::LaunchLog& log() { return log_; }
  detail::GraphRunner& graphs() { return graphs_; }
  detail::Streams& streams() { return streams_; }
  detail::SeenScalars& scalars() { return scalars_; }

  /// A tensor from the arena, with arbitrary contents.
  template <Scalar T>
  [[gnu::noinline]] Tensor<T> allocate(Index rows, Index cols) {
    return {allocate_bytes(tensor_bytes<T>(rows, cols)), rows, cols};
  }

  LAMINATE_INLINE Allocation allocate_bytes(std::size_t bytes);

  /// Runs `work`, which makes one launch, or in a dry run logs it.
  LAMINATE_INLINE void submit(std::string_view name, Path path, int kernels, detail::FunctionRef<void()> work);

  /// ops/operations.hpp has the contracts of these three.
  LAMINATE_INLINE bool decide_on_host(std::string_view reason, detail::FunctionRef<bool()> decide);

  LAMINATE_INLINE void on_host(std::string_view reason, detail::FunctionRef<void()> work);

  template <detail::Callable Body>
  auto only_if(bool taken, const Body& body) {
    const detail::Override conditional(conditional_, true);
    const auto muting = mute(muted_ || !taken);
    return body();
  }

  /// Whether this is one side of a host's branch, and whether it is the side that was not taken.
  bool conditional() const { return conditional_; }
  bool muted() const { return muted_; }

  /// Returns a scope guard. With true, launches are skipped; with false they run, even in a branch that was not taken.
  detail::Override<bool> mute(bool muted) { return {muted_, muted}; }

  /// Has GEMMs and attention leave this many of a GPU's multiprocessors to the side stream's `map_aside`.
  void set_aside(int multiprocessors) { aside_ = multiprocessors; }
  int aside() const { return aside_; }

protected:
  detail::QueueBackEnd& back_end() const { return *back_end_; }

private:
  bool wants_launch() { return !muted_ && graphs_.wants_launch(); }

  std::shared_ptr<detail::Arena> arena_;
  std::unique_ptr<detail::QueueBackEnd> back_end_;
  detail::LaunchLog log_;
  detail::GraphRunner graphs_;
  detail::Streams streams_;
  detail::SeenScalars scalars_;
  int aside_ = 0;
  bool poisons_;
  bool conditional_ = false;
  bool muted_ = false;
};

/// The operations of a back end: CpuOperations or CudaOperations. ops/operations.hpp lists them.
template <class O>
concept Operations = std::derived_from<O, Queue>;

}  // namespace laminate

#ifndef LAMINATE_COMPILED
#include <laminate/runtime/queue-inl.hpp>
#endif
