#include "support/small_nets.hpp"

namespace laminate::test::small {

template <class Net, class Types>
Trained train_on_the_cpu(Index rows, double clip) {
  Cpu device;
  return train<Net, Types>(device, rows, clip);
}

template Trained train_on_the_cpu<Odd, float>(Index, double);
template Trained train_on_the_cpu<Wide, float>(Index, double);
template Trained train_on_the_cpu<Narrow, Mixed>(Index, double);
template Trained train_on_the_cpu<Deep, Mixed>(Index, double);

}  // namespace laminate::test::small
