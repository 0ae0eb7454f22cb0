#pragma once

#include <laminate/core/view.hpp>
#include <laminate/memory/ledger.hpp>
#include <optional>
#include <utility>

namespace laminate {

namespace detail {

[[gnu::noinline]] inline void check_tensor_shape(Index rows, Index cols) {
  constexpr Index longest = INT32_MAX - row_padding;
  require(rows >= 0 && cols >= 0 && rows <= longest && cols <= longest && rows * cols < Index{1} << 56, "a tensor of [",
          rows, ", ", cols, "] is impossible: it may have at most ", longest, " rows or columns, and 2^56 elements");
}

/// An Allocation whose reference counting is never inlined. Layers copy and drop tensors all the time, and inlining
/// that would make up much of a net's code.
class TensorMemory {
public:
  TensorMemory() = default;
  explicit TensorMemory(Allocation memory) : memory_(std::move(memory)) {}
  [[gnu::noinline]] TensorMemory(const TensorMemory&) = default;
  TensorMemory(TensorMemory&&) = default;
  [[gnu::noinline]] TensorMemory& operator=(const TensorMemory&) = default;
  [[gnu::noinline]] TensorMemory& operator=(TensorMemory&&) = default;
  [[gnu::noinline]] ~TensorMemory() = default;

  const Allocation& get() const { return memory_; }

private:
  Allocation memory_;
};

}  // namespace detail

/// The bytes that the library sets aside for a [rows, cols] tensor of T.
template <Scalar T>
std::size_t tensor_bytes(Index rows, Index cols) {
  detail::check_tensor_shape(rows, cols);
  return round_up(static_cast<std::size_t>(rows * padded_stride<T>(cols)) * sizeof(T), memory_alignment);
}

/// How the rows of one sample lie: an image's pixels line by line, or with a height of 1 a sequence's tokens. An empty
/// grid stands for the sequences that the batch came in.
struct SampleGrid {
  Index height = 0;
  Index width = 0;

  LAMINATE_HD Index size() const { return height * width; }
  explicit operator bool() const { return height != 0; }
  bool operator==(const SampleGrid&) const = default;
};

/// A shared handle to a matrix. Its memory is free for reuse once the last handle is gone.
/// Only its maker writes to a tensor: whoever else holds it may rely on its values.
template <Scalar T>
class Tensor {
public:
  using Element = T;

  Tensor() = default;

  Tensor(Allocation memory, Index rows, Index cols)
      : view_{reinterpret_cast<T*>(memory.get()), rows, cols, padded_stride<T>(cols)}, memory_(std::move(memory)) {}

  /// False for a tensor that was never made, or was moved from.
  explicit operator bool() const { return memory_.get() != nullptr; }

  Index rows() const { return view_.rows; }
  Index cols() const { return view_.cols; }
  std::size_t bytes() const { return tensor_bytes<T>(rows(), cols()); }

  View<T> view() const { return view_; }
  operator View<const T>() const { return view_; }

  const Allocation& memory() const { return memory_.get(); }

  /// Whether this is the only handle, so that its holder may overwrite the values.
  bool unique() const { return memory_.get().use_count() == 1; }

  /// Whether backward has a use for this tensor's gradient. The context keeps this up to date.
  bool tracked() const { return tracked_; }
  void track(bool tracked) { tracked_ = tracked; }

  /// A layer that changes the number of rows in a sample sets its output's grid. Any other output gets its input's from
  /// the context, and later layers find it in ctx.grid() and ctx.sequences().
  const std::optional<SampleGrid>& grid() const { return grid_; }
  void set_grid(SampleGrid grid) { grid_ = grid; }

  Tensor slice_rows(Index first, Index count) const {
    Tensor slice = *this;
    slice.view_ = view_.slice_rows(first, count);
    return slice;
  }

  /// `first` must be a multiple of row_padding.
  Tensor slice_cols(Index first, Index count) const {
    Tensor slice = *this;
    slice.view_ = view_.slice_cols(first, count);
    return slice;
  }

private:
  View<T> view_;
  detail::TensorMemory memory_;
  std::optional<SampleGrid> grid_;
  bool tracked_ = Floating<T>;
};

namespace detail {

/// Lays long-lived tensors out in one allocation: `add` each, `allocate`, then find each by its offset.
class Layout {
public:
  template <Scalar T>
  std::size_t add(Index rows, Index cols) {
    return add_bytes(tensor_bytes<T>(rows, cols));
  }

  /// `bytes` must be a multiple of memory_alignment.
  std::size_t add_bytes(std::size_t bytes) {
    require(bytes < no_limit / 2 - bytes_, "the tensors' sizes add up to more than can be addressed");
    return std::exchange(bytes_, bytes_ + bytes);
  }

  std::size_t bytes() const { return bytes_; }

  void allocate(Ledger& ledger, const std::string& what) { block_ = ledger.allocate(what, bytes_); }

  template <Scalar T>
  Tensor<T> tensor(std::size_t offset, Index rows, Index cols) const {
    return {Allocation(block_, block_.get() + offset), rows, cols};
  }

private:
  std::size_t bytes_ = 0;
  Allocation block_;
};

}  // namespace detail
}  // namespace laminate
