// expect: widths_agree<1, 24, 8>
#include <laminate/layers/linear.hpp>
#include <laminate/layers/residual.hpp>

using namespace laminate;

Residual<Linear<8, 24>> net;
