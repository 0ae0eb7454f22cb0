#pragma once

#include <array>
#include <laminate/layers/context.hpp>
#include <laminate/ops/scan.hpp>
#include <string>
#include <vector>

namespace laminate {

namespace detail {

/// For `dots`.
template <Controlled C>
struct Control {
  using R = RealOf<typename C::Element>;
  C cell;
  View<R> features;
  View<R> controls;

  LAMINATE_HD void operator()(Index row, const FeaturesOf<C>& own) const {
    for (int i = 0; i < C::sizes.features; ++i) features(row, i) = own[i];
    const auto values = cell.control(own);
    for (int i = 0; i < C::sizes.controls; ++i) controls(row, i) = values[i];
  }
};

/// Source: the way from `Count` features back to x.
template <Floating T, int Count>
struct AlongDirections {
  using Element = T;
  using R = RealOf<T>;
  View<const T> d_features;
  View<const R> directions;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    Pack<R, W> sum{};
    for (int i = 0; i < Count; ++i) {
      const R factor = convert<R>(d_features(at.row, i));
      const auto direction = load(directions, Cell<W>{i, at.col});
      sum = lanes<W>([&](int lane) { return sum[lane] + factor * direction[lane]; });
    }
    return sum;
  }
};

/// For `each` over rows, where the scan has not done this itself.
template <Controlled C, Floating T>
struct ControlBackward {
  using R = RealOf<T>;
  C cell;
  View<const R> features;
  View<const R> over_channels;
  View<T> d_features;
  View<R> sums;

  LAMINATE_HD void operator()(Index row, Index /*col*/) const {
    FeaturesOf<C> token_sums{};
    for (Index first = 0; first < over_channels.rows; first += C::sizes.features) {
      for (int i = 0; i < C::sizes.features; ++i) token_sums[i] += over_channels(first + i, row);
    }
    const auto values = cell.control_backward(features_at<C>(features, row), token_sums);
    const Cell<row_padding> at{row, 0};
    store(d_features, at, lanes<row_padding>([&](int i) { return i < C::sizes.features ? values[i] : 0; }));
    store(sums, at, lanes<row_padding>([&](int i) { return i < C::sizes.control_sums ? values[i] : 0; }));
  }
};

}  // namespace detail

/// The part that recurrent mixers share: it runs a Recurrence over the batch's sequences and documents, carries its
/// state, and owns the weights of its gates. Saves x, a state for every 32 or 64 tokens, and each token's features
/// and controls. Backward forms the gates and the transitions again.
class Scan {
public:
  /// Each gate is a block-diagonal product of x. "NAME.weight" is [width, width / blocks]: row c holds what gate c
  /// takes from the columns of its own block. It starts normal, with a deviation of 1 / √(width / blocks).
  struct Gates {
    std::vector<std::string> names;
    Index blocks;
  };

  template <Floating T>
  struct Saved {
    Tensor<T> x;
    Tensor<RealOf<T>> directions;
    Tensor<RealOf<T>> features;
    Tensor<RealOf<T>> controls;
    Tensor<RealOf<T>> checkpoints;
  };

  /// Each sum is one row.
  template <Recurrence Cell, Floating T>
  struct Gradients {
    Tensor<T> dx;
    std::array<Tensor<RealOf<T>>, Cell::sizes.channel_sums> channel_sums;
    std::array<Tensor<RealOf<T>>, Cell::sizes.features> directions;
    Tensor<RealOf<T>> control_sums;
  };

  explicit Scan(Index width) : state_(width) {}

  Scan(Index width, const Gates& gates) : state_(width), blocks_(gates.blocks) {
    require(blocks_ > 0 && width % blocks_ == 0, blocks_, " blocks do not divide a width of ", width);
    const Index block = width / blocks_;
    const auto count = static_cast<Index>(gates.names.size());
    std::vector<Part> parts;
    for (Index gate = 0; const std::string& name : gates.names) {
      parts.push_back({name, width, [=](Index row) { return (row / block * count + gate) * block + row % block; }});
      ++gate;
    }
    gates_ = Parameter::matrix(count * width, block, Init::normal(1 / std::sqrt(static_cast<double>(block))), parts);
  }

  void parameters(ParameterVisitor& visitor) {
    visitor.add("weight", gates_);
    visitor.add(state_);
  }

  /// `directions` has a row for each of the cell's features.
  template <LayerContext C, Recurrence Cell>
  auto forward(C& ctx, const Cell& cell, TensorOf<C> x, Tensor<typename C::Real> directions = {}) const {
    using T = typename C::Element;
    using R = typename C::Real;
    const Index rows = x.rows();
    const Index length = ctx.sequences().length;
    const Carried<R> carried = ctx.carried(state_);
    detail::require_continued_sequences(ctx.sequences(), rows, "a recurrent mixer", carried.initial || carried.final);
    require(x.cols() == state_.width() && x.cols() % detail::state_parts<Cell> == 0, "a scan of width ", state_.width(),
            " is given ", x.cols(), " columns", detail::state_parts<Cell> == 2 ? ", which must be even" : "");
    require(gates_.rows() == Cell::sizes.gates * x.cols(), "the recurrence has ", Cell::sizes.gates,
            " gates, but its Scan was made with ", gates_.rows() / x.cols());
    require(directions.rows() == Cell::sizes.features && (!directions || directions.cols() == x.cols()),
            "the recurrence needs directions of [", Cell::sizes.features, ", ", x.cols(), "], but is given [",
            directions.rows(), ", ", directions.cols(), "]");

    Saved<T> saved{std::move(x), std::move(directions), {}, {}, {}};
    if constexpr (Controlled<Cell>) {
      saved.features = ctx.template allocate<R>(rows, Cell::sizes.features);
      saved.controls = ctx.template allocate<R>(rows, Cell::sizes.controls);
      ctx.template dots<Cell::sizes.features, T>(
          "features + controls", saved.x, saved.directions,
          detail::Control<Cell>{cell, saved.features.view(), saved.controls.view()});
    }
    if (ctx.saves()) {
      const Index chunks = rows / length * ceil_div<Index>(length, detail::scan_chunk<Cell>);
      saved.checkpoints = ctx.template allocate<R>(chunks, saved.x.cols());
    }
    auto y = ctx.tensor(rows, saved.x.cols());
    auto problem = problem_of(ctx, saved);
    const auto gates = Cell::sizes.gates > 0 && !ctx.template scan_fusion<Cell>(problem).gates
                           ? formed_gates(ctx, problem)
                           : Tensor<T>{};
    problem.gates = gates;
    ctx.scan(cell, problem, y.view(), carried.final.view());
    return Forward{std::move(y), std::move(saved)};
  }

  /// Hands the gates' gradient to the sink, and returns the others.
  template <LayerContext C, Recurrence Cell>
  auto backward(C& ctx, const Cell& cell, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    using T = typename C::Element;
    using R = typename C::Real;
    auto problem = problem_of(ctx, saved);
    const detail::ScanFusion fused = ctx.template scan_fusion<Cell>(problem);
    Gradients<Cell, T> result{ctx.tensor(dy.rows(), dy.cols()), {}, {}, {}};
    Tensor<T> d_gates;
    if constexpr (Cell::sizes.gates > 0) {
      d_gates = fused.gates ? ctx.tensor(dy.rows(), gates_.rows()) : formed_gates(ctx, problem);
      if (!fused.gates) problem.gates = d_gates;
    }
    auto partial = ctx.scan_backward(cell, problem, detail::ScanAdjoint<T>{dy, result.dx.view(), d_gates.view()});
    dy = {};
    saved.checkpoints = {};

    const detail::SumColumns<Cell> columns{problem.x.cols};
    const auto sums = ctx.column_sums("scan sums", partial.over_tokens.rows(), partial.over_tokens.cols(),
                                      Read<R>{partial.over_tokens});
    partial.over_tokens = {};
    for (int i = 0; auto& sum : result.channel_sums)
      sum = sums.slice_cols(columns.channel_sum(i++), columns.channels());
    if constexpr (Controlled<Cell>) {
      if (fused.controller) {
        for (int i = 0; auto& sum : result.directions) sum = sums.slice_cols(columns.direction(i++), columns.width);
        result.control_sums = sums.slice_cols(columns.control_sums(), Cell::sizes.control_sums);
      } else {
        back_through_controller(ctx, cell, problem, partial.over_channels, result);
      }
    }
    if constexpr (Cell::sizes.gates > 0)
      back_through_gates(ctx, problem, d_gates, fused.gates ? Tensor<T>{} : result.dx);
    return result;
  }

private:
  template <LayerContext C>
  detail::ScanProblem<typename C::Element> problem_of(C& ctx, const Saved<typename C::Element>& saved) const {
    return {.x = saved.x,
            .length = ctx.sequences().length,
            .positions = ctx.sequences().positions,
            .initial = ctx.carried(state_).initial,
            .gate_weights = ctx.weight(gates_),
            .directions = saved.directions,
            .features = saved.features,
            .controls = saved.controls,
            .checkpoints = saved.checkpoints.view()};
  }

  template <LayerContext C, Floating T>
  Tensor<T> formed_gates(C& ctx, const detail::ScanProblem<T>& problem) const {
    auto gates = ctx.tensor(problem.x.rows, gates_.rows());
    ctx.block_product("gates",
                      detail::BlockGemm<Form::abt, T>{{problem.x, problem.gate_weights}, gates.view(), blocks_});
    return gates;
  }

  /// Adds to `dx` unless that is empty.
  template <LayerContext C, Floating T>
  void back_through_gates(C& ctx, const detail::ScanProblem<T>& problem, const Tensor<T>& d_gates,
                          const Tensor<T>& dx) const {
    if (dx && ctx.wants_input_gradient()) {
      ctx.block_product("input gradient",
                        detail::BlockGemm<Form::ab, T>{{d_gates, problem.gate_weights}, dx.view(), blocks_}, true);
    }
    if (!ctx.learns(gates_)) return;
    auto dense = ctx.template allocate<RealOf<T>>(gates_.rows(), gates_.cols());
    ctx.block_product("gate gradient", detail::BlockGemm<Form::atb, T>{{d_gates, problem.x}, dense.view(), blocks_});
    ctx.sink().add_dense(gates_, std::move(dense));
  }

  template <LayerContext C, Controlled Cell, Floating T>
  static void back_through_controller(C& ctx, const Cell& cell, const detail::ScanProblem<T>& problem,
                                      View<const RealOf<T>> over_channels, Gradients<Cell, T>& result) {
    using R = RealOf<T>;
    const Index rows = problem.x.rows;
    const auto d_features = ctx.tensor(rows, row_padding);
    const auto sums = ctx.template allocate<R>(rows, row_padding);
    ctx.each("control gradient", rows, 1,
             detail::ControlBackward<Cell, T>{cell, problem.features, over_channels, d_features.view(), sums.view()});
    result.control_sums = ctx.column_sums("control sums", rows, Cell::sizes.control_sums, Read<R>{sums});
    if (ctx.wants_input_gradient()) {
      ctx.map("input gradient", rows, problem.x.cols,
              detail::AlongDirections<T, Cell::sizes.features>{d_features, problem.directions},
              StoreSum<T>(result.dx.view(), result.dx));
    }
    const auto all = ctx.template allocate<R>(row_padding, problem.x.cols);
    ctx.template multiply<Form::atb>("direction gradient", d_features, problem.x, Store(all.view()));
    for (Index i = 0; auto& direction : result.directions) direction = all.slice_rows(i++, 1);
  }

  CarriedState state_;
  Index blocks_ = 1;
  Parameter gates_;
};

}  // namespace laminate
