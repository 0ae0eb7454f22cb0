/// Expands every family of kernels, for check.sh to compile for other GPUs.

#include <laminate/networks.hpp>

namespace laminate::test {

void expand_every_kernel(Cuda& device, const HostMatrix<Token>& tokens, const HostMatrix<float>& rows) {
  using Blocks = Stack<RmsNorm<64>, Attention<64, 1>, RgLru<64>, Samu<64>, GatedDeltaNet<64>, Experts<64, 64>>;
  auto large = make_model<Stack<Embedding<9, 64>, Blocks, Linear<64, 9>>, bf16>(device);
  Trainer(large, CrossEntropy{}, AdamW{}).step(tokens, tokens);
  auto narrow = make_model<Stack<Linear<16, 16>, Linear<16, 8>>, Fp8<>>(device);
  Trainer(narrow, Mean{}, EightBit(Sgd{})).step(rows);
  // Nested loops are where the megakernel could hang nvcc, as shared_pointer says.
  auto small = make_model<Repeat<2, Repeat<2, Stack<Linear<8, 8>, Relu>>>, bf16>(device);
  Trainer(small, Mean{}, AdamW{}).step(rows);
}

}  // namespace laminate::test
