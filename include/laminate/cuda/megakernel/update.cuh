#pragma once
/// The kernel that follows the megakernel. It adds up the blocks' sums in a fixed order, with the optimizer's update as
/// the epilogue. Each weight is a job. In a block, eight warps add up some of a job's elements, while a ninth adds up
/// the loss and works out the update's constants. For clipping, a kernel like it comes first, and only finds the norm.

#include <laminate/cuda/megakernel/runner.cuh>

namespace laminate::detail::gpu {

inline constexpr int summing_threads = 256;

template <Functor Weight>
struct UpdateJob {
  GradientParts gradient;
  Weight weight;
};

/// How many threads share four elements.
LAMINATE_HD inline int threads_for(const GradientParts& parts) {
  return parts.count >= 16 ? 16 : parts.count >= 4 ? 4 : 1;
}

template <Functor Weight>
struct UpdateJobs {
  static constexpr int capacity = 48;

  int count = 0;
  int blocks_before[capacity + 1]{};
  UpdateJob<Weight> jobs[capacity]{};

  void add(const UpdateJob<Weight>& job) {
    const int rounds = ceil_div(job.gradient.size / 4, summing_threads / threads_for(job.gradient));
    blocks_before[count + 1] = blocks_before[count] + std::min(rounds, 1024);
    jobs[count++] = job;
  }

  /// The number of this block's job.
  __device__ int own() const {
    int found = 0;
    for (int step = 32; step > 0; step /= 2) {
      if (found + step < count && blocks_before[found + step] <= static_cast<int>(blockIdx.x)) found += step;
    }
    return found;
  }

  /// Calls `visit(index, sums)` on this block's share of a job's groups of four elements, after a barrier.
  template <Callable<int, Pack<float, 4>> Visit>
  __device__ void each_sum(int number, const Visit& visit) const {
    __shared__ Pack<float, 4> partials[summing_threads];
    const GradientParts& parts = jobs[number].gradient;
    const int down = threads_for(parts);
    const int across = summing_threads / down;
    const auto thread = static_cast<int>(threadIdx.x);
    const int stride = (blocks_before[number + 1] - blocks_before[number]) * across;
    for (int first = (static_cast<int>(blockIdx.x) - blocks_before[number]) * across; 4 * first < parts.size;
         first += stride) {
      const int index = first + thread % across;
      const bool works = thread < summing_threads && 4 * index < parts.size;
      Pack<float, 4> sums{};
#pragma unroll 8
      for (int part = thread / across; works && part < parts.count; part += down)
        sums = plus(sums, read_aligned<Pack<float, 4>>(parts.data + Index{part} * parts.pitch + 4 * index));
      if (works) partials[thread] = sums;
      __syncthreads();
      if (works && thread < across) {
        for (int other = 1; other < down; ++other) sums = plus(sums, partials[other * across + thread]);
        visit(index, sums);
      }
      __syncthreads();
    }
  }
};

template <std::same_as<Nothing> Weight>
__global__ void __launch_bounds__(summing_threads)
    squares_kernel(const __grid_constant__ UpdateJobs<Weight> list, float* squares) {
  __shared__ float of_warps[summing_threads / warp_size];
  const int number = list.own();
  await_previous_kernel();
  let_next_kernel_start();
  float own = 0;
  list.each_sum(number, [&](int /*index*/, const Pack<float, 4>& sums) { own += sum_of_lanes(times(sums, sums)); });
  of_warps[threadIdx.x / warp_size] = warp_sum(own);
  __syncthreads();
  own = warp_sum(threadIdx.x < summing_threads / warp_size ? of_warps[threadIdx.x] : 0);
  if (threadIdx.x == 0) squares[blockIdx.x] = own;
}

struct ScoreParts {
  const BlockScore* scores;
  const float* squares;
  int score_count, square_count;
  Index rows;

  /// For one warp.
  __device__ BatchScore total() const {
    double loss = 0;
    double squared_norm = 0;
    int targets = 0;
    int faults = 0;
#pragma unroll 4
    for (int i = lane_id(); i < score_count; i += warp_size) {
      loss += scores[i].loss;
      targets += scores[i].targets;
      faults |= scores[i].faults;
    }
    for (int i = lane_id(); i < square_count; i += warp_size) squared_norm += squares[i];
    targets = warp_count(targets);
    const double factor = scale(targets);
    return {factor * warp_sum(loss), factor * factor * warp_sum(squared_norm), static_cast<double>(targets),
            __any_sync(whole_warp, faults) != 0};
  }

  /// From a mean over all rows to one over the targets.
  __device__ float scale(int targets) const {
    return targets > 0 ? static_cast<float>(rows) / static_cast<float>(targets) : 0;
  }
};

/// The two cells that a group of four sums belongs to.
__device__ inline Few<Cell<2>, 2> cells_of(const GradientParts& parts, int index) {
  if (!parts.in_fragments) {
    const int row = 4 * index / parts.width;
    const int col = 4 * index - row * parts.width;
    return {{{row, col}, {row, col + 2}}};
  }
  const int tile = index / warp_size;
  const int row = tile / (parts.width / 8) * 16 + index % warp_size / 4;
  const int col = tile % (parts.width / 8) * 8 + index % 4 * 2;
  return {{{row, col}, {row + 8, col}}};
}

template <JointUpdate U>
__global__ void __launch_bounds__(summing_threads + warp_size)
    update_kernel(const __grid_constant__ UpdateJobs<typename U::Weight> list, const __grid_constant__ U update,
                  ScoreParts parts, bool reports) {
  using Constants = typename U::Constants;
  __shared__ __align__(16) std::byte constants[sizeof(Constants)];
  __shared__ float scale;
  const int number = list.own();
  const auto& [gradient, weight] = list.jobs[number];
  await_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x >= summing_threads) {
    const BatchScore score = parts.total();
    if (lane_id() == 0) {
      scale = parts.scale(static_cast<int>(score.targets));
      if (reports && blockIdx.x == 0) update.report(score);
      if (list.count > 0)
        new (constants)
            Constants(update.begin(weight, score, static_cast<int>(blockIdx.x) == list.blocks_before[number]));
    }
  }
  list.each_sum(number, [&](int index, const Pack<float, 4>& sums) {
    auto epilogue = update.epilogue(weight, reinterpret_cast<const Constants*>(constants));
    if (!epilogue.begin()) return;
    const Few<Cell<2>, 2> cells = cells_of(gradient, index);
    const auto inside = [&](int i) { return cells[i].row < weight.rows && cells[i].col < weight.cols; };
    decltype(epilogue.fetch(cells[0])) fetched[2];
    for (int i = 0; i < 2; ++i) {
      if (inside(i)) fetched[i] = epilogue.fetch(cells[i]);
    }
    for (int i = 0; i < 2; ++i) {
      if (inside(i))
        epilogue.finish(cells[i], Pack<float, 2>{scale * sums[2 * i], scale * sums[2 * i + 1]}, fetched[i]);
    }
  });
}

/// Calls `launch(list)` on the jobs, a list at a time, and at least once.
template <Functor Weight, Callable<const UpdateJobs<Weight>&> Launch>
void in_lists(std::span<const UpdateJob<Weight>> jobs, const Launch& launch) {
  for (std::size_t first = 0; first == 0 || first < jobs.size(); first += UpdateJobs<Weight>::capacity) {
    UpdateJobs<Weight> list;
    for (const auto& job : jobs.subspan(first, std::min<std::size_t>(list.capacity, jobs.size() - first)))
      list.add(job);
    launch(list);
  }
}

template <std::same_as<Nothing> Weight>
Tensor<float> find_squares(CudaQueue& queue, MegakernelSums& sums) {
  std::vector<UpdateJob<Weight>> jobs;
  jobs.reserve(sums.weights.size());
  for (const auto& weight : sums.weights) jobs.push_back({weight.gradient, {}});
  int blocks = 0;
  in_lists<Weight>(jobs, [&](const auto& list) { blocks += list.blocks_before[list.count]; });
  auto squares = queue.allocate<float>(1, blocks);
  float* next = squares.view().data;
  sums.squares = {next, static_cast<std::size_t>(blocks)};
  in_lists<Weight>(jobs, [&](const auto& list) {
    const int own = list.blocks_before[list.count];
    queue.launch("gradient norm", [&](cudaStream_t stream) {
      launch_kernel(squares_kernel<Weight>,
                    {stream, dim3(own), dim3(summing_threads), 0, 1, false, launches_early(queue.device())}, list,
                    next);
    });
    next += own;
  });
  return squares;
}

/// `weight_of(slot)` is empty for a weight that another update takes.
template <JointUpdate U>
void run_updates(CudaQueue& queue, const MegakernelSums& sums, const U& update, bool reports,
                 FunctionRef<std::optional<typename U::Weight>(int slot)> weight_of) {
  using Weight = typename U::Weight;
  std::vector<UpdateJob<Weight>> jobs;
  for (const auto& [slot, gradient] : sums.weights) {
    if (const auto weight = weight_of(slot)) jobs.push_back({gradient, *weight});
  }
  if (jobs.empty() && !reports) return;
  const ScoreParts parts{sums.scores.data(), sums.squares.data(), static_cast<int>(sums.scores.size()),
                         static_cast<int>(sums.squares.size()), sums.rows};
  in_lists<Weight>(jobs, [&](const auto& list) {
    const dim3 grid(std::max(list.blocks_before[list.count], 1));
    queue.launch("gradient sums + update", [&](cudaStream_t stream) {
      launch_kernel(update_kernel<U>,
                    {stream, grid, dim3(summing_threads + warp_size), 0, 1, false, launches_early(queue.device())},
                    list, update, parts, reports);
    });
    reports = false;
  });
}

}  // namespace laminate::detail::gpu
