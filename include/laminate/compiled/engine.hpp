#pragma once

/// The step engine's templates, as the compiled library holds them. In these lists, `EXTERN` is `extern` for a program,
/// which then does not compile them again, and empty for the library's own sources in src/.

#include <laminate/optim/adamw.hpp>
#include <laminate/optim/sgd.hpp>
#include <laminate/train/gradients_core.hpp>
#include <laminate/train/predictor.hpp>
#include <laminate/train/trainer.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types

/// What depends on a device and an element type.
#define LAMINATE_SINK(EXTERN, D, T)                               \
  EXTERN template class detail::GradientRouter<D::Operations, T>; \
  EXTERN template class GradientSink<D::Operations, T>;

/// What depends on a device and a Precision.
#define LAMINATE_ENGINE(EXTERN, D, P)                      \
  EXTERN template class detail::StepEngine<D, P>;          \
  EXTERN template class detail::ModelCore<D, P>;           \
  EXTERN template class detail::TrainerCore<D, P>;         \
  EXTERN template class detail::PredictorCore<D, P>;       \
  EXTERN template class detail::GradientsCore<D, P>;       \
  EXTERN template class detail::TypedRuleSet<D, P, AdamW>; \
  EXTERN template class detail::TypedRuleSet<D, P, Sgd>;

// NOLINTEND(bugprone-macro-parentheses)
