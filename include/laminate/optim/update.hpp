#pragma once
/// The epilogue that turns a gradient into an update, wherever the gradient comes from.

#include <laminate/core/random.hpp>
#include <laminate/optim/rule.hpp>
#include <utility>

namespace laminate::detail {

/// What all weights of one group need to know about this step. It lives on the device.
template <UpdateRule Rule>
struct GroupStep {
  decltype(std::declval<const Rule&>().at(Step{})) update;
  float gradient_scale;  ///< below 1 when the step is clipped
  std::uint32_t noise_key;
  bool skip;
};

template <UpdateRule Rule, PrecisionPolicy P>
class UpdateEpilogue {
public:
  using Element = typename P::Master;
  using Moment = typename P::Moment;
  using R = typename P::Real;
  static constexpr int slots = Rule::moments > 0 ? Rule::moments : 1;

  /// All share one shape. Unused moments are null, as is `copy` unless the precision keeps one.
  struct Tensors {
    View<Element> weight;
    typename P::Compute* copy;
    Moment* moments[slots];
  };

  template <int W>
  struct Fetched {
    Stored<Element, W> weight;
    Stored<Moment, W> moments[slots];
  };

  /// `identity` sets this weight's rounding noise apart from the others'.
  UpdateEpilogue(const Tensors& tensors, const GroupStep<Rule>* step, int identity)
      : tensors_(tensors), source_(step), key_(static_cast<std::uint32_t>(RandomKey(identity).bits())) {}

  LAMINATE_HD bool begin() {
    step_ = *source_;
    step_.noise_key ^= key_;
    return !step_.skip;
  }

  template <int W>
  LAMINATE_HD Fetched<W> fetch(Cell<W> at) const {
    Fetched<W> fetched{load_stored(tensors_.weight, at), {}};
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) {
      if (tensors_.moments[k] != nullptr) fetched.moments[k] = load_stored(like_weight(tensors_.moments[k]), at);
    }
    return fetched;
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& gradient, const Fetched<W>& fetched) const {
    Pack<R, W> weight = widen(fetched.weight);
    Pack<R, W> moments[slots];
    LAMINATE_UNROLL
    for (int k = 0; k < slots; ++k) moments[k] = widen(fetched.moments[k]);
    LAMINATE_UNROLL
    for (int i = 0; i < W; ++i) {
      R state[slots];
      LAMINATE_UNROLL
      for (int k = 0; k < slots; ++k) state[k] = moments[k][i];
      step_.update(weight[i], gradient[i] * step_.gradient_scale, state);
      LAMINATE_UNROLL
      for (int k = 0; k < slots; ++k) moments[k][i] = state[k];
    }

    const RoundingNoise noise(step_.noise_key, at.row, at.col);
    const int first_lane = W == 8 ? 0 : static_cast<int>(at.col % 8);
    const auto noise_for = [&](int tensor) {
      return [&, tensor](int lane) { return noise(tensor, first_lane + lane); };
    };
    const auto rounded = narrow_stochastically<Element>(weight, noise_for(0));
    store_stored(tensors_.weight, at, rounded);
    if constexpr (P::keeps_copy) store(like_weight(tensors_.copy), at, widen(rounded));
    LAMINATE_UNROLL
    for (int k = 0; k < Rule::moments; ++k) {
      if (tensors_.moments[k] == nullptr) continue;
      store_stored(like_weight(tensors_.moments[k]), at, narrow_stochastically<Moment>(moments[k], noise_for(k + 1)));
    }
  }

#ifndef LAMINATE_LAB
private:
#endif
  template <Floating T>
  LAMINATE_HD View<T> like_weight(T* data) const {
    return {data, tensors_.weight.rows, tensors_.weight.cols, tensors_.weight.stride};
  }

  Tensors tensors_;
  const GroupStep<Rule>* source_;
  std::uint32_t key_;
  GroupStep<Rule> step_{};
};

}  // namespace laminate::detail
