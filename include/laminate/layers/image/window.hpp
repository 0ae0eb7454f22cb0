#pragma once

#include <laminate/core/math.hpp>
#include <laminate/layers/image/image.hpp>

namespace laminate {

/// A height and a width, or one number for both.
struct Size2d {
  Index height;
  Index width;

  constexpr Size2d(Index both) : height(both), width(both) {}  // NOLINT(google-explicit-constructor): `.kernel = 3`
  constexpr Size2d(Index rows, Index cols) : height(rows), width(cols) {}

  bool operator==(const Size2d&) const = default;
};

namespace detail {

/// A window that slides over images, as in convolution and pooling. Its taps are numbered line by line.
class SlidingWindow {
public:
  SlidingWindow(Size2d kernel, Size2d stride, Size2d padding)
      : down_(checked(kernel.height, stride.height, padding.height)),
        across_(checked(kernel.width, stride.width, padding.width)) {}

  LAMINATE_HD int taps() const { return down_.kernel * across_.kernel; }

  /// Whether each pixel of the output is that of the input.
  bool is_identity() const {
    return taps() == 1 && down_.stride * across_.stride == 1 && down_.padding + across_.padding == 0;
  }

  /// This window, on the running layer's input of `rows` pixels. The rest of the calls are for such a one.
  template <LayerContext C>
  SlidingWindow over(const C& ctx, Index rows, const char* layer) const {
    const SampleGrid grid = image_grid(ctx, rows, layer);
    SlidingWindow placed = *this;
    require(placed.down_.place(grid.height) && placed.across_.place(grid.width), layer, " has a window of ",
            down_.kernel, " × ", across_.kernel, ", which does not fit into images of ", grid.height, " × ",
            grid.width);
    placed.images_ = rows / grid.size();
    return placed;
  }

  SampleGrid output() const { return {down_.out, across_.out}; }
  Index input_rows() const { return images_ * down_.in * across_.in; }
  Index output_rows() const { return images_ * output().size(); }

  /// Calls `visit(tap, input row)` on each tap of an output pixel. In the padding, that row is −1.
  template <std::invocable<int, Index> Visit>
  LAMINATE_HD void for_each_input(Index row, const Visit& visit) const {
    const Pixel at(row, down_.out, across_.out);
    for (int i = 0; i < down_.kernel; ++i) {
      for (int j = 0; j < across_.kernel; ++j) {
        const int y = at.y * down_.stride - down_.padding + i;
        const int x = at.x * across_.stride - across_.padding + j;
        const bool inside = y >= 0 && y < down_.in && x >= 0 && x < across_.in;
        visit(i * across_.kernel + j, inside ? (Index{at.image} * down_.in + y) * across_.in + x : -1);
      }
    }
  }

  /// Calls `visit(tap, output row)` on each output pixel that has a tap on an input pixel.
  template <std::invocable<int, Index> Visit>
  LAMINATE_HD void for_each_output(Index row, const Visit& visit) const {
    const Pixel at(row, down_.in, across_.in);
    const int last_x = across_.last_out(at.x);
    for (int y = down_.last_out(at.y); y >= 0 && down_.tap(at.y, y) < down_.kernel; --y) {
      for (int x = last_x; x >= 0 && across_.tap(at.x, x) < across_.kernel; --x)
        visit(down_.tap(at.y, y) * across_.kernel + across_.tap(at.x, x),
              (Index{at.image} * down_.out + y) * across_.out + x);
    }
  }

private:
  /// In 32 bits, since a GPU divides far faster in those.
  struct Axis {
    int kernel, stride, padding;
    int in = 0;
    int out = 0;

    bool place(Index size) {
      in = static_cast<int>(size);
      out = (in + 2 * padding - kernel) / stride + 1;
      return in + 2 * padding >= kernel;
    }

    /// The last output whose window starts at or before an input, and where in an output's window the input lies.
    LAMINATE_HD int last_out(int input) const { return math::min((input + padding) / stride, out - 1); }
    LAMINATE_HD int tap(int input, int output) const { return input + padding - output * stride; }
  };

  struct Pixel {
    int image, y, x;

    LAMINATE_HD Pixel(Index row, int height, int width)
        : image(static_cast<int>(row) / width / height),
          y(static_cast<int>(row) / width % height),
          x(static_cast<int>(row) % width) {}
  };

  static Axis checked(Index kernel, Index stride, Index padding) {
    const auto within = [](const char* name, Index value, Index least) {
      require(value >= least && value <= 4096, "a window's ", name, " must be from ", least, " to 4096, but is ",
              value);
      return static_cast<int>(value);
    };
    return {within("kernel", kernel, 1), within("stride", stride, 1), within("padding", padding, 0)};
  }

  Axis down_;
  Axis across_;
  Index images_ = 0;
};

}  // namespace detail
}  // namespace laminate
