// expect: the net cannot take this input
#include <laminate/laminate.hpp>

using namespace laminate;

void train(Model<Stack<Embedding<5, 4>, Linear<4, 2>>, float, Cpu>& model) {
  model.evaluate(CrossEntropy{}, HostMatrix<float>(2, 1), HostMatrix<Token>(2, 1));
}
