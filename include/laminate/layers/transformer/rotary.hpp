#pragma once
/// Rotary position embedding (Su et al., 2021).

#include <cmath>
#include <ios>
#include <laminate/core/team.hpp>
#include <laminate/layers/basic/scale.hpp>
#include <numeric>

namespace laminate {

/// Of the n columns that turn in each query and key head, pair j turns by position × theta^(−2j / n), slowed by the
/// scaling.
struct Rotary {
  enum class Pairs : std::uint8_t {
    halves,    ///< column j with j + n / 2, as in Hugging Face's Llama
    adjacent,  ///< column 2j with 2j + 1
  };

  enum class Scaling : std::uint8_t {
    none,
    linear,    ///< every pair turns `factor` times slower
    llama3,    ///< only the pairs that turn little within `original_length` do, with a ramp between
    yarn,      ///< the same, with the ramp over the pairs' numbers (Peng et al., 2023)
    longrope,  ///< each pair has its own factor (Ding et al., 2024)
  };

  static constexpr int most_factors = 128;

  double theta = 10000;
  Pairs pairs = Pairs::halves;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_turns = 1;   ///< llama3: pairs with fewer turns than this are slowed in full
  double high_turns = 4;  ///< llama3: pairs with more are left alone
  double original_length = 8192;
  double fraction = 1;    ///< of a head's columns, from the first, that turn
  double amplitude = 0;   ///< multiplies the columns that turn; 0 for what the scaling's authors give for `factor`
  double beta_fast = 32;  ///< yarn: as high_turns
  double beta_slow = 1;   ///< yarn: as low_turns
  bool truncate = true;   ///< yarn: the ramp's ends are rounded outwards to whole pairs
  float short_factors[most_factors]{};  ///< longrope: how much slower each pair turns
  float long_factors[most_factors]{};   ///< the same, in a micro-batch that has a position of `original_length` or more

  bool operator==(const Rotary&) const = default;

  LAMINATE_HD Index turning(Index head_dim) const {
    return static_cast<Index>(static_cast<double>(head_dim) * fraction);
  }

  /// `is_long` chooses longrope's factors.
  LAMINATE_HD double frequency(Index pair, Index head_dim, bool is_long = false) const {
    const auto columns = static_cast<double>(turning(head_dim));
    const double plain = std::pow(theta, -2.0 * static_cast<double>(pair) / columns);
    if (scaling == Scaling::none) return plain;
    if (scaling == Scaling::linear) return plain / factor;
    if (scaling == Scaling::longrope) return plain / (is_long ? long_factors : short_factors)[pair];
    const double turns = original_length * plain / (2 * math::pi);
    const double ramp = scaling == Scaling::yarn ? 1 - yarn_ramp(static_cast<double>(pair), columns)
                                                 : (turns - low_turns) / (high_turns - low_turns);
    const double kept = math::min(math::max(ramp, 0.0), 1.0);
    return plain * (kept + (1 - kept) / factor);
  }

  double amplitude_in_use() const {
    if (amplitude > 0) return amplitude;
    if (factor > 1 && scaling == Scaling::yarn) return 1 + std::log(factor) / 10;
    if (factor > 1 && scaling == Scaling::longrope) return std::sqrt(1 + std::log(factor) / std::log(original_length));
    return 1;
  }

  void check() const {
    require(theta > 0 && math::is_finite(theta), "the rotary theta must be positive, but is ", theta);
    require(factor > 0 && math::is_finite(factor), "the rotary factor must be positive, but is ", factor);
    require(scaling != Scaling::none || factor == 1, "the rotary factor is ", factor, ", but there is no scaling");
    require(scaling != Scaling::llama3 || (high_turns > low_turns && original_length > 0),
            "llama3 rotary scaling needs high_turns above low_turns, and a positive original_length");
    require(scaling != Scaling::yarn || (beta_fast >= beta_slow && beta_slow > 0 && original_length > 0 && theta > 1),
            "yarn rotary scaling needs beta_fast ≥ beta_slow > 0, theta above 1, and a positive original_length");
    require(scaling != Scaling::longrope || original_length > 1, "longrope needs an original_length above 1");
    require(fraction > 0 && fraction <= 1, "the rotary fraction must be above 0 and at most 1, but is ", fraction);
    detail::require_non_negative("the rotary amplitude", amplitude);
  }

  /// The same, for heads of this size.
  void check(Index head_dim) const {
    check();
    const Index columns = turning(head_dim);
    require(head_dim % 2 == 0, "rotary embedding needs an even head_dim, but it is ", head_dim);
    require(columns > 0 && columns % 2 == 0, "a rotary fraction of ", fraction, " turns ", columns, " of a head's ",
            head_dim, " columns, which is not an even, positive number");
    const Index wanted = scaling == Scaling::longrope ? columns / 2 : 0;
    require(wanted <= most_factors, "longrope can turn at most ", 2 * most_factors, " columns, not ", columns);
    for (Index pair = 0; pair < most_factors; ++pair) {
      for (const float own : {short_factors[pair], long_factors[pair]}) {
        require(pair < wanted ? own > 0 && math::is_finite(own) : own == 0, "this rotary scaling takes ", wanted,
                " positive short_factors and as many long_factors");
      }
    }
  }

private:
  /// 0 at the pair that makes beta_fast turns within original_length, and 1 at that which makes beta_slow.
  LAMINATE_HD double yarn_ramp(double pair, double columns) const {
    const auto pair_with = [&](double turns) {
      return columns * std::log(original_length / (2 * math::pi * turns)) / (2 * std::log(theta));
    };
    const double first = math::max(truncate ? std::floor(pair_with(beta_fast)) : pair_with(beta_fast), 0.0);
    const double last = math::min(truncate ? std::ceil(pair_with(beta_slow)) : pair_with(beta_slow), columns - 1);
    return (pair - first) / (last == first ? 0.001 : last - first);
  }
};

namespace detail {

/// For `rows`, on one row as long as `positions`: finds the last of them.
template <std::floating_point R>
struct FindLastPosition {
  using Element = R;
  View<const Token> positions;
  R* last;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    const R found = team.max([&](Cell<Group::width> at) {
      return lanes<Group::width>(
          [&](int i) { return static_cast<R>(positions(math::min(at.col + i, positions.rows - 1), 0)); });
    });
    if (team.leads()) *last = found;
  }
};

/// Fills a table whose columns alternate cosine and sine. Angles are never held in bf16.
template <std::floating_point R>
struct FillRotaryTable {
  Rotary rotary;
  R amplitude;
  Index head_dim;
  View<const Token> positions;
  View<const R> last_position;  ///< for longrope, if there are positions
  View<R> table;

  LAMINATE_HD void operator()(Index row, Index col) const { fill<false>(row, col); }

  /// If `Alone`, a row's own position chooses longrope's factors, and otherwise the last of all rows does.
  template <bool Alone>
  LAMINATE_HD void fill(Index row, Index col) const {
    const Index pair = col % (head_dim / 2);
    const bool turns = 2 * pair < rotary.turning(head_dim);
    const auto position = static_cast<R>(positions ? positions(row, 0) : row);
    const R last = Alone ? position : last_position ? last_position(0, 0) : static_cast<R>(table.rows - 1);
    const R angle =
        turns ? position * static_cast<R>(rotary.frequency(pair, head_dim, last + 1 > rotary.original_length)) : 0;
    table(row, 2 * col) = turns ? amplitude * std::cos(angle) : 1;
    table(row, 2 * col + 1) = amplitude * std::sin(angle);
  }
};

/// The same when decoding, where each row continues a sequence that must not depend on the others.
template <std::floating_point R>
struct FillDecodingTable {
  FillRotaryTable<R> table;

  LAMINATE_HD void operator()(Index row, Index col) const { table.template fill<true>(row, col); }
};

/// Tells apart the settings that give different tables.
inline std::string table_key(const Rotary& rotary) {
  std::string key = message(std::hexfloat, static_cast<int>(rotary.scaling), ' ', rotary.truncate);
  for (const double setting : {rotary.theta, rotary.factor, rotary.low_turns, rotary.high_turns, rotary.original_length,
                               rotary.fraction, rotary.amplitude, rotary.beta_fast, rotary.beta_slow})
    key += message(std::hexfloat, ' ', setting);
  for (int pair = 0; pair < Rotary::most_factors && rotary.short_factors[pair] > 0; ++pair)
    key += message(std::hexfloat, ' ', rotary.short_factors[pair], ' ', rotary.long_factors[pair]);
  return key;
}

/// A row for each position of a sequence, or for each row of a batch that gives its own positions. It spans
/// enough heads to end on a cell's edge. `gain` multiplies all of it, so also the columns that do not turn.
template <LayerContext C>
auto rotary_table(C& ctx, const Rotary& rotary, Index head_dim, double gain) {
  using R = typename C::Real;
  const std::string key = message("rotary ", head_dim, ' ', ctx.grid().size(), ' ', std::hexfloat, gain, ' ');
  return ctx.shared_table(key + table_key(rotary), [&] {
    const Tensor<Token>& positions = ctx.sequences().positions;
    auto* cache = ctx.kv_cache();
    const bool switches = rotary.scaling == Rotary::Scaling::longrope;
    if (cache != nullptr && switches) cache->expires_after(static_cast<Index>(rotary.original_length));
    // A prefill leaves a sequence's last token to be decoded, but that token's position counts for longrope.
    const Index length = ctx.sequences().length + (cache != nullptr ? 1 : 0);
    auto table = ctx.template allocate<R>(positions ? positions.rows() : length, std::lcm(head_dim, row_padding));
    FillRotaryTable<R> fill{rotary, static_cast<R>(rotary.amplitude_in_use()), head_dim, positions, {}, table.view()};
    if (cache != nullptr && cache->decodes()) {
      ctx.each("rotary table", table.rows(), table.cols() / 2, FillDecodingTable<R>{fill});
    } else {
      const auto last = positions && switches ? ctx.template allocate<R>(1, 1) : Tensor<R>{};
      if (last) ctx.rows("last position", 1, positions.rows(), FindLastPosition<R>{positions, last.view().data});
      fill.last_position = last;
      ctx.each("rotary table", table.rows(), table.cols() / 2, fill);
    }
    if (gain != 1) ctx.map("scale", table.rows(), table.cols(), Scaled<R>{table, {gain}}, Store(table.view()));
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
  LAMINATE_HD Pack<R, W> turned(Cell<W> at, const Pack<R, W>& values, const Pack<R, W>& turns) const {
    const auto turning = static_cast<int>(math::min<Index>(rotated - at.col, W));
    return lanes<W>([&](int i) {
      const R sine = (i % 2 == 0 ? -direction : direction) * turns[i | 1];
      return i < turning ? values[i] * turns[i & ~1] + values[i ^ 1] * sine : values[i];
    });
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& values, const Pack<R, W>& turns) const {
    store(out, at, turned(at, values, turns));
  }
};

template <>
inline constexpr int rounded_cost<Rotate<bf16>> = 16;

}  // namespace detail
}  // namespace laminate
