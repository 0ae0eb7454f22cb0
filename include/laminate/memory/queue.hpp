#pragma once

#include <concepts>
#include <laminate/memory/arena.hpp>
#include <laminate/memory/plan.hpp>
#include <laminate/memory/tensor.hpp>
#include <memory>
#include <vector>

namespace laminate {

/// What the operations of both back ends share: an arena, and the choice between running and recording.
/// Over an imaginary arena this is a rehearsal: the same code makes the same allocations, and nothing runs.
class Queue {
public:
  explicit Queue(std::shared_ptr<detail::Arena> arena) : arena_(std::move(arena)) {}

  bool rehearsing() const { return arena_->imaginary(); }

  /// A tensor from the arena, with arbitrary contents.
  template <Scalar T>
  Tensor<T> allocate(Index rows, Index cols) {
    return {allocate_bytes(tensor_bytes<T>(rows, cols)), rows, cols};
  }

  Allocation allocate_bytes(std::size_t bytes) {
    Allocation memory = arena_->allocate(bytes);
    if (poison_ && !rehearsing()) poison_(memory.get(), bytes);
    return memory;
  }

  /// Runs `work`, or in a rehearsal notes it instead. `name` must outlive the plan: use a literal.
  template <std::invocable Work>
  void submit(std::string_view name, Path path, const Work& work) {
    if (rehearsing()) {
      launches_.push_back({name, path, std::string(layer_)});
    } else {
      work();
    }
  }

  /// Gives operations the name of a layer for as long as it lives.
  class Scope {
  public:
    Scope(Queue& queue, std::string_view layer) : queue_(queue), outer_(queue.layer_) {
      if (!layer.empty()) queue.layer_ = layer;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { queue_.layer_ = outer_; }

  private:
    Queue& queue_;
    std::string_view outer_;
  };

  /// An empty name leaves the present one.
  [[nodiscard]] Scope scope(std::string_view layer) { return {*this, layer}; }
  std::string_view layer() const { return layer_; }

  /// What a rehearsal has noted.
  const std::vector<Launch>& launches() const { return launches_; }
  const detail::Arena& arena() const { return *arena_; }

protected:
  /// `poison` is called on each fresh tensor.
  void poison_with(std::function<void(std::byte*, std::size_t)> poison) { poison_ = std::move(poison); }

private:
  std::shared_ptr<detail::Arena> arena_;
  std::vector<Launch> launches_;
  std::string_view layer_;
  std::function<void(std::byte*, std::size_t)> poison_;
};

/// The operations of a back end: CpuOperations or CudaOperations. docs/architecture.md lists them.
template <class O>
concept Operations = std::derived_from<O, Queue>;

/// Cpu or Cuda.
template <class D>
concept Device = requires(D& device) {
  typename D::Operations;
  typename D::Clock;
  { device.memory() } -> std::same_as<Ledger&>;
  { device.plans_only() } -> std::same_as<bool>;
  device.synchronize();
};

}  // namespace laminate
