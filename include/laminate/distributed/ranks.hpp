#pragma once
/// The processes that train one model together, each on its own rows of a batch.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <laminate/core/concepts.hpp>
#include <laminate/core/function_ref.hpp>
#include <laminate/core/view.hpp>
#include <laminate/params/shard.hpp>
#include <memory>
#include <numeric>
#include <vector>

namespace laminate {

/// A collective operation. All ranks must issue the same ones in the same order.
struct Collective {
  enum class Kind : std::uint8_t {
    sum,           ///< all-reduce: each rank's `whole` becomes the sum of all
    scatter_sums,  ///< reduce-scatter: each rank's `own` becomes its part of that sum
    gather,        ///< all-gather: each rank's part of `whole` is copied to all the others
  };

  Kind kind;
  std::byte* whole;
  std::vector<std::size_t> parts;  ///< the bytes of each rank's part, which may be none; for a sum, one part
  std::size_t element_bytes;       ///< sums are of bf16, float or double
  std::byte* own = nullptr;

  std::size_t offset(int rank) const { return std::accumulate(parts.begin(), parts.begin() + rank, std::size_t{0}); }
  std::size_t part(int rank) const { return parts[static_cast<std::size_t>(rank)]; }
  std::size_t bytes() const { return offset(static_cast<int>(parts.size())); }
};

/// How ranks exchange gradients. All must have the same.
struct ExchangeOptions {
  /// Reduce-scatters each micro-batch's gradients, so that a rank sums only its shards. Otherwise it sums whole fp32
  /// gradients, and exchanges them once. With it, all ranks' batches must have the same number of micro-batches.
  bool shard_sums = false;

  /// Reduces gradients in bf16, which halves their bytes on the wire and rounds at each hop. For models that compute in
  /// bf16. Sums over micro-batches stay in fp32.
  bool narrow = false;

  /// How many elements one collective should carry at least. 0 takes 2²² for each rank, and at most 2²⁸.
  Index bucket_size = 0;

  Index bucket_size_for(int ranks) const { return bucket_size > 0 ? bucket_size : Index{std::min(ranks, 64)} << 22; }
};

/// A process group, such as MpiRanks or NcclRanks. The base class cannot communicate, but is enough to plan a step for
/// `size` ranks.
class Ranks {
public:
  using Request = std::shared_ptr<void>;
  using Seconds = std::chrono::duration<double>;
  static constexpr Seconds default_timeout{1800};

  explicit Ranks(int size, int rank = 0, Seconds timeout = default_timeout)
      : size_(size), rank_(rank), timeout_(timeout) {
    require(timeout.count() > 0, "the ranks' timeout must be positive, but is ", timeout.count());
    require(rank >= 0 && rank < size, "there is no rank ", rank, " among ", size);
  }

  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  int size() const { return size_; }
  int rank() const { return rank_; }
  Seconds timeout() const { return timeout_; }

  /// Starts a collective on host memory, which must stay alive until `finish` returns.
  virtual Request start(const Collective& /*collective*/) { throw Error("these ranks exist only for a plan"); }
  virtual void finish(const Request& /*request*/) {}

  /// Whether `enqueue` works. If not, a GPU's data goes through the host, which splits the step's graph.
  virtual bool reaches_gpu() const { return true; }

  /// Enqueues a collective on GPU memory. `stream` is a cudaStream_t.
  virtual void enqueue(const Collective& /*collective*/, void* /*stream*/) {
    throw Error("these ranks exist only for a plan");
  }

  /// Returns once all that was enqueued is done. Throws, and does not hang, if a rank has failed.
  virtual void wait() {}

  /// All-gather on the host: every rank's `value`, in rank order.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> gather(const T& value) {
    std::vector<T> all(static_cast<std::size_t>(size_), value);
    finish(start({Collective::Kind::gather, reinterpret_cast<std::byte*>(all.data()),
                  std::vector<std::size_t>(all.size(), sizeof(T)), 1}));
    return all;
  }

protected:
  /// Throws if a wait that `began` then has outlasted the timeout.
  void check_patience(std::chrono::steady_clock::time_point began) const {
    require(std::chrono::steady_clock::now() - began < timeout_, "rank ", rank_, " has waited ", timeout_.count(),
            " s for the other ranks; one of them has died or is stuck");
  }

private:
  int size_;
  int rank_;
  Seconds timeout_;
};

namespace detail {

/// Ranks::gather for as many values as each rank has in `own`, end to end. Null `ranks` are this process alone.
template <TriviallyCopyable T>
std::vector<T> gather_all(Ranks* ranks, const std::vector<T>& own) {
  if (ranks == nullptr) return own;
  const auto size = static_cast<std::size_t>(ranks->size());
  std::vector<T> all(size * own.size());
  std::copy(own.begin(), own.end(), all.begin() + ranks->rank() * std::ssize(own));
  ranks->finish(ranks->start({Collective::Kind::gather, reinterpret_cast<std::byte*>(all.data()),
                              std::vector<std::size_t>(size, own.size() * sizeof(T)), 1}));
  return all;
}

/// Whether all ranks have the same value.
template <TriviallyCopyable T>
bool agree(Ranks& ranks, const T& own) {
  const auto all = ranks.gather(own);
  return std::count(all.begin(), all.end(), own) == ranks.size();
}

/// The text of the first rank whose own is not empty, or else an empty one.
inline std::string first_text(Ranks* ranks, std::string own) {
  const auto sizes = gather_all(ranks, std::vector{own.size()});
  const auto first = std::find_if(sizes.begin(), sizes.end(), [](std::size_t size) { return size > 0; });
  if (first == sizes.end()) return own;
  own.resize(*first);
  const auto all = gather_all(ranks, std::vector(own.begin(), own.end()));
  return {all.data() + (first - sizes.begin()) * std::ssize(own), own.size()};
}

/// An error that every rank has thrown at the same point, so that they may go on together.
struct SharedError : Error {
  using Error::Error;
};

/// Whether the ranks are still in step after this error. After any other, such as a timeout, the job must end.
inline bool still_in_step(const Ranks* ranks, const std::exception& error) {
  return ranks == nullptr || dynamic_cast<const SharedError*>(&error) != nullptr;
}

/// Has each rank do `work`, and returns once all have. If it throws on one, all throw that error.
inline void on_every_rank(Ranks* ranks, FunctionRef<void()> work) {
  if (ranks == nullptr) return work();
  std::string failure;
  try {
    work();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  failure = first_text(ranks, failure);
  if (!failure.empty()) throw SharedError(failure);
}

}  // namespace detail
}  // namespace laminate
