#pragma once
/// Rotary position embedding (Su et al., 2021).

#include <cmath>
#include <ios>
#include <laminate/core/math.hpp>
#include <laminate/layers/context.hpp>
#include <numeric>

namespace laminate {

/// Pair j of each query and key head turns by position × theta^(−2j / head_dim), slowed by the scaling.
struct Rotary {
  enum class Pairs : std::uint8_t {
    halves,    ///< column j with j + head_dim / 2, as in Hugging Face's Llama
    adjacent,  ///< column 2j with 2j + 1
  };

  enum class Scaling : std::uint8_t {
    none,
    linear,  ///< every pair turns `factor` times slower
    llama3,  ///< only the pairs that turn little within `original_length` do, with a ramp between
  };

  double theta = 10000;
  Pairs pairs = Pairs::halves;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_turns = 1;   ///< llama3: pairs with fewer turns than this are slowed in full
  double high_turns = 4;  ///< llama3: pairs with more are left alone
  double original_length = 8192;

  bool operator==(const Rotary&) const = default;

  LAMINATE_HD double frequency(Index pair, Index head_dim) const {
    const double plain = std::pow(theta, -2.0 * static_cast<double>(pair) / static_cast<double>(head_dim));
    if (scaling == Scaling::none) return plain;
    if (scaling == Scaling::linear) return plain / factor;
    const double turns = original_length * plain / (2 * math::pi);
    const double kept = math::min(math::max((turns - low_turns) / (high_turns - low_turns), 0.0), 1.0);
    return plain * (kept + (1 - kept) / factor);
  }

  void check() const {
    require(theta > 0 && math::is_finite(theta), "the rotary theta must be positive, but is ", theta);
    require(factor > 0 && math::is_finite(factor), "the rotary factor must be positive, but is ", factor);
    require(scaling != Scaling::none || factor == 1, "the rotary factor is ", factor, ", but there is no scaling");
    require(scaling != Scaling::llama3 || (high_turns > low_turns && original_length > 0),
            "llama3 rotary scaling needs high_turns above low_turns, and a positive original_length");
  }
};

namespace detail {

/// Fills a table whose columns alternate cosine and sine. Angles are never held in bf16.
template <std::floating_point R>
struct FillRotaryTable {
  Rotary rotary;
  Index head_dim;
  View<const Token> positions;
  View<R> table;

  LAMINATE_HD void operator()(Index row, Index pair) const {
    const auto position = static_cast<R>(positions ? positions(row, 0) : row);
    const R angle = position * static_cast<R>(rotary.frequency(pair % (head_dim / 2), head_dim));
    table(row, 2 * pair) = std::cos(angle);
    table(row, 2 * pair + 1) = std::sin(angle);
  }
};

/// A row for each position of a sequence, or for each row of a batch that gives its own positions. It spans
/// enough heads to end on a cell's edge.
template <LayerContext C>
auto rotary_table(C& ctx, const Rotary& rotary, Index head_dim) {
  using R = typename C::Real;
  const auto key = message("rotary ", std::hexfloat, head_dim, ' ', rotary.theta, ' ', static_cast<int>(rotary.scaling),
                           ' ', rotary.factor, ' ', rotary.low_turns, ' ', rotary.high_turns, ' ',
                           rotary.original_length, ' ', ctx.grid().size());
  return ctx.shared_table(key, [&] {
    const Sequences& sequences = ctx.sequences();
    auto table = ctx.template allocate<R>(sequences.positions ? sequences.positions.rows() : sequences.length,
                                          std::lcm(head_dim, row_padding));
    ctx.each("rotary table", table.rows(), table.cols() / 2,
             FillRotaryTable<R>{rotary, head_dim, sequences.positions, table.view()});
    return table;
  });
}

/// Epilogue: turns each adjacent pair among the first `rotated` columns, and stores everything.
template <Floating T>
struct Rotate : EpilogueBase<T> {
  using R = RealOf<T>;
  View<const R> table;
  View<T> out;
  Index rotated;
  R direction;  ///< −1 turns a gradient back
  Modulus row_in_table{table.rows};
  Modulus col_in_table{table.cols};

  template <int W>
  LAMINATE_HD Pack<R, W> fetch(Cell<W> at) const {
    return at.col < rotated ? load(table, Cell<W>{row_in_table(at.row), col_in_table(at.col)}) : Pack<R, W>{};
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& values, const Pack<R, W>& turns) const {
    const auto turning = static_cast<int>(math::min<Index>(rotated - at.col, W));
    store(out, at, lanes<W>([&](int i) {
            const R sine = (i % 2 == 0 ? -direction : direction) * turns[i | 1];
            return i < turning ? values[i] * turns[i & ~1] + values[i ^ 1] * sine : values[i];
          }));
  }
};

template <>
inline constexpr int rounded_cost<Rotate<bf16>> = 16;

}  // namespace detail
}  // namespace laminate
