#pragma once

/// The operations that layers are written over, each with its contract. cpu/operations.hpp and cuda/operations.cuh
/// implement them under the same names.
///
/// `name` labels a launch in plans and profiles. Sums have a fixed order unless a contract says otherwise. Operations
/// whose arguments have a `detail` type are for the library's own layers.

#include <laminate/core/buffer.hpp>
#include <laminate/core/team.hpp>
#include <laminate/ops/cached_heads.hpp>
#include <laminate/ops/convolution.hpp>
#include <laminate/ops/delta_rule.hpp>
#include <laminate/ops/dispatch.hpp>
#include <laminate/ops/fp8.hpp>
#include <laminate/ops/gram.hpp>
#include <laminate/ops/scan.hpp>
#include <laminate/ops/summing.hpp>
#include <laminate/ops/thin.hpp>
#include <span>
#include <string_view>

namespace laminate::detail {

/// Shows a layer a back end's operations, and hides the Queue beneath them.
template <Operations Ops>
class OperationSet {
public:
  explicit OperationSet(Ops& ops) : ops_(ops) {}

  /// A tensor of any element type, with arbitrary contents.
  template <Scalar T>
  Tensor<T> allocate(Index rows, Index cols) {
    return ops_.template allocate<T>(rows, cols);
  }

  /// Scratch of any layout.
  Allocation allocate_bytes(std::size_t bytes) { return ops_.allocate_bytes(bytes); }

  /// Whether launches are only logged, and tensors have no memory behind them.
  bool dry_run() const { return ops_.dry_run(); }
  bool rehearsing() const { return dry_run(); }

  /// Runs the caller's own code. On CUDA, `work` is given the stream, and may be followed by its number of kernels.
  template <class Work, std::integral... Kernels>
    requires(sizeof...(Kernels) <= 1)
  void launch(std::string_view name, const Work& work, Kernels... kernels) {
    ops_.launch(name, [&](auto... stream) { work(stream...); }, kernels...);
  }

  /// Calls `functor(row, col)` on every element, in any order.
  template <Functor F>
  void each(std::string_view name, Index rows, Index cols, const F& functor) {
    ops_.each(name, rows, cols, functor);
  }

  /// Passes every cell of `source` to `epilogue`.
  template <Source S, Epilogue E>
  void map(std::string_view name, Index rows, Index cols, const S& source, const E& epilogue) {
    ops_.map(name, rows, cols, source, epilogue);
  }

  /// Calls `functor(team)` on every row.
  template <RowFunctor F>
  void rows(std::string_view name, Index rows, Index cols, const F& functor) {
    ops_.rows(name, rows, cols, functor);
  }

  /// Calls `functor(team, tally)` on every row. Returns the [1, cols] sums of what it gives the Tally.
  template <RowFunctor F>
  auto tallied_rows(std::string_view name, Index rows, Index cols, const F& functor) {
    return ops_.tallied_rows(name, rows, cols, functor);
  }

  /// Adds all of `source` to `*total`, which is in device memory.
  template <Source S>
  void sum(std::string_view name, Index rows, Index cols, const S& source, double* total) {
    ops_.sum(name, rows, cols, source, total);
  }

  /// The [1, cols] sums of the columns of `source`.
  template <Source S>
  auto column_sums(std::string_view name, Index rows, Index cols, const S& source) {
    return ops_.column_sums(name, rows, cols, source);
  }

  /// The same for two matrices in one pass. `source` gives a Few with a pack of each.
  template <Source S>
  auto paired_column_sums(std::string_view name, Index rows, Index cols, const S& source) {
    const auto both = ops_.column_sums(name, rows, cols, source);
    return std::pair(both.slice_cols(0, cols), both.slice_cols(both.cols() / 2, cols));
  }

  /// Stores `source` in `out`. Where that saves a pass over memory, it returns a few rows that have the same column
  /// sums as `out`, and otherwise nothing.
  template <Source S, Floating T>
  Tensor<RealOf<T>> store_and_sum(std::string_view name, const S& source, View<T> out) {
    return ops_.store_and_sum(name, source, out);
  }

  /// Calls `finish(row, Few<R, Count>)` with each row's dot products with `Count` vectors, which are not rounded to T.
  template <int Count, Floating T, Functor F>
  void dots(std::string_view name, View<const T> x, View<const RealOf<T>> vectors, const F& finish) {
    ops_.template dots<Count, T>(name, x, vectors, finish);
  }

  /// A GEMM: passes the sum of the terms' products to `epilogue`, which must not write to the operands. The sum is
  /// unrounded, except that on Hopper the library's own epilogues may get it in bf16: see rounded_cost.
  template <Form F, Floating T, Epilogue E>
  void product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue) {
    ops_.template product<F, T>(name, terms, epilogue);
  }

  /// Writes `gemms.by_rows`, unless that is empty, and returns the other result. On Hopper, they share one pass.
  template <Floating T>
  PartialSums<RealOf<T>> thin_products(std::string_view name, const ThinGemms<T>& gemms) {
    return ops_.thin_products(name, gemms);
  }

  /// Whether a GEMM and attention_backward can take an epilogue that `sums_heads`: in this type, and for heads of this
  /// size.
  template <Floating T>
  static constexpr bool may_share_heads = std::same_as<T, bf16> && requires { Ops::shares_heads(Index{}); };
  static bool shares_heads(Index head_dim) { return Ops::shares_heads(head_dim); }

  /// Whether x Wᵀ with a W of [cols, k] always runs its epilogue in the GEMM's own kernel, and not from scratch.
  template <Floating T>
  bool fuses_epilogue(Index cols, Index k) const {
    return ops_.template fuses_epilogue<T>(cols, k);
  }

  /// Runs `body`, whose kernels nearly always cancel themselves. A plan does not count their FLOPs.
  void rarely(FunctionRef<void()> body) {
    const auto uncounted = ops_.log().leave_uncounted();
    body();
  }

  /// `product`, which also adds what the epilogue returns for each cell to `*total`, which is in device memory or null.
  template <Form F, Floating T, SummingEpilogue E>
  void summed_product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue, double* total) {
    ops_.template summed_product<F, T>(name, terms, epilogue, total);
  }

  /// Casts one or two sources with the same number of rows to FP8, in one pass.
  template <Source... Sources>
  void fp8_cast(std::string_view name, Index rows, const Fp8Cast<Sources>&... casts) {
    ops_.fp8_cast(name, rows, casts...);
  }

  /// `product`, or for a SummingEpilogue `summed_product`, of operands in FP8. The result's columns must be a multiple
  /// of 16. An epilogue whose Element is bf16 may get it rounded to that.
  template <Promotion When, Epilogue E>
  void fp8_product(std::string_view name, std::span<const Fp8Factors> terms, const E& epilogue,
                   double* total = nullptr) {
    ops_.template fp8_product<When>(name, terms, epilogue, total);
  }

  /// A block-diagonal GEMM: writes each block's product to its part of the result, or with `add` adds it.
  template <Form F, Floating T>
  void block_product(std::string_view name, const BlockGemm<F, T>& gemm, bool add = false) {
    ops_.block_product(name, gemm, add);
  }

  /// Whether `convolve` may be called.
  bool convolves() const { return ops_.convolves(); }

  /// A convolution or one of its gradients, by a vendor's library. The columns of x and y must be multiples of 8.
  template <Floating T>
  void convolve(std::string_view name, const Convolution<T>& problem) {
    ops_.convolve(name, problem);
  }

  /// Sorts tokens' choices into `groups` groups, for grouped GEMMs of T. A group keeps the earliest `capacity` tokens
  /// that choose it, in their order.
  template <Floating T>
  Dispatch dispatch(View<const Token> choices, Index groups, Index capacity) {
    return ops_.template dispatch<T>(choices, groups, capacity);
  }

  /// A grouped GEMM: multiplies each group of a's rows, padding included, by its own block of b's rows.
  template <Form F, Floating T, Epilogue E>
  void grouped_product(std::string_view name, const Factors<T>& term, const Groups& groups, const E& epilogue) {
    ops_.template grouped_product<F, T>(name, term, groups, epilogue);
  }

  /// Writes each group's Σ aᵀb to its block of `total`'s rows, or with `add` adds it.
  template <Floating T>
  void grouped_gradient(std::string_view name, std::span<const GroupedFactors<T>> terms, View<RealOf<T>> total,
                        bool add) {
    ops_.template grouped_gradient<T>(name, terms, total, add);
  }

  /// a aᵀ. Only its tiles on and above the diagonal need be formed.
  template <Floating T>
  PartialSums<RealOf<T>> gram(std::string_view name, View<const T> a) {
    return ops_.template gram<T>(name, a);
  }

  /// Sums the rows of `values` that share an id. Each sum lands in the row of `sums` where its id first occurs, and
  /// `first(id, 0)` gives that row, or −1. Ids outside `first` are passed over.
  template <Floating T>
  void sum_by_id(View<const Token> ids, View<const T> values, View<Token> first, View<RealOf<T>> sums) {
    ops_.template sum_by_id<T>(ids, values, first, sums);
  }

  /// out = softmax(q kᵀ / √head_dim) v for each head, over the keys that each query sees.
  template <Floating T>
  void attention(const AttentionShape& shape, View<const T> qkv, View<T> out, View<RealOf<T>> log_sums) {
    ops_.template attention<T>(shape, qkv, out, log_sums);
  }

  /// Writes `tensors.d_qkv`. An epilogue, if one is given, may change the gradient on its way there, and must store it.
  /// On CUDA the order of the sums is fixed only if the device is `deterministic`.
  template <Floating T, Epilogue... E>
  void attention_backward(const AttentionShape& shape, const AttentionGradient<T>& tensors, const E&... epilogue) {
    ops_.attention_backward(shape, tensors, epilogue...);
  }

  /// If the back end has a kernel for these heads: adds each row's key and value to its sequence's cache, and writes
  /// the row's attention over that cache to `out`. Otherwise it returns false.
  template <Floating T>
  bool try_decoding(const CachedHeads<T>& heads, View<const T> qkv, View<T> out) {
    return ops_.try_decoding(heads, qkv, out);
  }

  /// If the back end has the chunked form of the gated delta rule for this problem: writes its output and, unless that
  /// is empty, its final state. Otherwise the result has no records. Only with `saves` can backward use it.
  template <Floating T>
  DeltaChunks try_delta_chunks([[maybe_unused]] const DeltaProblem<T>& problem, [[maybe_unused]] View<T> out,
                               [[maybe_unused]] View<RealOf<T>> final, [[maybe_unused]] bool saves) {
    if constexpr (Ops::has_delta_chunks) return ops_.try_delta_chunks(problem, out, final, saves);
    return {};
  }

  template <Floating T>
  void delta_chunks_backward([[maybe_unused]] const DeltaProblem<T>& problem,
                             [[maybe_unused]] const DeltaChunks& chunks,
                             [[maybe_unused]] const DeltaGradient<T>& gradient) {
    if constexpr (Ops::has_delta_chunks && std::same_as<T, bf16>) ops_.delta_chunks_backward(problem, chunks, gradient);
  }

  /// Which GEMMs `scan` and `scan_backward` will run by themselves.
  template <Recurrence C, Floating T>
  ScanFusion scan_fusion(const ScanProblem<T>& problem) const {
    return ops_.template scan_fusion<C>(problem);
  }

  /// Runs the recurrence over each sequence. Unless `final` is empty, it gets the states after the last token.
  template <Recurrence C, Floating T>
  void scan(const C& cell, const ScanProblem<T>& problem, View<T> y, View<RealOf<T>> final) {
    ops_.scan(cell, problem, y, final);
  }

  /// Runs it in reverse, from forward's checkpoints.
  template <Recurrence C, Floating T>
  ScanSums<RealOf<T>> scan_backward(const C& cell, const ScanProblem<T>& problem, const ScanAdjoint<T>& adjoint) {
    return ops_.scan_backward(cell, problem, adjoint);
  }

  /// Copies an application's buffer into a view of the same shape, converting the elements.
  template <Scalar From, Scalar To>
  void copy_in(Buffer<const From> from, View<To> to) {
    ops_.copy_in(from, to);
  }

  /// The reverse. A buffer in host memory holds the values on return.
  template <Scalar From, Scalar To>
  void copy_out(View<const From> from, Buffer<To> to) {
    ops_.copy_out(from, to);
  }

  /// Queues a copy of bytes. Either end may be on the device, or in memory from the device's `host_visible`.
  void transfer(std::string_view name, void* to, const void* from, std::size_t bytes) {
    ops_.transfer(name, to, from, bytes);
  }

  /// Has the host decide something. The launches so far go to the device first, so this splits the step's graph.
  /// `decide` may call copy_out and copy_in, but must allocate no tensor. A dry run logs `reason` instead.
  template <std::predicate Decide>
  bool decide_on_host(std::string_view reason, const Decide& decide) {
    return ops_.decide_on_host(reason, [&] { return decide(); });
  }

  /// The same for work that decides nothing.
  template <Callable Work>
  void on_host(std::string_view reason, const Work& work) {
    ops_.on_host(reason, [&] { work(); });
  }

  /// Runs `body`, but its launches only if `taken`. It allocates either way, so that one plan is exact for both.
  template <Callable Body>
  auto only_if(bool taken, const Body& body) {
    return ops_.only_if(taken, body);
  }

protected:
  Ops& ops() const { return ops_; }

private:
  Ops& ops_;
};

}  // namespace laminate::detail
