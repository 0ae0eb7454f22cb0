#pragma once

/// The application's buffers with their element types erased, so that the step engine is compiled once for all of them.

#include <array>
#include <laminate/layers/losses/loss.hpp>
#include <laminate/ops/megakernel.hpp>
#include <laminate/train/batch.hpp>
#include <optional>
#include <vector>

namespace laminate::detail {

/// A Buffer to read. Its elements are converted to `To`: by default floating-point ones to T, and integers to tokens.
template <Operations Ops, Floating T>
class InputBuffer {
public:
  template <Scalar From, Scalar To = std::conditional_t<Floating<From>, T, Token>>
  explicit InputBuffer(Buffer<const From> from, std::type_identity<To> /*to*/ = {})
      : data(from.data),
        rows(from.rows),
        cols(from.cols),
        floating(Floating<To>),
        wide(Floating<To> && !std::same_as<To, T>),
        lendable(lend<To>(from)),
        row_stride_(from.row_stride),
        col_stride_(from.col_stride),
        copy_(copy_from<From, To>) {}

  /// `to` holds elements of that type, and its rows are `stride` elements apart.
  void copy_to(Ops& ops, void* to, Index stride) const { copy_(ops, *this, to, stride); }

  const void* data;
  Index rows, cols;
  bool floating;
  bool wide;           ///< it becomes RealOf<T>, and that is not T
  BatchRows lendable;  ///< without data, unless the megakernel can read its type and strides

private:
  template <Scalar To, Scalar From>
  static BatchRows lend(Buffer<const From> from) {
    constexpr bool narrow = std::same_as<From, bf16>;
    if (!std::same_as<From, To> && !std::same_as<From, float>) return {};
    if (from.cols == 1) return {from.data, from.row_stride, narrow};
    if (from.col_stride != 1 || (!Floating<To> && from.row_stride != from.cols)) return {};
    return {from.data, Floating<To> ? from.row_stride : 1, narrow};
  }

  template <Scalar From, Scalar To>
  static void copy_from(Ops& ops, const InputBuffer& own, void* to, Index stride) {
    ops.copy_in(
        Buffer<const From>{static_cast<const From*>(own.data), own.rows, own.cols, own.row_stride_, own.col_stride_},
        View<To>{static_cast<To*>(to), own.rows, own.cols, stride});
  }

  Index row_stride_, col_stride_;
  void (*copy_)(Ops&, const InputBuffer&, void*, Index);
};

/// A Buffer to write values of T to.
template <Operations Ops, Floating T>
class OutputBuffer {
public:
  template <Scalar To>
  explicit OutputBuffer(Buffer<To> to)
      : data(to.data),
        rows(to.rows),
        cols(to.cols),
        row_stride_(to.row_stride),
        col_stride_(to.col_stride),
        copy_(copy_to<To>) {}

  void copy_from(Ops& ops, View<const T> from) const { copy_(ops, from, *this); }

  void* data;
  Index rows, cols;

private:
  template <Scalar To>
  static void copy_to(Ops& ops, View<const T> from, const OutputBuffer& own) {
    ops.copy_out(from, Buffer<To>{static_cast<To*>(own.data), own.rows, own.cols, own.row_stride_, own.col_stride_});
  }

  Index row_stride_, col_stride_;
  void (*copy_)(Ops&, View<const T>, const OutputBuffer&);
};

template <LayerContext C>
using InputBuffers = std::vector<InputBuffer<typename C::Ops, typename C::Element>>;

template <LayerContext C>
using OutputBuffers = std::vector<OutputBuffer<typename C::Ops, typename C::Element>>;

/// An item is empty where the loss takes Nothing.
template <LayerContext C>
using TargetBuffers = std::vector<std::optional<InputBuffer<typename C::Ops, typename C::Real>>>;

template <LayerContext C>
struct BatchBuffers {
  InputBuffers<C> inputs;
  TargetBuffers<C> targets;
  BatchOptions options;
};

template <Matrix M>
using ElementOf = std::remove_cv_t<std::remove_pointer_t<decltype(buffer(std::declval<const M&>()).data)>>;

/// Whether a matrix arrives as floating-point values. With `Pixels`, one of uint8 does too.
template <Matrix M, bool Pixels = false>
inline constexpr bool holds_floating = Floating<ElementOf<M>> || (Pixels && std::same_as<ElementOf<M>, std::uint8_t>);

/// How an input is read: the type of its floating-point values, and whether those of uint8 are among them.
template <Floating T, bool Pixels>
struct ReadAs {
  template <Matrix M>
  using Element = std::conditional_t<holds_floating<M, Pixels>, T, Token>;
};

template <class R>
concept Reading = Scalar<typename R::template Element<Buffer<const float>>>;

/// References to the matrices, in one flat tuple.
template <Matrices M>
auto flattened(M& matrices) {
  if constexpr (Matrix<M>) {
    return std::tie(matrices);
  } else {
    return std::apply([](auto&... items) { return std::tuple_cat(flattened(items)...); }, matrices);
  }
}

/// The buffers of the matrices, in an array, so that nothing is allocated.
template <LayerContext C, Reading As, Matrices M>
auto input_array(const M& matrices) {
  return std::apply(
      []<Matrix... Own>(const Own&... own) {
        return std::array<typename InputBuffers<C>::value_type, sizeof...(Own)>{typename InputBuffers<C>::value_type(
            read_only(own), std::type_identity<typename As::template Element<Own>>{})...};
      },
      flattened(matrices));
}

template <LayerContext C, Matrices M>
auto output_array(M& matrices) {
  using Output = typename OutputBuffers<C>::value_type;
  return std::apply([](auto&... own) { return std::array<Output, sizeof...(own)>{Output(buffer(own))...}; },
                    flattened(matrices));
}

template <LayerContext C, Reading As = ReadAs<typename C::Element, false>, Matrices M>
InputBuffers<C> input_buffers(const M& matrices) {
  const auto all = input_array<C, As>(matrices);
  return {all.begin(), all.end()};
}

template <LayerContext C, Matrices M>
OutputBuffers<C> output_buffers(M&& matrices) {
  const auto all = output_array<C>(matrices);
  return {all.begin(), all.end()};
}

/// The TargetKind of what the application gives.
template <Targets T>
struct KindOf : std::type_identity<Nothing> {};

template <Targets T>
  requires Matrix<T>
struct KindOf<T> : std::conditional<holds_floating<T>, float, Token> {};

template <class... Items>
struct KindOf<std::tuple<Items...>>
    : std::type_identity<std::tuple<typename KindOf<std::remove_cvref_t<Items>>::type...>> {};

template <LayerContext C, Targets T>
void add_targets(TargetBuffers<C>& all, [[maybe_unused]] const T& target) {
  if constexpr (Matrix<T>) {
    all.emplace_back(std::in_place, read_only(target));
  } else if constexpr (std::same_as<T, Nothing>) {
    all.emplace_back();
  } else {
    std::apply([&](const auto&... items) { (add_targets<C>(all, items), ...); }, target);
  }
}

/// `Wanted` is the Target of the loss.
template <LayerContext C, TargetKind Wanted = Nothing, Reading As = ReadAs<typename C::Element, false>, Matrices M,
          Targets T>
BatchBuffers<C> batch_buffers(const M& input, const T& target, const BatchOptions& options) {
  static_assert(std::same_as<typename KindOf<T>::type, Wanted>,
                "the target does not suit the loss, which takes integer labels, floating-point values, nothing, or a "
                "tuple with one of those for each term");
  BatchBuffers<C> batch{input_buffers<C, As>(input), {}, options};
  add_targets<C>(batch.targets, target);
  return batch;
}

/// What a net receives for these matrices: a tensor for each, in a tuple of the same shape.
template <Reading As, Matrices M>
struct NetInput : std::type_identity<Tensor<typename As::template Element<M>>> {};

template <Reading As, Matrices... Items>
struct NetInput<As, std::tuple<Items...>>
    : std::type_identity<std::tuple<typename NetInput<As, std::remove_cvref_t<Items>>::type...>> {};

/// The first that the net takes: uint8 as tokens; uint8 as values from 0 to 255; or, for coordinates that bf16 would
/// blur, all values as reals.
template <LayerContext C, Layer Net, Matrices M>
constexpr auto reading_for() {
  using Plain = ReadAs<typename C::Element, false>;
  using Pixels = ReadAs<typename C::Element, true>;
  if constexpr (Takes<Net, C, typename NetInput<Plain, M>::type>) {
    return Plain{};
  } else if constexpr (Takes<Net, C, typename NetInput<Pixels, M>::type>) {
    return Pixels{};
  } else {
    return ReadAs<typename C::Real, true>{};
  }
}

template <LayerContext C, Layer Net, Matrices M>
using ReadingOf = decltype(reading_for<C, Net, M>());

template <LayerContext C, Layer Net, Matrices M>
using InputOf = typename NetInput<ReadingOf<C, Net, M>, M>::type;

}  // namespace laminate::detail
