#pragma once

#include <algorithm>
#include <laminate/layers/context.hpp>
#include <span>

namespace laminate::detail {

/// For `each` over some columns: writes values that the kernel gets as its arguments.
template <std::floating_point R>
struct WriteConstants {
  static constexpr std::size_t most = 2048 / sizeof(R);
  R* to;
  R values[most];

  LAMINATE_HD void operator()(Index /*row*/, Index col) const { to[col] = values[col]; }
};

/// A layer's or a loss's own numbers, as a one-row tensor; empty if there are none. They travel as kernel arguments,
/// which a graph keeps, so no host memory has to outlive the capture.
template <LayerContext C>
Tensor<typename C::Real> constant_row(C& ctx, std::span<const double> values) {
  using R = typename C::Real;
  if (values.empty()) return {};
  auto row = ctx.template allocate<R>(1, std::ssize(values));
  for (std::size_t first = 0; first < values.size(); first += WriteConstants<R>::most) {
    const auto some = values.subspan(first, std::min(WriteConstants<R>::most, values.size() - first));
    WriteConstants<R> write{row.view().data + first, {}};
    std::ranges::transform(some, write.values, convert<R, double>);
    ctx.each("constants", 1, std::ssize(some), write);
  }
  return row;
}

}  // namespace laminate::detail
