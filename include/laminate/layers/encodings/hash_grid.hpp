#pragma once

#include <laminate/layers/context.hpp>
#include <laminate/layers/encodings/grid_level.hpp>
#include <laminate/ops/exact_sums.hpp>
#include <laminate/ops/megakernel.hpp>

namespace laminate {

namespace detail {

/// A TableLookup, whose two sides lie along the first axis.
template <int Dims, int Levels, int Features>
struct GridLookup {
  static constexpr int in = Dims;
  static constexpr int out = Levels * Features;
  static constexpr int features = Features;

  Few<GridLevel, Levels> levels;
  bool smoothstep;

  template <Callable<int, float> Visit>
  LAMINATE_HD void each_corner(const float* x, int col, int side, const Visit& visit) const {
    const GridCell<float, Dims> cell(levels[col / Features], x, smoothstep);
    LAMINATE_UNROLL
    for (int corner = 0; corner < cell.corners; corner += 2)
      visit(static_cast<int>(cell.entry(corner | side)), cell.weight(corner | side));
  }
};

/// What the functors of a HashGrid share.
template <Floating T, int Dims, int Levels, int Features>
struct GridPoints {
  using R = RealOf<T>;

  GridLookup<Dims, Levels, Features> grid;
  View<const R> x;

  LAMINATE_HD GridCell<R, Dims> cell(Index row, Index level) const {
    return {grid.levels[static_cast<int>(level)], &x(row, 0), grid.smoothstep};
  }

  /// A level's features at a point, or given an axis their derivatives by that coordinate.
  LAMINATE_HD Few<R, Features> interpolate(View<const T> table, Index row, Index level, int along = -1) const {
    const auto own = cell(row, level);
    Few<R, Features> sums{};
    LAMINATE_UNROLL
    for (int corner = 0; corner < own.corners; ++corner) {
      const T* entry = &table(own.entry(corner), 0);
      for (int i = 0; i < Features; ++i) sums[i] += own.weight(corner, along) * convert<R>(entry[i]);
    }
    return sums;
  }
};

/// For `each` over the rows and levels.
template <Floating T, int Dims, int Levels, int Features>
struct EncodePoints {
  GridPoints<T, Dims, Levels, Features> points;
  View<const T> table;
  View<T> y;

  LAMINATE_HD void operator()(Index row, Index level) const {
    const auto features = points.interpolate(table, row, level);
    for (int i = 0; i < Features; ++i) y(row, level * Features + i) = convert<T>(features[i]);
  }
};

/// For `each` over the rows and coordinates.
template <Floating T, int Dims, int Levels, int Features>
struct PointsGradient {
  using R = RealOf<T>;
  GridPoints<T, Dims, Levels, Features> points;
  View<const T> table;
  View<const T> dy;
  View<R> dx;

  LAMINATE_HD void operator()(Index row, Index axis) const {
    R sum = 0;
    for (int level = 0; level < Levels; ++level) {
      const auto slopes = points.interpolate(table, row, level, static_cast<int>(axis));
      for (int i = 0; i < Features; ++i) sum += slopes[i] * convert<R>(dy(row, level * Features + i));
    }
    dx(row, axis) = sum;
  }
};

/// For `each` over the rows and levels: gives each corner's entry its share of dy.
template <Floating T, int Dims, int Levels, int Features>
struct ScatterToEntries {
  GridPoints<T, Dims, Levels, Features> points;
  View<const T> dy;
  ExactSums<RealOf<T>> sums;

  LAMINATE_HD void operator()(Index row, Index level) const {
    const auto cell = points.cell(row, level);
    const double per_unit = 1 / sums.unit();
    LAMINATE_UNROLL
    for (int corner = 0; corner < cell.corners; ++corner) {
      const Index first = cell.entry(corner) * Features;
      for (int i = 0; i < Features; ++i)
        sums.add(first + i, per_unit * cell.weight(corner) * convert<double>(dy(row, level * Features + i)));
    }
  }
};

/// For the sink: the table's gradient, from those sums.
template <std::floating_point R, int Features>
struct EntryGradient {
  ExactSums<R> sums;

  LAMINATE_HD R operator()(Index entry, Index feature) const { return sums[entry * Features + feature]; }
};

}  // namespace detail

/// The multiresolution hash encoding of a point in [0, 1]^Dims: for each level, `Features` values that are interpolated
/// between the corners of its cell. `weight` is [entries, Features], with the levels' entries end to end. It takes x in
/// fp32 even in a bf16 model, and saves it.
template <int Dims, int Levels = 16, int Features = 2>
class HashGrid : public LayerBase<Dims, Index{Levels} * Features> {
  static_assert(Dims == 2 || Dims == 3, "a HashGrid has 2 or 3 dimensions");
  static_assert(Levels >= 1 && Levels <= 64 && Features >= 1 && Features <= 8,
                "a HashGrid has 1 to 64 levels, of 1 to 8 features");

public:
  struct Options {
    Index entries = 1 << 19;  ///< the most that a level has
    Index resolution = 16;    ///< the coarsest level's vertices along an axis
    double growth = 2;        ///< of the resolution, from each level to the next
    bool smoothstep = false;  ///< interpolates so that the derivative is continuous too
    Init init = Init::uniform(1e-4);
  };

  Parameter weight;

  HashGrid() : HashGrid(Options{}) {}

  explicit HashGrid(const Options& options) : smoothstep_(options.smoothstep) {
    constexpr Index most_elements = 1 << 30;
    require(options.entries >= 1, "a HashGrid's entries must be positive, but is ", options.entries);
    require(options.resolution >= 2, "a HashGrid's resolution must be at least 2, but is ", options.resolution);
    require(options.growth >= 1, "a HashGrid's growth must be at least 1, but is ", options.growth);
    Index first = 0;
    for (int level = 0; level < Levels; ++level) {
      const double resolution = static_cast<double>(options.resolution) * std::pow(options.growth, level);
      require(resolution <= 1 << 24, "level ", level, " of a HashGrid has a resolution of ", resolution,
              ", but fp32 can tell apart only 2^24 places");
      const auto scale = static_cast<float>(resolution - 1);
      const double side = std::ceil(scale) + 1;
      const double vertices = std::pow(side, Dims);
      const double entries = std::min(8 * std::ceil(vertices / 8), static_cast<double>(options.entries));
      require((static_cast<double>(first) + entries) * Features <= most_elements, "a HashGrid may have at most ",
              most_elements, " weights");
      levels_[level] = {scale, vertices <= entries ? static_cast<std::uint32_t>(side) : 0,
                        static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(entries),
                        UINT32_MAX / static_cast<std::uint32_t>(entries)};
      first += static_cast<Index>(entries);
    }
    weight = Parameter::table(first, Features, options.init);
  }

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <LayerContext C>
  auto forward(C& ctx, Tensor<typename C::Real> x) const {
    using T = typename C::Element;
    auto y = ctx.tensor(x.rows(), this->out());
    ctx.each("hash grid", x.rows(), Levels,
             detail::EncodePoints<T, Dims, Levels, Features>{points<T>(x), ctx.plain_table(weight), y.view()});
    return Forward{std::move(y), std::move(x)};
  }

  template <LayerContext C>
  Tensor<typename C::Real> backward(C& ctx, Tensor<typename C::Real> x, TensorOf<C> dy) const {
    using T = typename C::Element;
    using R = typename C::Real;
    Tensor<R> dx;
    if (ctx.wants_input_gradient()) {
      dx = ctx.template allocate<R>(x.rows(), Dims);
      ctx.each("hash grid input gradient", x.rows(), Dims,
               detail::PointsGradient<T, Dims, Levels, Features>{points<T>(x), ctx.plain_table(weight), dy, dx.view()});
    }
    if (!ctx.learns(weight)) return dx;

    // A point's weights add up to 1, so the magnitudes of dy bound those of all the terms.
    const Index count = weight.rows() * Features;
    const auto memory = ctx.template allocate<Token>(count + 1, 2);
    const detail::ExactSums<R> sums{reinterpret_cast<detail::AtomicWord*>(memory.view().data), count};
    ctx.each("clear sums", 1, count + 1, detail::ClearExactSums<R>{sums});
    ctx.sum("bound sums", dy.rows(), dy.cols(), detail::Magnitudes<T>{dy}, sums.bound());
    ctx.each("hash grid gradient", x.rows(), Levels,
             detail::ScatterToEntries<T, Dims, Levels, Features>{points<T>(x), dy, sums});
    ctx.sink().add_elements(weight, detail::EntryGradient<R, Features>{sums});
    return dx;
  }

  detail::GridLookup<Dims, Levels, Features> encoding() const { return {levels_, smoothstep_}; }

private:
  template <Floating T>
  detail::GridPoints<T, Dims, Levels, Features> points(View<const RealOf<T>> x) const {
    return {encoding(), x};
  }

  Few<detail::GridLevel, Levels> levels_{};
  bool smoothstep_;
};

template <int Dims, int Levels, int Features>
inline constexpr bool detail::is_encoding<HashGrid<Dims, Levels, Features>> = true;

}  // namespace laminate
