// Lesson 4: recurrent mixers.
//
// usage: 04_recurrent_mixers [TEXT [STEPS]]      By default it learns this very file.
//
// A mixer stands where Attention would, and keeps a state of fixed size in place of all earlier tokens. We train a
// small byte model with each of the two. As in Griffin, a local attention follows every second recurrent block.

#include <array>
#include <fstream>
#include <iostream>
#include <iterator>
#include <laminate/laminate.hpp>
#include <string>

using namespace laminate;

constexpr Index width = 64;
constexpr Index sequences = 8;
constexpr Index length = 64;

// A mixer has no projections of its own, so its block puts one on each side.
template <Layer Mixer>
using Recurrent = Residual<RmsNorm<width>, Linear<width, width>, Mixer, Linear<width, width>>;
using Local = Residual<RmsNorm<width>, Attention<width, 1>>;
using FeedForward = Residual<RmsNorm<width>, SwiGlu<width, 2 * width>>;

template <Layer Mixer>
auto hybrid(const Mixer& mixer) {
  const Recurrent<Mixer> recurrent({}, {}, mixer, {});
  const Repeat<2, Stack<Recurrent<Mixer>, FeedForward>> blocks(Stack(recurrent, FeedForward{}));
  const Local local({}, Attention<width, 1>({.window = 16}));
  return Stack(Embedding<256, width>{}, blocks, local, FeedForward{}, RmsNorm<width>{}, Linear<width, 256>{});
}

// Each sequence reads on through its own part of the text, a piece at each step.
struct Piece {
  HostMatrix<Token> bytes{sequences, length};
  HostMatrix<Token> next{sequences, length};

  Piece(const std::string& text, Index step) {
    const auto byte = [&](Index at) { return static_cast<unsigned char>(text[at % std::ssize(text)]); };
    for (Index row = 0; row < sequences; ++row) {
      for (Index col = 0; col < length; ++col) {
        const Index at = row * std::ssize(text) / sequences + step * length + col;
        bytes(row, col) = byte(at);
        next(row, col) = byte(at + 1);
      }
    }
  }
};

// Returns the mean loss of the last tenth of the steps.
template <Device D, Layer Mixer>
double train(D& device, const Mixer& mixer, const std::string& text, Index steps) {
  auto model = make_model(device, hybrid(mixer));
  Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 6e-3, .weight_decay = 0},
                  {.schedule = {.shape = Schedule::Shape::cosine, .steps = steps}, .clip = 1});

  // A step leaves the mixers' states here, and the next starts from them. They therefore remember beyond a piece,
  // although gradients and the attention stop at its edge.
  HostMatrix<double> state(sequences, model.state_width());
  const auto last = ceil_div<Index>(steps, 10);
  double loss = 0;
  for (Index step = 0; step < steps; ++step) {
    const Piece piece(text, step);
    BatchOptions options{.final_state = buffer(state)};
    if (step > 0) options.initial_state = buffer(state);
    trainer.step(piece.bytes, piece.next, options);
    if (step >= steps - last) loss += trainer.loss() / static_cast<double>(last);
  }
  return loss;
}

// The loss of a model that knows only how common each byte is.
double byte_entropy(const std::string& text) {
  std::array<double, 256> shares{};
  for (const char byte : text) shares[static_cast<unsigned char>(byte)] += 1 / static_cast<double>(text.size());
  double entropy = 0;
  for (const double share : shares) entropy -= share > 0 ? share * std::log(share) : 0;
  return entropy;
}

int main(int argc, char** argv) try {
  const char* path = argc > 1 ? argv[1] : __FILE__;
  std::ifstream file(path, std::ios::binary);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  require(!text.empty(), path, " cannot be read, or is empty");
  const Index steps = argc > 2 ? std::strtol(argv[2], nullptr, 10) : 100;
  require(steps > 0 && argc <= 3, "usage: ", argv[0], " [TEXT [STEPS]], with a positive number of steps");

#ifdef __CUDACC__
  Cuda device;
#else
  Cpu device;
#endif
  const double rg_lru = train(device, RgLru<width>({.blocks = 2}), text, steps);
  const double samu = train(device, Samu<width>{}, text, steps);
  std::cout << "loss with RG-LRU " << rg_lru << ", with SAMU " << samu << ", and from byte counts alone "
            << byte_entropy(text) << '\n';
  return std::max(rg_lru, samu) < 0.8 * byte_entropy(text) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
