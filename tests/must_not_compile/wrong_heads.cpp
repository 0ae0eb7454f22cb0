// expect: must be a LossSum with a term for each
#include <laminate/laminate.hpp>

using namespace laminate;

void train(Model<Stack<Linear<1, 4>, Parallel<Linear<4, 2>, Linear<4, 3>>>, float, Cpu>& model) {
  model.evaluate(CrossEntropy{}, HostMatrix<float>(2, 1), HostMatrix<Token>(2, 1));
}
