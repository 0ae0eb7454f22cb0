// expect: EightBit needs the rule to have
#include <laminate/optim/eight_bit.hpp>

using namespace laminate;

struct Unlabelled {
  static constexpr int moments = 1;
  double lr = 1;

  struct Update {
    void operator()(float& weight, float gradient, float* sum) const { weight -= * sum += gradient; }
  };

  Update at(Step /*step*/) const { return {}; }
};

EightBit<Unlabelled> rule;
