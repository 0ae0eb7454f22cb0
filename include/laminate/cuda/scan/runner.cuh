#pragma once
/// Chooses a scan's kernel and its schedule, by shape and card.

#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>
#include <laminate/cuda/scan/backward.cuh>
#include <laminate/cuda/scan/forward.cuh>
#include <laminate/cuda/scan/sm90_gates.cuh>

namespace laminate::detail::gpu {

template <Recurrence C, Floating T>
class ScanRunner {
  static_assert(!std::same_as<T, double>, "the CUDA back end computes in float or bf16, not in double");

public:
  ScanRunner(const Cuda& device, const ScanProblem<T>& problem) : device_(device), problem_(problem) {}

  ScanFusion fusion() const {
    ScanFusion fused;
    if (!device_.traits().wgmma || !device_.traits().large_shared_memory || !aligned()) return fused;
    const Index width = problem_.gate_weights.cols;
    fused.gates = can_fuse_gates && width >= 32 && width <= widest_gates;
    if constexpr (can_fuse_controller) {
      // Its groups wait for one another, so all must run at once.
      using L = ScanLayout<C, T, true, 0, true>;
      fused.controller = device_.options().scan != ScanSchedule::serial && serial_blocks<L>() <= capacity<L>();
    }
    return fused;
  }

  void forward(CudaQueue& queue, const C& cell, View<T> y, View<float> final) const {
    choose<false>([&]<GateSource Gates>(std::type_identity<Gates>) {
      run<typename Gates::Layout>(queue, scan_kernel<Gates>, cell, y, final);
    });
  }

  ScanSums<float> backward(CudaQueue& queue, const C& cell, const ScanAdjoint<T>& adjoint) const {
    ScanSums<float> sums;
    choose<true>([&]<GateSource Gates>(std::type_identity<Gates>) {
      using L = typename Gates::Layout;
      sums.over_tokens = queue.allocate<float>(problem_.sequences() * splits<L>(),
                                               SumColumns<C>{problem_.x.cols}.end(L::fuses_controller));
      if (L::features > 0 && !L::fuses_controller)
        sums.over_channels = queue.allocate<float>(groups<L>() * L::features, problem_.x.rows);
      run<L>(queue, scan_backward_kernel<Gates>, cell, adjoint, sums.over_tokens.view(), sums.over_channels.view());
    });
    return sums;
  }

private:
  /// The backward pass reads the gates' weights as an MN-major operand.
  static constexpr bool can_fuse_gates = MmaTraits<T>::mma_transposes && state_parts<C> == 1 && C::sizes.gates > 0;
  static constexpr bool can_fuse_controller = MmaTraits<T>::has_ldmatrix && Controlled<C> && C::sizes.gates == 0;

  /// The widest diagonal block whose gates can be fused. The weights of a wider one would not fit shared memory.
  static constexpr int widest_gates =
      std::max(ScanLayout<C, T, true, 192>::bytes, ScanLayout<C, T, false, 192>::bytes) <= sm90::most_shared_bytes
          ? 192
          : 128;

  /// The most blocks that share a sequence. A look-back reads an aggregate from each of the others, so more would cost
  /// more than they bring.
  static constexpr int most_splits = 33;

  template <bool Backward, Callable<std::type_identity<GivenGates<ScanLayout<C, T, Backward>>>> Use>
  void choose(const Use& use) const {
    const ScanFusion fused = fusion();
    if constexpr (can_fuse_gates) {
      const auto with = [&]<int Columns>(std::integral_constant<int, Columns>) {
        use(std::type_identity<sm90::FusedGates<ScanLayout<C, T, Backward, Columns>>>{});
      };
      const Index width = problem_.gate_weights.cols;
      if (fused.gates && width <= 64) return with(std::integral_constant<int, 64>{});
      if (fused.gates && width <= 128) return with(std::integral_constant<int, 128>{});
      if (fused.gates) return with(std::integral_constant<int, widest_gates>{});
    }
    if constexpr (can_fuse_controller && Backward) {
      if (fused.controller) return use(std::type_identity<GivenGates<ScanLayout<C, T, true, 0, true>>>{});
    }
    use(std::type_identity<GivenGates<ScanLayout<C, T, Backward>>>{});
  }

  Index channels() const { return problem_.x.cols / state_parts<C>; }
  bool aligned() const { return channels() % pack_width<T> == 0 && problem_.gate_weights.cols % pack_width<T> == 0; }

  template <AnyScanLayout L>
  Index span() const {
    return L::fuses_gates ? problem_.gate_weights.cols : L::columns / L::parts;
  }

  template <AnyScanLayout L>
  Index groups() const {
    return ceil_div(channels(), span<L>());
  }

  /// How many blocks the serial schedule has: one for each group of each sequence.
  template <AnyScanLayout L>
  Index serial_blocks() const {
    return problem_.sequences() * groups<L>();
  }

  /// How many blocks the card can run at once. The driver reserves 1 KB of shared memory for each.
  template <AnyScanLayout L>
  Index capacity() const {
    const Card& card = device_.card();
    return Index{card.multiprocessors} * std::min(L::resident, card.shared_bytes / (L::bytes + 1024));
  }

  template <AnyScanLayout L>
  Index tiles() const {
    return ceil_div<Index>(problem_.length, L::tokens);
  }

  /// How many blocks share each sequence's tiles: ScanGrid::splits.
  template <AnyScanLayout L>
  Index splits() const {
    const ScanSchedule schedule = device_.options().scan;
    if (schedule == ScanSchedule::serial) return 1;
    const Index room = capacity<L>() / serial_blocks<L>();
    require(schedule != ScanSchedule::look_back || room >= 2, "the look-back schedule needs ", 2 * serial_blocks<L>(),
            " blocks to run at once, but this card has room for ", capacity<L>());
    // Use the fewest blocks that still finish in the minimum number of waves.
    const Index waves = ceil_div(tiles<L>(), std::clamp<Index>(room, 1, most_splits));
    return ceil_div(tiles<L>(), waves);
  }

  template <AnyScanLayout L, Functor... Parameters, Functor... Rest>
  void run(CudaQueue& queue, void (*kernel)(Parameters...), const C& cell, const Rest&... rest) const {
    const auto all_tiles = static_cast<std::size_t>(serial_blocks<L>() * tiles<L>());
    const std::size_t look_back_bytes =
        splits<L>() > 1 ? all_tiles * LookBack<L>::states_per_tile * sizeof(TileState<4>) : 0;
    std::size_t bytes = look_back_bytes;
    if constexpr (L::fuses_controller) bytes += all_tiles * L::tokens * sizeof(TileState<FusedController<L>::words>);
    const Allocation tile_states = bytes > 0 ? queue.allocate_bytes(bytes) : Allocation{};
    const ScanGrid grid{static_cast<int>(groups<L>()),
                        static_cast<int>(span<L>()),
                        static_cast<int>(splits<L>()),
                        static_cast<int>(tiles<L>()),
                        aligned(),
                        tile_states.get(),
                        tile_states.get() + look_back_bytes};
    const std::string name =
        message(L::fuses_gates ? "gates + " : "", grid.splits > 1 ? "look-back" : "serial", " scan",
                L::backward ? " backward" : "", L::fuses_controller ? " + controller" : "");
    queue.run(name, L::fuses_gates || L::fuses_controller ? Path::hopper : Path::portable, 1, [&](cudaStream_t stream) {
      if (bytes > 0) check(cudaMemsetAsync(tile_states.get(), 0xff, bytes, stream), name);
      const LaunchShape shape{stream, dim3(serial_blocks<L>() * grid.splits), dim3(L::threads), L::bytes, 1, bytes > 0};
      launch_kernel(kernel, shape, cell, problem_, grid, rest...);
    });
  }

  const Cuda& device_;
  const ScanProblem<T>& problem_;
};

template <Recurrence C, Floating T>
void run_scan(CudaQueue& queue, const C& cell, const ScanProblem<T>& problem, View<T> y, View<float> final) {
  ScanRunner<C, T>(queue.device(), problem).forward(queue, cell, y, final);
}

template <Recurrence C, Floating T>
ScanSums<float> run_scan_backward(CudaQueue& queue, const C& cell, const ScanProblem<T>& problem,
                                  const ScanAdjoint<T>& adjoint) {
  return ScanRunner<C, T>(queue.device(), problem).backward(queue, cell, adjoint);
}

}  // namespace laminate::detail::gpu
