// Lesson 11: a picture as a function of two coordinates.
//
// A small net cannot learn fine detail from x and y alone. A hash grid in front of it can: it keeps features at the
// vertices of ever finer grids, and the net only has to turn those into a colour.
//
// usage: 11_fitting_a_picture [OUT.ppm [IN.ppm]]      Without IN, it draws a picture of its own.

#include <cmath>
#include <fstream>
#include <iostream>
#include <laminate/networks.hpp>
#include <numeric>

using namespace laminate;

#ifdef __CUDACC__
using Processor = Cuda;
constexpr Index batch = 1 << 16;
#else
using Processor = Cpu;
constexpr Index batch = 1 << 11;
#endif

struct Picture {
  Index width = 128, height = 96;
  HostMatrix<float> colours{width * height, 3};  // a row for each pixel, from 0 to 1

  float x(Index pixel) const { return (static_cast<float>(pixel % width) + 0.5F) / static_cast<float>(width); }
  float y(Index pixel) const {
    return (static_cast<float>(pixel / width % height) + 0.5F) / static_cast<float>(height);
  }
};

// Rings that get ever closer, over a chequerboard.
Picture draw() {
  Picture picture;
  for (Index pixel = 0; pixel < picture.colours.rows; ++pixel) {
    const float x = picture.x(pixel);
    const float y = picture.y(pixel);
    picture.colours(pixel, 0) = 0.5F + 0.5F * std::sin(60 * (x * x + y * y));
    picture.colours(pixel, 1) = (static_cast<int>(7 * x) + static_cast<int>(5 * y)) % 2 == 0 ? 0.2F : 0.8F;
    picture.colours(pixel, 2) = x * y;
  }
  return picture;
}

// A binary PPM file is "P6", the width, the height and the largest value as text, and then three bytes for each pixel.
Picture read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string field[4];
  for (std::string& own : field) {
    while (file >> own && own[0] == '#') std::getline(file, own);
  }
  const Index width = std::strtoll(field[1].c_str(), nullptr, 10);
  const Index height = std::strtoll(field[2].c_str(), nullptr, 10);
  require(field[0] == "P6" && field[3] == "255" && std::min(width, height) > 0 && std::max(width, height) <= 8192, path,
          " is not a binary PPM file with 8 bits for a colour, and at most 8192 pixels along a side");
  Picture picture{width, height};
  file.get();
  for (float& value : picture.colours.values) value = static_cast<float>(file.get()) / 255;
  require(file.good(), path, " ends before its last pixel");
  return picture;
}

void write(const Picture& picture, const char* path) {
  std::ofstream file(path, std::ios::binary);
  file << "P6 " << picture.width << ' ' << picture.height << " 255\n";
  for (const float value : picture.colours.values)
    file.put(static_cast<char>(std::lround(255 * std::clamp(value, 0.0F, 1.0F))));
  require(file.flush().good(), "cannot write ", path);
}

// Even in a bf16 model, the grid gets its coordinates in fp32.
using Net = Stack<HashGrid<2, 16, 2>, Linear<32, 64>, Relu, Linear<64, 64>, Relu, Linear<64, 3>>;

// Replaces the picture with what the net has learnt of it, and returns the peak signal-to-noise ratio in decibels.
template <PrecisionName Types>
double fit(Picture& picture) {
  // From 8 vertices along a side, up to one for each pixel.
  const auto finest = static_cast<double>(std::max<Index>({picture.width, picture.height, 8}));
  const HashGrid<2, 16, 2> grid({.entries = 1 << 15, .resolution = 8, .growth = std::pow(finest / 8, 1.0 / 15)});
  Processor device;
  auto model = make_model<Types>(device, Net(grid, {}, {}, {}, {}, {}), {.seed = 1});

  // SparseAdam leaves alone the entries that no point of a batch is near. Their gradients are tiny, and so is its eps.
  constexpr int steps = 150;
  Trainer trainer(model, MeanSquaredError{}, AdamW{.lr = 1e-2, .beta2 = 0.99},
                  {.schedule = {.shape = Schedule::Shape::cosine, .steps = steps}});
  trainer.add_group("0.weight", SparseAdam{.lr = 1e-2, .beta2 = 0.99, .eps = 1e-15});

  const auto points_of = [&](const std::vector<Index>& pixels) {
    HostMatrix<float> points(std::ssize(pixels), 2);
    for (Index row = 0; const Index pixel : pixels) {
      points(row, 0) = picture.x(pixel);
      points(row++, 1) = picture.y(pixel);
    }
    return points;
  };
  std::vector<Index> pixels(batch);
  HostMatrix<float> colours(batch, 3);
  for (int step = 0; step < steps; ++step) {
    for (Index row = 0; Index& pixel : pixels) {
      pixel = static_cast<Index>(RandomKey(step).fork(row).bits() % picture.colours.rows);
      std::copy_n(&picture.colours(pixel, 0), 3, &colours(row++, 0));
    }
    trainer.step(points_of(pixels), colours);
  }

  // A line at a time, so that a large picture takes no more memory.
  Predictor predictor(model);
  double squares = 0;
  pixels.resize(static_cast<std::size_t>(picture.width));
  for (Index first = 0; first < picture.colours.rows; first += picture.width) {
    std::iota(pixels.begin(), pixels.end(), first);
    float* given = &picture.colours(first, 0);
    for (const float learnt : predictor.predict(points_of(pixels)).values)
      squares += std::pow(learnt - std::exchange(*given++, learnt), 2);
  }
  return -10 * std::log10(squares / static_cast<double>(picture.colours.values.size()));
}

int main(int argc, char** argv) try {
  Picture picture = argc > 2 ? read(argv[2]) : draw();
  Picture copy = picture;

  // Mixed keeps the weights in fp32, and multiplies in bf16.
  const double exact = fit<float>(copy);
  const double mixed = fit<Mixed>(picture);
  std::cout << "PSNR " << exact << " dB in fp32, and " << mixed << " dB in bf16\n";
  if (argc > 1) write(picture, argv[1]);
  return argc > 2 || (exact > 28 && mixed > exact - 0.5) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
