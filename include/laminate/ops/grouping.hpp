#pragma once
/// Epilogues that quantise: they store a byte, or code, for each element, and a scale for each group of adjacent
/// elements of a row. A cell's codes depend on its whole group, which on a GPU several threads share.

#include <cstdint>
#include <laminate/core/functor.hpp>
#include <laminate/core/math.hpp>

namespace laminate::detail {

/// Groups start at the columns that are multiples of this.
inline constexpr int group_size = 32;

/// A quantised matrix. Each row has its codes and then its scales, in bf16, so that any run of rows is one piece of
/// memory. Scales are padded to whole pairs.
struct CodedView {
  std::uint8_t* data = nullptr;
  Index cols = 0;
  Index stride = 0;  ///< in bytes

  LAMINATE_HD static Index scales_offset(Index cols) { return round_up(static_cast<unsigned>(cols), 16U); }
  static Index least_stride(Index cols) {
    return round_up<Index>(scales_offset(cols) + 4 * ceil_div<Index>(cols, 2 * group_size), 32);
  }

  LAMINATE_HD explicit operator bool() const { return data != nullptr; }

  LAMINATE_HD std::uint8_t* code(Index row, Index col) const {
    return &View<std::uint8_t>{data, 0, cols, stride}(row, col);
  }

  /// That of the group which holds (row, col).
  LAMINATE_HD std::uint8_t* scale(Index row, Index col) const {
    return code(row, static_cast<unsigned>(scales_offset(cols)) + 2 * (static_cast<unsigned>(col) / group_size));
  }
};

/// One cell of a CodedView, in registers.
template <int W>
struct CodedCell {
  Pack<std::uint32_t, (W + 3) / 4> codes;  ///< four to a word, from its lowest byte
  std::uint32_t scale;                     ///< its low half is a bf16
};

template <int W>
LAMINATE_HD CodedCell<W> load_coded(CodedView view, Cell<W> at) {
  static_assert(W % 4 == 0);
#ifdef __CUDA_ARCH__
  return {*reinterpret_cast<const Pack<std::uint32_t, W / 4>*>(view.code(at.row, at.col)),
          *reinterpret_cast<const std::uint16_t*>(view.scale(at.row, at.col))};
#else
  CodedCell<W> cell{};
  std::memcpy(&cell.codes, view.code(at.row, at.col), W);
  std::memcpy(&cell.scale, view.scale(at.row, at.col), 2);
  return cell;
#endif
}

/// The first cell of a group stores its scale.
template <int W>
LAMINATE_HD void store_coded(CodedView view, Cell<W> at, const CodedCell<W>& cell) {
  static_assert(W % 4 == 0);
  const bool first = at.col % group_size == 0;
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Pack<std::uint32_t, W / 4>*>(view.code(at.row, at.col)) = cell.codes;
  if (first) *reinterpret_cast<std::uint16_t*>(view.scale(at.row, at.col)) = static_cast<std::uint16_t>(cell.scale);
#else
  std::memcpy(view.code(at.row, at.col), &cell.codes, W);
  if (first) std::memcpy(view.scale(at.row, at.col), &cell.scale, 2);
#endif
}

/// The largest magnitudes in `Count` matrices. They are kept as the bits of floats, in whose order NaN is the largest,
/// where a maximum of floats would pass over it.
template <int Count>
struct Peaks {
  std::uint32_t bits[Count];

  LAMINATE_HD void include(const Peaks& other) {
    LAMINATE_UNROLL
    for (int k = 0; k < Count; ++k) bits[k] = math::max(bits[k], other.bits[k]);
  }
};

/// One cell of each of `Count` matrices, on its way to being quantised.
template <int Count, int W>
struct [[nodiscard]] Levels {
  Pack<float, W> of[Count];

  /// Of the lanes before `end`.
  LAMINATE_HD Peaks<Count> peaks(int end = W) const {
    Peaks<Count> result{};
    LAMINATE_UNROLL
    for (int k = 0; k < Count; ++k) {
      LAMINATE_UNROLL
      for (int i = 0; i < W; ++i)
        result.bits[k] = math::max(result.bits[k], i < end ? bits_of(of[k][i]) & 0x7fffffffU : 0U);
    }
    return result;
  }
};

/// An epilogue that quantises, for `map` and `product`. Every cell of a group is fetched before any is committed.
///   finish(at, values, fetched)  returns the cell's Levels
///   commit(at, levels, peaks)    stores them, given the Peaks of the whole group
template <class E>
concept GroupEpilogue = Epilogue<E> && requires(const E epilogue, Cell<row_padding> at,
                                                Pack<RealOf<typename E::Element>, row_padding> x) {
  epilogue.commit(at, epilogue.finish(at, x, epilogue.fetch(at)), epilogue.finish(at, x, epilogue.fetch(at)).peaks());
};

/// A GroupEpilogue that does nothing but change one tensor of its Element and `coded_planes` quantised ones, all shaped
/// like the result. As for an InPlaceEpilogue, the Hopper GEMM then moves them by TMA.
///   plane(0), coded_plane(k)          the tensors; an empty quantised one reads as zeros and is not written
///   rewrite(at, values, cell, coded)  changes the `Stored` cell, and returns the Levels that replace the CodedCells
///   encode(k, at, levels, peaks)      the new CodedCell of plane k
template <class E>
concept InPlaceGroupEpilogue = GroupEpilogue<E> && (E::coded_planes > 0);

}  // namespace laminate::detail
