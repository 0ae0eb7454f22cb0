#pragma once
/// The end of a GatedDeltaNet: y = weight × rmsnorm(o) × SiLU(z), over each head.

#include <laminate/layers/transformer/query_key_norm.hpp>

namespace laminate::detail {

template <std::floating_point R, int W>
LAMINATE_HD Pack<R, W> scaled_and_gated(const Pack<R, W>& o, R scale, const Pack<R, W>& z) {
  return lanes<W>([&](int i) { return o[i] * scale * math::silu(z[i]); });
}

/// Row functor. A team takes a head of a row.
template <Floating T>
struct GatedHeadNorm {
  using R = RealOf<T>;
  using Element = R;  // so that a whole warp has work on a head of 128
  NormedSpans<T> heads;
  View<const T> o;
  View<const T> projected;
  Index first_gate;  ///< z's column there
  View<T> y;

  LAMINATE_HD ColumnSpan gate(const ColumnSpan& head) const { return {head.row, first_gate + head.first, head.size}; }

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    const ColumnSpan own = heads.span(team.row());
    const auto cells = team.hold([&](Cell<Group::width> at) {
      return Few<Pack<R, Group::width>, 2>{own.read(o, at), gate(own).read(projected, at)};
    });
    using Held = typename decltype(cells)::Fetched;
    const R scale = math::rsqrt(heads.eps + cells.mean([](const Held& cell) { return times(cell[0], cell[0]); }));
    cells.each([&](Cell<Group::width> at, const Held& cell) {
      own.write(y, at, heads.weighted(at, scaled_and_gated(cell[0], scale, cell[1])));
    });
  }
};

/// One cell's way back. The head's means of `squares` and `along` come first.
template <std::floating_point R, int W>
struct GatedNormCell {
  using Values = Pack<R, W>;
  Values o, weight;
  Values d_normed, d_gate;  ///< dy, times SiLU(z) and times its derivative

  struct Gradients {
    Values o, z, weight;
  };

  LAMINATE_HD static GatedNormCell from(const Values& o, const Values& weight, const Values& z, const Values& dy) {
    return {o, weight, lanes<W>([&](int i) { return dy[i] * math::silu(z[i]); }),
            lanes<W>([&](int i) { return dy[i] * math::silu_derivative(z[i]); })};
  }

  LAMINATE_HD Values squares() const { return times(o, o); }
  LAMINATE_HD Values along() const { return times(times(weight, d_normed), o); }

  LAMINATE_HD Gradients gradients(R eps, R mean_squares, R mean_along) const {
    const R scale = math::rsqrt(eps + mean_squares);
    const Values unit = scaled(o, scale);
    return {scaled(plus(times(weight, d_normed), scaled(unit, -scale * mean_along)), scale),
            times(times(weight, d_gate), unit), times(d_normed, unit)};
  }
};

/// Row functor: turns the gradient in `forward.y` into o's, and tallies the weight's.
template <Floating T>
struct GatedHeadNormGradient {
  using R = RealOf<T>;
  using Element = R;
  GatedHeadNorm<T> forward;
  View<T> d_projected;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team, const Tally<R>& weight_gradient = {}) const {
    using Held = GatedNormCell<R, Group::width>;
    const ColumnSpan own = forward.heads.span(team.row());
    const auto cells = team.hold([&](Cell<Group::width> at) {
      return Held::from(own.read(forward.o, at), load_vector(forward.heads.weight, at),
                        forward.gate(own).read(forward.projected, at), own.read(forward.y, at));
    });
    const R squares = cells.mean([](const Held& cell) { return cell.squares(); });
    const R along = cells.mean([](const Held& cell) { return cell.along(); });
    cells.each([&](Cell<Group::width> at, const Held& cell) {
      const auto gradients = cell.gradients(forward.heads.eps, squares, along);
      own.write(forward.y, at, gradients.o);
      forward.gate(own).write(d_projected, at, gradients.z);
      weight_gradient.add(at, gradients.weight);
    });
  }
};

/// What the two epilogues below share, which are several times lighter than those row functors. See whole_heads.hpp.
struct GatedNormHeads : EpilogueBase<bf16> {
  using At = Cell<row_padding>;
  using Values = Pack<float, row_padding>;

  View<const bf16> weight;
  float eps;

  LAMINATE_HD Stored<bf16, row_padding> weight_at(At at) const {
    return load_stored(weight, At{0, at.col & (weight.cols - 1)});
  }

  template <int Count>
  LAMINATE_HD Pack<float, Count> means(const Pack<float, Count>& sums) const {
    const auto size = static_cast<int>(weight.cols);
    return scaled(head_sum(sums, size / int{row_padding}), math::divide(1.0F, static_cast<float>(size)));
  }
};

/// Epilogue: from o to y.
struct NormAndGateHeads : GatedNormHeads {
  using Fetched = Few<Stored<bf16, row_padding>, 2>;
  View<const bf16> z;
  View<bf16> y;

  LAMINATE_HD Fetched fetch(At at) const { return {weight_at(at), load_stored(z, at)}; }

  LAMINATE_HD void finish(At at, const Values& o, const Fetched& fetched) const {
    const float scale = math::rsqrt(eps + means<1>({sum_of_lanes(times(o, o))})[0]);
    store(y, at, times(widen(fetched[0]), scaled_and_gated(o, scale, widen(fetched[1]))));
  }
};

/// Epilogue of the GEMM that forms dy: from that to the gradients of o and z.
struct ThroughGatedHeadNorm : GatedNormHeads {
  using Fetched = Few<Stored<bf16, row_padding>, 3>;
  static constexpr Index rows_in_strip = 16;

  View<const bf16> reads[2];  ///< o and z
  View<bf16> d_o, d_z;
  View<float> tallies;  ///< [strips × heads, head_dim]

  LAMINATE_HD Fetched fetch(At at) const {
    return {load_stored(reads[0], at), weight_at(at), load_stored(reads[1], at)};
  }

  LAMINATE_HD Values finish(At at, const Values& dy, const Fetched& fetched) const {
    const auto cell =
        GatedNormCell<float, row_padding>::from(widen(fetched[0]), widen(fetched[1]), widen(fetched[2]), dy);
    const auto both = means<2>({sum_of_lanes(cell.squares()), sum_of_lanes(cell.along())});
    const auto gradients = cell.gradients(eps, both[0], both[1]);
    store(d_o, at, gradients.o);
    store(d_z, at, gradients.z);
    return gradients.weight;
  }

  LAMINATE_HD void keep(Index strip, Index col, const Values& sums) const {
    write_aligned(tallies.data + strip * d_o.cols + col, sums);
  }
};

template <>
inline constexpr bool sums_heads<NormAndGateHeads> = true;
template <>
inline constexpr bool sums_heads<ThroughGatedHeadNorm> = true;
template <>
inline constexpr int rounded_cost<ThroughGatedHeadNorm> = 30;

}  // namespace laminate::detail
