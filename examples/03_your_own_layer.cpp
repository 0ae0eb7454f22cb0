// Lesson 3: your own layer.
//
// A layer declares its parameters and writes forward and backward over the context's operations. It names neither a
// device nor a precision, and it owns no activations.

#include <iostream>
#include <laminate/laminate.hpp>

using namespace laminate;

// y = x W Wᵀ, with W [Width, Rank]: a projection through a narrow code and back, on one matrix.
template <Index Width, Index Rank>
struct Bottleneck : LayerBase<Width, Width> {
  // A Parameter is only a shape. Its values belong to the Model.
  Parameter weight = Parameter::matrix(Width, Rank, Init::normal(0.1));

  void parameters(ParameterVisitor& visitor) { visitor.add("weight", weight); }

  template <Floating T>
  struct Saved {
    Tensor<T> x;
    Tensor<T> code;
  };

  // Forward returns its output, and whatever backward will need. All else goes back to the arena.
  template <LayerContext C>
  auto forward(C& ctx, TensorOf<C> x) const {
    auto code = ctx.tensor(x.rows(), Rank);
    auto y = ctx.tensor(x.rows(), Width);
    ctx.template multiply<Form::ab>("encode", x, ctx.weight(weight), Store(code.view()));
    ctx.template multiply<Form::abt>("decode", code, ctx.weight(weight), Store(y.view()));
    return Forward{std::move(y), Saved<typename C::Element>{std::move(x), std::move(code)}};
  }

  template <LayerContext C>
  TensorOf<C> backward(C& ctx, Saved<typename C::Element> saved, TensorOf<C> dy) const {
    const auto& [x, code] = saved;
    auto d_code = ctx.tensor(dy.rows(), Rank);
    auto dx = ctx.tensor(dy.rows(), Width);
    ctx.template multiply<Form::ab>("code gradient", dy, ctx.weight(weight), Store(d_code.view()));
    ctx.template multiply<Form::abt>("input gradient", d_code, ctx.weight(weight), Store(dx.view()));

    // dW = dyᵀ code + xᵀ d_code. The sink takes the factors and may update W at once, so dx had to come first.
    ctx.sink().add_product(weight, dy, code);
    ctx.sink().add_product(weight, x, d_code);
    return dx;
  }
};

using Net = Bottleneck<16, 2>;

int main() try {
  // Points on a plane through a space of 16 dimensions.
  HostMatrix<double> points(32, 16);
  for (Index row = 0; row < points.rows; ++row) {
    for (Index col = 0; col < points.cols; ++col) points(row, col) = std::sin(static_cast<double>(row + col));
  }

#ifdef __CUDACC__
  Cuda device;
#else
  Cpu device;

  auto exact = make_model<Net, double>(device);
  const GradientError worst = check_gradients(exact, points);
  std::cout << "largest gradient error " << worst.error << " at " << worst.where << '\n';
  if (worst.error > 1e-6) return 1;
#endif

  // Learning to return its input, the layer finds that plane.
  auto model = make_model<Net>(device);
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 0.01, .weight_decay = 0});
  for (int step = 0; step < 300; ++step) trainer.step(points, points);
  std::cout << "final loss " << trainer.loss() << '\n';
  return trainer.loss() < 1e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
