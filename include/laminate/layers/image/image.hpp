#pragma once
/// Inside a net, a batch of images is [images × height × width, channels]: a row for each pixel, as PyTorch's
/// channels-last. A Linear is therefore a 1 × 1 convolution, and MeanPool a global average.

#include <cmath>
#include <laminate/layers/basic/constants.hpp>
#include <vector>

namespace laminate {

/// How an image lies in one row.
enum class PixelOrder : std::uint8_t {
  hwc,  ///< pixel by pixel, as image decoders give it
  chw,  ///< channel by channel, as in PyTorch
};

namespace detail {

/// Where an element of [pixels, channels] lies in a matrix that has a row for each image.
template <Floating T>
struct FlatImages {
  View<T> flat;
  int channels;
  int size;  ///< pixels in an image
  PixelOrder order;

  FlatImages(View<T> own, Index width, PixelOrder layout)
      : flat(own), channels(static_cast<int>(width)), size(static_cast<int>(own.cols / width)), order(layout) {}

  LAMINATE_HD T& operator()(Index row, Index channel) const {
    const int pixel = static_cast<int>(row) % size;
    const auto own = static_cast<int>(channel);
    return flat(static_cast<int>(row) / size, order == PixelOrder::hwc ? pixel * channels + own : own * size + pixel);
  }
};

/// Source: pixels, as (x − mean) / deviation. Either of those may be empty.
template <Floating T>
struct Unflatten {
  using Element = T;
  using R = RealOf<T>;
  FlatImages<const T> images;
  View<const R> mean{};
  View<const R> deviation{};

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    return lanes<W>([&](int i) {
      const Index channel = at.col + i;
      if (channel >= images.channels) return R{0};
      const R value = convert<R>(images(at.row, channel)) - (mean ? mean(0, channel) : 0);
      return deviation ? value / deviation(0, channel) : value;
    });
  }
};

/// For `each` over `pixels`: the reverse, divided by `deviation` unless that is empty.
template <Floating T>
struct FlattenPixels {
  using R = RealOf<T>;
  View<const T> pixels;
  FlatImages<T> images;
  View<const R> deviation{};

  LAMINATE_HD void operator()(Index row, Index channel) const {
    const R value = convert<R>(pixels(row, channel));
    images(row, channel) = convert<T>(deviation ? value / deviation(0, channel) : value);
  }
};

/// The grid of the running layer's input, which must be an image.
template <LayerContext C>
SampleGrid image_grid(const C& ctx, Index rows, const char* layer) {
  const SampleGrid grid = ctx.grid();
  require(static_cast<bool>(grid), layer, " needs to know the images' size: put an ImageInput layer before it");
  require(rows % grid.size() == 0, layer, " is given ", rows, " rows, which are not whole images of ", grid.height,
          " × ", grid.width);
  return grid;
}

}  // namespace detail

/// Makes images of its input's rows, and normalises each channel: (x − mean) / deviation. Saves nothing.
template <Index Channels = dynamic>
class ImageInput : public LayerBase<dynamic, Channels> {
public:
  struct Options {
    Index height = dynamic;
    Index width = dynamic;
    Index channels = Channels;
    PixelOrder order = PixelOrder::hwc;
    std::vector<double> mean{};       ///< of each channel, in the input's units; by default 0
    std::vector<double> deviation{};  ///< the same; by default 1
  };

  explicit ImageInput(const Options& options)
      : LayerBase<dynamic, Channels>(values(options), options.channels), options_(options) {
    for (const auto* own : {&options.mean, &options.deviation}) {
      require(own->empty() || std::ssize(*own) == options.channels, "an ImageInput of ", options.channels,
              " channels was given ", own->size(), " means or deviations");
    }
    for (const double value : options.deviation)
      require(value > 0, "an ImageInput's deviation must be positive, but is ", value);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    const SampleGrid grid{options_.height, options_.width};
    const auto mean = detail::constant_row(ctx, options_.mean);
    const auto deviation = detail::constant_row(ctx, options_.deviation);
    auto y = ctx.tensor(x.rows() * grid.size(), options_.channels);
    ctx.map("image", y.rows(), y.cols(),
            detail::Unflatten<typename C::Element>{{x, y.cols(), options_.order}, mean, deviation}, Store(y.view()));
    y.set_grid(grid);
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    const auto deviation = detail::constant_row(ctx, options_.deviation);
    auto dx = ctx.tensor(dy.rows() / (options_.height * options_.width), this->in());
    ctx.each("image gradient", dy.rows(), dy.cols(),
             detail::FlattenPixels<typename C::Element>{dy, {dx.view(), dy.cols(), options_.order}, deviation});
    return dx;
  }

private:
  static Index values(const Options& options) {
    const Index height = checked_extent("an ImageInput's height", dynamic, options.height);
    const Index width = checked_extent("an ImageInput's width", dynamic, options.width);
    const Index channels = checked_extent("an ImageInput's channels", Channels, options.channels);
    require(channels <= INT32_MAX / height / width, "an ImageInput can have at most ", INT32_MAX, " values");
    return height * width * channels;
  }

  Options options_;
};

/// The reverse: one row for each image or sequence. The default order is PyTorch's, so that its weights fit the next
/// Linear. Saves nothing.
struct Flatten : LayerBase<any_width, unknown_width> {
  PixelOrder order;

  explicit Flatten(PixelOrder own = PixelOrder::chw) : order(own) {}

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    detail::require_sequences(ctx.sequences(), x.rows(), "Flatten");
    const Index size = ctx.sequences().length;
    auto y = ctx.tensor(x.rows() / size, x.cols() * size);
    ctx.each("flatten", x.rows(), x.cols(), detail::FlattenPixels<typename C::Element>{x, {y.view(), x.cols(), order}});
    y.set_grid({1, 1});
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    const Index size = ctx.sequences().length;
    auto dx = ctx.tensor(dy.rows() * size, dy.cols() / size);
    ctx.map("flatten gradient", dx.rows(), dx.cols(), detail::Unflatten<typename C::Element>{{dy, dx.cols(), order}},
            Store(dx.view()));
    return dx;
  }
};

}  // namespace laminate
