#pragma once

#include <laminate/ops/fp8.hpp>
#include <laminate/optim/narrow_sum.hpp>
#include <laminate/runtime/queue.hpp>

namespace laminate::detail {

/// The GEMMs that the sink runs on a gradient whose operands are in FP8. They are function pointers, so that
/// a model whose precision has no FP8 does not compile their kernels.
template <Floating T>
struct Fp8Products {
  using Terms = std::span<const Fp8Factors>;

  void (*into_dense)(Queue& ops, Terms terms, const Accumulate<RealOf<T>>& sum);
  void (*into_narrow)(Queue& ops, std::string_view name, Terms terms, const NarrowSum<RealOf<T>>& sum, double* squares);
};

template <Operations Ops>
const Fp8Products<bf16>* fp8_products() {
  using Terms = Fp8Products<bf16>::Terms;
  static constexpr Fp8Products<bf16> table{
      [](Queue& ops, Terms terms, const Accumulate<float>& sum) {
        static_cast<Ops&>(ops).template fp8_product<Promotion::each_block>("gradient", terms, sum);
      },
      [](Queue& ops, std::string_view name, Terms terms, const NarrowSum<float>& sum, double* squares) {
        static_cast<Ops&>(ops).template fp8_product<Promotion::each_block>(name, terms, sum, squares);
      }};
  return &table;
}

}  // namespace laminate::detail
