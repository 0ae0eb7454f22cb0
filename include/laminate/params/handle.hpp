#pragma once

#include <laminate/memory/tensor.hpp>
#include <laminate/params/fp8_choice.hpp>
#include <laminate/params/nf4_weight.hpp>
#include <laminate/params/residency.hpp>
#include <memory>

namespace laminate::detail {

/// A weight that is held as a plain matrix.
template <PrecisionPolicy P>
struct DenseWeight {
  Tensor<typename P::Master> master;    ///< what the optimizer updates, and files hold
  Tensor<typename P::Compute> compute;  ///< what layers read: the same memory, unless the precision keeps a copy
};

/// A parameter's values, in the form in which the model holds them. Layers do not look inside: they name the parameter,
/// and layers/linear_map.hpp turns its handle, and any adapter over it, into GEMMs.
template <PrecisionPolicy P>
struct WeightHandle {
  DenseWeight<P> dense{};
  std::shared_ptr<Nf4Weight> nf4{};                          ///< in place of `dense`
  std::shared_ptr<Residency<typename P::Real>> residency{};  ///< while an ExpertPool pages it
  Fp8Choice fp8 = Fp8Choice::automatic;                      ///< only for an Fp8Policy. Each GEMM casts the weight anew
};

}  // namespace laminate::detail
