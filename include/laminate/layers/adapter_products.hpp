#pragma once

#include <laminate/layers/operand.hpp>
#include <laminate/layers/pass_state.hpp>

namespace laminate::detail {

/// What a linear map asks of its weight's adapter. With X̃ for X after dropout:
///
///   H = s X̃ Aᵀ     Y  = X Wᵀ + H Bᵀ
///   G = s dY B     dX = dY W + dropout′(G A)     dB = dYᵀ H     dA = Gᵀ X̃
///
/// layers/lora.hpp implements it, so that only a program that adapts a model compiles those kernels.
template <Operations Ops, PrecisionPolicy P>
class AdapterProducts : public Adapter {
public:
  using T = typename P::Compute;
  using State = PassState<Ops, P>;

  bool drops(const State& state) const { return options.dropout > 0 && state.mode != Mode::infer; }

  /// H and B.
  virtual AdapterTerm<T> forward(Ops& ops, State& state, View<const T> x) const = 0;

  /// G and A, or if `transposed` Aᵀ. Unless `h` is empty, the same pass over dy forms dB.
  virtual AdapterTerm<T> backward(Ops& ops, const State& state, View<const T> dy, View<const T> h,
                                  bool transposed) const = 0;

  /// With dropout, G A cannot be a term of dX's own GEMM. This adds it afterwards.
  virtual void add_dropped(Ops& ops, const State& state, const AdapterTerm<T>& term, View<T> dx) const = 0;

  /// Hands dA and dB to the sink. What the terms of x and dy lack is formed again.
  virtual void learn(Ops& ops, State& state, View<const T> x, AdapterTerm<T> of_x, View<const T> dy,
                     AdapterTerm<T> of_dy) const = 0;

  /// The same for an embedding: adds to the rows that it has looked up, and later hands over the gradients.
  virtual void add_rows(Ops& ops, const State& state, View<const Token> ids, View<T> y) const = 0;
  virtual void learn_rows(Ops& ops, State& state, View<const Token> ids, View<const T> dy, Token except) const = 0;
};

}  // namespace laminate::detail
