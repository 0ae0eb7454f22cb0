// Lesson 6: our layers inside your trainer.
//
// The buffers, the loss and the optimizer here are all the application's: Eigen's on the CPU, and on the GPU Thrust's,
// on the application's own stream. Laminate supplies only forward and backward.

#include <iostream>
#include <laminate/laminate.hpp>
#include <vector>

#ifdef __CUDACC__
#include <thrust/device_vector.h>
#include <thrust/transform.h>
#else
#include <Eigen/Core>
#endif

using namespace laminate;

using Net = Stack<Linear<2, 32>, Gelu, Linear<32, 1>>;
constexpr int rows = 256;
constexpr int steps = 600;

// The application's loss is Huber's, and all that we need of it is its gradient.
struct HuberGradient {
  LAMINATE_HD float operator()(float prediction, float target) const {
    return math::min(math::max(prediction - target, -0.5F), 0.5F) / rows;
  }
};

struct Descend {
  LAMINATE_HD float operator()(float weight, float gradient) const { return weight - 0.4F * gradient; }
};

#ifdef __CUDACC__

// Returns the last predictions.
std::vector<float> train(const std::vector<float>& host_points, const std::vector<float>& host_heights) {
  cudaStream_t stream = nullptr;
  require(cuda_available() && cudaStreamCreate(&stream) == cudaSuccess, "no usable GPU");
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  const auto on_stream = thrust::cuda::par_nosync.on(stream);
  const thrust::device_vector<float> points = host_points;
  const thrust::device_vector<float> heights = host_heights;
  thrust::device_vector<float> output(rows);

  // Our work joins the same stream, so nothing in the loop waits for the GPU.
  Cuda device({.stream = stream});
  auto model = make_model<Net>(device);
  Gradients gradients(model);
  for (int step = 0; step < steps; ++step) {
    gradients.clear();
    gradients.forward(buffer(points, rows, 2), buffer(output, rows, 1));
    thrust::transform(on_stream, output.begin(), output.end(), heights.begin(), output.begin(), HuberGradient{});
    gradients.backward(buffer(output, rows, 1));

    // A weight and its gradient have one layout. The padding at the end of each row may hold anything.
    gradients.for_each([&](const std::string& /*name*/, View<float> weight, View<float> gradient) {
      float* end = weight.data + weight.rows * weight.stride;
      thrust::transform(on_stream, weight.data, end, gradient.data, weight.data, Descend{});
    });
  }
  return model.predict(buffer(points, rows, 2)).values;
}

#else

// Returns the last predictions.
std::vector<float> train(const std::vector<float>& host_points, const std::vector<float>& host_heights) {
  // An Eigen matrix, map or block is passed as it is, in either storage order.
  const Eigen::MatrixXf points = Eigen::Map<const Eigen::MatrixXf>(host_points.data(), 2, rows).transpose();
  const Eigen::Map<const Eigen::VectorXf> heights(host_heights.data(), rows);
  Eigen::VectorXf output(rows);

  Cpu device;
  auto model = make_model<Net>(device);
  Gradients gradients(model);
  for (int step = 0; step < steps; ++step) {
    gradients.clear();
    gradients.forward(points, output);
    output = output.binaryExpr(heights, HuberGradient{});
    gradients.backward(output);

    // A weight and its gradient have one layout. The padding at the end of each row may hold anything.
    gradients.for_each([](const std::string& /*name*/, View<float> weight, View<float> gradient) {
      std::transform(weight.data, weight.data + weight.rows * weight.stride, gradient.data, weight.data, Descend{});
    });
  }
  return model.predict(points).values;
}

#endif

int main() try {
  // The surface z = x² − y, with every sixteenth height far off. Huber's loss is hardly misled by those.
  std::vector<float> points;
  std::vector<float> surface;
  std::vector<float> heights;
  for (int row = 0; row < rows; ++row) {
    const float x = points.emplace_back(static_cast<float>(2 * RandomKey(1).fork(row).uniform() - 1));
    const float y = points.emplace_back(static_cast<float>(2 * RandomKey(2).fork(row).uniform() - 1));
    heights.push_back(surface.emplace_back(x * x - y) + (row % 16 == 0 ? 20.0F : 0));
  }
  const std::vector<float> predicted = train(points, heights);
  float error = 0;
  for (int row = 0; row < rows; ++row) error += std::abs(predicted[row] - surface[row]) / rows;
  std::cout << "mean distance from the true surface " << error << '\n';
  return error < 0.1 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
