#pragma once
/// The GEMMs of an adapter. Those of a fused parameter's weights run together, on factors that are laid out for each
/// use. With q and v adapted, in a parameter that also has k:
///
///   wide A  | A_q |     wide B  | B_q   0  |     whose rows are in the parameter's order
///           | A_v |             |  0    0  |
///                               |  0   B_v |
///
/// Each rank is filled up with zeros to whole cells. The zeros are no part of any parameter, so nothing updates them.

#include <laminate/layers/adapter_products.hpp>
#include <laminate/ops/dropout.hpp>

namespace laminate::detail {

/// For `each` over the cells of wide B, and then those of wide A.
template <Floating T>
struct WidenFactors {
  using R = RealOf<T>;
  using At = Cell<row_padding>;

  View<const T> a, b;
  View<const Token> sources;  ///< for each row of wide B: its row of B, and the number of its adapter or −1
  View<T> wide_a, wide_b;
  unsigned rank, padded_rank;
  R a_scale, b_scale;
  bool transposes_a;

  LAMINATE_HD static Index cells(const View<T>& view) { return view.rows * ceil_div(view.cols, row_padding); }

  LAMINATE_HD void operator()(Index /*row*/, Index index) const {
    if (index < cells(wide_b)) return widen_b(cell(wide_b, index));
    widen_a(cell(wide_a, index - cells(wide_b)));
  }

private:
  LAMINATE_HD static At cell(const View<T>& view, Index index) {
    const auto across = static_cast<unsigned>(ceil_div(view.cols, row_padding));
    return {static_cast<unsigned>(index) / across, static_cast<unsigned>(index) % across * row_padding};
  }

  LAMINATE_HD void widen_b(At at) const {
    const At own{sources(at.row, 0), static_cast<unsigned>(at.col) % padded_rank};
    Pack<R, row_padding> values{};
    if (sources(at.row, 1) == static_cast<Token>(static_cast<unsigned>(at.col) / padded_rank))
      values = without_padding(load(b, own), own, rank);
    store(wide_b, at, lanes<row_padding>([&](int i) { return b_scale * values[i]; }));
  }

  LAMINATE_HD void widen_a(At at) const {
    store(wide_a, at, lanes<row_padding>([&](int i) {
            const auto row = static_cast<unsigned>(transposes_a ? at.col + i : at.row);
            const Index col = transposes_a ? at.row : at.col + i;
            if (row % padded_rank >= rank || col >= a.cols) return R{};
            return a_scale * convert<R>(a(row / padded_rank * rank + row % padded_rank, col));
          }));
  }
};

/// Source: H for an embedding, whose x is one-hot. An id that has no row gives zeros.
template <Floating T>
struct LookUpColumns {
  using Element = T;
  View<const T> a;
  View<const Token> ids;
  RealOf<T> scale;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const Token id = ids(at.row, 0);
    return lanes<W>([&](int i) {
      return id >= 0 && id < a.cols && at.col + i < a.rows ? scale * convert<RealOf<T>>(a(at.col + i, id)) : 0;
    });
  }
};

/// Source: dA for an embedding, from the result of sum_by_id over G.
template <std::floating_point R>
struct ScatteredColumns {
  using Element = R;
  View<const Token> first;
  View<const R> sums;
  Token except;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return lanes<W>([&](int i) {
      const Index id = at.col + i;
      return id < first.rows && id != except && first(id, 0) >= 0 ? sums(first(id, 0), at.row) : 0;
    });
  }
};

template <Operations Ops, PrecisionPolicy P>
class Lora final : public AdapterProducts<Ops, P> {
  using T = typename P::Compute;
  using R = typename P::Real;
  using State = PassState<Ops, P>;

public:
  /// Adds A and B to `declared`, and its tables to `layout`. Call `attach` once that is allocated.
  Lora(const Parameter& base, std::vector<WeightInfo> picked, const LoraOptions& settings, ParameterVisitor& declared,
       Layout& layout)
      : picked_(std::move(picked)),
        in_(base.is_table() ? base.rows() : base.cols()),
        out_(base.is_table() ? base.cols() : base.rows()),
        rank_(settings.rank),
        padded_rank_(padded_stride<T>(rank_)) {
    this->options = settings;
    this->is_table = base.is_table();
    for (const WeightInfo& weight : picked_) this->weights.push_back(weight.name);
    require(std::max(in_, out_) * wide_rank() <= INT32_MAX, picked_.front().name, " is too large for a rank of ",
            rank_);
    const Init uniform = Init::uniform(1 / std::sqrt(static_cast<double>(in_)));
    declare(this->a, 'A', this->is_table ? Init::constant(0) : uniform, declared);
    declare(this->b, 'B', this->is_table ? Init::normal(1) : Init::constant(0), declared);
    offsets_ = {layout.add<Token>(out_, 2), layout.add<Token>(this->a.rows(), 1), layout.add<Token>(this->b.rows(), 1)};
  }

  void attach(Ops& ops, const Layout& layout) {
    HostMatrix<Token> sources(out_, 2);
    HostMatrix<Token> a_picks(this->a.rows(), 1);
    HostMatrix<Token> b_picks(this->b.rows(), 1);
    std::ranges::fill(sources.values, -1);
    for (Index index = 0, b_row = 0; const WeightInfo& weight : picked_) {
      for (Index row = 0; row < rank_; ++row)
        a_picks(index * rank_ + row, 0) = convert<Token>(index * padded_rank_ + row);
      for (Index row = 0; row < out_of(weight); ++row, ++b_row) {
        const Index stored = weight.place ? weight.place(row) : row;
        sources(stored, 0) = convert<Token>(b_row);
        sources(stored, 1) = convert<Token>(index);
        b_picks(b_row, 0) = convert<Token>(stored * count() + index);
      }
      ++index;
    }
    const auto table = [&](std::size_t offset, const HostMatrix<Token>& values) {
      auto tensor = layout.tensor<Token>(offset, values.rows, values.cols);
      ops.copy_in(read_only(values), tensor.view());
      return tensor;
    };
    sources_ = table(offsets_[0], sources);
    a_picks_ = table(offsets_[1], a_picks);
    b_picks_ = table(offsets_[2], b_picks);
  }

  AdapterTerm<T> forward(Ops& ops, State& state, View<const T> x) const override {
    const Wide wide = widen_factors(ops, state, scale(), 1, /*transposes_a=*/false);
    auto h = ops.template allocate<T>(x.rows, wide_rank());
    if (!this->drops(state)) multiply<Form::abt>(ops, "adapter input", x, wide.a, h.view());
    for (Index index = 0; index < count() && this->drops(state); ++index) {
      multiply<Form::abt>(ops, "adapter input", dropped(ops, state, index, x), own_rows(wide.a, index),
                          own_cols(h, index).view());
    }
    return {this, std::move(h), wide.b};
  }

  AdapterTerm<T> backward(Ops& ops, View<const T> dy, bool transposed, const State& state) const override {
    const Wide wide = widen_factors(ops, state, 1, scale(), transposed);
    auto g = ops.template allocate<T>(dy.rows, wide_rank());
    multiply<Form::ab>(ops, "adapter output gradient", dy, wide.b, g.view());
    return {this, std::move(g), wide.a};
  }

  void add_dropped(Ops& ops, const State& state, const AdapterTerm<T>& term, View<T> dx) const override {
    const auto own = ops.template allocate<T>(dx.rows, dx.cols);
    for (Index index = 0; index < count(); ++index) {
      multiply<Form::ab>(ops, "adapter input gradient", own_cols(term.rows, index), own_rows(term.factor, index),
                         own.view());
      ops.map("adapter dropout gradient", dx.rows, dx.cols, Dropped<Read<T>>{mask(state, index), {own}},
              StoreSum<T>(dx, dx));
    }
  }

  void learn(Ops& ops, State& state, Tensor<T> x, Tensor<T> h, Tensor<T> dy, Tensor<T> g) const override {
    const bool a_learns = state.weights[this->a.slot()].learns();
    const bool b_learns = state.weights[this->b.slot()].learns();
    if (a_learns && !g) g = backward(ops, dy, false, state).rows;
    if (b_learns && !h) h = forward(ops, state, x).rows;
    if (b_learns) learn_b(ops, state, std::move(dy), std::move(h));
    if (a_learns) learn_a(ops, state, std::move(g), std::move(x));
  }

  void add_rows(Ops& ops, const State& state, View<const Token> ids, View<T> y) const override {
    const auto h = look_up(ops, state, ids);
    const Wide wide = widen_factors(ops, state, 1, 1, /*transposes_a=*/false);
    const Factors<T> term{h, wide.b};
    ops.template product<Form::abt, T>("adapter", {&term, 1}, StoreSum<T>(y, y));
  }

  void learn_rows(Ops& ops, State& state, View<const Token> ids, Tensor<T> dy, Token except) const override {
    const auto g = backward(ops, dy, false, state).rows;
    learn_b(ops, state, std::move(dy), look_up(ops, state, ids));
    const auto first = ops.template allocate<Token>(in_, 1);
    const auto sums = ops.template allocate<R>(g.rows(), g.cols());
    ops.template sum_by_id<T>(ids, g, first.view(), sums.view());
    auto gradient = ops.template allocate<R>(rank_, in_);
    ops.map("adapter gradient", rank_, in_, ScatteredColumns<R>{first, sums, except}, Store(gradient.view()));
    state.sink.add_dense(this->a, std::move(gradient));
  }

private:
  struct Wide {
    Tensor<T> a, b;
  };

  Index count() const { return std::ssize(picked_); }
  Index wide_rank() const { return count() * padded_rank_; }
  Index out_of(const WeightInfo& weight) const { return this->is_table ? out_ : weight.shape[0]; }
  R scale() const { return static_cast<R>(this->options.scale()); }

  Tensor<T> own_rows(const Tensor<T>& all, Index index) const {
    return all.slice_rows(index * padded_rank_, padded_rank_);
  }
  Tensor<T> own_cols(const Tensor<T>& all, Index index) const {
    return all.slice_cols(index * padded_rank_, padded_rank_);
  }

  void declare(Parameter& parameter, char factor, Init init, ParameterVisitor& declared) const {
    std::vector<Part> parts;
    Index rows = 0;
    for (const WeightInfo& weight : picked_) {
      const Index size = factor == 'A' ? rank_ : out_of(weight);
      parts.push_back({module_of(factor_name(weight.name, factor, false)), size, [rows](Index i) { return rows + i; }});
      rows += size;
    }
    const bool fused = count() > 1;
    parameter = Parameter::matrix(rows, factor == 'A' ? in_ : rank_, init, fused ? parts : std::vector<Part>{});
    declared.add(fused ? "weight" : factor_name(picked_.front().name, factor, this->is_table), parameter);
  }

  static View<const T> values_of(const State& state, const Parameter& parameter) {
    return state.weights.handle(parameter.slot()).dense.compute;
  }

  template <Form F, Floating Out>
  static void multiply(Ops& ops, std::string_view name, View<const T> left, View<const T> right, View<Out> out) {
    const Factors<T> term{left, right};
    ops.template product<F, T>(name, {&term, 1}, Store(out));
  }

  /// s goes into whichever factor the next GEMM reads.
  Wide widen_factors(Ops& ops, const State& state, R a_scale, R b_scale, bool transposes_a) const {
    Wide wide{ops.template allocate<T>(transposes_a ? in_ : wide_rank(), transposes_a ? wide_rank() : in_),
              ops.template allocate<T>(out_, wide_rank())};
    const WidenFactors<T> work{
        values_of(state, this->a),    values_of(state, this->b),           sources_, wide.a.view(), wide.b.view(),
        static_cast<unsigned>(rank_), static_cast<unsigned>(padded_rank_), a_scale,  b_scale,       transposes_a};
    ops.each("adapter factors", 1, work.cells(work.wide_a) + work.cells(work.wide_b), work);
    return wide;
  }

  Tensor<T> look_up(Ops& ops, const State& state, View<const Token> ids) const {
    auto h = ops.template allocate<T>(ids.rows, padded_rank_);
    ops.map("adapter input", h.rows(), h.cols(), LookUpColumns<T>{values_of(state, this->a), ids, scale()},
            Store(h.view()));
    return h;
  }

  /// It follows from the adapter alone, so backward finds it again. All uses in a micro-batch therefore share it.
  DropMask mask(const State& state, Index index) const {
    return {this->options.dropout, state.step_key(state.random.fork(-1 - this->a.slot()).fork(index))};
  }

  Tensor<T> dropped(Ops& ops, const State& state, Index index, View<const T> x) const {
    auto copy = ops.template allocate<T>(x.rows, x.cols);
    ops.map("adapter dropout", x.rows, x.cols, Dropped<Read<T>>{mask(state, index), {x}}, Store(copy.view()));
    return copy;
  }

  /// Of a wide factor's gradient, the update reads only the cells that are the parameter's.
  void learn_b(Ops& ops, State& state, Tensor<T> dy, Tensor<T> h) const {
    if (!picked_.front().place) return state.sink.add_product(this->b, std::move(dy), h.slice_cols(0, rank_));
    state.router.on_own_stream(
        [&] {
          for (const Tensor<T>* own : {&dy, &h}) ops.streams().pin(own->memory());
          const auto wide = ops.template allocate<R>(out_, wide_rank());
          multiply<Form::atb>(ops, "adapter gradient", dy, h, wide.view());
          state.sink.add_picked_rows(this->b, Tensor<R>(wide.memory(), out_ * count(), rank_), b_picks_);
        },
        /*is_gemm=*/true);
  }

  void learn_a(Ops& ops, State& state, Tensor<T> g, Tensor<T> x) const {
    const bool drops = this->drops(state);
    if (!drops && (count() == 1 || rank_ == padded_rank_))
      return state.sink.add_product(this->a, g.slice_cols(0, this->a.rows()), std::move(x));
    auto wide = ops.template allocate<R>(wide_rank(), in_);
    if (!drops) multiply<Form::atb>(ops, "adapter gradient", g, x, wide.view());
    for (Index index = 0; index < count() && drops; ++index) {
      multiply<Form::atb>(ops, "adapter gradient", own_cols(g, index), dropped(ops, state, index, x),
                          wide.view().slice_rows(index * padded_rank_, padded_rank_));
    }
    state.sink.add_picked_rows(this->a, std::move(wide), a_picks_);
  }

  std::vector<WeightInfo> picked_;
  Index in_, out_, rank_, padded_rank_;
  std::array<std::size_t, 3> offsets_{};
  Tensor<Token> sources_;            // see WidenFactors
  Tensor<Token> a_picks_, b_picks_;  // for each row of A or B, its row in the wide gradient
};

}  // namespace laminate::detail
