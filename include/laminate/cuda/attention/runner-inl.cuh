#pragma once
#include <laminate/cuda/attention/choice.cuh>
#include <laminate/cuda/attention/plain.cuh>
#include <laminate/cuda/attention/portable.cuh>
#include <laminate/cuda/attention/runner.cuh>
#include <laminate/cuda/attention/sm90_backward.cuh>
#include <laminate/cuda/attention/sm90_forward.cuh>
#include <laminate/cuda/attention/sm90_wide_backward.cuh>
#include <laminate/cuda/elementwise/map.cuh>

namespace laminate::detail::gpu {

template <Floating T>
class AttentionRunner {
public:
  AttentionRunner(CudaQueue& queue, const AttentionShape& shape)
      : queue_(queue),
        device_(queue.device()),
        shape_(shape),
        choice_(choose_attention(shape, in_bf16, device_.traits(), device_.options(), queue.has_cudnn())) {
    if (!choice_.slow_path.empty()) queue.log().note_slow_path(choice_.slow_path);
  }

  void forward(View<const T> qkv, View<T> out, View<float> log_sums) {
    if constexpr (in_bf16) {
      if (choice_.forward == AttentionKernel::cudnn)
        return with_vendor("attention", 0,
                           [&](const Call& call) { queue_.cudnn().attention(call, shape_, qkv, out, log_sums); });
      if (choice_.forward == AttentionKernel::hopper) {
        return queue_.run_persistent("attention", [&](const PersistentLaunch& where) {
          with_constants([&](auto size, auto drops) {
            sm90::flash_attention<size.value, drops.value>(where, shape_, qkv, out, log_sums);
          });
        });
      }
    }
    if (choice_.forward == AttentionKernel::plain)
      return queue_.launch("plain attention",
                           [&](cudaStream_t stream) { attention(stream, shape_, qkv, out, log_sums); });
    queue_.launch("attention", [&](cudaStream_t stream) {
      with_constants(
          [&](auto size, auto drops) { flash_attention<size.value, drops.value>(stream, shape_, qkv, out, log_sums); });
    });
  }

  template <Epilogue E>
  void backward(const AttentionGradient<T>& io, const E& epilogue) {
    if constexpr (in_bf16) {
      if (choice_.backward == AttentionKernel::hopper) return backward_on_sm90(io, epilogue);
    }
    store_gradient(io);
    finish(io, epilogue);
  }

private:
  using Call = Vendor::Call;
  static constexpr bool in_bf16 = std::same_as<T, bf16>;
  static constexpr std::string_view backward_name = "attention backward";

  /// Calls `launch` with two constants: the narrowest of the flash kernels' head sizes that holds this one, and whether
  /// there is dropout.
  template <Callable<std::integral_constant<int, 64>, std::true_type> Launch>
  void with_constants(const Launch& launch) const {
    const auto at = [&](auto size) {
      shape_.dropout ? launch(size, std::true_type{}) : launch(size, std::false_type{});
    };
    if (shape_.head_dim <= 64) return at(std::integral_constant<int, 64>{});
    if (shape_.head_dim <= 128) return at(std::integral_constant<int, 128>{});
    at(std::integral_constant<int, 256>{});
  }

  Index padded_rows() const { return round_up(shape_.rows, attention_tile); }
  Tensor<float> statistics_table() { return queue_.template allocate<float>(Index{2} * shape_.heads, padded_rows()); }

  /// The workspace has `floats` for each query and head, and a little more.
  template <Callable<const Call&> Work>
  void with_vendor(std::string_view name, Index floats, const Work& work) {
    const Index rows = shape_.rows / shape_.length * round_up(shape_.length, attention_tile);
    const auto bytes = static_cast<std::size_t>(rows * shape_.heads * floats) * sizeof(float) + (1U << 20U);
    queue_.run_on_cudnn(name, bytes, work);
  }

  template <Epilogue E>
  void backward_on_sm90(const AttentionGradient<T>& io, const E& epilogue) {
    const auto table = statistics_table();
    const QueryStatistics statistics{table.view()};
    const Index summed =
        sm90::takes_whole_groups(shape_, device_.card().multiprocessors) ? shape_.key_col(0) : io.qkv.cols;
    const Index padded_cols = summed / shape_.head_dim * round_up(shape_.head_dim, sm90::GradientSums::strip);
    const auto scratch = queue_.template allocate<float>(padded_rows(), padded_cols);
    const sm90::GradientSums sums{scratch.view().data,
                                  padded_rows(),
                                  shape_.value_col(0),
                                  shape_.scale<float>(),
                                  static_cast<unsigned>(shape_.head_dim),
                                  io.d_qkv,
                                  summed};
    queue_.run_persistent(
        backward_name,
        [&](const PersistentLaunch& where) {
          with_constants([&](auto size, auto drops) {
            query_statistics<size.value>(where.stream, shape_, io, statistics, scratch.view());
            sm90::flash_attention_backward<size.value, drops.value>(where, shape_, io, statistics, sums);
          });
          map(where.stream, shape_.rows, std::same_as<E, Store<T>> ? summed : io.qkv.cols, sums, epilogue);
        },
        shape_.head_dim > 128 ? 4 : 3);
  }

  /// The backward pass of the kernels that write d_qkv themselves.
  void store_gradient(const AttentionGradient<T>& io) {
    if constexpr (in_bf16) {
      if (choice_.backward == AttentionKernel::cudnn) {
        // cuDNN needs fp32 accumulators of dq, dk and dv for every query head, and if deterministic all the scores too.
        const Index scores = device_.options().deterministic ? round_up(shape_.length, attention_tile) : 0;
        return with_vendor(backward_name, 3 * shape_.head_dim + 4 + scores,
                           [&](const Call& call) { queue_.cudnn().attention_backward(call, shape_, io); });
      }
    }
    if (choice_.backward == AttentionKernel::plain) {
      const auto deltas = queue_.template allocate<float>(shape_.heads, shape_.rows);
      return queue_.launch(
          "plain attention backward",
          [&](cudaStream_t stream) { attention_backward(stream, shape_, io, deltas.view()); }, 2);
    }
    const auto table = statistics_table();
    queue_.launch(
        backward_name,
        [&](cudaStream_t stream) {
          with_constants([&](auto size, auto drops) {
            flash_attention_backward<size.value, drops.value>(stream, shape_, io, {table.view()});
          });
        },
        3);
  }

  /// Passes a gradient that has been stored through the epilogue.
  template <Epilogue E>
  void finish([[maybe_unused]] const AttentionGradient<T>& io, [[maybe_unused]] const E& epilogue) {
    if constexpr (!std::same_as<E, Store<T>>) {
      queue_.launch(backward_name,
                    [&](cudaStream_t stream) { map(stream, shape_.rows, io.d_qkv.cols, Read<T>{io.d_qkv}, epilogue); });
    }
  }

  CudaQueue& queue_;
  const Cuda& device_;
  const AttentionShape& shape_;
  AttentionChoice choice_;
};

template <Floating T>
void run_attention(CudaQueue& queue, const AttentionShape& shape, View<const T> qkv, View<T> out,
                   View<float> log_sums) {
  AttentionRunner<T>(queue, shape).forward(qkv, out, log_sums);
}

template <Floating T, Epilogue E>
void run_attention_backward(CudaQueue& queue, const AttentionShape& shape, const AttentionGradient<T>& io,
                            const E& epilogue) {
  AttentionRunner<T>(queue, shape).backward(io, epilogue);
}

}  // namespace laminate::detail::gpu
