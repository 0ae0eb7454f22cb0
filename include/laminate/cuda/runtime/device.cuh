#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <laminate/cuda/runtime/current_card.cuh>
#include <laminate/cuda/runtime/vendor.hpp>
#include <laminate/runtime/device.hpp>
#include <laminate/runtime/launch_log.hpp>
#include <optional>
#include <vector>

namespace laminate {

/// Whether to run the tuned kernels or their portable fallbacks.
enum class Kernels : std::uint8_t {
  best,      ///< Hopper's where the card and the build have them
  hopper,    ///< the same, but an error where they do not
  portable,  ///< those for sm_80 and later, on any card
};

/// Whose kernels run Attention.
enum class AttentionBackEnd : std::uint8_t {
  automatic,  ///< by the rule in docs/kernels.md
  own,
  cudnn,  ///< an error where the build has no cuDNN, or cuDNN cannot take the problem
};

/// How a recurrent mixer's scan divides a sequence among thread blocks.
enum class ScanSchedule : std::uint8_t {
  automatic,  ///< look-back, if the card has room for it
  serial,     ///< a block takes some channels through a whole sequence, and waits for no other
  look_back,  ///< decoupled look-back: several blocks share it; an error if the serial blocks fill more than half the
              ///< card
};

struct CudaOptions {
  std::optional<cudaStream_t> stream{};  ///< where all work goes; by default, a blocking stream of its own
  Allocator allocator{};                 ///< by default, cudaMalloc
  std::size_t memory_limit = no_limit;   ///< with cudaMalloc, what the card has free is a limit too
  Kernels kernels = Kernels::best;
  AttentionBackEnd attention = AttentionBackEnd::automatic;
  ScanSchedule scan = ScanSchedule::automatic;
  bool deterministic = false;      ///< sum in a fixed order everywhere, so that a run repeats bit for bit
  bool tf32 = true;                ///< whether GEMMs of fp32 tensors may round their operands to TF32
  bool graphs = true;              ///< whether a training step is captured once and replayed
  bool poison = false;             ///< fill each fresh tensor with NaN, to expose stray reads
  bool plan_only = false;          ///< allocate and run nothing, and need no GPU: models on it can only be planned
  bool cudnn_convolutions = true;  ///< whether Conv2d uses cuDNN, in a program that links it
};

class CudaOperations;

namespace detail::gpu {
class CudaQueue;
class CudaBackEnd;
}  // namespace detail::gpu

/// The CUDA back end, on the GPU that is current when it is made. That GPU must be current whenever it is
/// used. Calls queue work on the stream, and wait only to hand a value to the host.
class Cuda {
public:
  using Options = CudaOptions;
  using Operations = CudaOperations;
  static constexpr bool uses_host_memory = false;

  /// Records CUDA events on the device's stream, and reports their times afterwards.
  class Clock {
  public:
    explicit Clock(const Cuda& device) : stream_(device.stream()) {}

    void mark() {
      marks_.push_back(detail::gpu::make_event(cudaEventDefault));
      detail::check(cudaEventRecord(marks_.back().get(), stream_), "recording an event");
    }

    /// Milliseconds from the first mark to mark number `index`. Waits for it.
    double ms(std::size_t index) const {
      float elapsed = 0;
      detail::check(cudaEventSynchronize(marks_[index].get()), "waiting for the GPU");
      detail::check(cudaEventElapsedTime(&elapsed, marks_[0].get(), marks_[index].get()), "reading an event");
      return elapsed;
    }

  private:
    cudaStream_t stream_;
    std::vector<detail::gpu::OwnedEvent> marks_;
  };

  explicit Cuda(const Options& options = {})
      : Cuda(options, detail::gpu::build_probe<false>, detail::gpu::linked_cudnn) {}
  Cuda(const Cuda&) = delete;
  Cuda& operator=(const Cuda&) = delete;
  LAMINATE_CUDA_INLINE ~Cuda();

  const Options& options() const { return options_; }
  const Card& card() const { return card_; }
  Ledger& memory() { return memory_; }
  std::weak_ptr<const void> lifetime() const { return alive_; }
  bool plans_only() const { return options_.plan_only; }
  cudaStream_t stream() const { return options_.stream.value_or(own_stream_.get()); }

  /// What kernels may use here: what the card has, unless the portable kernels were asked for.
  detail::gpu::CardTraits traits() const {
    return options_.kernels == Kernels::portable ? detail::gpu::CardTraits{} : detail::gpu::traits_of(card_);
  }

  /// Whether the Hopper kernels are in use. A Plan gives the path of each operation.
  bool hopper() const { return traits().wgmma; }

  /// How many operations have been launched on a path, or captured. A graph's replays do not count.
  Index launched(Path path) const { return launched_[static_cast<std::size_t>(path)]; }

  /// Bytes that a plan leaves free if it can, for CUDA's own context, code and graphs. A memory_limit of 8 GiB or more
  /// is treated as a whole GPU's memory, and so must cover the context too.
  LAMINATE_CUDA_INLINE std::size_t headroom() const;

  /// For the planner: roughly the bf16 FLOPs that the GPU does in the time to move one byte of its own memory. That
  /// varies little between cards.
  double flops_per_byte() const { return 220; }

  /// The same, in the time to copy one byte to the host and one back.
  double flops_per_paged_byte() const {
    return card_.multiprocessors * (card_.capability / 10 == 8 ? 1.5e12 / 18e9 : 4.5e12 / 28e9);
  }

  /// How many multiprocessors move `bytes` in the time that the others take over `flops`: an even number, and at most a
  /// third. One alone moves a byte in the time of about 88 FLOPs on Hopper, and of 40 on an older card.
  int multiprocessors_to_move(double bytes, double flops) const {
    const double moving = bytes * (card_.capability / 10 == 8 ? 40 : 88);
    const double share = std::min(moving / (moving + flops), 1.0 / 3);
    return 2 * std::max(1, static_cast<int>(std::lround(share * card_.multiprocessors / 2)));
  }

  void synchronize() const {
    if (!plans_only()) detail::check(cudaStreamSynchronize(stream()), "waiting for the GPU");
  }

  /// Whether the application is capturing the stream into a graph of its own.
  bool capturing() const { return !plans_only() && detail::gpu::is_capturing(stream()); }

  /// Zeroed, pinned and mapped host memory, which kernels can write and the host can read.
  LAMINATE_CUDA_INLINE Allocation host_visible(std::size_t bytes) const;

  /// Copies bytes between the host and the device, in either direction, and waits for them.
  LAMINATE_CUDA_INLINE void copy_bytes(void* to, const void* from, std::size_t bytes) const;

private:
  friend class detail::gpu::CudaQueue;
  friend class detail::gpu::CudaBackEnd;

  /// Host memory that a queued copy reads.
  struct Upload {
    std::vector<std::byte> bytes;
    detail::gpu::OwnedEvent copied;
  };

  /// `build_probe` and `make_cudnn` say how the calling program was built, which the compiled library cannot know.
  LAMINATE_CUDA_INLINE Cuda(const Options& options, void (*build_probe)(), detail::gpu::VendorFactory make_cudnn);

  LAMINATE_CUDA_INLINE static Ledger ledger_for(const Options& options);

  Options options_;
  Card card_;
  Ledger memory_;
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
  detail::gpu::OwnedStream own_stream_;
  detail::gpu::OwnedStream capture_stream_;  // the application's stream may be one that cannot be captured
  std::array<detail::gpu::OwnedStream, detail::stream_count - 1> other_streams_;  // all but Stream::main
  std::shared_ptr<void> blas_;                                                    // a cublasLtHandle_t
  detail::gpu::VendorFactory make_cudnn_;
  std::unique_ptr<detail::gpu::Vendor> cudnn_;
  std::array<Index, static_cast<std::size_t>(Path::host) + 1> launched_{};
  std::deque<Upload> uploads_;
};

}  // namespace laminate

#ifndef LAMINATE_COMPILED_CUDA
#include <laminate/cuda/runtime/device-inl.cuh>
#endif
