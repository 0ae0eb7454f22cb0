#pragma once
/// The epilogue that turns a gradient into an update, wherever the gradient comes from.

#include <laminate/core/random.hpp>
#include <laminate/optim/rule.hpp>
#include <utility>

namespace laminate::detail {

/// What one weight's update needs to know about this step. It lives on the device.
template <UpdateRule Rule>
struct WeightStep {
  decltype(std::declval<const Rule&>().at(Step{})) update;
  float gradient_scale;  ///< below 1 when the step is clipped
  std::uint32_t noise_key;
  bool skip;
};

/// The part of an update's epilogue that does not depend on how the moments are stored.
template <UpdateRule Rule, PrecisionPolicy P>
class WeightUpdate {
public:
  using Element = typename P::Master;
  using R = typename P::Real;
  static constexpr int slots = Rule::moments > 0 ? Rule::moments : 1;  // an array cannot be empty

  /// `weight` is the shard that starts at row `first_row`, and `copy` is null unless the precision keeps one.
  /// `identity` seeds this weight's stochastic rounding.
  LAMINATE_HD WeightUpdate(View<Element> weight, typename P::Compute* copy, const WeightStep<Rule>* step, int identity,
                           Index first_row)
      : weight_(weight),
        copy_(copy),
        source_(step),
        key_(static_cast<std::uint32_t>(RandomKey(identity).bits())),
        first_row_(static_cast<int>(first_row)) {}

  LAMINATE_HD bool begin() {
    step_ = *source_;
    step_.noise_key = RoundingNoise::from_row(step_.noise_key ^ key_, first_row_);
    return !step_.skip;
  }

protected:
  LAMINATE_HD View<Element> weight() const { return weight_; }

  template <Floating T>
  LAMINATE_HD View<T> like_weight(T* data) const {
    return {data, weight_.rows, weight_.cols, weight_.stride};
  }

  /// The noise of each lane of a cell.
  template <int W>
  LAMINATE_HD auto noise(Cell<W> at) const {
    return [row = RoundingNoise(step_.noise_key, at.row), col = at.col](int lane) { return row(col + lane); };
  }

  /// Runs the rule on a cell. Changes the moments, and returns the new weights.
  template <int W>
  LAMINATE_HD Stored<Element, W> apply(Cell<W> at, const Pack<R, W>& gradient, const Stored<Element, W>& stored,
                                       Pack<R, W> (&moments)[slots]) const {
    Pack<R, W> weights = widen(stored);
    LAMINATE_UNROLL
    for (int i = 0; i < W; ++i) {
      R state[slots];
      LAMINATE_UNROLL
      for (int k = 0; k < slots; ++k) state[k] = moments[k][i];
      step_.update(weights[i], gradient[i] * step_.gradient_scale, state);
      LAMINATE_UNROLL
      for (int k = 0; k < slots; ++k) moments[k][i] = state[k];
    }
    return narrow_stochastically<Element>(weights, noise(at));
  }

  template <int W>
  LAMINATE_HD void store_weight(Cell<W> at, const Stored<Element, W>& stored) const {
    store_stored(weight_, at, stored);
    if constexpr (P::keeps_copy) store(like_weight(copy_), at, widen(stored));
  }

private:
  View<Element> weight_;
  typename P::Compute* copy_;
  const WeightStep<Rule>* source_;
  std::uint32_t key_;
  int first_row_;
  WeightStep<Rule> step_{};
};

/// For moments that are stored as they are, in tensors shaped like the weight.
template <UpdateRule Rule, PrecisionPolicy P>
class UpdateEpilogue : public WeightUpdate<Rule, P> {
public:
  using Element = typename P::Master;
  using Moment = typename P::Moment;
  using R = typename P::Real;
  static constexpr int slots = WeightUpdate<Rule, P>::slots;

  template <int W>
  struct Fetched {
    Stored<Element, W> weight;
    Stored<Moment, W> moments[slots];
  };

  /// Unused moments are null.
  LAMINATE_HD UpdateEpilogue(const WeightUpdate<Rule, P>& update, std::byte* const (&moments)[slots])
      : WeightUpdate<Rule, P>(update) {
    for (int k = 0; k < slots; ++k) moments_[k] = reinterpret_cast<Moment*>(moments[k]);
  }

  template <int W>
  LAMINATE_HD Fetched<W> fetch(Cell<W> at) const {
    Fetched<W> fetched{load_stored(this->weight(), at), {}};
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) {
      if (moments_[k] != nullptr) fetched.moments[k] = load_stored(this->like_weight(moments_[k]), at);
    }
    return fetched;
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& gradient, const Fetched<W>& fetched) const {
    const Fetched<W> next = updated(at, gradient, fetched);
    this->store_weight(at, next.weight);
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) {
      if (moments_[k] != nullptr) store_stored(this->like_weight(moments_[k]), at, next.moments[k]);
    }
  }

  /// With one element type throughout, this is also an InPlaceEpilogue, whose planes are the weight and its moments.
  static constexpr int planes = std::same_as<Element, Moment> && !P::keeps_copy ? 1 + Rule::moments : 0;

  View<Element> plane(int k) const {
    if (k == 0) return this->weight();
    return moments_[k - 1] != nullptr ? this->like_weight(moments_[k - 1]) : View<Element>{};
  }

  template <int W>
  LAMINATE_HD void rewrite(Cell<W> at, const Pack<R, W>& gradient,
                           Stored<Element, W> (&cells)[1 + Rule::moments]) const {
    Fetched<W> fetched{cells[0], {}};
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) fetched.moments[k] = cells[k + 1];
    const Fetched<W> next = updated(at, gradient, fetched);
    cells[0] = next.weight;
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) cells[k + 1] = next.moments[k];
  }

private:
  template <int W>
  LAMINATE_HD Fetched<W> updated(Cell<W> at, const Pack<R, W>& gradient, const Fetched<W>& fetched) const {
    Pack<R, W> moments[slots];
    LAMINATE_UNROLL
    for (int k = 0; k < slots; ++k) moments[k] = widen(fetched.moments[k]);
    Fetched<W> next{this->apply(at, gradient, fetched.weight, moments), {}};
    LAMINATE_UNROLL
    for (int k = 0; k < slots; ++k) next.moments[k] = narrow_stochastically<Moment>(moments[k], this->noise(at));
    return next;
  }

  Moment* moments_[slots]{};
};

template <class Rule>
concept SparseRule = UpdateRule<Rule> && Rule::sparse;

/// Epilogue: runs an update only on the cells that have a gradient.
template <Epilogue Update>
struct WhereNonzero : EpilogueBase<typename Update::Element> {
  Update update;

  LAMINATE_HD bool begin() { return update.begin(); }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<typename Update::R, W>& gradient, Nothing /*fetched*/) const {
    bool any = false;
    LAMINATE_UNROLL
    for (int i = 0; i < W; ++i) any = any || gradient[i] != 0;
    if (any) update.finish(at, gradient, update.fetch(at));
  }
};

template <UpdateRule Rule, PrecisionPolicy P>
inline constexpr int rounded_cost<UpdateEpilogue<Rule, P>> = 15 + 10 * Rule::moments;

}  // namespace laminate::detail
