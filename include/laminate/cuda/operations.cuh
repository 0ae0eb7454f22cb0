#pragma once

#include <laminate/core/buffer.hpp>
#include <laminate/cuda/attention/runner.cuh>
#include <laminate/cuda/product.cuh>
#include <laminate/cuda/reduce.cuh>
#include <laminate/cuda/sum_by_id.cuh>
#include <vector>

namespace laminate {

/// The operations that layers are written over, on CUDA. Their contracts are on CpuOperations.
class CudaOperations : public detail::gpu::CudaQueue {
public:
  using Replay = detail::gpu::Graph;

  using CudaQueue::CudaQueue;

  template <Functor F>
  void each(std::string_view name, Index rows, Index cols, const F& functor) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::each(stream, rows, cols, functor); });
  }

  template <Source S, Epilogue E>
  void map(std::string_view name, Index rows, Index cols, const S& source, const E& epilogue) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::map(stream, rows, cols, source, epilogue); });
  }

  template <RowFunctor F>
  void rows(std::string_view name, Index rows, Index cols, const F& functor) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::rows(stream, rows, cols, functor); });
  }

  template <RowFunctor F>
  Tensor<float> tallied_rows(std::string_view name, Index rows, Index cols, const F& functor) {
    const auto sums = allocate<float>(detail::gpu::tally_blocks<typename F::Element>(rows, cols), cols);
    launch(name, [&](cudaStream_t stream) { detail::gpu::tallied_rows(stream, rows, functor, sums.view()); });
    return sums.rows() == 1 ? sums : column_sums(name, sums.rows(), cols, Read<float>{sums});
  }

  template <Source S>
  void sum(std::string_view name, Index row_count, Index cols, const S& source, double* total) {
    const auto row_sums = allocate<float>(1, row_count);
    rows(name, row_count, cols, detail::gpu::SumEachRow<S>{source, row_sums.view().data});
    launch(name, [&](cudaStream_t stream) { detail::gpu::add_up(stream, row_sums.view().data, row_count, total); });
  }

  template <Source S>
  Tensor<float> column_sums(std::string_view name, Index rows, Index cols, const S& source) {
    // Enough bands of rows to fill the card, then one more pass over their sums.
    const Index wanted = ceil_div<Index>(detail::gpu::card_threads / detail::gpu::block_size,
                                         detail::gpu::column_blocks<typename S::Element>(cols));
    auto sums = banded_sums(name, rows, cols, source, std::clamp<Index>(rows / 128, 1, std::min<Index>(wanted, 128)));
    return sums.rows() == 1 ? sums : banded_sums(name, sums.rows(), cols, Read<float>{sums}, 1);
  }

  template <Form F, Floating T, Epilogue E>
  void product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue) {
    const detail::Product<F, T> problem{terms};
    problem.check();
    detail::gpu::ProductRunner(*this, name).run(problem, epilogue);
  }

  template <Floating T>
  detail::Gram<float> gram(std::string_view name, View<const T> a) {
    return detail::gpu::ProductRunner(*this, name).gram(a);
  }

  template <Floating T>
  void sum_by_id(View<const Token> ids, View<const T> values, View<Token> first, View<float> sums) {
    const auto last = allocate<Token>(first.rows, 1);
    launch("sum by id",
           [&](cudaStream_t stream) { detail::gpu::sum_by_id(stream, ids, values, first, last.view(), sums); });
  }

  template <Floating T>
  void attention(const detail::AttentionShape& shape, View<const T> qkv, View<T> out, View<float> log_sums) {
    detail::gpu::AttentionRunner(*this, shape).forward(qkv, out, log_sums);
  }

  template <Floating T>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors) {
    attention_backward(shape, tensors, Store(tensors.d_qkv));
  }

  template <Floating T, Epilogue E>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors,
                          const E& epilogue) {
    detail::gpu::AttentionRunner(*this, shape).backward(tensors, epilogue);
  }

  template <Scalar From, Scalar To>
  void copy_in(Buffer<const From> from, View<To> to) {
    launch("copy in", [&](cudaStream_t stream) {
      if (on_device(from.data)) {
        return detail::gpu::each(stream, to.rows, to.cols, detail::CopyElement<From, To>{from, buffer(to)});
      }
      // CUDA has read pageable memory by the time that the call returns, so the caller may reuse its buffer
      // at once, even a pinned one.
      std::vector<To> staged(to.rows * to.stride);
      detail::copy_on_host(from, Buffer<To>{staged.data(), to.rows, to.cols, to.stride});
      check(cudaMemcpyAsync(to.data, staged.data(), staged.size() * sizeof(To), cudaMemcpyHostToDevice, stream),
            "copy in");
    });
  }

  template <Scalar From, Scalar To>
  void copy_out(View<const From> from, Buffer<To> to) {
    launch("copy out", [&](cudaStream_t stream) {
      if (on_device(to.data)) {
        return detail::gpu::each(stream, to.rows, to.cols, detail::CopyElement<From, To>{buffer(from), to});
      }
      std::vector<From> staged(from.rows * from.stride);
      device().copy_bytes(staged.data(), from.data, staged.size() * sizeof(From));
      detail::copy_on_host(Buffer<const From>{staged.data(), from.rows, from.cols, from.stride}, to);
    });
  }

  template <std::invocable Body>
  void repeat(Replay& graph, const Body& body) {
    if (rehearsing() || !device().options().graphs || device().capturing()) return body();
    if (!graph) capture(graph, body);
    graph.launch(device().stream());
  }

private:
  template <Source S>
  Tensor<float> banded_sums(std::string_view name, Index rows, Index cols, const S& source, Index bands) {
    auto sums = allocate<float>(bands, cols);
    launch(name, [&](cudaStream_t stream) { detail::gpu::column_sums(stream, rows, cols, source, sums.view()); });
    return sums;
  }

  bool on_device(const void* data) const {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, data), "looking at a buffer");
    const bool found = attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged;
    require(found || !device().capturing(), "inside a graph capture, every buffer must be in device memory");
    return found;
  }
};

}  // namespace laminate
