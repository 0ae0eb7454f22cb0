#pragma once
/// The CPU's GEMM micro-kernel. It is the only code that uses Eigen's SIMD packets, which are in Eigen::internal.

#include <Eigen/Core>
#include <algorithm>
#include <concepts>
#include <cstring>
#include <laminate/core/buffer.hpp>
#include <laminate/core/concepts.hpp>
#include <laminate/ops/gemm.hpp>
#include <numeric>
#include <utility>

namespace laminate::detail::cpu {

template <std::floating_point R>
using Dense = Eigen::Matrix<R, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <std::floating_point R>
View<R> as_view(Dense<R>& matrix) {
  return {matrix.data(), matrix.rows(), matrix.cols(), matrix.cols()};
}

/// A view in the arithmetic type: the view itself, or for bf16 a converted copy.
template <Floating T>
class Widened {
public:
  using R = RealOf<T>;

  explicit Widened(View<const T> view) {
    if constexpr (std::same_as<T, R>) {
      view_ = view;
    } else {
      copy_.resize(view.rows, view.cols);
      for (Index row = 0; row < view.rows; ++row) {
        for (Index col = 0; col < view.cols; ++col) copy_(row, col) = convert<R>(view(row, col));
      }
      view_ = as_view(copy_);
    }
  }

  operator View<const R>() const { return view_; }

private:
  Dense<R> copy_;
  View<const R> view_;
};

/// Calls `body` on each of 0 … Count − 1 as a constant, so that the arrays it indexes stay in registers.
template <int Count, Callable<std::integral_constant<int, 0>> Body>
EIGEN_ALWAYS_INLINE void unrolled(const Body& body) {
  [&]<int... Is>(std::integer_sequence<int, Is...>) {
    (body(std::integral_constant<int, Is>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

/// A few columns of the operand B, packed for Eigen's SIMD packets. A patch of accumulators, `rows` by
/// `cols`, stays in registers while it runs down the panel.
template <std::floating_point R>
class Panel {
  using Packet = typename Eigen::internal::packet_traits<R>::type;
  static constexpr int lanes = Eigen::internal::packet_traits<R>::size;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wignored-attributes"  // a packet's may_alias, which a local value does not need
  using Square = Eigen::internal::PacketBlock<Packet, lanes>;
#pragma GCC diagnostic pop
  static constexpr int packets = EIGEN_ARCH_DEFAULT_NUMBER_OF_REGISTERS >= 32 ? 4 : 2;

public:
  static constexpr int rows = 6;
  static constexpr int cols = packets * lanes;
  static constexpr Index most_k = 128;

  /// From a block of [K, at most cols].
  void copy(View<const R> block) {
    start(block.rows, block.cols);
    for (Index k = 0; k < k_; ++k) {
      if (width_ == cols) {
        std::memcpy(values_[k], &block(k, 0), sizeof values_[k]);
      } else {
        std::copy_n(&block(k, 0), width_, values_[k]);
      }
    }
  }

  /// From a block of [at most cols, K].
  void transpose(View<const R> block) {
    start(block.cols, block.rows);
    const Index whole_cols = width_ / lanes * lanes;
    const Index whole_k = k_ / lanes * lanes;
    for (Index col = 0; col < whole_cols; col += lanes) {
      for (Index k = 0; k < whole_k; k += lanes) {
        Square square;
        unrolled<lanes>([&](int i) { square.packet[i] = load(&block(col + i, k)); });
        Eigen::internal::ptranspose(square);
        unrolled<lanes>([&](int i) { Eigen::internal::pstoreu(&values_[k + i][col], square.packet[i]); });
      }
    }
    for (Index col = 0; col < width_; ++col) {
      for (Index k = col < whole_cols ? whole_k : 0; k < k_; ++k) values_[k][col] = block(col, k);
    }
  }

  /// sums += a × the panel, for at most `rows` rows.
  [[gnu::flatten]] void multiply_add(Buffer<const R> a, View<R> sums) const {
    const R* from[rows];
    Packet patch[rows][packets];
    unrolled<rows>([&](int i) {
      from[i] = &a(std::min<Index>(i, a.rows - 1), 0);
      unrolled<packets>([&](int j) { patch[i][j] = Eigen::internal::pset1<Packet>(0); });
    });
    for (Index k = 0; k < k_; ++k) {
      Packet right[packets];
      unrolled<packets>([&](int j) { right[j] = load(&values_[k][j * lanes]); });
      unrolled<rows>([&](int i) {
        const Packet left = Eigen::internal::pset1<Packet>(from[i][k * a.col_stride]);
        unrolled<packets>([&](int j) { patch[i][j] = Eigen::internal::pmadd(left, right[j], patch[i][j]); });
      });
    }
    unrolled<rows>([&](int i) {
      if (i >= a.rows) return;
      R* to = &sums(i, 0);
      if (width_ == cols) {
        unrolled<packets>([&](int j) {
          Eigen::internal::pstoreu(to + j * lanes, Eigen::internal::padd(load(to + j * lanes), patch[i][j]));
        });
      } else {
        R row[cols];
        unrolled<packets>([&](int j) { Eigen::internal::pstoreu(row + j * lanes, patch[i][j]); });
        add_row(row, to);
      }
    });
  }

private:
  static Packet load(const R* from) { return Eigen::internal::ploadu<Packet>(from); }

  /// Unused columns are zeroed, since stray denormals would slow the arithmetic.
  void start(Index k_extent, Index width) {
    k_ = k_extent;
    width_ = width;
    if (width < cols) std::memset(values_, 0, static_cast<std::size_t>(k_extent) * sizeof values_[0]);
  }

  [[gnu::noinline]] void add_row(const R* row, R* to) const {
    for (Index col = 0; col < width_; ++col) to[col] += row[col];
  }

  alignas(64) R values_[most_k][cols];
  Index k_ = 0;
  Index width_ = 0;
};

/// sums[j] += x · row j of b, for at most four rows. Nothing is packed, so for a few x this beats a Panel.
template <Floating T>
[[gnu::flatten]] void add_dots(const T* x, View<const T> b, RealOf<T>* sums) {
  using R = RealOf<T>;
  using Packet = typename Eigen::internal::packet_traits<R>::type;
  static constexpr int lanes = Eigen::internal::packet_traits<R>::size;
  const auto load = [](const T* from) {
    if constexpr (std::same_as<T, R>) {
      return Eigen::internal::ploadu<Packet>(from);
    } else {
      R wide[lanes];
      for (int i = 0; i < lanes; ++i) wide[i] = convert<R>(from[i]);
      return Eigen::internal::ploadu<Packet>(wide);
    }
  };
  const T* rows[4];
  Packet dots[4];
  unrolled<4>([&](int j) {
    rows[j] = &b(std::min<Index>(j, b.rows - 1), 0);
    dots[j] = Eigen::internal::pset1<Packet>(0);
  });
  const Index whole = b.cols / lanes * lanes;
  for (Index k = 0; k < whole; k += lanes) {
    const Packet left = load(x + k);
    unrolled<4>([&](int j) { dots[j] = Eigen::internal::pmadd(left, load(rows[j] + k), dots[j]); });
  }
  unrolled<4>([&](int j) {
    R parts[lanes];
    Eigen::internal::pstoreu(parts, dots[j]);
    R sum = std::reduce(parts, parts + lanes);
    for (Index k = whole; k < b.cols; ++k) sum += convert<R>(x[k]) * convert<R>(rows[j][k]);
    if (j < b.rows) sums[j] += sum;
  });
}

/// sums += the product of a and b. The order in which an element is summed depends on K alone.
template <Form F, std::floating_point R>
void multiply_add(View<const R> a, View<const R> b, View<R> sums) {
  using P = Panel<R>;
  const Index k_extent = Gemm<F, R>::k_of({a, b});
  P panel;
  Dense<R> compact;
  for (Index first = 0; first < k_extent; first += P::most_k) {
    const Index count = std::min(P::most_k, k_extent - first);
    Buffer<const R> left{};
    if constexpr (F == Form::atb) {
      // Rows that lie far apart would evict one another from the cache on the way down a column.
      compact.resize(count, sums.rows);
      for (Index k = 0; k < count; ++k) std::copy_n(&a(first + k, 0), sums.rows, &compact(k, 0));
      left = {compact.data(), sums.rows, count, 1, sums.rows};
    } else {
      left = buffer(a.slice_cols(first, count));
    }
    for (Index col = 0; col < sums.cols; col += P::cols) {
      const Index width = std::min<Index>(P::cols, sums.cols - col);
      if constexpr (F == Form::abt) {
        panel.transpose(b.slice_rows(col, width).slice_cols(first, count));
      } else {
        panel.copy(b.slice_rows(first, count).slice_cols(col, width));
      }
      for (Index row = 0; row < sums.rows; row += P::rows) {
        const Index height = std::min<Index>(P::rows, sums.rows - row);
        panel.multiply_add({&left(row, 0), height, count, left.row_stride, left.col_stride},
                           sums.slice_rows(row, height).slice_cols(col, width));
      }
    }
  }
}

}  // namespace laminate::detail::cpu
