// Lesson 9: an encoder, with one label for each sequence.
//
// BERT's first block learns whether a review is kind. pretrained/bert.hpp has the net. To start from published weights
// and not from random ones, pass the model.safetensors of google-bert/bert-base-uncased.

#include <array>
#include <iostream>

#include "pretrained/bert.hpp"

using namespace laminate;

#ifdef __CUDACC__
using Processor = Cuda;
#else
using Processor = Cpu;
#endif

// "[CLS] the film was very … very good [SEP]", in the tokens of BERT's vocabulary. Reviews differ in length, so each is
// padded at its end, and `lengths` says where the padding starts.
struct Reviews {
  static constexpr Index longest = 10;
  HostMatrix<Token> tokens;
  HostMatrix<Token> segments;  // all 0, since each sequence is one sentence
  HostMatrix<Token> lengths;
  HostMatrix<Token> labels;

  Reviews(Index count, RandomKey key)
      : tokens(count, longest), segments(count, longest), lengths(count, 1), labels(count, 1) {
    constexpr std::array<Token, 4> verdicts{2919, 2204, 6659, 2307};  // bad, good, terrible, great
    for (Index row = 0; row < count; ++row) {
      std::vector<Token> review{101, 1996, 2143, 2001};
      review.insert(review.end(), key.fork(row).bits() % 5, 2200);
      review.insert(review.end(), {verdicts.at(row % 4), 102});
      std::ranges::copy(review, &tokens(row, 0));
      lengths(row, 0) = static_cast<Token>(review.size());
      labels(row, 0) = static_cast<Token>(row % 2);
    }
  }

  // A net that starts with a Parallel takes a tuple, with an item for each branch.
  auto inputs() const { return std::tie(tokens, segments); }

  // Attention and pooling then leave the padding out.
  BatchOptions options() const { return {.lengths = buffer(lengths)}; }
};

int main(int argc, char** argv) try {
  Processor device;
  auto model = make_model(device, bert::net(/*classes=*/2, /*dropout=*/0.1, /*blocks=*/1), {.seed = 1});

  // The file has no classifier, and we have no use for its later blocks.
  if (argc > 1) {
    const LoadReport report = load_matching_weights(model, argv[1], bert::names());
    std::cout << "loaded " << report.loaded.size() << " weights, and left " << report.unused.size() << " in the file\n";
    for (const std::string& name : report.missing) std::cout << name << " is not in the file\n";
  }

  // The embeddings are the net's layer 0. Frozen, they get no moments, and backward stops short of them.
  model.freeze("0.*");

  // Dropout acts only in a step. It stores no mask: backward draws the same one again.
  Trainer trainer(model, CrossEntropy{}, AdamW{.lr = 1e-4});
  for (int step = 1; step <= 40; ++step) {
    const Reviews batch(8, RandomKey(step));
    trainer.step(batch.inputs(), batch.labels, batch.options());
    if (step % 10 == 0) std::cout << "step " << step << ": loss " << trainer.loss() << '\n';
  }

  const Reviews unseen(40, RandomKey(0));
  const double loss = model.evaluate(CrossEntropy{}, unseen.inputs(), unseen.labels, unseen.options()).loss;
  std::cout << "loss on other reviews " << loss << '\n';
  return loss < 0.05 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
