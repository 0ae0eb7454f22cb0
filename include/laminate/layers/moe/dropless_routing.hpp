#pragma once
/// The functors of a DroplessExperts' router.

#include <laminate/layers/moe/routing.hpp>

namespace laminate::detail {

/// For `each` over tokens and experts: an expert's rank is the number that beat it. A tie goes to the lower one.
template <std::floating_point R>
struct PickLikeliest {
  View<const R> probabilities;
  bool normalises;
  Choices<R> out;

  LAMINATE_HD void operator()(Index token, Index expert) const {
    // NaN must have a rank too, or a choice would stay unwritten.
    const auto order = [&](Index of) { return math::max<R>(-1, probabilities(token, of)); };
    const R own = order(expert);
    int rank = 0;
    for (int other = 0; other < static_cast<int>(probabilities.cols); ++other)
      rank += order(other) > own || (order(other) == own && other < expert) ? 1 : 0;
    if (rank >= out.slots.cols) return;
    out.slots(token, rank) = static_cast<Token>(expert);
    out.gated(token, rank) = probabilities(token, expert);
    // A weight is `gated` over the sum of the odds, so odds that add up to 1 leave it as it is.
    out.odds(token, rank) = normalises ? probabilities(token, expert) : rank == 0 ? 1 : 0;
  }
};

/// Tells a batch's tokens from its padding.
struct Unpadded {
  View<const Token> lengths;  ///< empty if there is no padding
  Index length;

  LAMINATE_HD bool operator()(Index row) const { return !lengths || row % length < lengths(row / length, 0); }
};

/// Source of two [tokens, experts] matrices, which are 0 in the padding: 1 for each pick, and the probabilities.
template <std::floating_point R>
struct PicksAndProbabilities {
  using Element = R;
  View<const Token> slots;
  View<const R> probabilities;
  Unpadded counts;

  template <int W>
  LAMINATE_HD Few<Pack<R, W>, 2> operator()(Cell<W> at) const {
    Few<Pack<R, W>, 2> both{};
    if (!counts(at.row)) return both;
    for (int j = 0; j < static_cast<int>(slots.cols); ++j)
      both[0] = lanes<W>([&](int i) { return slots(at.row, j) == at.col + i ? 1 : both[0][i]; });
    both[1] = load(probabilities, at);
    return both;
  }
};

/// The rows of the table in which a micro-batch's layers pool their balance loss. It has a column for each expert.
struct PooledBalance {
  static constexpr Index picks = 0, probabilities = 1;
  static constexpr Index slopes = 2;  ///< the loss's derivative by one token's probability
  static constexpr Index loss = 3;    ///< in its first column
  static constexpr Index rows = 4;
};

/// Row functor, on one row: adds a layer's sums to the pool. No layer knows that it is the last, so each reports how
/// much it has changed the loss.
template <std::floating_point R>
struct PoolBalance {
  using Element = R;
  View<const R> picks, probabilities;
  View<R> pooled;
  R top;
  R factor;
  R* change;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    using At = Cell<Group::width>;
    const auto so_far = [&](Index row, At at) { return load(pooled, At{row, at.col}); };
    const auto all_picks = [&](At at) { return so_far(PooledBalance::picks, at); };
    const auto all_probabilities = [&](At at) { return so_far(PooledBalance::probabilities, at); };
    team.each([&](At at) {
      store(pooled, At{PooledBalance::picks, at.col}, plus(all_picks(at), load(picks, at)));
      store(pooled, At{PooledBalance::probabilities, at.col}, plus(all_probabilities(at), load(probabilities, at)));
    });
    const R tokens = team.sum(all_picks) / top;
    const R scale = factor / (tokens * tokens);
    const R loss = scale * team.sum([&](At at) { return times(all_picks(at), all_probabilities(at)); });
    team.each([&](At at) {
      const auto own = all_picks(at);
      store(pooled, At{PooledBalance::slopes, at.col}, lanes<Group::width>([&](int i) { return scale * own[i]; }));
    });
    if (!team.leads()) return;
    *change = loss - pooled(PooledBalance::loss, 0);
    pooled(PooledBalance::loss, 0) = loss;
  }
};

/// Row functor: the gradient of a token's logits.
template <Floating T>
struct DroplessRouterGradient {
  using Element = T;
  using R = RealOf<T>;
  View<const R> probabilities;
  bool normalises;
  Choices<R> choices;
  View<const R> d_weights;
  View<const R> slopes;  ///< empty without a balance loss
  Unpadded counts;
  View<T> d_logits;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    constexpr int width = Group::width;
    const Index token = team.row();
    const auto top = static_cast<int>(choices.slots.cols);
    const R scale = choices.scale(token);
    R all = 0;  // Σ weight × its gradient
    for (int j = 0; j < top; ++j) all += scale * choices.gated(token, j) * d_weights(token, j);
    const bool balances = slopes && counts(token);
    const auto slopes_at = [&](Cell<width> at) { return balances ? load_vector(slopes, at) : Pack<R, width>{}; };
    const R mean_slope = team.sum([&](Cell<width> at) { return times(load(probabilities, at), slopes_at(at)); });
    team.each([&](Cell<width> at) {
      const auto p = load(probabilities, at);
      const auto slope = slopes_at(at);
      auto gradient = lanes<width>([&](int i) { return p[i] * (slope[i] - mean_slope - (normalises ? 0 : all)); });
      for (int j = 0; j < top; ++j) {
        const R own = scale * choices.gated(token, j) * (d_weights(token, j) - (normalises ? all : 0));
        gradient = lanes<width>([&](int i) { return gradient[i] + (choices.slots(token, j) == at.col + i ? own : 0); });
      }
      store(d_logits, at, gradient);
    });
  }
};

}  // namespace laminate::detail
