// expect: widths_agree<2, 24, 32>
#include <laminate/layers/activations.hpp>
#include <laminate/layers/stack.hpp>

using namespace laminate;

Stack<Linear<8, 24>, Relu, Linear<32, 4>> net;
