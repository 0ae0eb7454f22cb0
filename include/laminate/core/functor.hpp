#pragma once
/// The functors that operations are templated on. Each is written once and runs on every path: in a CPU
/// loop, in a pointwise kernel, or on the accumulators of the Hopper GEMM.

#include <laminate/core/pack.hpp>
#include <type_traits>
#include <utility>

namespace laminate {

/// Kernels receive functors by value.
template <class F>
concept Functor = detail::TriviallyCopyable<F>;

/// What a layer that needs nothing saves, and what an epilogue that reads nothing fetches.
struct Nothing {};

/// `Count` values, which may be none.
template <Functor V, int Count>
struct Few {
  V values[Count > 0 ? Count : 1];

  LAMINATE_HD V& operator[](int index) { return values[index]; }
  LAMINATE_HD const V& operator[](int index) const { return values[index]; }
};

/// Produces a matrix, one cell at a time. `Element` is the type of the memory that it mostly reads.
template <class S>
concept Source =
    Functor<S> && Floating<typename S::Element> && requires(const S source, Cell<row_padding> at) { source(at)[0]; };

/// Consumes a matrix, one cell at a time.
///   begin()                      once per thread; false cancels the operation
///   fetch(at)                    starts the reads that `finish` will need, well ahead of it
///   finish(at, values, fetched)  computes and writes
template <class E>
concept Epilogue = Functor<E> && Floating<typename E::Element> &&
                   requires(E epilogue, Cell<row_padding> at, Pack<RealOf<typename E::Element>, row_padding> values) {
                     { epilogue.begin() } -> std::same_as<bool>;
                     epilogue.finish(at, values, epilogue.fetch(at));
                   };

namespace detail {

/// An epilogue that does nothing but change the cells of `planes` tensors of its Element, each shaped like the
/// result. Knowing that, the Hopper GEMM loads and stores them by TMA, far ahead of the arithmetic.
///   plane(k)                    tensor k; after the first, an empty view reads as zeros and is not written
///   rewrite(at, values, cells)  changes the `Stored` cells, one from each plane
template <class E>
concept InPlaceEpilogue = Epilogue<E> && (E::planes > 0) &&
                          requires(const E epilogue, Pack<RealOf<typename E::Element>, 2> values,
                                   Stored<typename E::Element, 2> (&cells)[E::planes]) {
                            { epilogue.plane(0) } -> std::same_as<View<typename E::Element>>;
                            epilogue.rewrite(Cell<2>{}, values, cells);
                          };

}  // namespace detail

/// Gives an epilogue that writes T the `begin` and `fetch` that do nothing.
template <Floating T>
struct EpilogueBase {
  using Element = T;

  LAMINATE_HD bool begin() { return true; }

  template <int W>
  LAMINATE_HD Nothing fetch(Cell<W> /*at*/) const {
    return {};
  }
};

/// Source: a tensor as it is.
template <Floating T>
struct Read {
  using Element = T;
  View<const T> in;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> at) const {
    return load(in, at);
  }
};

/// Source: one value everywhere.
template <Floating T>
struct Constant {
  using Element = T;
  RealOf<T> value;

  template <int W>
  LAMINATE_HD auto operator()(Cell<W> /*at*/) const {
    return lanes<W>([&](int) { return value; });
  }
};

/// Epilogue: out = values.
template <Floating T>
struct Store : EpilogueBase<T> {
  View<T> out;

  explicit Store(View<T> destination) : out(destination) {}

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& values, Nothing /*fetched*/) const {
    store(out, at, values);
  }
};

/// Epilogue: out = values + addend. The two views may be the same.
template <Floating T>
struct StoreSum : EpilogueBase<T> {
  View<T> out;
  View<const T> addend;

  StoreSum(View<T> destination, View<const T> other) : out(destination), addend(other) {}

  template <int W>
  LAMINATE_HD Stored<T, W> fetch(Cell<W> at) const {
    return load_stored(addend, at);
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<RealOf<T>, W>& values, const Stored<T, W>& fetched) const {
    store(out, at, plus(values, widen(fetched)));
  }
};

/// Epilogue: adds a row vector, if there is one, and passes the result on.
template <Epilogue Next>
struct AddBias {
  using Element = typename Next::Element;
  View<const Element> bias;
  Next next;

  LAMINATE_HD bool begin() { return next.begin(); }

  template <int W>
  LAMINATE_HD auto fetch(Cell<W> at) const {
    return next.fetch(at);
  }

  template <int W, Functor Fetched>
  LAMINATE_HD void finish(Cell<W> at, Pack<RealOf<Element>, W> values, const Fetched& fetched) const {
    if (bias) values = plus(values, load_vector(bias, at));
    next.finish(at, values, fetched);
  }
};

namespace detail {

/// Above 0 for an epilogue that loses next to nothing if a bf16 GEMM's result is first rounded to bf16, as it would be
/// between two kernels. The Hopper GEMM can then run it asynchronously. The number is roughly its instructions for each
/// element.
template <class>
inline constexpr int rounded_cost = 0;
template <>
inline constexpr int rounded_cost<Store<bf16>> = 4;
template <>
inline constexpr int rounded_cost<StoreSum<bf16>> = 8;

/// The same for an epilogue that does `own` work, and then runs `Next`.
template <Epilogue Next>
constexpr int rounded_cost_before(int own) {
  return rounded_cost<Next> > 0 ? own + rounded_cost<Next> : 0;
}

template <Epilogue Next>
inline constexpr int rounded_cost<AddBias<Next>> = rounded_cost_before<Next>(1);

/// Epilogue: runs `Inner` on a block whose corner is (row, col).
template <Epilogue Inner>
struct Shifted {
  using Element = typename Inner::Element;
  Inner inner;
  Index row, col;

  LAMINATE_HD bool begin() { return inner.begin(); }

  template <int W>
  LAMINATE_HD auto fetch(Cell<W> at) const {
    return inner.fetch(Cell<W>{at.row + row, at.col + col});
  }

  template <int W, Functor Fetched>
  LAMINATE_HD auto finish(Cell<W> at, const Pack<RealOf<Element>, W>& values, const Fetched& fetched) const {
    return inner.finish(Cell<W>{at.row + row, at.col + col}, values, fetched);
  }

  /// Only if `Inner` is a GroupEpilogue.
  template <int W, Functor... Rest, std::same_as<Inner> Own = Inner>
  LAMINATE_HD auto commit(Cell<W> at, const Rest&... rest) const
      -> decltype(std::declval<const Own&>().commit(at, rest...)) {
    inner.commit(Cell<W>{at.row + row, at.col + col}, rest...);
  }
};

/// Epilogue: adds to `out`, or unless `add` overwrites it. One kernel then serves both.
template <std::floating_point R>
struct Accumulate : EpilogueBase<R> {
  View<R> out;
  bool add;

  template <int W>
  LAMINATE_HD Pack<R, W> fetch(Cell<W> at) const {
    return add ? load(out, at) : Pack<R, W>{};
  }

  template <int W>
  LAMINATE_HD void finish(Cell<W> at, const Pack<R, W>& values, const Pack<R, W>& fetched) const {
    store(out, at, plus(values, fetched));
  }
};

/// For `each` over one element: writes a value to device memory, in order with other work.
template <Functor T>
struct Assign {
  T* to;
  T value;

  LAMINATE_HD void operator()(Index /*row*/, Index /*col*/) const { *to = value; }
};

}  // namespace detail
}  // namespace laminate
