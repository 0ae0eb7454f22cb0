#pragma once
/// What the tests of the recurrent mixers share, and a mixer that a user might write.

#include <laminate/laminate.hpp>

#include "support/values.hpp"

namespace laminate::test {

/// h ← (1 − z) h + z x, with z = σ(gate + bias).
template <Floating M>
struct BlendCell {
  using Element = M;
  using R = RealOf<M>;
  using State = R;
  static constexpr RecurrenceSizes sizes{.gates = 1, .channel_sums = 1};

  View<const M> bias;

  LAMINATE_HD R channel(Index c) const { return convert<R>(bias(0, c)); }

  LAMINATE_HD Affine<R> step(R own_bias, const ScanInput<BlendCell>& in) const {
    const R z = in.reset ? 1 : math::sigmoid(in.gates[0] + own_bias);
    return {1 - z, z * in.x};
  }

  LAMINATE_HD R output(R h) const { return h; }
  LAMINATE_HD R output_gradient(R /*h*/, R dy) const { return dy; }

  LAMINATE_HD ScanGradient<BlendCell> backward(R /*own_bias*/, const ScanInput<BlendCell>& in, const Affine<R>& step,
                                               R previous, R dh) const {
    const R d_gate = dh * (in.x - previous) * step.a * (1 - step.a);
    return {.x = dh * (1 - step.a), .gates = {d_gate}, .channel_sums = {d_gate}, .token_sums = {}};
  }

  LAMINATE_HD Few<R, 1> finish(Index /*c*/, Few<R, 1> sums) const { return sums; }
};

struct Blend : LayerBase<dynamic> {
  Scan scan;
  Parameter bias;

  Blend(Index width, Index blocks)
      : LayerBase(width, width), scan(width, {{"gate"}, blocks}), bias(Parameter::vector(width, Init::constant(0))) {}

  void parameters(ParameterVisitor& visitor) {
    scan.parameters(visitor);
    visitor.add("gate.bias", bias);
  }

  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    return scan.forward(ctx, BlendCell<typename C::Master>{ctx.master(bias)}, std::move(x));
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Scan::Saved<typename C::Element> saved, TensorOf<C> dy) const {
    auto gradients = scan.backward(ctx, BlendCell<typename C::Master>{ctx.master(bias)}, std::move(saved), dy);
    ctx.sink().add_dense(bias, gradients.channel_sums[0]);
    return gradients.dx;
  }
};

/// Multiples of 1/32 within [−2, 2), as tests/reference/mixers.py makes them.
HostMatrix<double> pattern(Index rows, Index cols, std::uint32_t seed);

struct MixerBatch {
  Index sequences;
  Index length;
  Index document = 0;  ///< unless it is 0, rows between resets

  HostMatrix<Token> positions() const;
};

/// By name: y, dx, and each weight's gradient.
using MixerResults = std::map<std::string, std::vector<double>>;

template <class M>
MixerResults run_mixer(M& model, const MixerBatch& batch) {
  const auto positions = batch.positions();
  BatchOptions options{.length = batch.length};
  if (batch.document > 0) options.positions = buffer(positions);
  const auto x = pattern(batch.sequences * batch.length, model.net().in(), 1);
  auto y = x;
  auto dx = x;
  Gradients gradients(model);
  gradients.forward(x, y, options);
  gradients.backward(pattern(x.rows, x.cols, 2), dx);
  MixerResults results{{"y", y.values}, {"dx", dx.values}};
  for (const auto& weight : model.weights()) {
    const auto values = gradients.get(weight.name);
    results[weight.name].assign(values.begin(), values.end());
  }
  return results;
}

/// In double, on the CPU, with the first weights that bf16 has.
template <class Mixer>
MixerResults exact_mixer(const Mixer& mixer, const MixerBatch& batch);

/// An amplitude's gradient is one sum that may all but cancel, so it is measured beside the directions'.
void expect_close(const MixerResults& actual, const MixerResults& expected, double tolerance, const std::string& what);

}  // namespace laminate::test
