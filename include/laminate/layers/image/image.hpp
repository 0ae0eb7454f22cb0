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

/// For `each` over `pixels`: copies between that and `flat`, which has a row for each image.
template <Floating T>
struct MovePixels {
  using R = RealOf<T>;
  View<T> flat;
  View<T> pixels;
  PixelOrder order;
  bool flattens;
  View<const R> mean{};       ///< subtracted, unless it is empty
  View<const R> deviation{};  ///< divided by, unless it is empty

  LAMINATE_HD void operator()(Index row, Index channel) const {
    const Index size = flat.cols / pixels.cols;
    const Index pixel = row % size;
    T& in_row = flat(row / size, order == PixelOrder::hwc ? pixel * pixels.cols + channel : channel * size + pixel);
    const R value = convert<R>(flattens ? pixels(row, channel) : in_row) - (mean ? mean(0, channel) : 0);
    (flattens ? in_row : pixels(row, channel)) = convert<T>(deviation ? value / deviation(0, channel) : value);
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
    ctx.each("image", y.rows(), y.cols(),
             detail::MovePixels<typename C::Element>{x.view(), y.view(), options_.order, false, mean, deviation});
    y.set_grid(grid);
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    const auto deviation = detail::constant_row(ctx, options_.deviation);
    auto dx = ctx.tensor(dy.rows() / (options_.height * options_.width), this->in());
    ctx.each("image gradient", dy.rows(), dy.cols(),
             detail::MovePixels<typename C::Element>{dx.view(), dy.view(), options_.order, true, {}, deviation});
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
    ctx.each("flatten", x.rows(), x.cols(), detail::MovePixels<typename C::Element>{y.view(), x.view(), order, true});
    y.set_grid({1, 1});
    return Forward{std::move(y), Nothing{}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Nothing /*saved*/, TensorOf<C> dy) const {
    const Index size = ctx.sequences().length;
    auto dx = ctx.tensor(dy.rows() * size, dy.cols() / size);
    ctx.each("flatten gradient", dx.rows(), dx.cols(),
             detail::MovePixels<typename C::Element>{dy.view(), dx.view(), order, false});
    return dx;
  }
};

}  // namespace laminate
