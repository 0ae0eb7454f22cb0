#pragma once

#include <laminate/cuda/delta/gradients.cuh>
#include <laminate/cuda/delta/prepare.cuh>
#include <laminate/cuda/delta/runner.cuh>
#include <laminate/cuda/delta/walk.cuh>
#include <laminate/cuda/runtime/launch.cuh>

namespace laminate::detail::gpu {

namespace delta {

static_assert(2 * stage_bytes <= portable_shared_bytes && ChunkGradient<false>::shared_bytes <= portable_shared_bytes);

/// Always true. It depends on T so that only a program that launches the kernels compiles them.
template <std::same_as<bf16> T>
inline constexpr bool on_hopper = true;

inline std::uint32_t* words_of(const Tensor<bf16>& tensor) {
  return reinterpret_cast<std::uint32_t*>(tensor.view().data);
}

inline Chunks arguments(const DeltaProblem<bf16>& problem, const DeltaChunks& kept) {
  return {problem, static_cast<int>(ceil_div<Index>(problem.length, chunk)),
          reinterpret_cast<Record*>(kept.records.view().data), words_of(kept.updates), words_of(kept.states)};
}

template <Functor... Parameters>
void launch(CudaQueue& queue, std::string_view name, void (*hopper)(Parameters...), void (*portable)(Parameters...),
            Index blocks, int block_threads, int shared_bytes, const std::type_identity_t<Parameters>&... arguments) {
  const bool wgmma = queue.device().traits().wgmma;
  queue.run(name, wgmma ? Path::hopper : Path::portable, 1, [&](cudaStream_t stream) {
    launch_kernel(wgmma ? hopper : portable, {stream, dim3(blocks), dim3(block_threads), shared_bytes}, arguments...);
  });
}

inline Index walkers(const DeltaProblem<bf16>& problem) { return 2 * problem.sequences() * problem.heads.value_heads; }

}  // namespace delta

template <std::same_as<bf16> T>
DeltaChunks run_delta_chunks(CudaQueue& queue, const DeltaProblem<T>& problem, View<T> out, View<float> final,
                             bool saves) {
  const Index items = problem.sequences() * ceil_div<Index>(problem.length, delta::chunk) * problem.heads.value_heads;
  DeltaChunks kept{queue.allocate<bf16>(items, sizeof(delta::Record) / sizeof(bf16)), {}, {}};
  if (saves) {
    kept.updates = queue.allocate<bf16>(items, Index{delta::chunk} * delta::head_size);
    kept.states = queue.allocate<bf16>(items, Index{delta::head_size} * delta::head_size);
  }
  const delta::Chunks all = delta::arguments(problem, kept);
  delta::launch(queue, "delta chunks", delta::prepare_kernel<delta::on_hopper<T>>,
                delta::prepare_kernel<!delta::on_hopper<T>>, items, delta::threads, 0, all);
  delta::launch(queue, "delta states", delta::forward_kernel<delta::on_hopper<T>>,
                delta::forward_kernel<!delta::on_hopper<T>>, delta::walkers(problem), delta::threads,
                2 * delta::stage_bytes, all, out, final);
  return kept;
}

template <std::same_as<bf16> T>
void run_delta_chunks_backward(CudaQueue& queue, const DeltaProblem<T>& problem, const DeltaChunks& chunks,
                               const DeltaGradient<T>& gradient) {
  const delta::Chunks all = delta::arguments(problem, chunks);
  const auto adjoints = queue.allocate<bf16>(chunks.states.rows(), chunks.states.cols());
  delta::launch(queue, "delta states gradient", delta::backward_kernel<delta::on_hopper<T>>,
                delta::backward_kernel<!delta::on_hopper<T>>, delta::walkers(problem), delta::threads,
                2 * delta::stage_bytes, all, gradient, delta::words_of(adjoints));
  delta::launch(queue, "delta chunks gradient", delta::gradients_kernel<delta::on_hopper<T>>,
                delta::gradients_kernel<!delta::on_hopper<T>>, adjoints.rows() / problem.heads.group(),
                delta::gradient_threads,
                queue.device().traits().wgmma ? delta::ChunkGradient<true>::shared_bytes
                                              : delta::ChunkGradient<false>::shared_bytes,
                all, gradient, delta::words_of(adjoints));
}

}  // namespace laminate::detail::gpu
