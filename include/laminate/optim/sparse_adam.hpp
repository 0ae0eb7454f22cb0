#pragma once

#include <laminate/optim/adamw.hpp>

namespace laminate {

/// Adam for tables, with the formula and defaults of PyTorch's SparseAdam. Where the gradient is exactly 0, as in the
/// rows that a step did not use, the weight and its moments stay as they are.
struct SparseAdam {
  static constexpr int moments = 2;
  static constexpr bool sparse = true;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;

  struct Update {
    AdamW::Update dense;

    template <std::floating_point R>
    LAMINATE_HD void operator()(R& weight, R gradient, R* state) const {
      if (gradient != 0) dense(weight, gradient, state);
    }
  };

  LAMINATE_HD AdamW dense() const { return {lr, beta1, beta2, eps, 0}; }

  LAMINATE_HD Update at(Step step) const {
    AdamW::Update update = dense().at(step);
    update.eps = static_cast<float>(eps);  // here it meets the second moment before its bias correction
    return {update};
  }
};

template <>
struct RuleTraits<SparseAdam> {
  static int moments_used(const SparseAdam& /*rule*/) { return SparseAdam::moments; }
  static void check(const SparseAdam& rule) { RuleTraits<AdamW>::check(rule.dense()); }
};

}  // namespace laminate
