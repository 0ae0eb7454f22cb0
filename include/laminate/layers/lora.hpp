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

/// A wide factor with its rank along the columns, or if `transposed` along the rows. Each adapter's rank is
/// filled up to `padded_rank`.
template <Floating T>
struct WideFactor {
  using R = RealOf<T>;

  View<const T> factor;
  View<const Token> sources;  ///< only of B: for each row of W, its row of B and the number of its adapter, or −1
  View<T> wide;
  unsigned rank, padded_rank;
  R scale;
  bool transposed;

  LAMINATE_HD Index cells() const { return wide.rows * ceil_div(wide.cols, row_padding); }

  LAMINATE_HD void write_cell(unsigned index) const {
    const auto across = static_cast<unsigned>(ceil_div(wide.cols, row_padding));
    const Cell<row_padding> at{index / across, index % across * row_padding};
    const auto k = static_cast<unsigned>(transposed ? at.row : at.col);
    const unsigned adapter = k / padded_rank;
    store(wide, at, lanes<row_padding>([&](int i) {
            const Index other = transposed ? at.col + i : at.row;
            const unsigned own = k - adapter * padded_rank + (transposed ? 0 : i);
            if (own >= rank || at.col + i >= wide.cols) return R{};
            if (!sources) return scale * convert<R>(factor(adapter * rank + own, other));
            return sources(other, 1) == static_cast<Token>(adapter) ? scale * convert<R>(factor(sources(other, 0), own))
                                                                    : R{};
          }));
  }
};

/// For `each` over the cells of both.
template <Floating T>
struct WidenFactors {
  WideFactor<T> a, b;

  LAMINATE_HD void operator()(Index /*row*/, Index index) const {
    index < a.cells() ? a.write_cell(static_cast<unsigned>(index))
                      : b.write_cell(static_cast<unsigned>(index - a.cells()));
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
    std::fill(sources.values.begin(), sources.values.end(), -1);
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
    const Wide wide = widen_factors(ops, state, Form::abt);
    auto h = ops.template allocate<T>(x.rows, wide_rank());
    if (!this->drops(state)) multiply<Form::abt>(ops, "adapter input", x, wide.a, h.view());
    for (Index index = 0; index < count() && this->drops(state); ++index) {
      multiply<Form::abt>(ops, "adapter input", dropped(ops, state, index, x), own_rows(wide.a, index),
                          own_cols(h, index).view());
    }
    return {this, std::move(h), wide.b};
  }

  AdapterTerm<T> backward(Ops& ops, const State& state, View<const T> dy, View<const T> h,
                          bool transposed) const override {
    const Wide wide = widen_factors(ops, state, Form::ab, transposed);
    AdapterTerm<T> term{this, ops.template allocate<T>(dy.rows, wide_rank()), wide.a};
    if (h && learns(state, this->b)) {
      term.b_gradient = ops.template thin_products<T>("adapter output gradient + gradient of B",
                                                      {dy, h, false, wide.b, term.rows.view()});
    } else {
      multiply<Form::abt>(ops, "adapter output gradient", dy, wide.b, term.rows.view());
    }
    return term;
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

  void learn(Ops& ops, State& state, View<const T> x, AdapterTerm<T> of_x, View<const T> dy,
             AdapterTerm<T> of_dy) const override {
    const bool lacks_b = learns(state, this->b) && !of_dy.b_gradient.parts;
    if (lacks_b && !of_x.rows) of_x = forward(ops, state, x);
    if (learns(state, this->a) && !of_dy.rows) of_dy = backward(ops, state, dy, of_x.rows, false);
    if (lacks_b && !of_dy.b_gradient.parts)
      of_dy.b_gradient = ops.template thin_products<T>("gradient of B", {dy, of_x.rows, false});
    if (learns(state, this->a)) state.sink.add_picked_rows(this->a, a_gradient(ops, state, x, of_dy.rows), a_picks_);
    learn_b(state, of_dy);
  }

  void add_rows(Ops& ops, const State& state, View<const Token> ids, View<T> y) const override {
    const auto h = look_up(ops, state, ids);
    const Wide wide = widen_factors(ops, state, Form::abt);
    const Factors<T> term{h, wide.b};
    ops.template product<Form::abt, T>("adapter", {&term, 1}, StoreSum<T>(y, y));
  }

  void learn_rows(Ops& ops, State& state, View<const Token> ids, View<const T> dy, Token except) const override {
    const AdapterTerm<T> of_dy = backward(ops, state, dy, look_up(ops, state, ids), false);
    const Tensor<T>& g = of_dy.rows;
    learn_b(state, of_dy);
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

  /// For x Wᵀ: s A and B. For dy W: A, or if `transposes_a` Aᵀ, and s Bᵀ. So s goes into the factor that forms H or G.
  Wide widen_factors(Ops& ops, const State& state, Form form, bool transposes_a = false) const {
    const bool forward = form == Form::abt;
    const auto tensor = [&](Index size, bool transposed) {
      return ops.template allocate<T>(transposed ? wide_rank() : size, transposed ? size : wide_rank());
    };
    Wide wide{tensor(in_, !transposes_a), tensor(out_, !forward)};
    const auto rank = static_cast<unsigned>(rank_);
    const auto padded = static_cast<unsigned>(padded_rank_);
    const WidenFactors<T> work{
        {values_of(state, this->a), {}, wide.a.view(), rank, padded, forward ? scale() : 1, !transposes_a},
        {values_of(state, this->b), sources_, wide.b.view(), rank, padded, forward ? 1 : scale(), !forward}};
    ops.each("adapter factors", 1, work.a.cells() + work.b.cells(), work);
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

  static bool learns(const State& state, const Parameter& parameter) {
    return state.weights[parameter.slot()].learns();
  }

  /// The kernel that adds up a wide gradient's parts is the update, which picks out the cells that are the parameter's.
  void learn_b(State& state, const AdapterTerm<T>& of_dy) const {
    const auto& [wide, parts] = of_dy.b_gradient;
    if (wide) state.sink.add_picked_rows(this->b, {{wide.memory(), wide.rows() * count(), rank_}, parts}, b_picks_);
  }

  PartialSums<R> a_gradient(Ops& ops, const State& state, View<const T> x, const Tensor<T>& g) const {
    constexpr std::string_view name = "gradient of A";
    if (!this->drops(state)) return ops.template thin_products<T>(name, {x, g, true});
    const auto wide = ops.template allocate<R>(wide_rank(), in_);
    for (Index index = 0; index < count(); ++index) {
      const auto own = ops.template thin_products<T>(name, {dropped(ops, state, index, x), own_cols(g, index), true});
      ops.map(name, padded_rank_, in_, own.source(), Store(wide.view().slice_rows(index * padded_rank_, padded_rank_)));
    }
    return {wide};
  }

  std::vector<WeightInfo> picked_;
  Index in_, out_, rank_, padded_rank_;
  std::array<std::size_t, 3> offsets_{};
  Tensor<Token> sources_;            // see WideFactor
  Tensor<Token> a_picks_, b_picks_;  // for each row of A or B, its row in the wide gradient
};

}  // namespace laminate::detail
