#include "steps.hpp"

namespace laminate::bench {

/// Bytes a second each way between the card and pinned memory, with both ways busy. Hosts differ twofold in this, and
/// a step that streams its moments can be no faster.
inline double host_link_rate() {
  constexpr std::size_t bytes = std::size_t{1} << 28U;
  constexpr int rounds = 8;
  Cuda device;
  const Allocation host = device.host_visible(2 * bytes);
  const Allocation card = device.memory().allocate("the link's probe", 2 * bytes);
  const auto page = [&](int round) {
    const std::size_t offset = static_cast<std::size_t>(round % 2) * bytes;
    return std::array{detail::Page{card.get() + offset, host.get() + offset, bytes}};
  };
  auto ops = detail::bare_operations(device);
  const double ms = time_ms(device, [&] {
    for (int round = 0; round < rounds; ++round) {
      detail::Fence in = detail::swap_pages(ops, {}, page(round));
      ops.streams().wait(detail::swap_pages(ops, page(round + 1), {}));
      ops.streams().wait(std::move(in));
    }
  });
  return rounds * static_cast<double>(bytes) / ms * 1e3;
}

Measurement run_decoder_on_cuda(benchmark::State& state, const DecoderCase& task) {
  CudaOptions options;
  if (task.variant == "portable") options.kernels = Kernels::portable;
  if (task.variant != "cuda")
    options.attention = task.variant == "cudnn" ? AttentionBackEnd::cudnn : AttentionBackEnd::own;
  const Measurement measured = run_decoder<Fp8<>, Cuda>(state, task, options);
  if (offloads(task.work)) state.counters["link_bytes_per_s"] = host_link_rate();
  return measured;
}

}  // namespace laminate::bench
