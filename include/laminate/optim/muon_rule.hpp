#pragma once
/// Muon's settings. optim/muon.hpp adds its kernels.

#include <laminate/optim/rule.hpp>

namespace laminate {

/// Keller Jordan's Muon, with the formula and defaults of PyTorch's: a matrix steps along its momentum, after five
/// Newton-Schulz iterations have brought the singular values of that near 1. Each named weight is treated alone, even
/// if it is stored with others. It takes only matrices, and by custom not an embedding or a head, so give it to a
/// group: `trainer.add_group("*_proj.weight", Muon{})`.
struct Muon {
  static constexpr int moments = 1;

  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;
  bool nesterov = true;

  /// Scales a step by 0.2 √max(out, in), so that AdamW's rate suits it. Otherwise the scale is √max(1, out / in).
  bool match_rms_adamw = false;

  /// One step's constants. optim/muon.hpp turns the gradient into the `direction`.
  struct Update {
    float lr, decay, mean_rate;
    bool nesterov, match_rms_adamw;

    template <std::floating_point R>
    LAMINATE_HD void operator()(R& weight, R direction, R* /*moments*/) const {
      weight -= decay * weight + lr * direction;
    }
  };

  LAMINATE_HD Update at(Step step) const {
    return {static_cast<float>(step.lr), static_cast<float>(step.lr * weight_decay), static_cast<float>(1 - momentum),
            nesterov, match_rms_adamw};
  }
};

template <>
struct RuleTraits<Muon> {
  static int moments_used(const Muon& /*rule*/) { return Muon::moments; }

  static void check(const Muon& rule) {
    detail::require_fraction("momentum", rule.momentum);
    detail::require_non_negative("weight_decay", rule.weight_decay);
  }
};

}  // namespace laminate
