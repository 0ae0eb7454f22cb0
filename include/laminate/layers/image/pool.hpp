#pragma once

#include <laminate/layers/image/window.hpp>
#include <optional>

namespace laminate {

namespace detail {

/// For `each` over the output. For a maximum it notes the tap in `chosen`, unless that is empty.
template <bool Max, Floating T>
struct PoolWindows {
  using R = RealOf<T>;
  SlidingWindow window;
  View<const T> x;
  View<T> y;
  View<Token> chosen;

  LAMINATE_HD void operator()(Index row, Index channel) const {
    R result = 0;
    Token best = -1;
    window.for_each_input(row, [&](int tap, Index from) {
      if (from < 0) return;
      const R value = convert<R>(x(from, channel));
      if (!Max) {
        result += value;
      } else if (best < 0 || math::exceeds(value, result)) {
        result = value;
        best = tap;
      }
    });
    y(row, channel) = convert<T>(Max ? result : result / static_cast<R>(window.taps()));
    if (chosen) chosen(row, channel) = best;
  }
};

/// For `each` over dx. `chosen` is empty for a mean.
template <Floating T>
struct SpreadWindows {
  using R = RealOf<T>;
  SlidingWindow window;
  View<const T> dy;
  View<const Token> chosen;
  View<T> dx;

  LAMINATE_HD void operator()(Index row, Index channel) const {
    R sum = 0;
    window.for_each_output(row, [&](int tap, Index from) {
      if (!chosen || chosen(from, channel) == tap) sum += convert<R>(dy(from, channel));
    });
    dx(row, channel) = convert<T>(chosen ? sum : sum / static_cast<R>(window.taps()));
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
    Tensor<Token> chosen;
  };

  Pool2d() : Pool2d(Options{}) {}

  explicit Pool2d(const Options& options)
      : window_(options.kernel, options.stride.value_or(options.kernel), options.padding) {
    require(2 * options.padding.height <= options.kernel.height && 2 * options.padding.width <= options.kernel.width,
            "a pooling window's padding must be at most half of its kernel");
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    Saved saved{window_.over(ctx, x.rows(), Max ? "MaxPool2d" : "AvgPool2d"), {}};
    auto y = ctx.tensor(saved.window.output_rows(), x.cols());
    if (Max && ctx.saves()) saved.chosen = ctx.template allocate<Token>(y.rows(), y.cols());
    ctx.each("pool", y.rows(), y.cols(),
             detail::PoolWindows<Max, typename C::Element>{saved.window, x, y.view(), saved.chosen.view()});
    y.set_grid(saved.window.output());
    return Forward{std::move(y), std::move(saved)};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved saved, TensorOf<C> dy) const {
    auto dx = ctx.tensor(saved.window.input_rows(), dy.cols());
    ctx.each("pool gradient", dx.rows(), dx.cols(),
             detail::SpreadWindows<typename C::Element>{saved.window, dy, saved.chosen, dx.view()});
    return dx;
  }

private:
  detail::SlidingWindow window_;
};

using MaxPool2d = Pool2d<true>;
using AvgPool2d = Pool2d<false>;

}  // namespace laminate
