#pragma once

#include <bit>
#include <laminate/core/buffer.hpp>
#include <laminate/cuda/attention/decoding.cuh>
#include <laminate/cuda/attention/runner.cuh>
#include <laminate/cuda/delta/runner.cuh>
#include <laminate/cuda/elementwise/fp8_cast.cuh>
#include <laminate/cuda/elementwise/persistent_map.cuh>
#include <laminate/cuda/gemm/block_diagonal.cuh>
#include <laminate/cuda/gemm/fp8.cuh>
#include <laminate/cuda/gemm/grouped.cuh>
#include <laminate/cuda/gemm/runner.cuh>
#include <laminate/cuda/gemm/sm90_thin.cuh>
#include <laminate/cuda/megakernel/embedded.cuh>
#include <laminate/cuda/megakernel/update.cuh>
#include <laminate/cuda/reduce/add_up.cuh>
#include <laminate/cuda/reduce/columns.cuh>
#include <laminate/cuda/reduce/dots.cuh>
#include <laminate/cuda/reduce/rows.cuh>
#include <laminate/cuda/reduce/sum_by_id.cuh>
#include <laminate/cuda/scan/runner.cuh>
#include <vector>

namespace laminate {

/// The operations on CUDA. ops/operations.hpp has their contracts.
class CudaOperations : public detail::gpu::CudaQueue {
public:
  /// Whether there are megakernel, find_squares, update_all and EmbeddedNet.
  static constexpr bool has_megakernel = true;
  static constexpr bool has_delta_chunks = true;

  using CudaQueue::CudaQueue;

  template <Functor F>
  void each(std::string_view name, Index rows, Index cols, const F& functor) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::each(stream, rows, cols, functor); });
  }

  template <Source S, Epilogue E>
  void map(std::string_view name, Index rows, Index cols, const S& source, const E& epilogue) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::map(stream, rows, cols, source, epilogue); });
  }

  /// `map` from a tensor, on the multiprocessors that are set aside if there are any. A GroupEpilogue runs on all of
  /// them.
  template <Floating T, Epilogue E>
  void map_aside(std::string_view name, View<const T> in, const E& epilogue) {
    if constexpr (!detail::GroupEpilogue<E>) {
      if (aside() > 0) {
        return launch(name, [&](cudaStream_t stream) {
          detail::gpu::persistent_map(stream, aside(), device().traits().clusters, in, epilogue);
        });
      }
    }
    map(name, in.rows, in.cols, Read<T>{in}, epilogue);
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
    auto sums = partial_sums(name, rows, cols, source);
    while (sums.rows() > 1) sums = partial_sums(name, sums.rows(), sums.cols(), Read<float>{sums});
    return sums;
  }

  template <Source S, Floating T>
  Tensor<float> store_and_sum(std::string_view name, const S& source, View<T> out) {
    // A small result stays in L2, and its sums can then run beside other work.
    if (out.rows * out.cols >= Index{1} << 22)
      return partial_sums(message(name, " + sums"), out.rows, out.cols, detail::gpu::StoredOnTheWay<S, T>{source, out});
    map(name, out.rows, out.cols, source, Store(out));
    return {};
  }

  template <int Count, Floating T, Functor F>
  void dots(std::string_view name, View<const T> x, View<const float> vectors, const F& finish) {
    launch(name, [&](cudaStream_t stream) { detail::gpu::dots<Count>(stream, x, vectors, finish); });
  }

  template <Form F, Floating T, Epilogue E>
  void product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue) {
    const detail::Gemm<F, T> problem{terms};
    problem.check();
    log().count_gemm(problem.rows(), problem.cols(), problem.k());
    if constexpr (detail::TallyingEpilogue<E>) {
      // It runs there even if an adapter's term has made K so long that another GEMM would be faster.
      require(detail::gpu::has_sm90_gemm(device()) && terms.size() <= detail::sm90::most_terms,
              "only Hopper's GEMM takes an epilogue that tallies");
      detail::gpu::gemm_on_sm90(*this, name, problem, epilogue);
    } else {
      detail::gpu::run_gemm(*this, name, problem, epilogue);
    }
  }

  template <Floating T>
  detail::PartialSums<float> thin_products(std::string_view name, const detail::ThinGemms<T>& gemms) {
    if constexpr (std::same_as<T, bf16>) {
      if (detail::gpu::has_sm90_gemm(device()) && gemms.left.cols <= detail::sm90::most_thin_rank) {
        log().count_gemm(gemms.matrix.rows, gemms.matrix.cols, gemms.left.cols + gemms.right.rows);
        return detail::sm90::thin_gemms(*this, name, gemms);
      }
    }
    return detail::thin_gemms_in_turn(*this, name, gemms);
  }

  static bool shares_heads(Index head_dim) {
    return std::has_single_bit(static_cast<std::size_t>(head_dim)) && head_dim >= row_padding &&
           head_dim <= detail::gpu::warp_size * row_padding;
  }

  template <Floating T>
  bool fuses_epilogue(Index cols, Index k) const {
    return detail::gpu::suits_sm90_gemm<T>(device(), 1, cols, k);
  }

  template <Form F, Floating T, detail::SummingEpilogue E>
  void summed_product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue, double* total) {
    const detail::Gemm<F, T> problem{terms};
    problem.check();
    log().count_gemm(problem.rows(), problem.cols(), problem.k());
    if (detail::gpu::suits_sm90_gemm(device(), problem))
      return detail::gpu::summed_gemm_on_sm90(*this, name, problem, epilogue, total);
    detail::sum_through_cells(*this, name, problem.rows(), problem.cols(), epilogue, total, [&](const auto& keeping) {
      detail::gpu::gemm_on_fallback(*this, name, problem, keeping);
    });
  }

  template <Source... Sources>
  void fp8_cast(std::string_view name, Index rows, const detail::Fp8Cast<Sources>&... casts) {
    detail::gpu::require_fp8(device().card());
    launch(name, [&](cudaStream_t stream) { detail::gpu::fp8_cast(stream, rows, casts...); });
  }

  template <detail::Promotion When, Epilogue E>
  void fp8_product(std::string_view name, std::span<const detail::Fp8Factors> terms, const E& epilogue,
                   double* total = nullptr) {
    detail::check_fp8_terms(terms);
    for (const auto& [a, b, tail] : terms) log().count_gemm(a.rows, b.rows, a.k, detail::fp8_speed);
    detail::gpu::run_fp8_gemm<When>(*this, message("fp8 ", name), terms, epilogue, total);
  }

  template <Form F, Floating T>
  void block_product(std::string_view name, const detail::BlockGemm<F, T>& product, bool add = false) {
    detail::gpu::run_block_gemm(*this, name, product, add);
  }

  bool convolves() const { return has_cudnn() && device().options().cudnn_convolutions; }

  template <Floating T>
  void convolve(std::string_view name, const detail::Convolution<T>& problem) {
    // Room for the partial sums of a weight gradient. cuDNN chooses among the kernels that need no more.
    const auto elements = [](auto view) { return view.rows * view.cols; };
    const Index all = elements(problem.operands.a) + elements(problem.operands.b) + elements(problem.out);
    const auto bytes = static_cast<std::size_t>(std::min<Index>(8 * all, 60 << 20) + (4 << 20));
    run_on_cudnn(name, bytes, [&](const auto& call) { cudnn().convolve(call, problem); });
  }

  template <Floating T>
  Dispatch dispatch(View<const Token> choices, Index groups, Index capacity) {
    return detail::gpu::run_dispatch<T>(*this, choices, groups, capacity);
  }

  template <Form F, Floating T, Epilogue E>
  void grouped_product(std::string_view name, const Factors<T>& term, const Groups& groups, const E& epilogue) {
    detail::gpu::run_grouped_gemm<F>(*this, name, term, groups, epilogue);
  }

  template <Floating T>
  void grouped_gradient(std::string_view name, std::span<const GroupedFactors<T>> terms, View<float> total, bool add) {
    detail::gpu::run_grouped_gradient(*this, name, terms, total, add);
  }

  template <Floating T>
  detail::PartialSums<float> gram(std::string_view name, View<const T> a) {
    return detail::gpu::run_gram(*this, name, a);
  }

  template <Floating T>
  void sum_by_id(View<const Token> ids, View<const T> values, View<Token> first, View<float> sums) {
    const auto last = allocate<Token>(first.rows, 1);
    launch(
        "sum by id",
        [&](cudaStream_t stream) { detail::gpu::sum_by_id(stream, ids, values, first, last.view(), sums); }, 2);
  }

  template <Floating T>
  void attention(const detail::AttentionShape& shape, View<const T> qkv, View<T> out, View<float> log_sums) {
    detail::gpu::run_attention(*this, shape, qkv, out, log_sums);
  }

  template <Floating T>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors) {
    attention_backward(shape, tensors, Store(tensors.d_qkv));
  }

  template <Floating T, Epilogue E>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors,
                          const E& epilogue) {
    detail::gpu::run_attention_backward(*this, shape, tensors, epilogue);
  }

  template <Floating T>
  bool try_decoding(const detail::CachedHeads<T>& heads, View<const T> qkv, View<T> out) {
    if (!detail::gpu::suits_decoding_kernel(heads.shape)) return false;
    detail::gpu::run_decoding(*this, heads, qkv, out);
    return true;
  }

  template <Floating T>
  detail::DeltaChunks try_delta_chunks(const detail::DeltaProblem<T>& problem, [[maybe_unused]] View<T> out,
                                       [[maybe_unused]] View<float> final, [[maybe_unused]] bool saves) {
    if (detail::gpu::suits_delta_chunks(*this, problem)) {
      if constexpr (std::same_as<T, bf16>) return detail::gpu::run_delta_chunks(*this, problem, out, final, saves);
    }
    return {};
  }

  template <std::same_as<bf16> T>
  void delta_chunks_backward(const detail::DeltaProblem<T>& problem, const detail::DeltaChunks& chunks,
                             const detail::DeltaGradient<T>& gradient) {
    detail::gpu::run_delta_chunks_backward(*this, problem, chunks, gradient);
  }

  template <Recurrence C, Floating T>
  detail::ScanFusion scan_fusion(const detail::ScanProblem<T>& problem) const {
    return detail::gpu::ScanRunner<C, T>(device(), problem).fusion();
  }

  template <Recurrence C, Floating T>
  void scan(const C& cell, const detail::ScanProblem<T>& problem, View<T> y, View<float> final) {
    detail::gpu::run_scan(*this, cell, problem, y, final);
  }

  template <Recurrence C, Floating T>
  detail::ScanSums<float> scan_backward(const C& cell, const detail::ScanProblem<T>& problem,
                                        const detail::ScanAdjoint<T>& adjoint) {
    return detail::gpu::run_scan_backward(*this, cell, problem, adjoint);
  }

  template <Scalar From, Scalar To>
  void copy_in(Buffer<const From> from, View<To> to) {
    launch("copy in", [&](cudaStream_t stream) {
      if (on_device(from.data)) {
        return detail::gpu::each(stream, to.rows, to.cols, detail::CopyElement<From, To>{from, buffer(to)});
      }
      // The caller may reuse its buffer at once, even a pinned one, since the GPU reads a copy.
      std::vector<std::byte> staged(to.rows * to.stride * sizeof(To));
      detail::copy_on_host(from, Buffer<To>{reinterpret_cast<To*>(staged.data()), to.rows, to.cols, to.stride});
      upload(stream, to.data, std::move(staged));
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

  bool on_device(const void* data) const {
    cudaPointerAttributes attributes{};
    detail::check(cudaPointerGetAttributes(&attributes, data), "looking at a buffer");
    const bool found = attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged;
    require(found || !device().capturing(), "inside a graph capture, every buffer must be in device memory");
    return found;
  }

  /// Runs a batch of `In` columns through a net's steps and then `end`, and if that is a loss back again.
  template <Floating T, int In, detail::RunnableStep Net, Functor End>
  detail::MegakernelSums megakernel(const Net& net, const End& end, const detail::MegakernelBatch& batch) {
    return detail::gpu::run_megakernel<T, In>(*this, net, end, batch);
  }

  /// Fills in the squares of `sums`, and returns their memory.
  template <std::same_as<detail::MegakernelSums> Sums>
  Tensor<float> find_squares(Sums& sums) {
    return detail::gpu::find_squares<Nothing>(*this, sums);
  }

  template <detail::JointUpdate U>
  void update_all(const detail::MegakernelSums& sums, const U& update, bool reports,
                  detail::FunctionRef<std::optional<typename U::Weight>(int slot)> weight_of) {
    detail::gpu::run_updates(*this, sums, update, reports, weight_of);
  }

  template <Floating T, int In, int Out, detail::RunnableStep Net>
  using EmbeddedNet = detail::gpu::EmbeddedNet<T, In, Out, Net>;

private:
  template <Source S>
  Tensor<float> partial_sums(std::string_view name, Index rows, Index cols, const S& source) {
    const detail::gpu::ColumnGrid<typename S::Element> shape(rows, cols);
    auto sums = allocate<float>(shape.grid.y, detail::CellSums<S, row_padding>::result_cols(cols));
    launch(name, [&](cudaStream_t stream) {
      detail::gpu::column_sums_kernel<<<shape.grid, shape.block, 0, stream>>>(rows, cols, source, sums.view());
    });
    return sums;
  }
};

}  // namespace laminate
