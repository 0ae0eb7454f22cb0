#pragma once

#include <laminate/layers/context.hpp>

namespace laminate::detail {

/// What HostBranch and Where share: two layers, whose parameters are named "then.…" and "otherwise.…".
template <Layer Then, Layer Otherwise>
class TwoSides : public LayerBase<any_width, unknown_width> {
public:
  TwoSides(Then then, Otherwise otherwise) : then_(std::move(then)), otherwise_(std::move(otherwise)) {}

  void parameters(ParameterVisitor& visitor) {
    visitor.child("then", then_);
    visitor.child("otherwise", otherwise_);
  }

protected:
  template <Movable Choice, Movable ThenTrace, Movable OtherwiseTrace>
  struct Saved {
    Choice choice;
    ThenTrace then;
    OtherwiseTrace otherwise;
  };

  template <Floating T>
  static void require_alike(const Tensor<T>& a, const Tensor<T>& b) {
    require(a.rows() == b.rows() && a.cols() == b.cols(), "the two sides of a branch return [", a.rows(), ", ",
            a.cols(), "] and [", b.rows(), ", ", b.cols(), "]");
  }

  Then then_;
  Otherwise otherwise_;
};

}  // namespace laminate::detail
