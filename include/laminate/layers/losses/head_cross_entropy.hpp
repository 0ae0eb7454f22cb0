#pragma once
/// A head's GEMM fused with cross-entropy, so that no kernel but a GEMM ever reads or writes the logits.
///
/// The epilogue stores E = exp(logit − c), for an offset c that is known beforehand, and sums each row. With S the sum
/// over the wrong classes and e the label's own term, the gradient of a row's logits is
///
///   share / (S + e) × (E, with −S in the label's place)
///
/// The first factor is one number for each row. It is applied to dx, and to the x from which dW is formed.
///
/// c comes from the label's logit, and keeps E in range for a loss of up to about 50. If any row goes beyond that, it
/// takes its largest logit instead, and the GEMM runs again.

#include <laminate/layers/basic/linear.hpp>
#include <laminate/layers/losses/cross_entropy.hpp>

namespace laminate::detail {

/// What the kernels of one chunk of rows share. Logits and offsets are in base 2.
template <Floating T>
struct HeadRows {
  /// E stays between about 2⁻⁴⁰ and 2³², so that a Gram matrix can still square it, and x over it.
  static constexpr float label_exponent = -40;
  static constexpr float most_exponent = 32;

  enum Field : std::uint8_t { label_logit, offset, scale, loss, fields };

  View<const Token> labels;
  View<float> table;      ///< [fields, rows]
  View<T> exponentials;   ///< E; empty if no gradient is wanted
  View<float> cell_sums;  ///< of each eight of E, or −m if their largest exponent m is too large
  Index classes;
  int* overflowed;     ///< whether the GEMM has to run again
  bool again = false;  ///< this is that second run

  LAMINATE_HD bool runs() const { return !again || *overflowed != 0; }
  LAMINATE_HD bool counts(Index row) const { return labels(row, 0) >= 0 && labels(row, 0) < classes; }
};

/// For `rows` over x: finds each label's logit, and from it the offset. That of a row that does not count makes E zero.
template <Floating T>
struct LabelLogits {
  using Element = T;
  using Rows = HeadRows<T>;
  Rows rows;
  View<const T> x;
  View<const T> weight;
  RangeCheck in_range;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, float>& team) const {
    using At = Cell<Group::width>;
    const Token label = rows.labels(team.row(), 0);
    const bool counts = label != ignored_label && in_range(RangeCheck::Of::label, label, rows.classes);
    const auto products = [&](At at) { return times(load(x, at), load(weight, At{label, at.col})); };
    const float logit = counts ? math::log2_e * team.sum(products) : -math::lowest;
    if (!team.leads()) return;
    rows.table(Rows::label_logit, team.row()) = logit;
    rows.table(Rows::offset, team.row()) = logit - Rows::label_exponent;
    if (team.row() == 0) *rows.overflowed = 0;
  }
};

/// Epilogue: stores E with a zero for the label, and each cell's sum.
template <Floating T>
struct Exponentiate {
  using Element = T;
  using Rows = HeadRows<T>;
  using At = Cell<row_padding>;
  Rows rows;

  struct Fetched {
    float offset;
    Token label;
  };

  LAMINATE_HD bool begin() { return rows.runs(); }
  LAMINATE_HD Fetched fetch(At at) const { return {rows.table(Rows::offset, at.row), rows.labels(at.row, 0)}; }

  LAMINATE_HD void finish(At at, const Pack<float, row_padding>& logits, Fetched row) const {
    const int hit = row.label - static_cast<int>(at.col);
    const int inside = static_cast<int>(rows.classes) - static_cast<int>(at.col);
    const auto exponents = lanes<row_padding>(
        [&](int i) { return i == hit || i >= inside ? -INFINITY : logits[i] * math::log2_e - row.offset; });
    const auto values = lanes<row_padding>([&](int i) { return math::exp2(exponents[i]); });
    if (rows.exponentials) store(rows.exponentials, at, values);
    const float largest = largest_lane(exponents);
    rows.cell_sums(at.row, at.col / row_padding) = largest > Rows::most_exponent ? -largest : sum_of_lanes(values);
  }
};

/// For `rows` over the cells' sums: writes each row's loss, its scale and its label's entry of E, or else its next
/// offset.
template <Floating T>
struct FinishHeadRows {
  using Element = float;
  using Rows = HeadRows<T>;
  Rows rows;
  const double* targets;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, float>& team) const {
    if (!rows.runs()) return;
    const Index row = team.row();
    const auto field = [&](int which) -> float& { return rows.table(which, row); };
    const auto cells = [&](auto change) {
      return [&, change](Cell<Group::width> at) {
        const auto sums = load(rows.cell_sums, at);
        return lanes<Group::width>([&](int i) { return change(sums[i]); });
      };
    };
    const float others = team.sum(cells([](float sum) { return sum < 0 ? INFINITY : sum; }));
    if (others == INFINITY && !rows.again) {
      const float excess = team.max(cells([](float sum) { return -sum; }));
      if (team.leads()) field(Rows::offset) += excess;
      if (team.leads()) *rows.overflowed = 1;
      return;
    }
    if (!team.leads()) return;
    field(Rows::scale) = field(Rows::loss) = 0;
    if (!rows.counts(row)) return;
    const float exponent = field(Rows::label_logit) - field(Rows::offset);
    const float own = math::exp2(exponent);
    const auto share = share_of<float>(targets);
    // The label's entry is the largest by far, so the scale makes up for its rounding.
    const T entry = convert<T>(-others);
    field(Rows::scale) = share / (others + own) * (others > 1e-30F ? -others / convert<float>(entry) : 1);
    field(Rows::loss) =
        share * (others < own ? std::log1p(others / own) : math::log(others + own) - exponent / math::log2_e);
    if (rows.exponentials) rows.exponentials(row, rows.labels(row, 0)) = entry;
  }
};

/// Source: each row of a tensor, times its entry in a one-row tensor.
template <Floating T>
struct ScaledRows {
  using Element = T;
  View<const T> in;
  View<const float> scales;

  template <int W>
  LAMINATE_HD Pack<float, W> operator()(Cell<W> at) const {
    const auto values = load(in, at);
    return lanes<W>([&](int i) { return values[i] * scales(0, at.row); });
  }
};

/// Adds the loss of x Wᵀ, writes `dx` unless that is empty, and hands dW to the sink.
template <LayerContext C>
void score_in_head(C& ctx, const Parameter& weight, const TensorOf<C>& x, const Tensor<Token>& labels,
                   const TensorOf<C>& dx) {
  using T = typename C::Element;
  using Rows = HeadRows<T>;
  const Index count = x.rows();
  auto exponentials = dx || ctx.learns(weight) ? ctx.tensor(count, weight.rows()) : Tensor<T>{};
  const auto table = ctx.template allocate<float>(Rows::fields, count);
  {
    const auto cell_sums = ctx.template allocate<float>(count, ceil_div(weight.rows(), row_padding));
    const Allocation flag = ctx.allocate_bytes(sizeof(int));
    Rows rows{labels,           table.view(),  exponentials.view(),
              cell_sums.view(), weight.rows(), reinterpret_cast<int*>(flag.get())};
    ctx.rows("label logits", count, x.cols(), LabelLogits<T>{rows, x, ctx.weight(weight), ctx.range_check()});
    const auto score = [&](std::string_view gemm_name, std::string_view name) {
      ctx.linear(weight, x, Exponentiate<T>{rows}, gemm_name);
      ctx.rows(name, count, cell_sums.cols(), FinishHeadRows<T>{rows, ctx.target_count()});
    };
    score("linear + exp", "cross-entropy");
    rows.again = true;
    ctx.rarely([&] { score("linear + exp, after an overflow", "cross-entropy, after an overflow"); });
  }
  ctx.add_loss(1, count, Read<float>{table.slice_rows(Rows::loss, 1)});
  const auto scale = [&](const Tensor<T>& from, const Tensor<T>& to) {
    ctx.map("scale rows", count, x.cols(), ScaledRows<T>{from, table.slice_rows(Rows::scale, 1)}, Store(to.view()));
  };
  if (dx) {
    ctx.linear_input_gradient(weight, exponentials, Store(dx.view()));
    scale(dx, dx);
  }
  if (!ctx.learns(weight)) return;
  auto scaled = ctx.tensor(count, x.cols());
  scale(x, scaled);
  ctx.linear_weight_gradient(weight, std::move(exponentials), std::move(scaled));
}

}  // namespace laminate::detail
