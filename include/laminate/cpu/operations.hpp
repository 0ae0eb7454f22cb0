#pragma once

#include <algorithm>
#include <array>
#include <laminate/core/buffer.hpp>
#include <laminate/core/team.hpp>
#include <laminate/cpu/attention.hpp>
#include <laminate/cpu/device.hpp>
#include <laminate/cpu/fp8.hpp>
#include <laminate/cpu/gemm.hpp>
#include <laminate/cpu/groups.hpp>
#include <laminate/cpu/scan.hpp>
#include <laminate/cpu/threads.hpp>
#include <laminate/ops/cached_heads.hpp>
#include <laminate/ops/column_sums.hpp>
#include <laminate/ops/convolution.hpp>
#include <laminate/ops/dispatch.hpp>
#include <laminate/ops/gram.hpp>
#include <laminate/ops/summing.hpp>
#include <laminate/ops/thin.hpp>
#include <laminate/runtime/tape.hpp>
#include <numeric>

namespace laminate {

namespace detail::cpu {

struct OneThread {
  static constexpr int width = row_padding;
  static constexpr int held = 0;

  LAMINATE_HD Index rank() const { return 0; }
  LAMINATE_HD Index size() const { return 1; }

  template <std::floating_point R, Callable<R, R> Combine>
  LAMINATE_HD R reduce(R value, const Combine& /*combine*/) const {
    return value;
  }
};

}  // namespace detail::cpu

/// The operations on the CPU. ops/operations.hpp has their contracts.
class CpuOperations : public Queue {
public:
  static constexpr bool has_megakernel = false;
  static constexpr bool has_delta_chunks = false;

  CpuOperations(Cpu& device, std::shared_ptr<detail::Arena> arena)
      : Queue(std::move(arena), std::make_unique<detail::QueueBackEnd>(), device.options().poison) {}

  void launch(std::string_view name, detail::FunctionRef<void()> work) {
    require(tape_ == nullptr, "a real-time prediction cannot have the operation \"", name, '"');
    submit(name, Path::cpu, 1, work);
  }

  /// While the result lives, launches go on a tape, and do not run.
  detail::Override<detail::Tape*> record(detail::Tape& tape) { return {tape_, &tape}; }

  template <Functor F>
  void each(std::string_view name, Index rows, Index cols, const F& functor) {
    launch_or_record(name, [=] {
      detail::cpu::for_each_row(rows, cols, [&](Index row) {
        for (Index col = 0; col < cols; ++col) functor(row, col);
      });
    });
  }

  template <Source S, Epilogue E>
  void map(std::string_view name, Index rows, Index cols, const S& source, const E& epilogue) {
    launch_or_record(name, [=] {
      E own = epilogue;
      if (!own.begin()) return;
      detail::cpu::for_each_row(rows, cols, [&](Index row) { detail::cpu::finish_row(own, row, 0, cols, source); });
    });
  }

  template <Floating T, Epilogue E>
  void map_aside(std::string_view name, View<const T> in, const E& epilogue) {
    map(name, in.rows, in.cols, Read<T>{in}, epilogue);
  }

  template <RowFunctor F>
  void rows(std::string_view name, Index rows, Index cols, const F& functor) {
    launch_or_record(name, [=] {
      detail::cpu::for_each_row(rows, cols, [&](Index row) { functor(TeamOf<typename F::Element>({}, row, cols)); });
    });
  }

  template <RowFunctor F>
  auto tallied_rows(std::string_view name, Index rows, Index cols, const F& functor) {
    using R = RealOf<typename F::Element>;
    const Index band = std::max<Index>(16, ceil_div<Index>(rows, 64));
    const auto sums = allocate<R>(ceil_div(rows, band), cols);
    launch(name, [&] {
      detail::cpu::for_each_row(sums.rows(), band * cols, [&](Index index) {
        const Tally<R> tally{sums.view().slice_rows(index, 1)};
        std::fill_n(tally.sums.data, tally.sums.stride, 0);
        for (Index row = index * band; row < std::min(rows, (index + 1) * band); ++row) {
          functor(TeamOf<typename F::Element>({}, row, cols), tally);
        }
      });
    });
    return column_sums(name, sums.rows(), cols, Read<R>{sums});
  }

  template <Source S>
  void sum(std::string_view name, Index rows, Index cols, const S& source, double* total) {
    const auto row_sums = allocate<double>(1, rows);
    launch_or_record(name, [=, sums = row_sums.view().data] {
      detail::cpu::for_each_row(rows, cols,
                                [&](Index row) { sums[row] = TeamOf<typename S::Element>({}, row, cols).sum(source); });
      *total += std::accumulate(sums, sums + rows, 0.0);
    });
  }

  template <Source S>
  auto column_sums(std::string_view name, Index rows, Index cols, const S& source) {
    using R = RealOf<typename S::Element>;
    constexpr Index band = 1024;  // rows, which stay in cache, and are few enough to add one by one
    auto result = allocate<R>(1, detail::CellSums<S, row_padding>::result_cols(cols));
    const auto bands = rows > band ? allocate<R>(ceil_div(rows, band), result.cols()) : result;
    launch_or_record(name, [=, partial = bands.view(), out = result.view()] {
      sum_bands(rows, cols, source, band, partial);
      if (partial.rows > 1) sum_bands(partial.rows, partial.cols, Read<R>{partial}, partial.rows, out);
    });
    return result;
  }

  template <Source S, Floating T>
  Tensor<RealOf<T>> store_and_sum(std::string_view name, const S& source, View<T> out) {
    map(name, out.rows, out.cols, source, Store(out));
    return {};
  }

  static bool convolves() { return false; }

  template <Floating T>
  void convolve(std::string_view name, const detail::Convolution<T>& /*problem*/) {
    throw Error(message(name, ": the CPU convolves only by a GEMM over patches"));
  }

  template <int Count, Floating T, Functor F>
  void dots(std::string_view name, View<const T> x, View<const RealOf<T>> vectors, const F& finish) {
    launch(name, [&] {
      detail::cpu::for_each_row(x.rows, x.cols, [&](Index row) {
        Few<RealOf<T>, Count> sums;
        for (int i = 0; i < Count; ++i) {
          sums[i] =
              TeamOf<T>({}, row, x.cols).sum([&](At at) { return times(load(x, at), load(vectors, At{i, at.col})); });
        }
        finish(row, sums);
      });
    });
  }

  template <Form F, Floating T, Epilogue E>
  void product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue) {
    const detail::Gemm<F, T> problem{terms};
    problem.check();
    log().count_gemm(problem.rows(), problem.cols(), problem.k());
    if constexpr (F == Form::abt) {
      if (const std::size_t count = terms.size(); count <= 2) {
        return launch_or_record(name, [=, own = std::array{terms.front(), terms.back()}] {
          detail::cpu::gemm<F, T>({{own.data(), count}}, epilogue);
        });
      }
    }
    launch(name, [&] { detail::cpu::gemm(problem, epilogue); });
  }

  template <Floating T>
  detail::PartialSums<RealOf<T>> thin_products(std::string_view name, const detail::ThinGemms<T>& gemms) {
    return detail::thin_gemms_in_turn(*this, name, gemms);
  }

  template <Floating T>
  bool fuses_epilogue(Index /*cols*/, Index /*k*/) const {
    return true;
  }

  template <Form F, Floating T, detail::SummingEpilogue E>
  void summed_product(std::string_view name, std::span<const Factors<T>> terms, const E& epilogue, double* total) {
    const detail::Gemm<F, T> problem{terms};
    detail::sum_through_cells(*this, name, problem.rows(), problem.cols(), epilogue, total,
                              [&](const auto& keeping) { product<F, T>(name, terms, keeping); });
  }

  template <Source... Sources>
  void fp8_cast(std::string_view name, Index rows, const detail::Fp8Cast<Sources>&... casts) {
    launch(name, [&] { (detail::cpu::cast_to_fp8(rows, casts), ...); });
  }

  template <detail::Promotion, Epilogue E>
  void fp8_product(std::string_view name, std::span<const detail::Fp8Factors> terms, const E& epilogue,
                   [[maybe_unused]] double* total = nullptr) {
    detail::check_fp8_terms(terms);
    std::vector<Tensor<bf16>> copies;
    const auto decoded = [&](detail::Fp8View operand) {
      const View<bf16> copy = copies.emplace_back(allocate<bf16>(operand.rows, operand.k)).view();
      launch("decode fp8", [&] { detail::cpu::decode_fp8(operand, copy); });
      return copy;
    };
    std::vector<Factors<bf16>> own;
    own.reserve(terms.size());
    for (const auto& term : terms) own.push_back({decoded(term.a), decoded(term.b)});
    if (terms[0].tail.a) own.push_back(terms[0].tail);
    if constexpr (detail::SummingEpilogue<E>) {
      summed_product<Form::abt, bf16>(message("fp8 ", name), own, epilogue, total);
    } else {
      product<Form::abt, bf16>(message("fp8 ", name), own, epilogue);
    }
  }

  template <Form F, Floating T>
  void block_product(std::string_view name, const detail::BlockGemm<F, T>& product, bool add = false) {
    launch(name, [&] { detail::cpu::block_gemm(product, add); });
  }

  template <Floating T>
  Dispatch dispatch(View<const Token> choices, Index groups, Index capacity) {
    const detail::GroupLayout layout{groups, capacity, row_padding, true};
    Dispatch result(*this, choices, layout);
    launch("dispatch", [&] { detail::cpu::dispatch(layout, result.tables(choices)); });
    return result;
  }

  template <Form F, Floating T, Epilogue E>
  void grouped_product(std::string_view name, const Factors<T>& term, const Groups& groups, const E& epilogue) {
    detail::check_grouped<F>(term, groups);
    launch(name, [&] { detail::cpu::grouped_gemm<F>(term, groups, epilogue); });
  }

  template <Floating T>
  void grouped_gradient(std::string_view name, std::span<const GroupedFactors<T>> terms, View<RealOf<T>> total,
                        bool add) {
    launch(name, [&] { detail::cpu::grouped_gradient(terms, total, add); });
  }

  template <Floating T>
  detail::PartialSums<RealOf<T>> gram(std::string_view name, View<const T> a) {
    const auto whole = allocate<RealOf<T>>(a.rows, a.rows);
    const Factors<T> term{a, a};
    product<Form::abt, T>(name, {&term, 1}, Store(whole.view()));
    return {whole};
  }

  template <Floating T>
  void sum_by_id(View<const Token> ids, View<const T> values, View<Token> first, View<RealOf<T>> sums) {
    launch("sum by id", [&] {
      std::fill_n(first.data, first.rows, -1);
      for (Index row = 0; row < ids.rows; ++row) {
        const Token id = ids(row, 0);
        if (id < 0 || id >= first.rows) continue;
        if (first(id, 0) < 0) {
          first(id, 0) = static_cast<Token>(row);
          std::fill_n(&sums(row, 0), sums.stride, 0);
        }
        for (Index col = 0; col < values.cols; ++col) sums(first(id, 0), col) += convert<RealOf<T>>(values(row, col));
      }
    });
  }

  template <Floating T>
  void attention(const detail::AttentionShape& shape, View<const T> qkv, View<T> out, View<RealOf<T>> log_sums) {
    launch("attention", [&] { detail::cpu::attention(shape, qkv, out, log_sums); });
  }

  template <Floating T>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors) {
    launch("attention backward", [&] { detail::cpu::attention_backward(shape, tensors); });
  }

  template <Floating T, Epilogue E>
  void attention_backward(const detail::AttentionShape& shape, const detail::AttentionGradient<T>& tensors,
                          const E& epilogue) {
    attention_backward(shape, tensors);
    map("attention backward", shape.rows, tensors.d_qkv.cols, Read<T>{tensors.d_qkv}, epilogue);
  }

  template <Floating T>
  bool try_decoding(const detail::CachedHeads<T>& /*heads*/, View<const T> /*qkv*/, View<T> /*out*/) {
    return false;
  }

  template <Recurrence C, Floating T>
  detail::ScanFusion scan_fusion(const detail::ScanProblem<T>& /*problem*/) const {
    return {};
  }

  template <Recurrence C, Floating T>
  void scan(const C& cell, const detail::ScanProblem<T>& problem, View<T> y, View<RealOf<T>> final) {
    using Walk = detail::cpu::ScanWalk<C, T>;
    launch("serial scan", [&] {
      detail::cpu::parallel_for(Walk::tasks(problem), [&](Index task) { Walk(cell, problem, task).forward(y, final); });
    });
  }

  template <Recurrence C, Floating T>
  detail::ScanSums<RealOf<T>> scan_backward(const C& cell, const detail::ScanProblem<T>& problem,
                                            const detail::ScanAdjoint<T>& adjoint) {
    using Walk = detail::cpu::ScanWalk<C, T>;
    detail::ScanSums<RealOf<T>> sums;
    sums.over_tokens = allocate<RealOf<T>>(problem.sequences(), detail::SumColumns<C>{problem.x.cols}.end(false));
    if (Controlled<C>)
      sums.over_channels = allocate<RealOf<T>>(Walk::groups(problem) * C::sizes.features, problem.x.rows);
    launch("serial scan backward", [&] {
      detail::cpu::parallel_for(Walk::tasks(problem), [&](Index task) {
        Walk(cell, problem, task).backward(adjoint, sums.over_tokens.view(), sums.over_channels.view());
      });
    });
    return sums;
  }

  template <Scalar From, Scalar To>
  void copy_in(Buffer<const From> from, View<To> to) {
    each("copy in", to.rows, to.cols, detail::CopyElement<From, To>{from, buffer(to)});
  }

  template <Scalar From, Scalar To>
  void copy_out(View<const From> from, Buffer<To> to) {
    each("copy out", to.rows, to.cols, detail::CopyElement<From, To>{buffer(from), to});
  }

  void transfer(std::string_view name, void* to, const void* from, std::size_t bytes) {
    launch(name, [&] { std::memcpy(to, from, bytes); });
  }

private:
  /// Each row of `out` gets the column sums of a band of `height` rows.
  template <Source S>
  static void sum_bands(Index rows, Index cols, const S& source, Index height, View<RealOf<typename S::Element>> out) {
    const Index cells = ceil_div(cols, row_padding);
    detail::cpu::for_each_row(out.rows * cells, std::min(rows, height) * row_padding, [&](Index task) {
      const At to{task / cells, task % cells * row_padding};
      detail::CellSums<S, row_padding> sums{};
      for (Index row = to.row * height; row < std::min(rows, (to.row + 1) * height); ++row)
        sums.add(detail::as_few(source(At{row, to.col})));
      sums.write(out, to);
    });
  }

  using At = Cell<row_padding>;

  /// For work that holds all its arguments by value.
  template <detail::Callable Work>
  void launch_or_record(std::string_view name, const Work& work) {
    static_assert(std::is_trivially_copy_constructible_v<Work> && alignof(Work) <= 64);
    tape_ != nullptr ? tape_->add(work, &work, sizeof work) : launch(name, work);
  }

  detail::Tape* tape_ = nullptr;

  template <Floating T>
  using TeamOf = Team<detail::cpu::OneThread, RealOf<T>>;
};

}  // namespace laminate
