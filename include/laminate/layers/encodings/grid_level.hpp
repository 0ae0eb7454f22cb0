#pragma once
/// One level of a multiresolution hash grid: which entries of the table a point lies between, and with what weights.
/// The arithmetic is that of Instant-NGP (Müller et al.) as tiny-cuda-nn has it, so the two agree on a table's meaning.

#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

struct GridLevel {
  float scale;          ///< cells for each unit of x
  std::uint32_t side;   ///< vertices along an axis, or 0 if there are too many for an entry each, so they are hashed
  std::uint32_t first;  ///< of its entries in the table
  std::uint32_t entries;
  std::uint32_t reciprocal;  ///< ⌊(2³² − 1) / entries⌋

  /// index mod entries, by Barrett's reduction, which a GPU does several times as fast as a division.
  LAMINATE_HD std::uint32_t wrap(std::uint32_t index) const {
    const std::uint32_t rest = index - static_cast<std::uint32_t>(std::uint64_t{index} * reciprocal >> 32U) * entries;
    return math::min(rest, rest - entries);
  }
};

/// The cell that a point lies in. Bit `axis` of a corner's number says whether it is the upper one along that axis.
template <std::floating_point R, int Dims>
class GridCell {
public:
  static constexpr int corners = 1 << Dims;

  LAMINATE_HD GridCell(const GridLevel& level, const R* x, bool smoothstep) : level_(level) {
    LAMINATE_UNROLL
    for (int axis = 0; axis < Dims; ++axis) {
      const R place = math::multiply_add<R>(level.scale, x[axis], 0.5);
      const R lower = std::floor(place);
      const R t = place - lower;
      lower_[axis] = math::abs(lower) < 2e9F ? static_cast<std::uint32_t>(static_cast<std::int32_t>(lower)) : 0;
      upper_weight_[axis] = smoothstep ? t * t * (3 - 2 * t) : t;
      slope_[axis] = level.scale * (smoothstep ? 6 * t * (1 - t) : 1);
    }
  }

  /// A vertex outside the grid wraps around, so any point has entries.
  LAMINATE_HD Index entry(int corner) const {
    std::uint32_t index = 0;
    LAMINATE_UNROLL
    for (int axis = Dims - 1; axis >= 0; --axis) {
      const std::uint32_t vertex = lower_[axis] + (corner >> axis & 1);
      const std::uint32_t prime = axis == 0 ? 1 : axis == 1 ? 2654435761U : 805459861U;
      index = level_.side > 0 ? index * level_.side + vertex : index ^ vertex * prime;
    }
    return level_.first + level_.wrap(index);
  }

  /// The corner's weight, or given an axis its derivative by that coordinate.
  LAMINATE_HD R weight(int corner, int along = -1) const {
    R product = 1;
    LAMINATE_UNROLL
    for (int axis = 0; axis < Dims; ++axis) {
      const R upper = axis == along ? slope_[axis] : upper_weight_[axis];
      product *= (corner >> axis & 1) != 0 ? upper : axis == along ? -upper : 1 - upper;
    }
    return product;
  }

private:
  GridLevel level_;
  std::uint32_t lower_[Dims]{};
  R upper_weight_[Dims]{};
  R slope_[Dims]{};
};

}  // namespace laminate::detail
