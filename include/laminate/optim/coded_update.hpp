#pragma once
/// The update's epilogue for moments in 8 bits.

#include <laminate/optim/moment_codec.hpp>
#include <laminate/optim/update.hpp>

namespace laminate::detail {

/// A GroupEpilogue. The weight moves by the new moments as they are before rounding.
template <UpdateRule Rule, PrecisionPolicy P>
class CodedUpdateEpilogue : public WeightUpdate<Rule, P> {
public:
  using Element = typename P::Master;
  using R = typename P::Real;
  static constexpr int count = Rule::moments;

  template <int W>
  struct Fetched {
    Stored<Element, W> weight;
    CodedCell<W> moments[count];
  };

  /// Moment k has its rows from `moments[k]` on, `row_bytes` apart. Unused ones are null.
  CodedUpdateEpilogue(const WeightUpdate<Rule, P>& update, std::byte* const (&moments)[count], Index row_bytes)
      : WeightUpdate<Rule, P>(update), row_bytes_(static_cast<int>(row_bytes)) {
    for (int k = 0; k < count; ++k) moments_[k] = reinterpret_cast<std::uint8_t*>(moments[k]);
  }

  template <int W>
  LAMINATE_HD Fetched<W> fetch(Cell<W> at) const {
    Fetched<W> fetched{load_stored(this->weight(), at), {}};
    LAMINATE_UNROLL
    for (int k = 0; k < count; ++k) {
      if (coded_plane(k)) fetched.moments[k] = load_coded(coded_plane(k), at);
    }
    return fetched;
  }

  template <int W>
  LAMINATE_HD Levels<count, W> finish(Cell<W> at, const Pack<R, W>& gradient, const Fetched<W>& fetched) const {
    Stored<Element, W> weight = fetched.weight;
    const Levels<count, W> levels = rewrite(at, gradient, weight, fetched.moments);
    this->store_weight(at, weight);
    return levels;
  }

  template <int W>
  LAMINATE_HD void commit(Cell<W> at, const Levels<count, W>& levels, const Peaks<count>& peaks) const {
    LAMINATE_UNROLL
    for (int k = 0; k < count; ++k) {
      if (coded_plane(k)) store_coded(coded_plane(k), at, encode(k, at, levels, peaks));
    }
  }

  /// Unless the precision keeps a copy of the weight, this is also an InPlaceGroupEpilogue.
  static constexpr int coded_planes = P::keeps_copy ? 0 : count;

  View<Element> plane(int /*k*/) const { return this->weight(); }
  LAMINATE_HD CodedView coded_plane(int k) const { return {moments_[k], this->weight().cols, row_bytes_}; }

  template <int W>
  LAMINATE_HD Levels<count, W> rewrite(Cell<W> at, const Pack<R, W>& gradient, Stored<Element, W>& weight,
                                       const CodedCell<W> (&coded)[count]) const {
    Pack<R, W> moments[count];
    LAMINATE_UNROLL
    for (int k = 0; k < count; ++k) {
      const Pack<float, W> values = decode(kind(k), coded[k]);
      moments[k] = lanes<W>([&](int i) -> R { return values[i]; });
    }
    weight = this->apply(at, gradient, weight, moments);
    Levels<count, W> levels;
    LAMINATE_UNROLL
    for (int k = 0; k < count; ++k) levels.of[k] = lanes<W>([&](int i) { return level_of(kind(k), moments[k][i]); });
    return levels;
  }

  template <int W>
  LAMINATE_HD CodedCell<W> encode(int k, Cell<W> at, const Levels<count, W>& levels, const Peaks<count>& peaks) const {
    return detail::encode(kind(k), levels.of[k], peaks.bits[k], this->noise(at));
  }

private:
  /// A bit for each moment that is a square. Device code cannot index the rule's own array.
  static constexpr std::uint64_t squares = []() constexpr {
    std::uint64_t bits = 0;
    for (int k = 0; k < count; ++k) bits |= std::uint64_t{Rule::moment_kinds[k] == MomentKind::square} << k;
    return bits;
  }();

  LAMINATE_HD static MomentKind kind(int k) { return (squares >> k & 1U) != 0 ? MomentKind::square : MomentKind::mean; }

  std::uint8_t* moments_[count]{};
  int row_bytes_;
};

template <UpdateRule Rule, PrecisionPolicy P>
inline constexpr int rounded_cost<CodedUpdateEpilogue<Rule, P>> = 15 + 20 * Rule::moments;

}  // namespace laminate::detail
