/// Includes the same headers as main.cpp, so that linking the two finds any definition that is not inline.

#include <laminate/laminate.hpp>

laminate::HostMatrix<float> counting(laminate::Index rows, float step) {
  laminate::HostMatrix<float> column(rows, 1);
  for (laminate::Index row = 0; row < rows; ++row) column(row, 0) = step * static_cast<float>(row);
  return column;
}

// laminate.hpp leaves these names to programs that have taken them.
using namespace laminate;
using Tanh = Relu;
using Dropout = Tanh;
using HuberLoss = Dropout;
using Muon = HuberLoss;
static_assert(Layer<Muon>);
