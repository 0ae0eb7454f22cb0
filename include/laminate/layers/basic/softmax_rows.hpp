#pragma once

#include <laminate/core/team.hpp>

namespace laminate::detail {

/// Row functor: a softmax in place.
template <std::floating_point R>
struct SoftmaxRows {
  using Element = R;
  View<R> scores;

  template <Threads Group>
  LAMINATE_HD void operator()(const Team<Group, R>& team) const {
    const R log_sum = team.log_sum_exp(Read<R>{scores});
    team.each([&](Cell<Group::width> at) {
      const auto own = load(scores, at);
      store(scores, at, lanes<Group::width>([&](int i) { return math::exp(own[i] - log_sum); }));
    });
  }
};

}  // namespace laminate::detail
