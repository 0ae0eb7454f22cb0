#pragma once
/// Ranks over NCCL. Link laminate::nccl.

#include <nccl.h>

#include <array>
#include <atomic>
#include <bit>
#include <exception>
#include <laminate/cuda/runtime/check.cuh>
#include <laminate/distributed/ranks.hpp>
#include <laminate/distributed/watchdog.hpp>
#include <optional>

namespace laminate {

/// Adds NCCL collectives, which overlap the step on their own stream, to host-side ranks such as MpiRanks. Each rank
/// needs its own GPU. Make it once that GPU is current, and let it outlive every trainer that uses it.
///
/// A watchdog aborts a collective that outlasts the timeout, which frees whatever CUDA call was waiting for it. From
/// then on every call throws. NCCL allows that only for a non-blocking communicator, so this is one.
class NcclRanks : public Ranks {
public:
  /// `stream` is the device's, and `host` must outlive this.
  NcclRanks(Ranks& host, cudaStream_t stream)
      : Ranks(host.size(), host.rank(), host.timeout()), host_(host), stream_(stream) {
    detail::check(cudaGetDevice(&gpu_), "no usable GPU");
    ncclUniqueId id{};
    if (rank() == 0) check_nccl(ncclGetUniqueId(&id));
    using Bytes = std::array<std::byte, sizeof id>;  // nvcc 13 crashes on a vector of ids
    id = std::bit_cast<ncclUniqueId>(host.gather(std::bit_cast<Bytes>(id)).front());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t communicator = nullptr;
    check_nccl(ncclCommInitRankConfig(&communicator, size(), id, rank(), &config));
    communicator_ = communicator;
    abort_on_error([&] {
      settle();
      watchdog_.emplace(timeout(), [this] { abort(); });
      connect();
    });
  }

  ~NcclRanks() override {
    watchdog_.reset();
    // Destroying waits for the other ranks, which know nothing of an error here.
    if (std::uncaught_exceptions() > 0) abort();
    if (communicator_ != nullptr) ncclCommDestroy(communicator_);
  }

  Request start(const Collective& collective) override { return host_.start(collective); }
  void finish(const Request& request) override { host_.finish(request); }

  void enqueue(const Collective& collective, void* stream) override {
    abort_on_error([&] { enqueue_watched(collective, static_cast<cudaStream_t>(stream)); });
  }

  void wait() override {
    abort_on_error([&] { wait_for_stream(); });
  }

private:
  /// Marks the end of a collective on its stream, once it is `recorded`.
  struct Marker {
    detail::gpu::OwnedEvent event = detail::gpu::make_event(cudaEventDisableTiming);
    std::atomic<bool> recorded = false;
  };

  /// NCCL makes its buffers at the first collective of each kind. Doing that now lets a plan see the memory as taken.
  void connect() {
    const std::vector<std::size_t> parts(static_cast<std::size_t>(size()), std::size_t{1} << 16U);
    void* data = nullptr;
    detail::check(cudaMalloc(&data, parts[0] * parts.size()), "starting NCCL");
    auto* whole = static_cast<std::byte*>(data);
    const detail::gpu::Owned<void*, cudaFree> owner(data);
    abort_on_error([&] {  // before the buffer is freed, which waits for the GPU
      enqueue_watched({Collective::Kind::sum, whole, {sizeof(double)}, sizeof(double)}, stream_);
      enqueue_watched({Collective::Kind::scatter_sums, whole, parts, sizeof(float), whole + rank() * parts[0]},
                      stream_);
      enqueue_watched({Collective::Kind::gather, whole, parts, 1}, stream_);
      wait_for_stream();
    });
  }

  void enqueue_watched(const Collective& collective, cudaStream_t stream) {
    const auto marker = detail::gpu::is_capturing(stream) ? nullptr : std::make_shared<Marker>();
    if (marker && watchdog_) watchdog_->watch([marker, gpu = gpu_] { return passed(*marker, gpu); });
    with_communicator([&](ncclComm_t communicator) { call(collective, communicator, stream); });
    settle();
    if (!marker) return;
    detail::check(cudaEventRecord(marker->event.get(), stream), "recording an event");
    marker->recorded = true;
  }

  /// Runs on the watchdog's thread, which must neither touch another GPU nor upset a capture that is under way.
  static bool passed(const Marker& marker, int gpu) {
    cudaStreamCaptureMode relaxed = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&relaxed);
    cudaSetDevice(gpu);
    return marker.recorded && cudaEventQuery(marker.event.get()) != cudaErrorNotReady;
  }

  void call(const Collective& collective, ncclComm_t communicator, cudaStream_t stream) const {
    const bool gathers = collective.kind == Collective::Kind::gather;
    const std::size_t unit = gathers ? 1 : collective.element_bytes;
    const ncclDataType_t type = unit == 8 ? ncclDouble : unit == 4 ? ncclFloat : unit == 2 ? ncclBfloat16 : ncclUint8;
    const auto count = [&](int of) { return collective.part(of) / unit; };
    std::byte* whole = collective.whole;
    if (collective.kind == Collective::Kind::sum)
      return check_nccl(ncclAllReduce(whole, whole, count(0), type, ncclSum, communicator, stream));
    if (std::ranges::count(collective.parts, collective.part(0)) == size()) {
      return check_nccl(
          gathers ? ncclAllGather(whole + collective.offset(rank()), whole, count(0), type, communicator, stream)
                  : ncclReduceScatter(whole, collective.own, count(0), type, ncclSum, communicator, stream));
    }
    // A trainer's parts are always equal, as those two need. An application's may take a broadcast or reduce each.
    check_nccl(ncclGroupStart());
    for (int root = 0; root < size(); whole += collective.part(root++)) {
      if (count(root) == 0) continue;
      check_nccl(gathers ? ncclBroadcast(whole, whole, count(root), type, root, communicator, stream)
                         : ncclReduce(whole, collective.own, count(root), type, ncclSum, root, communicator, stream));
    }
    check_nccl(ncclGroupEnd());
  }

  /// Whether NCCL has finished with the last call on the host. It throws what has gone wrong since.
  bool settled() {
    ncclResult_t state = ncclSuccess;
    with_communicator([&](ncclComm_t communicator) { check_nccl(ncclCommGetAsyncError(communicator, &state)); });
    check_nccl(state);
    return state == ncclSuccess;
  }

  void settle() {
    for (const auto began = std::chrono::steady_clock::now(); !settled(); std::this_thread::yield())
      check_patience(began);
  }

  /// It polls, so that an error of NCCL's ends the wait at once.
  void wait_for_stream() {
    const auto began = std::chrono::steady_clock::now();
    cudaError_t status{};
    for (; (status = cudaStreamQuery(stream_)) == cudaErrorNotReady; std::this_thread::yield()) {
      settled();
      check_patience(began);
    }
    settled();
    detail::check(status, "waiting for the GPU");
  }

  template <detail::Callable<ncclComm_t> Use>
  void with_communicator(const Use& use) {
    const std::scoped_lock lock(mutex_);
    ncclComm_t communicator = communicator_;
    require(communicator != nullptr, "rank ", rank(), " has aborted NCCL, after an error or a wait of ",
            timeout().count(), " s: another rank has died or is stuck");
    use(communicator);
  }

  template <detail::Callable Work>
  void abort_on_error(const Work& work) {
    try {
      work();
    } catch (const Error&) {
      abort();
      throw;
    }
  }

  /// A call that keeps the lock for a second is itself stuck, and only the abort can free it.
  void abort() {
    const std::unique_lock lock(mutex_, std::chrono::seconds(1));
    if (ncclComm_t communicator = communicator_.exchange(nullptr)) ncclCommAbort(communicator);
  }

  void check_nccl(ncclResult_t status) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    throw Error(
        message("rank ", rank(), " failed in NCCL: ", ncclGetErrorString(status), ": ", ncclGetLastError(nullptr)));
  }

  Ranks& host_;
  cudaStream_t stream_;
  int gpu_ = 0;
  std::timed_mutex mutex_;
  std::atomic<ncclComm_t> communicator_ = nullptr;
  std::optional<detail::Watchdog> watchdog_;
};

}  // namespace laminate
