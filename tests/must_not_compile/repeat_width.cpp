// expect: widths_agree<1, 24, 8>
#include <laminate/layers/linear.hpp>
#include <laminate/layers/repeat.hpp>

using namespace laminate;

Repeat<3, Linear<8, 24>> net;
