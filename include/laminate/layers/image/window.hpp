#pragma once

#include <laminate/core/math.hpp>
#include <laminate/layers/image/image.hpp>
#include <laminate/ops/convolution.hpp>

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
  LAMINATE_HD const WindowAxis& down() const { return down_; }
  LAMINATE_HD const WindowAxis& across() const { return across_; }

  /// Whether each pixel of the output is that of the input.
  bool is_identity() const {
    return taps() == 1 && down_.stride * across_.stride == 1 && down_.padding + across_.padding == 0;
  }

  bool overlaps() const { return down_.kernel > down_.stride || across_.kernel > across_.stride; }

  /// This window, on the running layer's input of `rows` pixels. The rest of the calls are for such a one.
  template <LayerContext C>
  SlidingWindow over(const C& ctx, Index rows, const char* layer) const {
    const SampleGrid grid = image_grid(ctx, rows, layer);
    const WindowAxis down{down_.kernel, down_.stride, down_.padding, static_cast<int>(grid.height)};
    const WindowAxis across{across_.kernel, across_.stride, across_.padding, static_cast<int>(grid.width)};
    require(down.in + 2 * down.padding >= down.kernel && across.in + 2 * across.padding >= across.kernel, layer,
            " has a window of ", down.kernel, " × ", across.kernel, ", which does not fit into images of ", grid.height,
            " × ", grid.width);
    return {down, across, rows / grid.size()};
  }

  /// The window in two parts: one line high, and then one column wide over the output of that.
  std::pair<SlidingWindow, SlidingWindow> separated() const {
    return {{{.in = down_.in}, across_, images_}, {down_, {.in = out_.width}, images_}};
  }

  /// A window over the same images that takes each pixel as it is.
  SlidingWindow identity() const { return {{.in = down_.in}, {.in = across_.in}, images_}; }

  SampleGrid output() const { return {out_.height, out_.width}; }
  Index input_rows() const { return images_ * down_.in * across_.in; }
  Index output_rows() const { return images_ * output().size(); }

  struct Pixel {
    int image, y, x;
  };

  /// The input pixel under the first tap of an output pixel. It may lie in the padding.
  LAMINATE_HD Pixel corner(Index row) const {
    const Pixel at = pixel(row, out_.height, out_.width);
    return {at.image, at.y * down_.stride - down_.padding, at.x * across_.stride - across_.padding};
  }

  /// The input row that lies `i` below a corner and `j` to its right, or −1 in the padding.
  LAMINATE_HD int input_row(Pixel corner, int i, int j) const {
    const int y = corner.y + i;
    const int x = corner.x + j;
    return y >= 0 && y < down_.in && x >= 0 && x < across_.in ? (corner.image * down_.in + y) * across_.in + x : -1;
  }

  /// Calls `visit(tap, input row)` on each tap of an output pixel that is not in the padding.
  template <Callable<int, Index> Visit>
  LAMINATE_HD void for_each_input(Index row, const Visit& visit) const {
    const Pixel first = corner(row);
    for (int i = 0; i < down_.kernel; ++i) {
      for (int j = 0; j < across_.kernel; ++j) {
        if (const int from = input_row(first, i, j); from >= 0) visit(i * across_.kernel + j, from);
      }
    }
  }

  /// Calls `visit(tap, output row)` on each output pixel that has a tap on an input pixel.
  template <Callable<int, Index> Visit>
  LAMINATE_HD void for_each_output(Index row, const Visit& visit) const {
    const Pixel at = pixel(row, down_.in, across_.in);
    const int last_x = last_out(across_, out_.width, at.x);
    for (int y = last_out(down_, out_.height, at.y); y >= 0 && tap(down_, at.y, y) < down_.kernel; --y) {
      for (int x = last_x; x >= 0 && tap(across_, at.x, x) < across_.kernel; --x)
        visit(tap(down_, at.y, y) * across_.kernel + tap(across_, at.x, x),
              (at.image * out_.height + y) * out_.width + x);
    }
  }

private:
  SlidingWindow(WindowAxis down, WindowAxis across, Index images)
      : down_(down), across_(across), out_{down.out(), across.out()}, images_(images) {}

  LAMINATE_HD static Pixel pixel(Index row, unsigned height, unsigned width) {
    const auto own = static_cast<unsigned>(row);
    return {static_cast<int>(own / width / height), static_cast<int>(own / width % height),
            static_cast<int>(own % width)};
  }

  /// The last of `count` outputs whose window starts at or before an input.
  LAMINATE_HD static int last_out(const WindowAxis& axis, int count, int input) {
    return math::min((input + axis.padding) / axis.stride, count - 1);
  }

  /// Where an input lies in an output's window.
  LAMINATE_HD static int tap(const WindowAxis& axis, int input, int output) {
    return input + axis.padding - output * axis.stride;
  }

  static WindowAxis checked(Index kernel, Index stride, Index padding) {
    const auto within = [](const char* name, Index value, Index least) {
      require(value >= least && value <= 4096, "a window's ", name, " must be from ", least, " to 4096, but is ",
              value);
      return static_cast<int>(value);
    };
    return {within("kernel", kernel, 1), within("stride", stride, 1), within("padding", padding, 0)};
  }

  WindowAxis down_;
  WindowAxis across_;
  struct {
    int height, width;
  } out_{};
  Index images_ = 0;
};

}  // namespace detail
}  // namespace laminate
