#pragma once

#include <laminate/layers/image/window.hpp>
#include <optional>

namespace laminate {

namespace detail {

/// Which tap of a window held its maximum, for each element. Rows are padded to whole cells.
using ChosenTap = std::uint16_t;

/// Source: the output. For a maximum it notes the tap in `chosen`, unless that is empty.
template <bool Max, Floating T>
struct PoolWindows {
  using Element = T;
  using R = RealOf<T>;
  SlidingWindow window;
  View<const T> x;
  View<ChosenTap> chosen;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    Pack<R, W> result{};
    Pack<ChosenTap, W> best{};
    bool first = true;
    window.for_each_input(at.row, [&](int tap, Index from) {
      const auto values = load(x, Cell<W>{from, at.col});
      LAMINATE_UNROLL
      for (int i = 0; i < W; ++i) {
        if (!Max) {
          result[i] += values[i];
        } else if (first || math::exceeds(values[i], result[i])) {
          result[i] = values[i];
          best[i] = static_cast<ChosenTap>(tap);
        }
      }
      first = false;
    });
    if (chosen) write_aligned(&chosen(at.row, at.col), best);
    return Max ? result : lanes<W>([&](int i) { return result[i] / static_cast<R>(window.taps()); });
  }
};

/// Source: dx.
template <bool Max, Floating T>
struct SpreadWindows {
  using Element = T;
  using R = RealOf<T>;
  SlidingWindow window;
  View<const T> dy;
  View<const ChosenTap> chosen;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    Pack<R, W> sums{};
    window.for_each_output(at.row, [&](int tap, Index from) {
      const auto values = load(dy, Cell<W>{from, at.col});
      const auto taps = Max ? read_aligned<Pack<ChosenTap, W>>(&chosen(from, at.col)) : Pack<ChosenTap, W>{};
      sums = plus(sums, lanes<W>([&](int i) { return !Max || taps[i] == tap ? values[i] : 0; }));
    });
    return Max ? sums : lanes<W>([&](int i) { return sums[i] / static_cast<R>(window.taps()); });
  }
};

}  // namespace detail

/// MaxPool2d and AvgPool2d, over each channel of a window. As in PyTorch, padding counts as zeros in a mean. Saves only
/// where each maximum lay.
template <bool Max>
class Pool2d : public LayerBase<> {
public:
  struct Options {
    Size2d kernel = 2;
    std::optional<Size2d> stride{};  ///< by default, the kernel
    Size2d padding = 0;              ///< at most half of the kernel
  };

  struct Saved {
    detail::SlidingWindow window;
    Tensor<detail::ChosenTap> chosen;
  };

  Pool2d() : Pool2d(Options{}) {}

  explicit Pool2d(const Options& options)
      : window_(options.kernel, options.stride.value_or(options.kernel), options.padding) {
    require(2 * options.padding.height <= options.kernel.height && 2 * options.padding.width <= options.kernel.width,
            "a pooling window's padding must be at most half of its kernel");
    require(!Max || window_.taps() <= 1 << 16, "a MaxPool2d's window can have at most 65536 pixels, but has ",
            window_.taps());
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    Saved saved{window_.over(ctx, x.rows(), Max ? "MaxPool2d" : "AvgPool2d"), {}};
    auto y = ctx.tensor(saved.window.output_rows(), x.cols());
    if (Max && ctx.saves())
      saved.chosen = ctx.template allocate<detail::ChosenTap>(y.rows(), round_up(y.cols(), row_padding));
    ctx.map("pool", y.rows(), y.cols(),
            detail::PoolWindows<Max, typename C::Element>{saved.window, x, saved.chosen.view()}, Store(y.view()));
    y.set_grid(saved.window.output());
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    auto dx = ctx.tensor(saved.window.input_rows(), dy.cols());
    ctx.map("pool gradient", dx.rows(), dx.cols(),
            detail::SpreadWindows<Max, typename C::Element>{saved.window, dy, saved.chosen}, Store(dx.view()));
    return dx;
  }

private:
  detail::SlidingWindow window_;
};

using MaxPool2d = Pool2d<true>;
using AvgPool2d = Pool2d<false>;

}  // namespace laminate
