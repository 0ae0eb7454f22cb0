#pragma once

#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate {

/// The threads that work on one row: a single one on the CPU, a warp or a block on a GPU.
template <class T>
concept Threads = requires(const T threads) {
  { T::width } -> std::convertible_to<int>;
  { threads.rank() } -> std::convertible_to<Index>;
  { threads.size() } -> std::convertible_to<Index>;
};

/// What the functor of a `rows` operation is given: loops and reductions over one row. All threads of a
/// team must make the same calls, and all get the result of a reduction. Padding is left out.
template <Threads Group, std::floating_point R>
class Team {
public:
  static constexpr int width = Group::width;
  using At = Cell<width>;

  LAMINATE_HD Team(Group threads, Index row, Index cols)
      : threads_(threads), row_(row), cols_(static_cast<unsigned>(cols)) {}

  LAMINATE_HD Index row() const { return row_; }

  /// True in the one thread that should write the row's scalar results.
  LAMINATE_HD bool leads() const { return threads_.rank() == 0; }

  /// Calls `visit` on each cell of the row.
  template <detail::Callable<At> Visit>
  LAMINATE_HD void each(const Visit& visit) const {
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
    for (unsigned col = first_col(); col < cols_; col += step()) visit(At{row_, col});
  }

  /// The same from the end, where a pass that has just been made has left the most in cache.
  template <detail::Callable<At> Visit>
  LAMINATE_HD void each_backwards(const Visit& visit) const {
    const unsigned cells = cols_ > first_col() ? ceil_div(cols_ - first_col(), step()) : 0;
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
    for (unsigned left = cells; left > 0; --left) visit(At{row_, first_col() + (left - 1) * step()});
  }

  template <detail::Callable<At> Values>
  LAMINATE_HD R sum(const Values& values) const {
    Pack<R, width> sums{};
    each([&](At at) { sums = plus(sums, without_padding(values(at), at, cols_)); });
    return total(sums);
  }

  /// What `fetch` reads for each cell of the row. On a GPU, a thread's first few cells are read at once and stay in its
  /// registers, so that several passes over the row wait for memory only once.
  template <detail::Callable<At> Fetch>
  class Held {
  public:
    using Fetched = decltype(std::declval<const Fetch&>()(At{}));

    LAMINATE_HD Held(const Team& team, const Fetch& fetch) : team_(team), fetch_(fetch) {
      LAMINATE_UNROLL
      for (int i = 0; i < count; ++i) {
        if (col(i) < team_.cols_) cells_[i] = fetch_(At{team_.row_, col(i)});
      }
    }

    template <detail::Callable<At, const Fetched&> Visit>
    LAMINATE_HD void each(const Visit& visit) const {
      LAMINATE_UNROLL
      for (int i = 0; i < count; ++i) {
        if (col(i) < team_.cols_) visit(At{team_.row_, col(i)}, cells_[i]);
      }
      for (unsigned next = col(count); next < team_.cols_; next += team_.step())
        visit(At{team_.row_, next}, fetch_(At{team_.row_, next}));
    }

    template <detail::Callable<const Fetched&> Values>
    LAMINATE_HD R mean(const Values& values) const {
      Pack<R, width> sums{};
      each([&](At at, const Fetched& cell) { sums = plus(sums, without_padding(values(cell), at, team_.cols_)); });
      return team_.total(sums) / static_cast<R>(team_.cols_);
    }

  private:
    static constexpr int count = Group::held;

    LAMINATE_HD unsigned col(int i) const { return team_.first_col() + i * team_.step(); }

    const Team& team_;
    Fetch fetch_;
    Fetched cells_[count > 0 ? count : 1]{};
  };

  template <detail::Callable<At> Fetch>
  LAMINATE_HD Held<Fetch> hold(const Fetch& fetch) const {
    return {*this, fetch};
  }

  template <detail::Callable<At> Values>
  LAMINATE_HD R mean(const Values& values) const {
    return sum(values) / static_cast<R>(cols_);
  }

  template <detail::Callable<At> Values>
  LAMINATE_HD R max(const Values& values) const {
    R top = math::lowest;
    each([&](At at) { top = math::max(top, largest_lane(without_padding(values(at), at, cols_, top))); });
    return threads_.reduce(top, [](R a, R b) { return math::max(a, b); });
  }

  /// log Σ exp(values), in one pass and without overflow.
  template <detail::Callable<At> Values>
  LAMINATE_HD R log_sum_exp(const Values& values) const {
    R top = math::lowest;
    R total = 0;
    each([&](At at) {
      const auto pack = without_padding(values(at), at, cols_, static_cast<R>(-INFINITY));
      const R before = top;
      LAMINATE_UNROLL
      for (int i = 0; i < width; ++i) top = math::max(top, pack[i]);
      if (top != before) total *= math::exp(before - top);
      total += sum_of_lanes(lanes<width>([&](int i) { return math::exp(pack[i] - top); }));
    });
    const R highest = threads_.reduce(top, [](R a, R b) { return math::max(a, b); });
    return highest + math::log(threads_.reduce(total * math::exp(top - highest), [](R a, R b) { return a + b; }));
  }

private:
  LAMINATE_HD R total(const Pack<R, width>& sums) const {
    return threads_.reduce(sum_of_lanes(sums), [](R a, R b) { return a + b; });
  }

  LAMINATE_HD unsigned first_col() const { return static_cast<unsigned>(threads_.rank()) * width; }
  LAMINATE_HD unsigned step() const { return static_cast<unsigned>(threads_.size()) * width; }

  Group threads_;
  Index row_;
  unsigned cols_;  // 32 bits, since a GPU takes long over a 64-bit loop
};

/// A team's running sums of columns, over the rows that it takes. An empty one ignores what it is given.
template <std::floating_point R>
struct Tally {
  View<R> sums{};

  /// Call it from the team's `each`.
  template <int W>
  LAMINATE_HD void add(Cell<W> at, const Pack<R, W>& values) const {
    if (!sums) return;
    store(sums, Cell<W>{0, at.col}, plus(load_vector(sums, at), values));
  }
};

/// The functor of a `rows` operation: it has a call operator that takes any Team.
template <class F>
concept RowFunctor = Functor<F> && Floating<typename F::Element>;

}  // namespace laminate
