#pragma once
/// The matrices that a convolution multiplies. A patch is the pixels under one place of the window, laid out as
/// [groups, height, width, channels / groups], so that each pixel's channels stay together and move as whole cells. A
/// row of the filter is laid out as one group of a patch.

#include <laminate/layers/image/window.hpp>

namespace laminate::detail {

/// Source: im2col. Columns beyond the patch are zeros.
template <Floating T>
struct GatherPatches {
  using Element = T;
  SlidingWindow window;
  View<const T> x;
  int channels;  ///< in a group

  template <int W>
  LAMINATE_HD Pack<RealOf<T>, W> operator()(Cell<W> at) const {
    const auto corner = window.corner(at.row);
    const int height = window.down().kernel;
    const int width = window.across().kernel;
    const int tap = static_cast<int>(at.col) / channels;
    int channel = static_cast<int>(at.col) % channels;
    int j = tap % width;
    int i = tap / width % height;
    int group_start = tap / width / height * channels;
    const auto pixel = [&] { return group_start < x.cols ? window.input_row(corner, i, j) : -1; };
    int from = pixel();
    if (channels % W == 0) return from < 0 ? Pack<RealOf<T>, W>{} : load(x, Cell<W>{from, group_start + channel});
    return lanes<W>([&](int) {
      const RealOf<T> value = from < 0 ? 0 : convert<RealOf<T>>(x(from, group_start + channel));
      if (wraps(channel, channels)) {
        if (wraps(j, width) && wraps(i, height)) group_start += channels;
        from = pixel();
      }
      return value;
    });
  }

private:
  /// Counts one up, and starts again from 0 at `end`.
  LAMINATE_HD static bool wraps(int& counter, int end) {
    counter = counter + 1 < end ? counter + 1 : 0;
    return counter == 0;
  }
};

/// Source: col2im, which sums the patches' gradients into that of the image.
template <Floating T>
struct SumPatches {
  using Element = T;
  using R = RealOf<T>;
  SlidingWindow window;
  View<const T> patches;
  int channels;  ///< in a group
  int groups;

  template <int W>
  LAMINATE_HD Pack<R, W> operator()(Cell<W> at) const {
    const auto sum_taps = [&]<Functor Sum>(int col, Sum sum, const auto& add) {
      const int first = col / channels * window.taps() * channels + col % channels;
      window.for_each_output(at.row, [&](int tap, Index from) { sum = add(sum, from, first + tap * channels); });
      return sum;
    };
    const auto col = static_cast<int>(at.col);
    if (channels % W == 0) {
      return sum_taps(col, Pack<R, W>{}, [&](const Pack<R, W>& sum, Index row, int own) {
        return plus(sum, load(patches, Cell<W>{row, own}));
      });
    }
    return lanes<W>([&](int i) {
      if (col + i >= groups * channels) return R{0};
      return sum_taps(col + i, R{0}, [&](R sum, Index row, int own) { return sum + convert<R>(patches(row, own)); });
    });
  }
};

/// Relates a row of the filter to one of the weight, which is PyTorch's [channels, height, width].
struct FilterLayout {
  int height, width, channels;
  int line;  ///< columns for each line of the window: `width` × `channels`, and perhaps some zeros

  Index cols() const { return Index{height} * line; }

  /// −1 for one of the zeros.
  LAMINATE_HD int weight_col(Index col) const {
    const int i = static_cast<int>(col) / line;
    const int rest = static_cast<int>(col) % line;
    return rest < width * channels ? (rest % channels * height + i) * width + rest / channels : -1;
  }
};

/// For `each` over the filter.
template <Floating T>
struct WeightToFilter {
  FilterLayout layout;
  View<const T> weight;
  View<T> filter;

  LAMINATE_HD void operator()(Index row, Index col) const {
    const int from = layout.weight_col(col);
    filter(row, col) = from < 0 ? convert<T>(RealOf<T>{0}) : weight(row, from);
  }
};

/// For `each` over the filter's gradient.
template <Floating T>
struct FilterToWeight {
  FilterLayout layout;
  View<const T> filter;
  View<RealOf<T>> weight;

  LAMINATE_HD void operator()(Index row, Index col) const {
    if (const int to = layout.weight_col(col); to >= 0) weight(row, to) = convert<RealOf<T>>(filter(row, col));
  }
};

}  // namespace laminate::detail
