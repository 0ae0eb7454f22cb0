#pragma once
/// Every layer, with awkward sizes. One list serves the finite differences and the comparison of back ends.

#include <laminate/networks.hpp>

#include "support/values.hpp"

namespace laminate::test {

/// A user's own activation, with a setting.
struct LeakySoftsign {
  float leak = 0;

  template <class R>
  LAMINATE_HD R operator()(R x) const {
    return x / (1 + math::abs(x)) + leak * x;
  }

  template <class R>
  LAMINATE_HD R derivative(R x) const {
    return 1 / ((1 + math::abs(x)) * (1 + math::abs(x))) + leak;
  }
};

/// Calls `check(name, net, input, options)` on each case. With `scale` 1 they are small enough for finite
/// differences; larger, they span several tiles and blocks. Floating-point inputs are HostMatrix<R>.
template <class R, class Check>
void for_each_layer_case(Index scale, const Check& check) {
  const Index length = 5 * scale;
  const Index rows = 3 * length;
  const Index width = 11 * scale;
  const Index other = 7 * scale;
  const auto x = random_matrix<R>(rows, width, 1);
  const auto ids = random_tokens(3, length, 13, 2);
  const auto plain = [&](const char* name, auto net) {
    check(name, std::move(net), x, BatchOptions{.length = length});
  };
  const Pointwise softsign(LeakySoftsign{0.25F});

  plain("linear", linear(width, other));
  plain("linear without bias", linear(width, 1, false));
  plain("activations", Stack(Relu{}, Gelu{}, Silu{}, softsign));
  plain("fused activations", Stack(linear(width, other), Gelu{}, linear(other, width, false), softsign));
  plain("layer norm", LayerNorm<>({.width = width}));
  plain("rms norm", RmsNorm<>({.width = width}));
  plain("weightless norm", RmsNorm<>({.width = width, .weight = false}));
  plain("swiglu", SwiGlu<>({.width = width, .hidden = 9 * scale + 1, .bias = true}));
  plain("attention",
        Attention<>({.width = width, .heads = 4, .kv_heads = 2, .head_dim = 6, .qkv_bias = true, .out_bias = true}));
  plain("windowed attention", Attention<>({.width = width,
                                           .heads = 3,
                                           .kv_heads = 1,
                                           .head_dim = 8 * scale,
                                           .window = 2 * scale,
                                           .rotary = Rotary{.pairs = Rotary::Pairs::adjacent}}));
  plain("attention without rotation", Attention<>({.width = width, .heads = 2, .head_dim = 3, .rotary = std::nullopt}));
  for (const bool all_heads : {false, true}) {
    plain(all_heads ? "attention with norms over all heads" : "attention with head norms",
          Attention<>({.width = width,
                       .heads = 4,
                       .kv_heads = 2,
                       .head_dim = all_heads || scale == 1 ? 6 : 128,
                       .rotary = all_heads ? std::nullopt : std::optional(Rotary{}),
                       .scale = 0.1,
                       .qk_norm = QueryKeyNorm{.all_heads = all_heads, .offset = all_heads}}));
  }
  plain("geglu between offset norms",
        Residual(OffsetRmsNorm<>({.width = width}), GeGlu<>({.width = width, .hidden = 9 * scale + 1}),
                 OffsetRmsNorm<>({.width = width}), ConstantScale(0.7)));

  HostMatrix<Token> positions(3, length);
  for (Index row = 0; row < rows; ++row) positions.values[row] = static_cast<Token>((row + 1) % (3 * scale));
  check("packed attention", Attention<>({.width = width, .heads = 2, .head_dim = 4}), x,
        BatchOptions{.length = length, .positions = buffer(positions)});
  check("packed rg-lru", RgLru<>({.width = width, .blocks = scale}), x,
        BatchOptions{.length = length, .positions = buffer(positions)});
  check("samu", Samu<>({.width = width + 1, .phase_amplitude = 0.7, .radial_amplitude = 0.5}),
        random_matrix<R>(rows, width + 1, 1), BatchOptions{.length = length});

  const Residual block(RmsNorm<>({.width = width}), linear(width, width));
  plain("repeated checkpoints", Repeat<2, Checkpoint<std::remove_const_t<decltype(block)>>>(Checkpoint(block)));
  const Residual attention(LayerNorm<>({.width = width}),
                           Attention<>({.width = width, .heads = 2, .kv_heads = 1, .head_dim = scale == 1 ? 4 : 64}));
  const Residual feed_forward(RmsNorm<>({.width = width}), SwiGlu<>({.width = width, .hidden = other, .bias = true}));
  plain("pre-norm blocks, nested and checkpointed", Checkpoint(Residual(attention, feed_forward)));
  const Loop<dynamic, Linear<>>::Options looped{.width = width, .depth = 3};
  plain("loop", Loop<dynamic, Linear<>>(linear(width, width), looped));
  plain("where", Where(Relu{}, Silu{}, linear(width, width)));
  plain("branches", Stack(Parallel(linear(width, other), Silu{}), Concat{}));
  check("two inputs", Stack(Parallel(Embedding<>({.vocabulary = 13, .width = other}), linear(width, 3)), Concat{}),
        std::tuple(ids, x), BatchOptions{});
  check("tied embedding",
        Tied<Embedding<>, Linear<>>(Embedding<>({.vocabulary = 13, .width = width}), linear(width, 13, false)), ids,
        BatchOptions{});

  const Attention<> encoder(
      {.width = width, .heads = 2, .head_dim = 4, .window = 4 * scale, .causal = false, .dropout = 0.2});
  const HostMatrix<Token> lengths(3, 1, static_cast<Token>(length - scale));
  check("encoder",
        Stack(LearnedPositions<>({.count = length, .width = width}), encoder,
              Residual(linear(width, other), Gelu{}, Dropout(0.3), linear(other, width), Dropout(0.2)), MeanPool{}),
        x, BatchOptions{.length = length, .positions = buffer(positions), .lengths = buffer(lengths), .documents = 3});
  const Index side = scale == 1 ? 6 : 18;
  const Index channels = 2 * scale + 4;
  check("images",
        Stack(ImageInput<3>({.height = side, .width = side + 1, .order = PixelOrder::chw, .deviation = {1, 2, 4}}),
              Conv2d<>({.in = 3, .out = channels, .kernel = {3, 2}, .stride = {2, 1}, .padding = 1, .bias = false}),
              BatchNorm<>({.width = channels}), Conv2d<>({.in = channels, .out = channels, .kernel = 2, .groups = 2}),
              GroupNorm<>({.width = channels, .groups = 2}), Tanh{}, AvgPool2d({.kernel = 2, .stride = 1}),
              ClassToken<>({.width = channels}), Flatten()),
        random_matrix<R>(3, 3 * side * (side + 1), 4), BatchOptions{});
  const Index even = scale == 1 ? 8 : 72;  // as cuDNN takes them
  const Parallel branches(
      Conv2d<>({.in = even, .out = 8, .kernel = {2, 3}, .stride = 2, .padding = {0, 1}}),
      Conv2d<>({.in = even, .out = even, .kernel = {2, 3}, .stride = 2, .padding = {0, 1}, .groups = even}));
  check("convolutions",
        Stack(ImageInput<3>({.height = side, .width = side + 1}),
              Conv2d<>({.in = 3, .out = even, .kernel = 3, .stride = {1, 2}, .padding = 1, .bias = false}),
              BatchNorm<>({.width = even}), Tanh{},
              Parallel(Passthrough{}, Conv2d<>({.in = even, .out = even, .padding = 1})), AddBranches{}, Tanh{},
              branches, Concat{}, Flatten()),
        random_matrix<R>(3, 3 * side * (side + 1), 4), BatchOptions{});
}

/// By case and then by tensor: the output, and every gradient of a fixed mix of it.
using Observations = std::map<std::string, std::map<std::string, std::vector<double>>>;

template <class T, class D>
Observations observe_layers(D& device, Index scale) {
  Observations all;
  for_each_layer_case<float>(scale, [&](const char* name, auto net, const auto& input, const BatchOptions& options) {
    auto model = make_model<T>(device, std::move(net));
    std::uint64_t seed = 10;
    for (const auto& weight : model.weights()) {
      auto values = random_matrix(1, weight.size(), seed++).values;
      const float shrink =
          weight.shape.size() == 1 ? 1 : std::exp2(std::round(-std::log2(static_cast<float>(weight.shape[1])) / 2));
      for (float& value : values) value = weight.statistic ? 1 + std::abs(value) : value * shrink;
      model.set(weight.name, values);
    }
    auto& seen = all[name];
    const auto note = [&](const std::string& what, const auto& values) {
      seen[what].assign(values.begin(), values.end());
    };
    auto output = model.predict(input, options);
    note("prediction", output.values);

    Gradients gradients(model);
    auto input_gradient = input;
    gradients.forward(input, output, options);
    gradients.backward(random_matrix(output.rows, output.cols, 3), detail::floating_only(input_gradient));
    note("output", output.values);
    detail::for_each_matrix(detail::floating_only(input_gradient),
                            [&](const auto& matrix) { note("input", matrix.values); });
    for (const auto& weight : model.weights())
      note(weight.name, weight.statistic ? model.get(weight.name) : gradients.get(weight.name));
  });
  return all;
}

/// In double, on the CPU.
const Observations& exact_observations(Index scale);

inline void expect_close(const Observations& actual, const Observations& expected, double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensors] : expected) {
    for (const auto& [tensor, values] : tensors) {
      EXPECT_LT(relative_error(actual.at(name).at(tensor), values), tolerance) << name << ": " << tensor;
    }
  }
}

}  // namespace laminate::test
