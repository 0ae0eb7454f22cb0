#pragma once
/// Finds what a net's steps need, lays that out, and launches the megakernel.

#include <laminate/cuda/megakernel/kernel.cuh>
#include <laminate/cuda/runtime/launch.cuh>
#include <laminate/cuda/runtime/queue.cuh>

namespace laminate::detail::gpu {

/// Walks a net's steps in order. It keeps pointers to their places.
template <KernelPolicy P>
class StepSurvey {
  using T = typename P::Element;

public:
  struct Learner {
    int slot;
    const Place* place;
    GradientParts shape;
  };

  MegakernelNeeds needs{P::column_warps, P::count(P::widest) * int{sizeof(T)}, P::most_blocks};
  std::vector<Learner> learners;
  Learner table{-1, nullptr, {}};
  float** table_sums = nullptr;
  Index products = 0;  ///< for each row

  template <NetStep Net>
  StepSurvey(Net& net, int in) : width_(in) {
    add(net);
  }

private:
  static int bytes_of(int width) { return P::count(width) * int{sizeof(T)}; }

  void add(StepWeight<T>& weight, int rows, int cols) {
    if (!P::trains || weight.slot < 0) return;
    const int size = rows * P::padded(cols);
    needs.sums.push_back({size, &weight.sums});
    learners.push_back({weight.slot, &weight.sums, {nullptr, size, 0, 0, P::padded(cols), rows > 1}});
  }

  template <int In, int Out>
  void add(LinearStep<T, In, Out>& step) {
    constexpr int bytes = P::padded(In) * P::padded(Out) * sizeof(T);
    if (P::embedded || bytes <= most_chunk_bytes) {
      needs.weights.push_back({bytes, &step.resident});
    } else {
      needs.streams = true;
    }
    needs.matrix_bytes += sizeof(T) * In * Out;
    const bool learns = P::trains && step.weight.slot >= 0;
    if (learns) needs.inputs.push_back({bytes_of(In), &step.saved});
    products += Index{In} * Out * (1 + (P::trains && products > 0 ? 1 : 0) + (learns ? 1 : 0));
    add(step.weight, P::padded(Out), In);
    add(step.bias, 1, Out);
    width_ = Out;
  }

  template <int Width, bool Centred, bool Offset>
  void add(NormStep<T, Width, Centred, Offset>& step) {
    if (P::trains) needs.saved.push_back({2 * int{sizeof(float)} + bytes_of(Width), &step.saved});
    add(step.weight, 1, Width);
    add(step.bias, 1, Width);
  }

  template <Functor F, bool Binary>
  void add(ActivationStep<F, Binary>& step) {
    if (P::trains) needs.saved.push_back({Binary ? 4 * ceil_div(P::count(width_), 32) : bytes_of(width_), &step.saved});
  }

  template <FeatureMap F>
  void add(FeatureStep<F>& /*step*/) {
    width_ = F::out;
  }

  template <TableLookup F>
  void add(TableStep<T, F>& step) {
    const auto stride = static_cast<int>(step.stored.stride);
    const int size = static_cast<int>(step.stored.rows) * stride;
    if (P::trains) table = {step.slot, nullptr, {nullptr, size, size, 1, stride, false}};
    table_sums = &step.sums;
    width_ = F::out;
  }

  template <NetStep Body>
  void add(ResidualStep<Body>& step) {
    add(step.body);
  }

  template <NetStep Block, int Capacity>
  void add(RepeatStep<Block, Capacity>& step) {
    for (int index = 0; index < step.count; ++index) add(*reinterpret_cast<Block*>(step.bytes[index]));
  }

  template <std::size_t... Is, NetStep... Steps>
  void add(StackStep<std::index_sequence<Is...>, Steps...>& stack) {
    (add(static_cast<NthStep<Is, Steps>&>(stack).step), ...);
  }

  int width_;
};

inline int shared_room(const Cuda& device) {
  return device.traits().large_shared_memory ? sm90::most_shared_bytes : static_cast<int>(portable_shared_bytes);
}

/// An application's graph may have any kind of node before ours, and only a kernel can be overtaken.
inline bool launches_early(const Cuda& device) { return device.traits().dependent_launch && !device.capturing(); }

/// Allocates what the blocks write, and tells both the kernel and the update where that is.
template <KernelPolicy P, NetStep Net, Functor End>
MegakernelSums allocate_sums(CudaQueue& queue, const StepSurvey<P>& survey, MegakernelProblem<Net, End>& problem) {
  const MegakernelLayout& layout = problem.arguments.layout;
  const auto blocks = static_cast<std::size_t>(layout.blocks);
  const int copies = layout.pools > 0 ? layout.pools : layout.blocks;
  const std::size_t sums_size = std::size_t{1} * copies * layout.sums_count;
  const std::size_t table_size = survey.table.slot >= 0 ? survey.table.shape.size : 0;
  std::size_t bytes = 0;
  const auto take = [&](std::size_t own) { return std::exchange(bytes, bytes + round_up(own, memory_alignment)); };
  const std::size_t offsets[] = {take(sums_size * sizeof(float)), take(blocks * layout.spill_bytes),
                                 take(blocks * sizeof(BlockScore)), take(problem.state_size * sizeof(std::int64_t)),
                                 take(table_size * sizeof(float))};
  MegakernelSums sums{.memory = queue.allocate_bytes(bytes), .rows = problem.arguments.rows};
  const auto at = [&](int part) { return static_cast<void*>(sums.memory.get() + offsets[part]); };
  problem.arguments.sums = static_cast<float*>(at(0));
  problem.arguments.spill = static_cast<std::byte*>(at(1));
  sums.scores = {problem.scores = static_cast<BlockScore*>(at(2)), blocks};
  sums.state = problem.state_copy = static_cast<std::int64_t*>(at(3));
  for (auto [slot, place, parts] : survey.learners) {
    parts.data = problem.arguments.sums + *place;
    parts.pitch = layout.sums_count;
    parts.count = copies;
    sums.weights.push_back({slot, parts});
  }
  const auto clear = [&](int part, std::size_t count) {
    queue.run("clear gradients", Path::vendor, 0, [&](cudaStream_t stream) {
      check(cudaMemsetAsync(at(part), 0, count * sizeof(float), stream), "clearing a gradient");
    });
  };
  if (layout.pools > 0) clear(0, sums_size);
  if (table_size == 0) return sums;
  sums.weights.push_back({survey.table.slot, survey.table.shape});
  sums.weights.back().gradient.data = *survey.table_sums = static_cast<float*>(at(4));
  clear(4, table_size);
  return sums;
}

template <Floating T, int In, bool Hopper = false, RunnableStep Net, Functor End>
MegakernelSums run_megakernel(CudaQueue& queue, const Net& net, const End& end, const MegakernelBatch& batch) {
  constexpr auto pass = std::same_as<End, OutputStep<T>> ? MegakernelPass::predict : MegakernelPass::train;
  using P = MegakernelPolicy<T, Net::traits, pass, Hopper>;
  const Cuda& device = queue.device();
  if constexpr (P::could_use_wgmma && !Hopper) {
    if (device.traits().wgmma) return run_megakernel<T, In, true>(queue, net, end, batch);
  }
  MegakernelProblem<Net, End> problem{
      {{}, batch.input, batch.rows, 1 / static_cast<float>(batch.rows), !device.options().tf32, nullptr, nullptr},
      end,
      nullptr,
      batch.state.data(),
      nullptr,
      static_cast<int>(batch.state.size()),
      net};
  StepSurvey<P> survey(problem.net, In);
  survey.needs.deterministic = device.options().deterministic;
  survey.needs.strict = problem.arguments.strict && !MmaTraits<T>::mma_exact;
  if (survey.table.slot >= 0 && device.options().deterministic)
    return {"the run is to be deterministic, and the megakernel adds up a table's gradient in any order"};
  const MegakernelLayout& layout = problem.arguments.layout =
      lay_out(survey.needs, batch.rows, device.card().multiprocessors, shared_room(device));
  if (const auto reason = why_slower(survey.needs, layout, batch.rows); !reason.empty()) return {std::string(reason)};
  MegakernelSums sums = allocate_sums(queue, survey, problem);
  queue.log().count_gemm(batch.rows, 1, survey.products);
  queue.run("megakernel", Hopper ? Path::hopper : Path::portable, 1, [&](cudaStream_t stream) {
    launch_kernel(megakernel<P, In, Net, End>,
                  {stream, dim3(layout.blocks), dim3(layout.threads), layout.shared_bytes, 1, false,
                   launches_early(device), shared_room(device)},
                  problem);
  });
  return sums;
}

}  // namespace laminate::detail::gpu
