#pragma once
/// RMS norms on attention's queries and keys, in a pass of their own with the rotation.

#include <laminate/core/column_span.hpp>
#include <laminate/layers/transformer/fused_head_norms.hpp>

namespace laminate {

/// An Attention's norms of its queries and of its keys, before the rotation. Their weights are q_norm and k_norm.
struct QueryKeyNorm {
  double eps = 1e-6;
  bool all_heads = false;  ///< a norm spans all heads at once, as in OLMo 2; otherwise each head, as in Qwen3
  bool offset = false;     ///< it multiplies by 1 + weight, as an OffsetRmsNorm does
};

namespace detail {

/// The queries or the keys: from column `first` on, each row has `count` spans as wide as the weight. A team takes one.
template <Floating T>
struct NormedSpans {
  using R = RealOf<T>;
  Index first;
  unsigned count;
  View<const T> weight;
  R offset;
  R eps;

  LAMINATE_HD ColumnSpan span(Index task) const {
    return {static_cast<unsigned>(task) / count, first + static_cast<unsigned>(task) % count * weight.cols,
            weight.cols};
  }

  template <int W>
  LAMINATE_HD Pack<R, W> weighted(Cell<W> at, const Pack<R, W>& values) const {
    const auto factors = load_vector(weight, at);
    return lanes<W>([&](int i) { return values[i] * (offset + factors[i]); });
  }

  template <Threads Group>
  LAMINATE_HD R inverse_rms(const Team<Group, R>& team, const View<const T>& x) const {
    const ColumnSpan own = span(team.row());
    return 1 / std::sqrt(eps + team.mean([&](Cell<Group::width> at) {
             const auto values = own.read(x, at);
             return times(values, values);
           }));
  }
};

/// Row functor: normalises and rotates a span of `rotate.out` in place. It first copies it to `raw`, unless that is
/// empty.
template <Floating T>
struct NormAndRotate {
  using Element = T;
  using R = RealOf<T>;
  NormedSpans<T> spans;
  Rotate<T> rotate;
  View<T> raw;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    constexpr int width = Group::width;
    const ColumnSpan own = spans.span(team.row());
    const R scale = spans.inverse_rms(team, rotate.out);
    team.each([&](Cell<width> at) {
      const auto values = own.read(rotate.out, at);
      if (raw) own.write(raw, at, values);
      const Cell<width> in_head{own.row, at.col};
      const auto normed = spans.weighted(at, lanes<width>([&](int i) { return values[i] * scale; }));
      own.write(rotate.out, at, rotate.turned(in_head, normed, rotate.fetch(in_head)));
    });
  }
};

/// Row functor: takes a span of `gradient` back through its norm in place, and tallies the weight's gradient.
template <Floating T>
struct QueryKeyNormGradient {
  using Element = T;
  using R = RealOf<T>;
  NormedSpans<T> spans;
  View<const T> raw;
  View<T> gradient;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team, const Tally<R>& weight_gradient = {}) const {
    constexpr int width = Group::width;
    const ColumnSpan own = spans.span(team.row());
    const R scale = spans.inverse_rms(team, raw);
    const auto unit_at = [&](Cell<width> at) {
      const auto values = own.read(raw, at);
      return lanes<width>([&](int i) { return values[i] * scale; });
    };
    const R slope =
        team.mean([&](Cell<width> at) { return times(spans.weighted(at, own.read(gradient, at)), unit_at(at)); });
    team.each([&](Cell<width> at) {
      const auto dy = own.read(gradient, at);
      const auto unit = unit_at(at);
      const auto g = spans.weighted(at, dy);
      own.write(gradient, at, lanes<width>([&](int i) { return scale * (g[i] - unit[i] * slope); }));
      weight_gradient.add(at, times(dy, unit));
    });
  }
};

/// One of an Attention's two norms.
class HeadNorm {
public:
  /// For `heads` heads from column `first` on. `place` says where each of their columns is stored, counting from there.
  HeadNorm(const QueryKeyNorm& options, const std::string& name, Index first, Index heads, Index head_dim,
           const std::function<Index(Index)>& place)
      : options_(options), first_(first), count_(options.all_heads ? 1 : heads) {
    require_non_negative("a norm's eps", options.eps);
    const Index size = options.all_heads ? heads * head_dim : head_dim;
    weight_ = Parameter::vector(size, Init::constant(options.offset ? 0 : 1), {{name, size, place}});
  }

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight_); }

  template <LayerContext C, Floating T>
  void forward(C& ctx, const Rotate<T>& rotate, View<T> raw) const {
    ctx.rows("head norm + rotary", rotate.out.rows * count_, weight_.cols(), NormAndRotate<T>{spans(ctx), rotate, raw});
  }

  template <LayerContext C>
  void backward(C& ctx, const TensorOf<C>& raw, const TensorOf<C>& gradient) const {
    const QueryKeyNormGradient<typename C::Element> through{spans(ctx), raw, gradient.view()};
    ctx.sink().add_dense(weight_, ctx.tallied_rows("head norm gradient", raw.rows() * count_, weight_.cols(), through));
  }

  const Parameter& weight() const { return weight_; }
  const QueryKeyNorm& options() const { return options_; }

private:
  template <LayerContext C>
  NormedSpans<typename C::Element> spans(C& ctx) const {
    using R = typename C::Real;
    return {first_, static_cast<unsigned>(count_), ctx.weight(weight_), options_.offset ? R{1} : R{0},
            static_cast<R>(options_.eps)};
  }

  QueryKeyNorm options_;
  Index first_, count_;
  Parameter weight_;
};

}  // namespace detail
}  // namespace laminate
