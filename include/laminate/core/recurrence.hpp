#pragma once
/// The functor that makes a mixer of the scan: h ← a h + b for each channel, where a and b depend on the token but
/// not on h. docs/mixers.md walks through writing one.

#include <laminate/core/complex.hpp>
#include <laminate/core/functor.hpp>

namespace laminate {

/// The map h ↦ a h + b.
template <Functor State>
struct Affine {
  State a;
  State b;

  LAMINATE_HD State operator()(State h) const { return multiply_add(a, h, b); }
  LAMINATE_HD Affine then(const Affine& next) const { return {next.a * a, next(b)}; }
};

/// How many values of each kind a recurrence has.
struct RecurrenceSizes {
  int gates = 0;         ///< for each token and channel: block-diagonal products of x. At most 4
  int channel_sums = 0;  ///< for each channel: what backward adds up over all tokens
  int features = 0;      ///< for each token: dot products of all of x with a few directions. At most 4
  int controls = 0;      ///< for each token: what `control` makes of the features. At most 8
  int control_sums = 0;  ///< what `control_backward` returns, the features' gradients first. At most 8
};

/// `Element` is the type of the parameters that the functor reads. `State` is its arithmetic type, or the Complex
/// of that. Of D columns, complex channel m has its real part in column m, and its imaginary part in D / 2 + m.
template <class C>
concept RecurrenceTypes = Floating<typename C::Element> && std::same_as<decltype(C::sizes), const RecurrenceSizes> &&
                          (std::same_as<typename C::State, RealOf<typename C::Element>> ||
                           std::same_as<typename C::State, Complex<RealOf<typename C::Element>>>);

/// What one channel sees of one token.
template <RecurrenceTypes C>
struct ScanInput {
  typename C::State x;
  Few<typename C::State, C::sizes.gates> gates;
  Few<RealOf<typename C::Element>, C::sizes.controls> controls;
  bool reset;  ///< a document starts here, so the scan puts 0 in place of a
};

/// The gradients of one step. All must be linear in dh, the gradient of the state after it.
template <RecurrenceTypes C>
struct ScanGradient {
  typename C::State x;  ///< leaving out the ways through gates and features
  Few<typename C::State, C::sizes.gates> gates;
  Few<RealOf<typename C::Element>, C::sizes.channel_sums> channel_sums;
  Few<RealOf<typename C::Element>, C::sizes.features> token_sums;  ///< added up over channels, for control_backward
};

template <RecurrenceTypes C>
using FeaturesOf = Few<RealOf<typename C::Element>, C::sizes.features>;

template <RecurrenceTypes C>
using ChannelSumsOf = Few<RealOf<typename C::Element>, C::sizes.channel_sums>;

///   control(features)                       the controls
///   control_backward(features, token_sums)  the features' gradients, then whatever else is to be added up
template <class C>
concept Controlled = RecurrenceTypes<C> && (C::sizes.features > 0) && requires(const C cell, FeaturesOf<C> features) {
  { cell.control(features) } -> std::same_as<decltype(ScanInput<C>::controls)>;
  {
    cell.control_backward(features, features)
  } -> std::same_as<Few<RealOf<typename C::Element>, C::sizes.control_sums>>;
};

///   channel(index)          a channel's constants, which a thread works out once
///   step(channel, input)    an Affine, or a type derived from one that holds terms for backward too
///   output(h)               y
///   output_gradient(h, dy)  dy's share of dh
///   backward(channel, input, step, previous, dh)
///                           the gradients of that step, from the state before it; at a reset, its a is 0
///   finish(index, sums)     turns part of a channel's sums into parameter gradients, linearly
template <class C>
concept Recurrence =
    Functor<C> && RecurrenceTypes<C> && (C::sizes.gates <= 4) && (C::sizes.features <= 4) && (C::sizes.controls <= 8) &&
    (C::sizes.control_sums <= 8) && (C::sizes.control_sums >= C::sizes.features) &&
    (C::sizes.features + C::sizes.controls == 0 || Controlled<C>) &&
    requires(const C cell, ScanInput<C> input, typename C::State h, ChannelSumsOf<C> sums) {
      { cell.step(cell.channel(Index{}), input) } -> std::derived_from<Affine<typename C::State>>;
      { cell.output(h) } -> std::same_as<typename C::State>;
      { cell.output_gradient(h, h) } -> std::same_as<typename C::State>;
      {
        cell.backward(cell.channel(Index{}), input, cell.step(cell.channel(Index{}), input), h, h)
      } -> std::same_as<ScanGradient<C>>;
      { cell.finish(Index{}, sums) } -> std::same_as<ChannelSumsOf<C>>;
    };

}  // namespace laminate
