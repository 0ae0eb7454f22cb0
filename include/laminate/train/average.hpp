#pragma once
/// One model's weights, averaged into another's.

#include <algorithm>
#include <laminate/train/model_core.hpp>

namespace laminate::detail {

/// Source: a tensor, in the arithmetic of another element type.
template <Floating To, Floating From>
struct Converted {
  using Element = To;
  View<const From> in;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    const auto values = load(in, at);
    return lanes<W>([&](int i) { return static_cast<RealOf<To>>(values[i]); });
  }
};

/// Epilogue: moves `mean` towards the values by a share of the distance. In bf16 most such moves would round away, so
/// it rounds stochastically, unless it only copies.
template <Floating T>
struct MoveAverage : EpilogueBase<T> {
  using R = RealOf<T>;
  View<T> mean;
  R rate;
  std::uint32_t key;

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& values, Nothing /*fetched*/) const {
    if (rate == 1) return store(mean, at, values);
    const auto before = load(mean, at);
    const auto after = lanes<W>([&](int i) { return before[i] + rate * (values[i] - before[i]); });
    const RoundingNoise noise(key, at.row);
    store_stored(mean, at, narrow_stochastically<T>(after, [&](int lane) { return noise(at.col + lane); }));
  }
};

template <Device D, PrecisionPolicy P, PrecisionPolicy Other>
void average_in(ModelCore<D, P>& mean, const ModelCore<D, Other>& source, double decay) {
  using Master = typename P::Master;
  require(decay >= 0 && decay <= 1, "an average's decay must be from 0 to 1, but is ", decay);
  require(&mean.device() == &source.device(), "a model can be averaged only into one on the same device");
  require(!ElementTraits<Master>::is_narrow || decay == 0 || !mean.device().capturing(),
          "an average in bf16 cannot be captured, since each replay would round it the same way");
  auto& weights = mean.weights();
  const auto alike = [](const WeightInfo& a, const WeightInfo& b) {
    bool same = a.name == b.name && a.shape == b.shape && a.slot == b.slot && !a.place == !b.place;
    for (Index row = 0; same && a.place && row < a.shape[0]; ++row) same = a.place(row) == b.place(row);
    return same;
  };
  const auto [own, other] = std::ranges::mismatch(weights.infos(), source.weights().infos(), alike);
  if (own != weights.infos().end() || other != source.weights().infos().end())
    throw Error("the two models differ in the weight " + (own != weights.infos().end() ? own : other)->name);
  for (int slot = 0; slot < weights.size(); ++slot) {
    require(!weights.handle(slot).residency && !source.weights().handle(slot).residency, weights[slot].name,
            " is paged, so its model can be neither cloned nor averaged");
    require(!weights.handle(slot).nf4 == !source.weights().handle(slot).nf4, weights[slot].name,
            " is in NF4 in only one of the two models");
  }

  const RandomKey key = stream_of(mean.seed(), RandomStream::averaging).fork(mean.weights_version());
  mean.note_write();
  auto ops = mean.operations();
  for (int slot = 0; slot < weights.size(); ++slot) {
    if (const auto& nf4 = weights.handle(slot).nf4) {
      nf4->copy_from(ops, *source.weights().handle(slot).nf4);
      continue;
    }
    const View<Master> values = weights.master(slot);
    ops.map(
        "average", values.rows, values.cols, Converted<Master, typename Other::Master>{source.weights().master(slot)},
        MoveAverage<Master>{
            {}, values, static_cast<typename P::Real>(1 - decay), static_cast<std::uint32_t>(key.fork(slot).bits())});
    weights.refresh_copy(ops, slot);
  }
}

}  // namespace laminate::detail
